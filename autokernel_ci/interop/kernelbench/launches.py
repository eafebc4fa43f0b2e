"""Sees whether a call launches a kernel that is not PyTorch's."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from autokernel_ci.project.accesses import native_libraries

_LAUNCHERS = {
    ("triton.runtime.jit", "JITFunction.run"),
    ("triton.runtime.interpreter", "GridExecutor.__call__"),
    ("autokernel_ci.runtime.native_library", "_call"),
}


def launches_own_kernel(call: Callable[[], object]) -> bool:
    """A kernel that is built and never called does not count."""
    built, seen = _built_libraries(), False

    def watch(frame: FrameType, event: str, function: Any) -> None:
        nonlocal seen
        where = frame.f_globals.get("__name__"), frame.f_code.co_qualname
        if event == "c_call":
            seen |= getattr(function, "__module__", None) in built
        elif event == "call" and where[0] == "torch._ops" and where[1].endswith(".__call__"):
            seen |= bool(built) and not str(frame.f_locals.get("self")).startswith(("aten.", "prim"))
        elif event == "call":
            seen |= where in _LAUNCHERS

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen


def _built_libraries() -> set[str]:
    """The loaded libraries that lie in the sandbox's writable folder, less what `torch.compile` built."""
    paths = [Path(library) for library in native_libraries() if library.endswith(".so")]
    scratch = Path.home().resolve().parent
    inside = [path.relative_to(scratch) for path in paths if path.is_relative_to(scratch)]
    return {path.stem for path in inside if {"inductor", "triton"}.isdisjoint(path.parts[:-1])}
