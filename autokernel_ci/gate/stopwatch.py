"""A measuring process's clock for work on the CPU."""

import os
import time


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

    def microseconds(self) -> float:
        while True:
            queued, now = self._queued(), time.perf_counter_ns()
            if self._queued() == queued:  # else the core was lost between the two readings
                return (now - queued) / 1e3

    def _queued(self) -> int:
        return 0 if self._statistics is None else int(os.pread(self._statistics, 100, 0).split()[1])
