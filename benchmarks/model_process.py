"""Holds a contender in a process of its own, so that no patch, compiler state or crash reaches another."""

import gc
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from autokernel_ci.runtime.errors import describe
from benchmarks.model_contender import Contender
from benchmarks.model_patches import Absent

ABSENT = "-"


class Failed(Exception):
    """The process has ended. `cell` stands in the table in place of a time."""

    def __init__(self, cell: str, reason: str) -> None:
        super().__init__(cell, " ".join(reason.split()))
        self.cell, self.reason = self.args


class Process:
    def __init__(self, seconds: float, *arguments: Any) -> None:
        """`seconds` is the limit for each call. The `arguments` are those of `Contender`."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])  # which must not touch CUDA
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *arguments))
        self._process.start()
        theirs.close()
        self._seconds = seconds

    def send(self, method: str, *args: Any) -> None:
        self._method, self._deadline = method, time.monotonic() + self._seconds
        try:
            self._pipe.send((method, args))
        except OSError:  # it has ended, and `receive` says why
            return

    def receive(self) -> Any:
        try:
            if self._pipe.poll(max(self._deadline - time.monotonic(), 0)):
                reply = self._pipe.recv()
            else:
                reply = Failed("timed out", f"`{self._method}` took over {self._seconds:g} s")
        except (EOFError, OSError):
            reply = Failed("failed", f"its process died in `{self._method}`")
        if isinstance(reply, Failed):
            self.close()
            raise reply
        return reply

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, *arguments: Any) -> None:
    os.dup2(2, 1)  # the table has stdout to itself
    gc.freeze()  # or each collection would copy the pages of torch's objects
    try:
        contender = Contender(*arguments)
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(contender, method)(*args))
    except Absent as error:
        pipe.send(Failed(ABSENT, str(error)))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failed("failed", describe(error, 300)))
