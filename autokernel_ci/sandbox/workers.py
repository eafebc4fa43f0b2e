"""The trusted side of a sandbox: starts its fork server, and calls and ends the workers in it."""

import math
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.project.accesses import IN_WORKER
from autokernel_ci.sandbox import wire
from autokernel_ci.sandbox.advice import HiddenFiles
from autokernel_ci.sandbox.device_queue import DeviceQueue
from autokernel_ci.sandbox.environment import download_folders
from autokernel_ci.sandbox.errors import NoWorker, OutOfTime, Rejected, is_out_of_memory
from autokernel_ci.sandbox.process import Sandbox
from autokernel_ci.sandbox.redaction import redact

START_SECONDS = 600  # for the user's own imports and model, before any candidate runs
CONTROL_SECONDS = 30  # a driver may take a while to free a killed worker's memory
COMPILER_MODULES = ["torch._inductor.compile_fx", "torch._inductor.lowering"]  # seconds for each worker


class Host:
    """What the sandboxes of one run share: the queue for the device, and the cores beside it."""

    def __init__(self, queue: DeviceQueue | None = None) -> None:
        self.queue = queue or DeviceQueue()
        self.servers: list[ForkServer] = []
        self.is_closed = False
        self._pauses: tuple[float, float | None] = (
            0.0,
            None,
        )  # the seconds of past ones; the start of this one

    def close(self) -> None:
        self.is_closed = True
        for server in self.servers:
            server.close()

    def running_time(self) -> float:
        """A clock that stands still during a pause, for the time limits of the workers that are paused."""
        past, since = self._pauses
        return (time.monotonic() if since is None else since) - past

    def pause_all_but(self, worker: "Worker") -> None:
        self._pauses = self._pauses[0], time.monotonic()
        for server in self.servers:
            server.signal(signal.SIGSTOP, worker)

    def resume_all(self, worker: "Worker") -> None:
        past, since = self._pauses
        if since is not None:
            self._pauses = past + time.monotonic() - since, None
            for server in self.servers:
                server.signal(signal.SIGCONT, worker)


class Worker:
    """A process that was forked for one purpose. Its methods are called by name."""

    def __init__(self, server: "ForkServer", channel: socket.socket, pid: int, deadline: float) -> None:
        self.server, self.pid, self.deadline = server, pid, deadline
        self.sandbox, self._channel, self._host = server.sandbox, channel, server.host
        self._is_alone = self._has_ended = False

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def call(self, name: str, *args: Any, seconds: float | None = None) -> Any:
        seconds = seconds or self.server.patience
        if self.server.is_closed:
            raise OutOfTime
        try:
            self._channel.settimeout(seconds)
            wire.send_request(self._channel, (name, args))
            reply = self._reply(time.monotonic() + seconds)
            if "misconduct" in reply:
                raise Rejected("FAIL", str(reply["misconduct"]))
            if "raised" in reply:
                raise Rejected("CRASH", self.server.explain(str(reply["raised"])), str(reply["kind"]))
            return reply["result"]
        except TimeoutError:
            if time.monotonic() >= self.deadline:
                raise OutOfTime from None
            raise Rejected("TIMEOUT", f"it gave no answer within {seconds:g} s") from None
        except (EOFError, OSError):
            if self.server.is_closed:
                raise OutOfTime from None
            raise Rejected("CRASH", self._cause_of_death()) from None
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise Rejected("CRASH", f"the worker sent something that is no reply ({error})") from None

    @property
    def is_waiting(self) -> bool:
        """For its next call. One that has died, with its sandbox or alone, has closed its channel."""
        return not (self._has_ended or _readable(self._channel, 0))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Pauses every other process of the run, so that a timing has the host to itself too."""
        self._is_alone = True
        self._host.pause_all_but(self)
        try:
            yield
        finally:
            self._is_alone = False
            self._host.resume_all(self)

    def end(self) -> int | None:
        """Kills it, with all that it started. Returns its exit status, if that can be had."""
        if self._has_ended:
            return None
        self._has_ended = True
        try:
            return self.server.end(self)
        finally:
            self._channel.close()

    def _reply(self, limit: float) -> Any:
        """While the worker says that it compiles, another thread has the device."""
        while "wants_device" in (reply := wire.receive_reply(self._channel, min(limit, self.deadline))):
            if reply["wants_device"]:
                wire.send_request(self._channel, None)
                continue
            self._host.resume_all(self)
            seconds = limit - time.monotonic()
            with self._host.queue.released():
                seconds = self._wait_for_message(seconds)
            limit = time.monotonic() + seconds
            if self._is_alone:
                self._host.pause_all_but(self)
        return reply

    def _wait_for_message(self, seconds: float) -> float:
        """Returns how many of these seconds are left."""
        end = self._host.running_time() + seconds
        while not _readable(self._channel, min(time.monotonic() + 1, self.deadline)):
            if self._host.running_time() >= end or time.monotonic() >= self.deadline:
                raise TimeoutError
        return end - self._host.running_time()

    def _cause_of_death(self) -> str:
        how = how_it_ended(self.end())
        lines = [line for line in self.server.output().splitlines() if not line.startswith("frame #")]
        last_words = "\n".join(lines)[-600:].strip()
        return self.sandbox.violation() or f"the worker {how}" + (f": {last_words}" if last_words else "")


class ForkServer:
    """One sandbox with compile caches of its own. It starts at once, so that its imports run ahead.

    Its writable folder is a temporary one in `folder`, unless it is given a `scratch` that outlives it.
    `on_start` is pickled, and runs in the server before anything is preloaded.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        read_only: Sequence[Path],
        preload: Sequence[str] = (),
        patience: float = 60,
        launcher: Sequence[str] = (),
        env: Mapping[str, str] = {},
        host: Host | None = None,
        *,
        cwd: Path | None = None,
        scratch: Path | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> None:
        self.patience, self.host, self.is_closed = patience, host or Host(), False
        if self.host.is_closed:
            raise OutOfTime
        self._launcher, self._env = launcher, worker_environment(device) | dict(env)
        self._read_only = [path for path in (folder, *read_only, *download_folders()) if path.exists()]
        self._preload, self._may_preload, self._on_start = list(preload), True, on_start
        self._owns_scratch = scratch is None
        self._scratch = scratch or Path(tempfile.mkdtemp(prefix="sandbox-", dir=folder))
        in_project = any(Path.cwd().is_relative_to(path) for path in self._read_only)
        self._cwd = cwd or (Path.cwd() if in_project else self._scratch)
        self._lock = threading.RLock()
        self._has_served = False
        self._twins: list[ForkServer] = []
        self.device, self._folder = device, folder
        self._start()
        self.host.servers.append(self)

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        self._is_ready, self._output = False, ""
        argv = [sys.executable, "-P", "-m", "autokernel_ci.sandbox.fork_server", str(theirs.fileno())]
        with theirs:
            self.sandbox = Sandbox(
                [*self._launcher, *argv],
                cwd=self._cwd,
                scratch=self._scratch,
                read_only=self._read_only,
                env=self._env,
                pass_fds=[theirs.fileno()],
            )
        search = [os.path.abspath(entry) for entry in sys.path]
        with suppress(OSError):  # if the server is gone, the first call says why
            wire.send_request(self._control, (search, self._on_start, self._preload))
        self.hidden = HiddenFiles(self.sandbox.files, Path.cwd())
        self.hidden.warn()

    def _restart(self) -> None:
        self.sandbox.kill()
        self._control.close()
        self._start()

    def preload(self, modules: Sequence[str], deadline: float) -> None:
        """Later workers are forked with these imported too, unless preloading has broken a worker before."""
        with self._lock:
            known = set(self._preload)
            if self._may_preload and (new := [name for name in modules if name not in known]):
                self._preload, self._has_served = [*self._preload, *new], False
                self._ask(("preload", new), seconds=min(START_SECONDS, deadline - time.monotonic()))

    def twin_under(self, launcher: Sequence[str], env: Mapping[str, str]) -> "ForkServer":
        """A server under a tool such as compute-sanitizer, with this one's caches. It ends with this one.

        Such a tool does not survive a pause, so the twin is never paused, and its workers keep the device.
        """
        if self.is_closed:
            raise OutOfTime
        preload = [name for name in self._preload if name not in COMPILER_MODULES]
        arguments = (self._folder, self.device, self._read_only, preload, self.patience, launcher, env)
        self._twins.append(ForkServer(*arguments, cwd=self._cwd, scratch=self._scratch))
        return self._twins[-1]

    def worker(self, kind: Callable[..., object] | str, *args: Any, deadline: float = math.inf) -> Worker:
        """A fresh process that no candidate has touched, holding `kind(*args)`. The caller must end it."""
        name = kind if isinstance(kind, str) else f"{kind.__module__}:{kind.__qualname__}"
        sandbox = self.wait_until_ready(deadline)
        try:
            with ExitStack() as cleanup:
                worker = cleanup.enter_context(self._fork(deadline))
                worker.call(name, *args, seconds=START_SECONDS)
                cleanup.pop_all()
        except Rejected as error:
            with self._lock:
                if sandbox is self.sandbox and not self.is_closed:
                    if self._has_served or not self._preload or is_out_of_memory(error):
                        cause = self.hidden.explain_workload(str(error))
                        raise NoWorker(f"the worker could not start: {cause}") from None
                    # An import may have started CUDA, which no forked process can then use.
                    self._preload, self._may_preload = [], False
                    self._restart()
            return self.worker(kind, *args, deadline=deadline)
        self._has_served = True
        return worker

    def wait_until_ready(self, deadline: float) -> Sandbox:
        """Starts it again if it has died, and waits for its imports."""
        if self.is_closed or time.monotonic() >= deadline:
            raise OutOfTime
        with self._lock:
            if self.sandbox.returncode is not None:
                self._restart()
            sandbox, control = self.sandbox, self._control
        if not self._is_ready:
            end = min(deadline, time.monotonic() + START_SECONDS)
            with self.host.queue.released(), suppress(ValueError):  # another thread may close the socket
                while not (self._is_ready or self.is_closed or time.monotonic() >= end):
                    if _readable(control, min(time.monotonic() + 0.1, end)):
                        break
        return sandbox if sandbox is self.sandbox and not self.is_closed else self.wait_until_ready(deadline)

    def _fork(self, deadline: float) -> Worker:
        if time.monotonic() >= deadline:
            raise OutOfTime
        if self._is_ready:  # until then, what it has printed may be why it died
            self.sandbox.output()
            self._output = ""
        channel, theirs = socket.socketpair()
        with theirs:  # if the server is gone, the first call says why
            return Worker(self, channel, self._ask(("fork",), [theirs.fileno()]) or 0, deadline)

    def _ask(
        self, request: tuple[Any, ...], descriptors: Sequence[int] = (), seconds: float = CONTROL_SECONDS
    ) -> int | None:
        with self._lock:
            try:
                if not self._is_ready:
                    self._is_ready = bool(wire.receive_reply(self._control, time.monotonic() + seconds))
                socket.send_fds(self._control, [b"r"], descriptors)
                wire.send_request(self._control, request)
                answer = wire.receive_reply(self._control, time.monotonic() + seconds)
                return None if answer is None else int(answer)
            except (OSError, EOFError, ValueError, TypeError):
                self.sandbox.kill()
                return None

    def end(self, worker: Worker) -> int | None:
        is_alive = worker.sandbox is self.sandbox and worker.pid and not self.is_closed
        return self._ask(("end", worker.pid)) if is_alive else None

    def signal(self, number: signal.Signals, spared: Worker) -> None:
        """To each process in the sandbox. The spared worker and its own server go on."""
        if spared.sandbox is not self.sandbox:
            self.sandbox.signal(number)
        elif not self.is_closed:
            self._ask(("signal", number, spared.pid))

    def explain(self, error: str) -> str:
        """An exception from a worker, with advice if it mentions a file that the sandbox hides."""
        return self.hidden.explain(error)

    def output(self) -> str:
        """The end of what has been printed since the latest worker started."""
        self._output += self.sandbox.output()
        return redact(self._output)

    def close(self) -> None:
        """A call that another thread has under way raises OutOfTime."""
        self.is_closed = True
        for twin in self._twins:
            twin.close()
        self.sandbox.kill()
        self.host.servers = [server for server in self.host.servers if server is not self]
        with self._lock:
            self._control.close()
        if self._owns_scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _readable(channel: socket.socket, deadline: float) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(1e3 * min(max(deadline - time.monotonic(), 0), 1e6)))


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
