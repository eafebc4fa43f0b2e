"""Lays out chosen files of a source folder, such as the project, so that the sandbox sees no others.

A mount for each file would be too slow, so the chosen files are copied to a folder that is mounted in place
of the original. That also keeps out the files that are written later.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

MAX_COPIES = 2000  # further files get hard links, which are quicker but touch the original's ctime
MAX_MOUNTS = 400  # bubblewrap's time grows with their square
LARGE_BYTES = 256 << 10  # a larger file is mounted
Tree: TypeAlias = dict[str, "Tree | None"]  # None stands for a file or a link


class Mount(NamedTuple):
    """One step in building the sandbox's file system.

    A "copy" is a folder of copied files, and is read-only, as an "empty" one is. A "temporary" one is
    writable.
    """

    kind: Literal["read", "copy", "write", "device", "link", "empty", "temporary", "proc", "terminals"]
    path: str
    source: str = ""

    @classmethod
    def mask(cls, path: str) -> "Mount":
        return cls("empty", path) if os.path.isdir(path) else cls("read", path, os.devnull)


def tree_of(paths: Iterable[str]) -> Tree:
    """Absolute paths as nested folders."""
    root: Tree = {}
    folders = {"": root}

    def folder(path: str) -> Tree:
        if path not in folders:
            parent, _, name = path.rpartition("/")
            folders[path] = folder(parent)[name] = {}
        return folders[path]

    for path in paths:
        parent, _, name = path.rpartition("/")
        folder(parent).setdefault(name, None)
    return root


class Layout:
    """`files` are the ones to show. `mounted` are paths with a mount of their own, which are left alone."""

    def __init__(self, files: Tree, mounted: Collection[str], stage: Path) -> None:
        self.mounts: list[Mount] = []
        self.copied: set[str] = set()  # by their original paths, folders included
        self._files, self._mounted, self._stage = files, mounted, str(stage)

    def add(self, root: Path) -> None:
        tree = self._files
        for part in root.parts[1:]:
            tree = tree.get(part) or {}
        self.mounts.append(Mount("copy", str(root), self._stage + str(root)))
        self._copy(str(root), tree)

    def _copy(self, folder: str, tree: Tree) -> None:
        os.makedirs(self._stage + folder, exist_ok=True)
        self.copied.add(folder)
        with os.scandir(folder) as entries:
            chosen = [entry for entry in entries if entry.name in tree and entry.path not in self._mounted]
        for entry in chosen:
            if not entry.is_dir(follow_symlinks=False):
                self._copy_file(entry)
            elif (inner := tree[entry.name]) is not None:
                self._copy(entry.path, inner)

    def _copy_file(self, entry: os.DirEntry[str]) -> None:
        is_large, target = False, self._stage + entry.path
        if not entry.is_symlink():
            if not entry.is_file() or not os.access(entry.path, os.R_OK):
                return
            is_large = entry.stat().st_size > LARGE_BYTES or entry.name.endswith(".so")  # /tmp may be noexec
        if is_large and len(self.mounts) < MAX_MOUNTS:
            self.mounts.append(Mount("read", entry.path, entry.path))
            return
        self.copied.add(entry.path)
        if is_large or len(self.copied) > MAX_COPIES:
            with contextlib.suppress(OSError):  # it is on another file system
                os.link(entry.path, target, follow_symlinks=False)
                return
        shutil.copy2(entry.path, target, follow_symlinks=False)
