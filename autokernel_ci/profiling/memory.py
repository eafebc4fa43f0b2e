"""A step's allocations, in the format that PyTorch's memory viewer opens."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from autokernel_ci.project.workload import Workload


def write_memory_snapshot(workload: Workload, path: Path) -> None:
    workload.reset()
    path.write_bytes(pickle.dumps(_on_gpu(workload) if workload.device.type == "cuda" else _on_cpu(workload)))


def _on_gpu(workload: Workload) -> Any:
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        workload.step()
        return torch.cuda.memory._snapshot()
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def _on_cpu(workload: Workload) -> Any:
    """The CPU's allocator keeps no history, so the profiler's events make one, with ops for frames."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        workload.step()
    trace: list[dict[str, Any]] = []

    def walk(event: Any, frames: list[dict[str, Any]]) -> None:
        if size := getattr(event.extra_fields, "alloc_size", 0):
            entry = {"addr": event.extra_fields.ptr, "size": abs(size), "stream": 0, "frames": frames}
            actions = ["alloc"] if size > 0 else ["free_requested", "free_completed"]
            trace.extend(
                entry | {"action": action, "time_us": event.start_time_ns // 1000} for action in actions
            )
        for child in event.children:
            walk(child, [{"name": event.name, "filename": "", "line": 0}, *frames])

    recorded: Any = profiler.profiler
    for root in recorded.kineto_results.experimental_event_tree():
        walk(root, [])
    return {"segments": [], "device_traces": [sorted(trace, key=lambda entry: entry["time_us"])]}
