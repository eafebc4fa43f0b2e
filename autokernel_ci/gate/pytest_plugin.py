"""Timing of GPU work for pytest-benchmark. Every pytest run loads this, so it never imports torch."""

import sys
import time
from collections.abc import Callable
from typing import Any

import pytest

WARM_UP_SECONDS = 0.25


def _wait_for_gpu() -> bool:
    """Waits for every stream of the current device. False if no GPU is in use."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    torch.cuda.synchronize()
    return True


def timer() -> float:
    """A clock for `--benchmark-timer` that counts queued GPU work."""
    _wait_for_gpu()
    return time.perf_counter()


@pytest.fixture
def gpu_benchmark(benchmark: Any) -> Callable[..., Any]:
    """Like `benchmark`, but compiles and settles the clocks first, and times each call to its end."""

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def finished() -> Any:
            result = function(*args, **kwargs)
            _wait_for_gpu()
            return result

        if not benchmark.disabled:
            finished()
            end = time.monotonic() + WARM_UP_SECONDS
            while _wait_for_gpu() and time.monotonic() < end:
                finished()
        return benchmark(finished)

    return run
