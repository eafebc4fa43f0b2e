"""Gives each microsecond of a step to the one stack of places that was running."""

import bisect
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._C._profiler import _RecordFunctionFast
from torch.autograd.profiler import profile

from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.profiling.operators import Operator, operators_of
from autokernel_ci.profiling.watch import Place, watching
from autokernel_ci.project.devices import synchronize
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.errors import CannotRun

_PREFIX = "autokernel:"
INSIDE = " > "
IN_GRAPH = "@"  # starts the name of a range in compiled code, which any number of places may share
_BACKWARD = "autograd::engine::evaluate_function"
Stack = tuple[str, ...]  # outermost first


@dataclass(frozen=True)
class Times:
    """Microseconds in one step. On a CPU, the device is the host."""

    step: float  # with no profiler
    launching: float  # until the host has queued all of the step's work
    device: dict[Stack, float]
    host: dict[Stack, float]
    unfused: dict[Stack, float] | None = None  # if compiled: each kernel's, under the sites that hold it all


def open_range(name: str) -> _RecordFunctionFast:
    """A range that counts as an op. The profiler links a kernel only to an op, so under `record_function` one
    that Triton or an extension launches would belong to nothing.
    """
    opened = _RecordFunctionFast(_PREFIX + name)
    opened.__enter__()
    return opened


class Ranges:
    def __init__(self, names: Mapping[Place, str]) -> None:
        self.names = names
        self.open: list[_RecordFunctionFast] = []

    def enter(self, place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.open.append(open_range(self.names[place]))

    def leave(self, place: Place, result: Any) -> None:
        self.open.pop().__exit__(None, None, None)


def step_microseconds(workload: LoadedWorkload, run: Callable[[], Any]) -> tuple[float, float]:
    """Until the device is done, and until the host is."""
    times: list[float] = []
    on_host: list[float] = []

    def step() -> list[Any]:
        start = time.perf_counter()
        results = run()
        on_host.append(1e6 * (time.perf_counter() - start))
        return results

    while len(times) < 2 or (len(times) < 7 and sum(times) < 1e6):
        workload.reset()
        times.append(time_step(step, workload.device)[0])
    return statistics.median_low(times), statistics.median_low(on_host)


def attribute_time(workload: LoadedWorkload, names: Mapping[Place, str], trace: Path | None = None) -> Times:
    """Of an eager step. The name of a place inside a region starts with the region's, and INSIDE."""
    return time_ranges(workload, workload.step, watching(list(names), Ranges(names)), trace)


def time_ranges(
    workload: LoadedWorkload, run: Callable[[], Any], ranges: AbstractContextManager[None], trace: Path | None
) -> Times:
    """On a GPU, device time is that of kernels and copies, and leaves out the gaps between them."""
    step_us, launching_us = step_microseconds(workload, run)
    on_gpu = workload.device.type == "cuda"
    steps = 3 if step_us < (1e5 if on_gpu else 1e6) else 1
    profiler = profile(use_device="cuda" if on_gpu else None, use_kineto=True)
    with profiler, ranges:
        for _ in range(steps):
            with _RecordFunctionFast(_PREFIX + "(reset)"):
                workload.reset()
            with _RecordFunctionFast(_PREFIX):
                run()
            synchronize(workload.device)
    if trace is not None:
        profiler.export_chrome_trace(str(trace))
    operators = operators_of(profiler)
    on_device: dict[Stack, list[float]] = defaultdict(lambda: [0.0] * steps)
    on_host: dict[Stack, list[float]] = defaultdict(lambda: [0.0] * steps)
    starts = [operator.start for operator in operators if operator.name == _PREFIX]
    for operator, stack in _stacks(operators):
        step = bisect.bisect_right(starts, operator.start) - 1
        on_host[stack][step] += max(operator.host_ns, 0) / 1e3
        on_device[stack][step] += operator.device_ns / 1e3
    # A stall in one step is no part of a site's time.
    device, host = ({s: statistics.median(us) for s, us in times.items()} for times in (on_device, on_host))
    if on_gpu and not sum(device.values()):
        raise CannotRun("the profiler saw no GPU work. Is another profiler, such as ncu, attached?")
    return Times(step_us, launching_us, device if on_gpu else host, host)


def _stacks(operators: list[Operator]) -> list[tuple[Operator, Stack]]:
    """Those of the steps. A backward op, or a checkpoint's replay, belongs where the forward ran."""
    stacks: dict[Operator | None, Stack | None] = {}
    forward: dict[tuple[int, int], Stack] = {}  # by thread and sequence number
    callers: dict[str, Stack] = {}  # of each range, when it first ran
    backward: set[Operator] = set()  # those with no range between them and a backward op
    for operator in operators:
        stack, in_backward = stacks.get(operator.parent), operator.parent in backward
        if operator.name == _PREFIX:
            stack = ()
        elif operator.name.startswith(_BACKWARD):
            stack, in_backward = forward.get((operator.forward_thread, operator.sequence), ()), True
        elif stack is not None and operator.name.startswith(_PREFIX + IN_GRAPH):
            stack = (*stack, operator.name.removeprefix(_PREFIX))
        elif stack is not None and operator.name.startswith(_PREFIX):
            first = callers.setdefault(operator.name, stack)
            stack, in_backward = first if in_backward else stack, False
            *regions, own = operator.name.removeprefix(_PREFIX).split(INSIDE)
            stack = (*stack, *(region for region in regions if region not in stack), own)
        elif stack is not None and operator.sequence >= 0 and not operator.forward_thread:
            forward[operator.thread, operator.sequence] = stack
        stacks[operator] = stack
        if in_backward:
            backward.add(operator)
    return [(operator, stack) for operator in operators if (stack := stacks[operator]) is not None]
