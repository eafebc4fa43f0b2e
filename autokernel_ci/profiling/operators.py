"""The operators in a torch profile, read from its raw events.

`profile.events()` holds the same, but takes ten times as long to build: half a minute for a training step.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torch.autograd import DeviceType


@dataclass(eq=False, slots=True)
class Operator:
    name: str
    start: int  # nanoseconds
    end: int
    thread: int
    forward_thread: int  # 0 unless it is part of a backward
    sequence: int  # a backward op has that of its forward op
    host_ns: int  # without the operators inside it
    device_ns: int  # of the kernels and copies that it launched itself
    parent: "Operator | None" = None


def operators_of(profiler: Any) -> list[Operator]:
    """In the order of their starts, each after its parent."""
    on_host, launched = [], Counter[int]()
    for event in profiler.kineto_results.events():
        if event.device_type() != DeviceType.CPU:
            launched[event.linked_correlation_id()] += (
                0 if event.is_user_annotation() else event.duration_ns()
            )
        elif not (event.linked_correlation_id() or event.is_async()):  # a linked one is a call to the driver
            on_host.append(event)
    operators = [
        Operator(
            event.name(),
            event.start_ns(),
            event.end_ns(),
            event.start_thread_id(),
            event.fwd_thread_id(),
            event.sequence_nr(),
            event.duration_ns(),
            launched[event.correlation_id()] if event.correlation_id() else 0,
        )
        for event in on_host
    ]
    operators.sort(key=lambda operator: (operator.start, -operator.end))
    running: dict[int, list[Operator]] = defaultdict(list)  # in each thread, outermost first
    for operator in operators:
        outer = running[operator.thread]
        while outer and (operator.start >= outer[-1].end or operator.end > outer[-1].end):
            outer.pop()
        if outer:
            operator.parent = outer[-1]
            outer[-1].host_ns -= operator.end - operator.start
        outer.append(operator)
    return operators
