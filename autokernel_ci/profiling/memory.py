"""A step's allocations: their peak, and a snapshot that PyTorch's memory viewer opens."""

import itertools
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.recipes.state import RecipeState
from autokernel_ci.runtime.tensors import leaves


def resident_bytes(workload: LoadedWorkload) -> int:
    """What is allocated between steps. On a CPU, only weights, buffers and inputs can be counted."""
    if workload.device.type == "cuda":
        return torch.cuda.memory_allocated()
    tensors = [
        *workload.model.parameters(),
        *workload.model.buffers(),
        *leaves(torch.Tensor, workload.inputs),
    ]
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def step_bytes(workload: LoadedWorkload, step: Callable[[], Any]) -> int:
    """The most that one step allocates on top of that. A graph's replay allocates nothing."""
    workload.reset()
    if workload.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    # The first use of torch.profiler would import Inductor, which takes seconds in each interpreter.
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True)
    with profiler:
        step()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def peak_bytes(workload: LoadedWorkload, step: Callable[[], Any]) -> int:
    workload.reset()
    return resident_bytes(workload) + step_bytes(workload, step)


def graph_bytes(recipes: Iterable[RecipeState]) -> int:
    """What their CUDA graphs keep for their work, which no tensor holds."""
    return sum(each.graphs.pool_bytes for each in recipes if each.graphs)


def write_memory_snapshot(workload: LoadedWorkload, path: Path) -> None:
    workload.reset()
    if workload.device.type == "cuda":
        snapshot = _on_gpu(workload)
    else:
        snapshot = {"segments": [], "device_traces": [_cpu_trace(workload.step)]}
    path.write_bytes(pickle.dumps(snapshot))


def _on_gpu(workload: LoadedWorkload) -> Any:
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        workload.step()
        return torch.cuda.memory._snapshot()
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def _cpu_trace(step: Callable[[], Any]) -> list[dict[str, Any]]:
    """The CPU's allocator keeps no history, so the profiler's events make one, with ops for frames."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        step()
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
    return sorted(trace, key=lambda entry: entry["time_us"])
