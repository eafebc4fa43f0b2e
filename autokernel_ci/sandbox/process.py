"""Runs a command in a sandbox: no secrets, no network, one writable folder, and caps on what it uses.

`mounts` and `environment` decide what the sandbox sees, `boot` builds it, and
`caps` measures it. docs/security.md has the threat model.
"""

import contextlib
import functools
import marshal
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox import boot
from autokernel_ci.sandbox.caps import Caps, amount, default_memory_bytes, read_proc
from autokernel_ci.sandbox.environment import environment
from autokernel_ci.sandbox.mounts import Access, FileSystem, plan_file_system

MAX_OUTPUT_BYTES = 16 * 2**20
TAIL_BYTES = 16 * 2**10
POLL_SECONDS = 0.2
START_SECONDS = 60


@dataclass(frozen=True)
class Isolation:
    method: str  # "bubblewrap", "unshare" or "none"
    problem: str = ""  # why the method is "none", and the fix


@functools.cache
def isolation() -> Isolation:
    """The best method that can start a sandbox on this machine."""
    if sys.platform != "linux":
        return Isolation("none", "Isolation needs Linux namespaces. Run in a Linux virtual machine.")
    failures = []
    for method in "bubblewrap", "unshare":
        if not (failure := probe(method)):
            return Isolation(method)
        failures.append(f"{method}: {failure}")
    return Isolation("none", f"No sandbox could start ({'; '.join(failures)}). {_fix()}")


def probe(method: str) -> str:
    """Run Python in a sandbox of this method. Returns what went wrong, or an empty string."""
    argv = [sys.executable, "-I", "-S", "-c", "import os; assert os.getppid() == 1"]
    with tempfile.TemporaryDirectory(prefix="autokernel-probe-") as folder:
        try:
            with Sandbox(
                argv, cwd=Path(folder), scratch=Path(folder), read_only=(), method=method
            ) as sandbox:
                status = sandbox.wait(START_SECONDS)
                return "" if status == 0 else sandbox.output().strip() or f"exit status {status}"
        except CannotRun as error:
            return str(error.__cause__ or error)


def _fix() -> str:
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return (
            "Start the container with --security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined."
        )
    if read_proc("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").strip() == "1":
        return (
            "AppArmor restricts user namespaces. Install bubblewrap with a profile that allows them, "
            "or run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
        )
    return "Install bubblewrap, and allow user namespaces (`sudo sysctl user.max_user_namespaces=15000`)."


class Supervisor:
    """Starts a command under the process that will end all that the command starts.

    The supervisor watches its stdin, the lifeline, so the command ends even if this process is killed. One
    byte arrives on `started` once the command runs.
    """

    def __init__(
        self,
        argv: Sequence[str],
        cwd: Path,
        access: Access,
        env: Mapping[str, str],
        method: str,
        pass_fds: Sequence[int] = (),
    ) -> None:
        if method not in ("bubblewrap", "unshare", "none"):
            raise ValueError(f"unknown sandbox method {method!r}")
        isolated, bwrap = method != "none", shutil.which("bwrap")
        if method == "bubblewrap" and not bwrap:
            raise CannotRun("bwrap is not installed")
        cwd = cwd.resolve(strict=True)
        self.files = plan_file_system(argv[0], cwd, access, env) if isolated else FileSystem()
        self.started, ready = os.pipe()
        job = {
            "argv": list(map(str, argv)),
            "cwd": str(cwd),
            "ready": ready,
            "pass_fds": sorted(set(pass_fds)),
            "isolated": isolated,
            "is_agent": access.is_agent,
        }
        plan = {
            "method": method,
            "bwrap": bwrap,
            "mounts": [tuple(mount) for mount in self.files.mounts.values()],
            "stage": self.files.stage,
            "judge": os.getpid(),
            "job": job,
        }
        try:
            self.process = subprocess.Popen(
                boot.helper_command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env=env,
                pass_fds=[ready, *pass_fds],
                start_new_session=True,  # it must survive a signal to the judge's group, to clean up
            )
        finally:
            os.close(ready)
        assert self.process.stdin and self.process.stdout
        self.lifeline, self.output = self.process.stdin, self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.lifeline.write(marshal.dumps(plan))


class Sandbox:
    """A running command, and everything that it starts. All of it ends when the command does.

    `method` overrides `isolation()`. With "none", the environment, the caps and `kill` still hold,
    but the command sees the whole machine.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        cwd: Path,
        scratch: Path,
        read_only: Sequence[Path],
        hidden: Sequence[Path] = (),
        env: Mapping[str, str] = {},
        pass_fds: Sequence[int] = (),
        memory_bytes: int | None = None,
        method: str | None = None,
    ) -> None:
        self.method = method or isolation().method
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            env = environment(scratch.resolve(), read_only, env)
            supervisor = Supervisor(argv, cwd, Access(scratch, read_only, hidden), env, self.method, pass_fds)
        except OSError as error:
            raise CannotRun(f"The sandbox could not start: {error}") from error

        self.files = supervisor.files
        self._supervisor, self._lifeline, self._pipe = (
            supervisor.process,
            supervisor.lifeline,
            supervisor.output,
        )
        self._processes = boot.ProcessTree(self._supervisor.pid)
        self._lock = threading.RLock()  # a signal handler may call kill() during output()
        self._tail = bytearray()
        self._written = 0
        self._violation: str | None = None
        with open(supervisor.started, "rb", buffering=0) as confirmation:
            os.set_blocking(self._pipe.fileno(), False)
            caps = Caps(self._supervisor.pid, scratch.resolve(), memory_bytes or default_memory_bytes())
            self._watchdog = threading.Thread(target=self._watch, args=[caps], name="sandbox", daemon=True)
            self._watchdog.start()
            try:
                running = _readable(supervisor.started, START_SECONDS) and confirmation.read(1)
            except BaseException:
                self.kill()
                raise
        if not running and not self._violation:
            self.wait(1)
            self.kill()
            cause = OSError(self.output().strip() or "it gave no sign of life")
            raise CannotRun(f"The sandbox could not start {argv[0]}: {cause}") from cause

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def returncode(self) -> int | None:
        """None while it runs. Death by a signal, or an exit with 128 plus one, is minus that signal."""
        status = self._supervisor.poll()
        return 128 - status if status is not None and 128 < status < 128 + signal.NSIG else status

    def wait(self, seconds: float) -> int | None:
        """Wait for the end, at most this long, and return `returncode`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(seconds)
        return self.returncode

    def kill(self) -> None:
        """End every process in the sandbox, and wait until they are gone."""
        self._tell_supervisor_to_stop()
        self._watchdog.join(3)  # a driver may take a moment to free a killed process's GPU memory
        self.wait(0.5)

    def signal(self, number: int) -> None:
        """To every process in the sandbox. Its supervisor stays awake, to end them if this process dies."""
        if self._supervisor.poll() is None:
            for pid in self._processes.poll():
                with contextlib.suppress(OSError):
                    os.kill(pid, number)

    def output(self) -> str:
        """The tail of stdout and stderr since the last call."""
        self._drain()
        with self._lock:
            tail, cut = bytes(self._tail), self._written > len(self._tail)
            self._tail.clear()
            self._written = 0
        return "[...] " * cut + tail.decode(errors="replace")

    def violation(self) -> str | None:
        """The cap that the sandbox was killed for passing, as a sentence."""
        return self._violation

    def _tell_supervisor_to_stop(self) -> None:
        with self._lock:
            with contextlib.suppress(OSError, ValueError):  # gone, or already told
                self._lifeline.write(b"\n")
            self._lifeline.close()
        self._supervisor.send_signal(signal.SIGCONT)  # without isolation, the sandbox can stop its supervisor

    def _stop_for(self, violation: str) -> None:
        self._violation = self._violation or violation
        self._tell_supervisor_to_stop()

    def _drain(self) -> bool:
        """Take in what the pipe holds. False once nothing can write to it any more."""
        with self._lock:
            chunk = b"" if self._pipe.closed else self._pipe.read(2**20)
            if chunk:
                self._written += len(chunk)
                self._tail += chunk
                del self._tail[:-TAIL_BYTES]
            flooded = self._written > MAX_OUTPUT_BYTES
        if flooded:
            self._stop_for(f"The worker printed more than its cap of {amount(MAX_OUTPUT_BYTES)} of output.")
        return chunk != b""

    def _watch(self, caps: Caps) -> None:
        due = time.monotonic() + POLL_SECONDS
        try:
            while self._supervisor.poll() is None:
                if _readable(self._pipe.fileno(), due - time.monotonic()) and not self._drain():
                    break
                if time.monotonic() >= due:
                    before = time.thread_time()
                    if not self._lifeline.closed and (violation := caps.check()):
                        self._stop_for(violation)
                    # A costly check buys a longer pause, which holds this thread to 2% of a core.
                    due = time.monotonic() + min(2, max(POLL_SECONDS, 50 * (time.thread_time() - before)))
        finally:
            self._tell_supervisor_to_stop()
            self._drain()
            with self._lock:
                self._pipe.close()
            if self._supervisor.wait() < 0:  # the supervisor was killed before it could clean up
                for pid in caps.processes.poll():
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)


def _readable(fd: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(max(0, seconds) * 1000))
