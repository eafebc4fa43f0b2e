"""Which files a workload uses outside the sandbox. The sandbox shows its code, and errors name its data."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

IN_WORKER = "AUTOKERNEL_WORKER"  # set where steps are timed, since an audit hook can never be removed

_executed: set[str] = set()
_opened: set[str] = set()
_recordings: list[None] = []


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Notes the files that Python code runs and opens meanwhile."""
    if IN_WORKER not in os.environ:
        _install_hook()
    _recordings.append(None)
    try:
        yield
    finally:
        _recordings.pop()


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _recordings:
        return
    with contextlib.suppress(OSError):  # the working directory is gone
        if event == "exec" and hasattr(args[0], "co_filename"):
            _executed.add(os.path.abspath(args[0].co_filename))
        elif event == "open" and isinstance(args[0], (str, bytes, os.PathLike)) and not args[2] & os.O_WRONLY:
            _opened.add(os.path.abspath(os.fsdecode(args[0])))


def files_by_module() -> dict[str, str]:
    """Of the imported modules. It reads `__dict__`, since asking a lazy module for its file would load it."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in [*sys.modules.items()]}
    return {name: os.path.abspath(file) for name, file in files.items() if isinstance(file, str)}


def module_files() -> set[str]:
    return set(files_by_module().values())


def native_libraries() -> set[str]:
    """The files that this process has mapped as machine code."""
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return set()
    return set(re.findall(r"^\S+ ..x. \S+ \S+ \S+ +(/.*)$", maps, re.MULTILINE))


def loaded_code() -> set[str]:
    """Modules, native libraries, and files that a workload ran by their path, as `runpy` does."""
    return module_files() | native_libraries() | _executed


def opened_data() -> list[str]:
    """The files that workloads have opened for reading, other than code and its bytecode."""
    return sorted(path for path in _opened - loaded_code() if "__pycache__" not in path)
