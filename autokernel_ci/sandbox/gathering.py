"""Work that cannot be paused keeps the device, though it is mostly on the host. So it is done in batches."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from autokernel_ci.sandbox.device_queue import DeviceQueue

Result = TypeVar("Result")
POLL_SECONDS = 0.1


class Gathering:
    """A batch runs side by side, and beside nothing else. Only the holder of the device may call this."""

    def __init__(self, queue: DeviceQueue) -> None:
        self._queue, self._expected = queue, 0
        self._arrived: list[tuple[Callable[[], Any], Future[Any]]] = []

    @contextmanager
    def expected(self) -> Iterator[None]:
        """Says that this thread may soon call `run`."""
        self._expected += 1
        try:
            yield
        finally:
            self._expected -= 1

    def run(self, work: Callable[[], Result], start_by: float) -> Result:
        """Inside `expected`. It waits for the others that are, until `start_by` at most."""
        own: Future[Result] = Future()
        self._arrived.append((work, own))
        while not own.done() and len(self._arrived) < self._expected and time.monotonic() < start_by:
            with self._queue.released():
                time.sleep(POLL_SECONDS)
        if not own.done():
            batch, self._arrived = self._arrived, []
            for each in batch:
                threading.Thread(target=_settle, args=each, daemon=True).start()
            wait([future for _, future in batch])
        return own.result()


def _settle(work: Callable[[], Result], future: "Future[Result]") -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
