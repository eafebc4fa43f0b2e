"""The judge's side of its workers: starts them in the sandbox, calls them, and kills them."""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.project.accesses import IN_WORKER
from autokernel_ci.project.records import Correctness
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox import wire
from autokernel_ci.sandbox.advice import HiddenFiles
from autokernel_ci.sandbox.environment import download_folders
from autokernel_ci.sandbox.process import Sandbox
from autokernel_ci.sandbox.redaction import redact

START_SECONDS = 600  # for the user's own imports and model, before any candidate runs
COMPILER_MODULES = ["torch._inductor.compile_fx", "torch._inductor.lowering"]  # seconds for each worker


class Rejected(Exception):
    """The end of a candidate, with the reason."""

    def __init__(self, correctness: Correctness, reason: str, kind: str = "") -> None:
        super().__init__(redact(reason))
        self.correctness: Correctness = correctness
        self.kind = kind  # the class of the exception in the worker, if there was one


class NoWorker(CannotRun):
    """No worker could start, which no candidate is to blame for."""


class OutOfTime(Exception):
    """The time box closed. This says nothing about the candidate."""


class Worker:
    def __init__(self, server: "Server", channel: socket.socket, deadline: float) -> None:
        self.server, self._channel, self._deadline = server, channel, deadline

    def call(self, name: str, *args: Any, seconds: float | None = None) -> Any:
        seconds = seconds or self.server.patience
        limit = time.monotonic() + seconds
        try:
            self._channel.settimeout(seconds)
            wire.send_request(self._channel, (name, args))
            reply = wire.receive_reply(self._channel, min(limit, self._deadline))
            if "misconduct" in reply:
                raise Rejected("FAIL", str(reply["misconduct"]))
            if "raised" in reply:
                raise Rejected("CRASH", self.server.hidden.explain(str(reply["raised"])), str(reply["kind"]))
            return reply["result"]
        except TimeoutError:
            if self._deadline < limit:
                raise OutOfTime from None
            raise Rejected("TIMEOUT", f"it gave no answer within {seconds:g} s") from None
        except (EOFError, OSError):
            raise Rejected("CRASH", self.server.cause_of_death()) from None
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise Rejected("CRASH", f"the worker sent something that is no reply ({error})") from None


class Server:
    """One sandbox with compile caches of its own. It starts at once, so that imports run ahead."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        read_only: Sequence[Path],
        preload: Sequence[str] = (),
        patience: float = 60,
        launcher: Sequence[str] = (),
        env: Mapping[str, str] = {},
    ) -> None:
        self.patience = patience
        self._folder, self._device, self._launcher, self._env = folder, device, launcher, env
        self._read_only = [path for path in (folder, *read_only, *download_folders()) if path.exists()]
        self._preload = ["triton", "triton.language", "torch._dynamo", "tvm_ffi", *preload]
        self._scratch = Path(tempfile.mkdtemp(prefix="box-", dir=folder))
        self._busy, self._output = False, ""
        self._checked: set[Path] = set()
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        setup = json.dumps({"path": [os.path.abspath(entry) for entry in sys.path], "preload": self._preload})
        argv = [sys.executable, "-P", "-m", "autokernel_ci.sandbox.fork_server", str(theirs.fileno()), setup]
        in_project = any(Path.cwd().is_relative_to(path) for path in self._read_only)
        cwd = Path.cwd() if in_project else self._scratch
        with theirs:
            self._box = Sandbox(
                [*self._launcher, *argv],
                cwd=cwd,
                scratch=self._scratch,
                read_only=self._read_only,
                env=worker_environment(self._device) | dict(self._env),
                pass_fds=[theirs.fileno()],
            )
        self.hidden = HiddenFiles(self._box.files, Path.cwd())
        self.hidden.warn()

    @contextmanager
    def worker(self, kind: str, *args: Any, deadline: float) -> Iterator[Worker]:
        """A fresh process that no candidate has touched, killed on the way out."""
        self._check_staged({arg for arg in args if isinstance(arg, Path)})
        try:
            yield self._fork(kind, args, deadline)
        except (OutOfTime, KeyboardInterrupt):
            self._box.kill()
            raise
        finally:
            self._end_worker()

    def _check_staged(self, files: set[Path]) -> None:
        """A site's module is copied to the worker with its attributes, and a candidate can read those."""
        for file in files - self._checked:
            if held := self.hidden.held_in(file):
                raise NoWorker(
                    "the module holds text from a hidden file, which a candidate could read. "
                    f"Keep secrets out of the module's attributes. {self.hidden.advice(held)}"
                )
        self._checked |= files

    def _fork(self, kind: str, args: tuple[Any, ...], deadline: float) -> Worker:
        if time.monotonic() >= deadline:
            raise OutOfTime
        if self._box.returncode is not None:
            self._control.close()
            self._start()
        self._box.output()
        self._output = ""
        self._channel, theirs = socket.socketpair()
        self._busy = True
        with theirs, contextlib.suppress(OSError):  # if the server is gone, the first call says why
            socket.send_fds(self._control, [b"f"], [theirs.fileno()])
        worker = Worker(self, self._channel, deadline)
        try:
            worker.call(kind, *args, seconds=START_SECONDS)
        except Rejected as error:
            if not self._preload:
                raise NoWorker(
                    f"the worker could not start: {self.hidden.explain_workload(str(error))}"
                ) from None
            self._end_worker()  # an import may have started CUDA, which no forked process can then use
            self._box.kill()
            self._preload = []
            return self._fork(kind, args, deadline)
        return worker

    def _end_worker(self) -> int | None:
        if not self._busy:
            return None
        self._busy = False
        try:
            self._control.settimeout(5)
            self._control.sendall(b"e")
            return int(self._control.recv(4))
        except (OSError, ValueError):
            self._box.kill()
            return None
        finally:
            self._channel.close()

    def cause_of_death(self) -> str:
        how = how_it_ended(self._end_worker())
        lines = [line for line in self.output().splitlines() if not line.startswith("frame #")]
        last_words = "\n".join(lines)[-600:].strip()
        return self._box.violation() or f"the worker {how}" + (f": {last_words}" if last_words else "")

    def output(self) -> str:
        """The end of what the latest worker has printed."""
        self._output += self._box.output()
        return redact(self._output)

    def close(self) -> None:
        self._box.kill()
        self._control.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def worker_environment(device: torch.device) -> dict[str, str]:
    """For a server that forks its workers."""
    search = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        IN_WORKER: "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for a GPU must not start CUDA before the fork
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPATH": os.pathsep.join(search),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_INTERPRET": "1" if device.type == "cpu" else "0",
        # glibc tunes these from a process's past. One side could then pay for page faults that the other is
        # spared, which has made a CPU's 1.03× read as 1.15×.
        "MALLOC_MMAP_THRESHOLD_": os.environ.get("MALLOC_MMAP_THRESHOLD_", str(32 << 20)),
        "MALLOC_TRIM_THRESHOLD_": os.environ.get("MALLOC_TRIM_THRESHOLD_", str(1 << 30)),
    }


def how_it_ended(status: int | None) -> str:
    if status is None:
        return "died"
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
