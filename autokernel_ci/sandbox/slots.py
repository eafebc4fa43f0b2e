"""Decides how many workers may be at work at once, and which comes next."""

import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from autokernel_ci.sandbox.device_queue import DeviceQueue
from autokernel_ci.sandbox.workers import Worker

MOST_USES = 24  # of one worker, since each leaves compiled code behind
MOST_OF_MEMORY = 0.75  # that work which could wait may take
ROOMY = 6  # slots; with fewer, none is given to work that could wait


@dataclass(eq=False)
class _Idle:
    key: Hashable
    worker: Worker
    nbytes: float
    uses: int = 0


class Slots:
    """A slot is a core, and some of the device's memory. Only the holder of the device may call this."""

    def __init__(self, queue: DeviceQueue, count: int = 1, nbytes: float = math.inf) -> None:
        self.queue, self.count, self._limit = queue, count, nbytes
        self._taken: dict[int, float] = {}  # the bytes of each, by thread
        self._waiting: list[tuple[float, int]] = []
        self._numbers = itertools.count()
        self._idle: list[_Idle] = []  # the longest unused first

    @contextmanager
    def take(self, nbytes: float, priority: float) -> Iterator[None]:
        """Waits until there is room, and nobody with a lower `priority` waits. The first always fits."""
        self._waiting.append(ticket := (priority, next(self._numbers)))
        try:
            self.queue.wait_until(lambda: ticket == min(self._waiting) and self._has_room(nbytes))
        finally:
            self._waiting.remove(ticket)
        self._taken[threading.get_ident()] = nbytes
        try:
            yield
        finally:
            del self._taken[threading.get_ident()]

    @property
    def is_shared(self) -> bool:
        """Inside a slot: whether other workers hold some of the device's memory, or may have."""
        return self.count > 1 and self._taken.get(threading.get_ident(), math.inf) < math.inf

    @contextmanager
    def whole_device(self) -> Iterator[None]:
        """Inside a slot: waits until it is the only one, and ends the idle workers."""
        own = self._taken.pop(threading.get_ident())
        try:
            with self.take(math.inf, -math.inf):
                self._end(list(self._idle))
                yield
        finally:
            self._taken[threading.get_ident()] = own

    def could_hold(self, nbytes: float) -> bool:
        """Whether so much would leave room for a screening beside it."""
        return nbytes <= MOST_OF_MEMORY * self._limit

    def set_aside(self, nbytes: float) -> bool:
        """Gives up one slot for good, for work that runs ahead. False if there is none to spare."""
        if self.count < ROOMY or not self.could_hold(nbytes):
            return False
        self.count, self._limit = self.count - 1, self._limit - nbytes
        return True

    @contextmanager
    def reused_worker(self, key: Hashable, nbytes: float, start: Callable[[], Worker]) -> Iterator[Worker]:
        """Inside a slot: a worker that has served `key` before, or a new one. An exception ends it."""
        self._end([idle for idle in self._idle if not idle.worker.is_waiting])
        idle = next((idle for idle in reversed(self._idle) if idle.key == key), None)
        if idle:
            self._idle.remove(idle)
        else:
            self.make_room()
            idle = _Idle(key, start(), nbytes)
        try:
            yield idle.worker
        except BaseException:
            idle.worker.end()
            raise
        idle.uses += 1
        self._idle.append(idle)
        if idle.uses == MOST_USES:
            self._end([idle])

    def make_room(self) -> None:
        """Inside a slot, before a new worker starts: ends the idle ones that are in its way."""
        while self._idle and (
            len(self._idle) > 2 * self.count
            or sum(self._taken.values()) + sum(idle.nbytes for idle in self._idle) > self._limit
        ):
            self._end(self._idle[:1])

    def end_idle(self, key: Hashable) -> None:
        self._end([idle for idle in self._idle if idle.key == key])

    def _end(self, workers: list[_Idle]) -> None:
        for idle in workers:
            self._idle.remove(idle)
            idle.worker.end()

    def _has_room(self, nbytes: float) -> bool:
        if math.inf in (nbytes, *self._taken.values()):
            return not self._taken
        return not self._taken or (
            len(self._taken) < self.count and sum(self._taken.values()) + nbytes <= self._limit
        )
