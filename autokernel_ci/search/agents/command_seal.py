"""Notices when a program has changed a file that a verdict rests on.

A program in a sandbox cannot. This catches a short cut by a person, or by a program on a machine that has no
sandbox, where it is no security boundary.
"""

import contextlib
import hashlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autokernel_ci.project.accesses import module_files
from autokernel_ci.project.config import Project
from autokernel_ci.project.library import LIBRARY

_PACKAGE = Path(__file__).parents[2]
_MAX_HASHED_BYTES = 1 << 22
Marks = dict[str, object]


def files_under(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (os.path.join(parent, name) for name in (*names, *links))


def stamps(paths: Iterable[str]) -> Marks:
    """Any write moves a file's change time, and nothing can set that back."""
    marks: Marks = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found = os.lstat(path)
            marks[path] = (found.st_mode, found.st_ino, found.st_size, found.st_ctime_ns)
    return marks


class FileSeal:
    """Covers the code that a new worker would import, and the `folders` that the harness writes."""

    def __init__(self, project: Project, folders: Sequence[Path]) -> None:
        self._project, self._folders = project, folders
        self._loaded = module_files()
        self._names = {name.partition(".")[0] for name in sys.modules} | {"sitecustomize", "usercustomize"}
        self._code = self._mark_code()
        self.renew()

    def renew(self) -> None:
        """After the harness has written to its folders."""
        self._data = self._mark_data()

    def changed(self) -> list[str]:
        before, now = self._code | self._data, self._mark_code() | self._mark_data()
        return sorted(path for path in before.keys() | now.keys() if before.get(path) != now.get(path))

    def _mark_data(self) -> Marks:
        return stamps(path for folder in self._folders for path in files_under(folder))

    def _mark_code(self) -> Marks:
        project = self._project
        folders = (_PACKAGE, LIBRARY / "reference", project.root / "kernels")
        ours = {str(project.folder / "pyproject.toml"), *(p for f in folders for p in files_under(f))}
        marks: Marks = dict.fromkeys(self._importable(), "importable")
        for path in ours | self._loaded:
            is_users = path.startswith(f"{project.folder}{os.sep}") and "-packages" not in path
            with contextlib.suppress(OSError):
                found = os.stat(path)
                marks[path] = (found.st_size, found.st_mtime_ns)  # enough for thousands of library files
                small = stat.S_ISREG(found.st_mode) and found.st_size <= _MAX_HASHED_BYTES
                if small and (path in ours or is_users):
                    marks[path] = hashlib.sha256(Path(path).read_bytes()).digest()
        return marks

    def _importable(self) -> Iterator[str]:
        """A new file on the search path could take the place of a module."""
        for entry in map(os.path.abspath, sys.path):
            with contextlib.suppress(OSError):
                for name in os.listdir(entry):
                    stem, suffix = os.path.splitext(name)
                    path = os.path.join(entry, name if suffix else f"{name}/__init__.py")
                    is_code = suffix == ".pth" or (suffix in ("", ".py") and stem in self._names)
                    if is_code and os.path.exists(path):
                        yield path
