"""The factories of `jobs` and `workloads` at other sizes, under names that a config entry can give.

`benchmarks.resized:chat_tiny` and `benchmarks.resized:gpt2_6x896` are two of them. The size is in the name
because a night's workers get neither arguments nor the caller's environment variables.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from benchmarks import jobs, workloads

_SOURCES = ("benchmarks.jobs", "benchmarks/workloads.py")


def resized(factory: str | None, tiny: bool, shape: workloads.Shape | None = None) -> str | None:
    """What a config entry gives in place of `factory`. Raises ValueError if it has no such size."""
    if not (tiny or shape):
        return factory
    source, _, name = (factory or "").rpartition(":")
    name += "_tiny" * tiny + (f"_{shape[0]}x{shape[1]}" if shape else "")
    if source not in _SOURCES or _find(name) is None:
        raise ValueError("it has one batch and length only" if shape else "it has no tiny size")
    return f"{__name__}:{name}"


def _find(name: str) -> Callable[..., Any] | None:
    parts = re.fullmatch(r"([a-z]\w*?)(_tiny)?(?:_(\d+)x(\d+))?", name)
    factory = parts and (getattr(jobs, parts[1], None) or getattr(workloads, parts[1], None))
    if parts is None or not inspect.isfunction(factory):
        return None
    sizes: dict[str, Any] = {"tiny": True} if parts[2] else {}
    if parts[3]:
        sizes["shape"] = int(parts[3]), int(parts[4])
    takes_them = sizes.keys() <= inspect.signature(factory).parameters.keys()
    return functools.partial(factory, **sizes) if takes_them else None


def __getattr__(name: str) -> Callable[..., Any]:
    if (factory := _find(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return factory
