"""The one timer of a whole step."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from autokernel_ci.project.devices import synchronize

Result = TypeVar("Result")


class Stopwatch:
    """Wall time, less what this thread spent queueing for a core that another program held.

    Unlike CPU time, it counts a sleep or a wait for a file. Where the kernel keeps no such count, it is
    plain wall time.
    """

    def __init__(self) -> None:
        try:
            self._statistics: int | None = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        except OSError:
            self._statistics = None

    def __del__(self) -> None:
        if self._statistics is not None:
            os.close(self._statistics)

    def microseconds(self) -> float:
        while True:
            queued, now = self._queued(), time.perf_counter_ns()
            if self._queued() == queued:  # else the core was lost between the two readings
                return (now - queued) / 1e3

    def _queued(self) -> int:
        return 0 if self._statistics is None else int(os.pread(self._statistics, 100, 0).split()[1])


def time_step(step: Callable[[], Result], device: torch.device) -> tuple[float, Result]:
    """Microseconds from an idle device to an idle device. The result is freed off the clock."""
    if device.type == "cuda":
        synchronize(device)
        start = time.perf_counter()
        result = step()
        synchronize(device)
        return 1e6 * (time.perf_counter() - start), result
    stopwatch, began = Stopwatch(), time.perf_counter()
    start, worked = stopwatch.microseconds(), time.process_time()
    result = step()
    # The step's own threads may be what it queued behind, so their work is a floor. It is counted in
    # ticks, and so can exceed the time that has passed.
    floor = min((time.process_time() - worked) / torch.get_num_threads(), time.perf_counter() - began)
    return max(stopwatch.microseconds() - start, 1e6 * floor), result
