"""The folder that a program works in. Anything may be in it, so no link is followed and no read waits."""

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from autokernel_ci.judge.candidate import MAX_BYTES
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.runtime.store import SOURCE_FILES
from autokernel_ci.search.agents import command_client
from autokernel_ci.search.agents.command_client import ANSWER, REQUEST
from autokernel_ci.search.agents.workbench import Files

_CLIENT = Path(command_client.__file__).read_text()


class Unreadable(Exception):
    """Why a file of the folder cannot be taken."""


class WorkFolder:
    """It lies outside the repository, where no worker sees it: a kernel cannot lean on a file beside it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="autokernel-agent-"))
        self._handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._handle, fcntl.LOCK_EX)
        # Unlike a #! line, the shell takes an interpreter whose path is long or has spaces.
        launcher = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$(dirname "$0")/.bench.py" "$@"\n'
        self.write({".bench.py": _CLIENT.encode()})
        self.write({"bench": launcher.encode()}, 0o755)

    def close(self, keep: bool) -> None:
        os.close(self._handle)
        if not keep:
            shutil.rmtree(self.path, ignore_errors=True)

    def write(self, files: Mapping[str, bytes], mode: int = 0o644) -> None:
        """A program that has wrecked its folder goes without."""
        for name, content in files.items():
            draft, flags = f".draft-{uuid.uuid4().hex}", os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with contextlib.suppress(OSError):
                with open(os.open(draft, flags, mode, dir_fd=self._handle), "wb") as file:
                    file.write(content)
                os.replace(draft, name, src_dir_fd=self._handle, dst_dir_fd=self._handle)

    def kernel(self) -> dict[str, bytes]:
        files = {name: content for name in SOURCE_FILES if (content := self._read(name)) is not None}
        if KERNEL_FILE not in files or len(files) > 2:
            raise Unreadable("a kernel is kernel.py, with at most one of kernel.cu and kernel.cpp beside it")
        return files

    def set_kernel(self, files: Files) -> None:
        for name in SOURCE_FILES:
            self._remove(name)
        self.write(files)

    def next_request(self) -> tuple[str, list[str]] | None:
        """The name to answer under, and the arguments of the oldest call of `./bench`."""
        with contextlib.suppress(OSError, Unreadable, ValueError, RecursionError):
            for name in sorted(name for name in os.listdir(self._handle) if name.startswith(REQUEST)):
                try:
                    words = json.loads(self._read(name) or b"")
                finally:
                    self._remove(name)
                if isinstance(words, list):
                    return name.removeprefix(REQUEST), list(map(str, words))
        return None

    def answer(self, name: str, text: str, status: int = 0) -> None:
        self.write({ANSWER + name: json.dumps([status, text]).encode()})

    def _read(self, name: str) -> bytes | None:
        try:
            if not stat.S_ISREG(os.lstat(name, dir_fd=self._handle).st_mode):
                raise Unreadable(f"{name} is not a regular file")
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=self._handle), "rb") as file:
                content = file.read(MAX_BYTES + 1) or b""
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Unreadable(f"{name} cannot be read: {error.strerror}") from None
        if len(content) > MAX_BYTES:
            raise Unreadable(f"{name} is larger than {MAX_BYTES >> 20} MiB")
        return content

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(os.lstat(name, dir_fd=self._handle).st_mode):
                shutil.rmtree(name, dir_fd=self._handle)
            else:
                os.unlink(name, dir_fd=self._handle)
