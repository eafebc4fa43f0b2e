"""Keeps the threads that share a model out of each other's compilations and captures.

While it compiles, torch sets flags for the whole process, and it ends by rewinding the random generators.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

QUIET_SECONDS = 2.0  # after its last call, a thread is taken to have left the model alone
GATHER_SECONDS = 0.25  # for busy threads to end their call, draw their numbers, and wait at the next

exclusive = threading.RLock()
_last_call: WeakKeyDictionary[threading.Thread, float] = WeakKeyDictionary()


def enter() -> None:
    """At the start of each call. It waits for any compilation."""
    with exclusive:
        _last_call[threading.current_thread()] = time.monotonic()


def others_are_busy() -> bool:
    """For the holder of `exclusive`."""
    since, own = time.monotonic() - QUIET_SECONDS, threading.current_thread()
    return any(
        last > since and thread is not own and thread.is_alive() for thread, last in _last_call.items()
    )


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with exclusive:
        if others_are_busy():
            time.sleep(GATHER_SECONDS)
        yield
