"""Gives the device to one thread at a time.

A thread runs only while it holds the device, so the threads of a night need no other lock. It lets go while
its worker compiles, or while it waits for something else. That is how compilers run on the host's other cores
while the card times one thing at a time.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

Result = TypeVar("Result")
URGENT, LATER = 0.0, 1.0  # priorities, of which the lowest goes first


@dataclass(order=True)
class _Ticket:
    priority: float
    number: int
    is_ready: Callable[[], bool] = field(compare=False)
    thread: threading.Thread = field(compare=False)


class DeviceQueue:
    """The thread that makes it holds the device. To a thread that it did not start, it does nothing."""

    def __init__(self, enter_thread: Callable[[], object] = lambda: None) -> None:
        self._enter_thread = enter_thread
        self._changed = threading.Condition()
        self._holder: threading.Thread | None = threading.current_thread()
        self._waiting: list[_Ticket] = []
        self._numbers = itertools.count()
        self._own = threading.local()
        self._tasks: list[Future[Any]] = []  # those under way

    def start(self, task: Callable[[], Result], priority: float = URGENT) -> "Future[Result]":
        """Runs the task in a thread of its own, whenever it has the device."""
        future: Future[Result] = Future()

        def run() -> None:
            self._own.priority = priority
            self._await_turn()
            try:
                self._enter_thread()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
            finally:
                self._tasks.remove(future)
                self._hand_over()

        thread = threading.Thread(target=run, daemon=True)
        self._join_queue(thread, priority, lambda: True)
        self._tasks.append(future)
        thread.start()
        return future

    def results(self, futures: Iterable["Future[Result]"]) -> list[Result]:
        """Waits for all of them, even if one raises."""
        futures = list(futures)
        self.wait_until(lambda: all(future.done() for future in futures))
        return [future.result() for future in futures]

    def wait_for_tasks(self) -> None:
        """For the thread that made the queue, which a signal may have left without the device."""
        if self._holder is threading.current_thread():
            self._hand_over()
        self._join_queue(threading.current_thread(), URGENT, lambda: not self._tasks)
        self._await_turn()

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """The condition may depend only on what threads change while they hold the device."""
        if not is_ready():
            with self.released(is_ready):
                pass

    @contextmanager
    def released(self, is_ready: Callable[[], bool] = lambda: True) -> Iterator[None]:
        if self._holder is not threading.current_thread():
            yield
            return
        self._hand_over()
        try:
            yield
        finally:
            self._join_queue(threading.current_thread(), getattr(self._own, "priority", URGENT), is_ready)
            self._await_turn()

    def _join_queue(self, thread: threading.Thread, priority: float, is_ready: Callable[[], bool]) -> None:
        with self._changed:
            self._waiting.append(_Ticket(priority, next(self._numbers), is_ready, thread))
            if self._holder is None:
                self._hand_over()

    def _await_turn(self) -> None:
        own = threading.current_thread()
        with self._changed:
            try:
                self._changed.wait_for(lambda: self._holder is own)
            except KeyboardInterrupt:  # it unwinds without the device, and the others carry on
                self._waiting = [ticket for ticket in self._waiting if ticket.thread is not own]
                if self._holder is own:
                    self._hand_over()
                raise

    def _hand_over(self) -> None:
        with self._changed:
            ticket = next((ticket for ticket in sorted(self._waiting) if ticket.is_ready()), None)
            if ticket:
                self._waiting.remove(ticket)
            self._holder = ticket.thread if ticket else None
            self._changed.notify_all()
