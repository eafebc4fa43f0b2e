"""Runs a command in a box: no secrets, no network, one writable folder, and caps on what it uses.

`sandbox_plan` decides what the box sees, and `sandbox_boot` builds it. docs/security.md has the
threat model.
"""

import contextlib
import functools
import marshal
import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from autokernel_ci.judge import sandbox_boot, sandbox_plan
from autokernel_ci.runtime.errors import CannotRun

MEMORY_SHARE = 2 / 3
MAX_OUTPUT_BYTES = 16 * 2**20
MAX_SCRATCH_BYTES = 32 * 2**30
MAX_PROCESSES = 512
MAX_THREADS = 16384
TAIL_BYTES = 16 * 2**10
POLL_SECONDS = 0.2
START_SECONDS = 30


@dataclass(frozen=True)
class Isolation:
    method: str  # "bubblewrap", "unshare" or "none"
    problem: str = ""  # why the method is "none", and the fix


@functools.cache
def isolation() -> Isolation:
    """The best method that can start a box on this machine."""
    if sys.platform != "linux":
        return Isolation("none", "Isolation needs Linux namespaces. Run in a Linux virtual machine.")
    failures = []
    for method in "bubblewrap", "unshare":
        if not (failure := probe(method)):
            return Isolation(method)
        failures.append(f"{method}: {failure}")
    return Isolation("none", f"No sandbox could start ({'; '.join(failures)}). {_fix()}")


def probe(method: str) -> str:
    """Run Python in a box of this method. Returns what went wrong, or an empty string."""
    argv = [sys.executable, "-I", "-S", "-c", "import os; assert os.getppid() == 1"]
    with tempfile.TemporaryDirectory(prefix="autokernel-probe-") as folder:
        try:
            with Sandbox(argv, cwd=Path(folder), scratch=Path(folder), read_only=(), method=method) as box:
                status = box.wait(START_SECONDS)
                return "" if status == 0 else box.output().strip() or f"exit status {status}"
        except CannotRun as error:
            return str(error.__cause__ or error)


def _fix() -> str:
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return (
            "Start the container with --security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined."
        )
    if _read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").strip() == "1":
        return (
            "AppArmor restricts user namespaces. Install bubblewrap with a profile that allows them, "
            "or run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
        )
    return "Install bubblewrap, and allow user namespaces (`sudo sysctl user.max_user_namespaces=15000`)."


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
        if self.method not in ("bubblewrap", "unshare", "none"):
            raise ValueError(f"unknown sandbox method {self.method!r}")
        isolated = self.method != "none"
        bwrap = shutil.which("bwrap")
        if self.method == "bubblewrap" and not bwrap:
            raise CannotRun("bwrap is not installed")
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            cwd = cwd.resolve(strict=True)
            env = sandbox_plan.environment(scratch.resolve(), read_only, env)
            mounts = (
                sandbox_plan.mount_plan(argv[0], cwd, scratch, read_only, hidden, env) if isolated else []
            )
        except OSError as error:
            raise CannotRun(f"The sandbox could not start: {error}") from error

        self._lock = threading.RLock()  # a signal handler may call kill() during output()
        self._tail = bytearray()
        self._written = 0
        self._violation: str | None = None
        started, ready = os.pipe()
        job = {
            "argv": list(map(str, argv)),
            "cwd": str(cwd),
            "ready": ready,
            "pass_fds": sorted(set(pass_fds)),
            "isolated": isolated,
        }
        steps = [tuple(mount) for mount in mounts]
        plan = {"method": self.method, "bwrap": bwrap, "mounts": steps, "judge": os.getpid(), "job": job}
        with open(started, "rb", buffering=0) as confirmation:
            try:
                self._keeper = subprocess.Popen(
                    sandbox_boot.helper_command(),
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
            assert self._keeper.stdin and self._keeper.stdout
            self._lifeline, self._pipe = self._keeper.stdin, self._keeper.stdout
            os.set_blocking(self._pipe.fileno(), False)
            caps = _Caps(self._keeper.pid, scratch.resolve(), memory_bytes or default_memory_bytes())
            self._watchdog = threading.Thread(target=self._watch, args=[caps], name="sandbox", daemon=True)
            self._watchdog.start()
            try:
                with contextlib.suppress(BrokenPipeError):
                    self._lifeline.write(marshal.dumps(plan))
                running = _readable(started, START_SECONDS) and confirmation.read(1)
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
        status = self._keeper.poll()
        return 128 - status if status is not None and 128 < status < 128 + signal.NSIG else status

    def wait(self, seconds: float) -> int | None:
        """Wait for the end, at most this long, and return `returncode`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(seconds)
        return self.returncode

    def kill(self) -> None:
        """End every process in the box, and wait until they are gone."""
        self._tell_keeper_to_stop()
        self._watchdog.join(3)  # a driver may take a moment to free a killed process's GPU memory
        self.wait(0.5)

    def output(self) -> str:
        """The tail of stdout and stderr since the last call."""
        self._drain()
        with self._lock:
            tail, cut = bytes(self._tail), self._written > len(self._tail)
            self._tail.clear()
            self._written = 0
        return "[...] " * cut + tail.decode(errors="replace")

    def violation(self) -> str | None:
        """The cap that the box was killed for passing, as a sentence."""
        return self._violation

    def _tell_keeper_to_stop(self) -> None:
        with self._lock:
            with contextlib.suppress(OSError, ValueError):  # gone, or already told
                self._lifeline.write(b"\n")
            self._lifeline.close()
        self._keeper.send_signal(signal.SIGCONT)  # without isolation, the box can stop its keeper

    def _stop_for(self, violation: str) -> None:
        self._violation = self._violation or violation
        self._tell_keeper_to_stop()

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
            self._stop_for(f"The worker printed more than its cap of {_size(MAX_OUTPUT_BYTES)} of output.")
        return chunk != b""

    def _watch(self, caps: "_Caps") -> None:
        due = time.monotonic() + POLL_SECONDS
        try:
            while self._keeper.poll() is None:
                if _readable(self._pipe.fileno(), due - time.monotonic()) and not self._drain():
                    break
                if time.monotonic() >= due:
                    before = time.thread_time()
                    if not self._lifeline.closed and (violation := caps.check()):
                        self._stop_for(violation)
                    # A costly check buys a longer pause, which holds this thread to 2% of a core.
                    due = time.monotonic() + min(2, max(POLL_SECONDS, 50 * (time.thread_time() - before)))
        finally:
            self._tell_keeper_to_stop()
            self._drain()
            with self._lock:
                self._pipe.close()
            if self._keeper.wait() < 0:  # the keeper was killed before it could clean up
                for pid in caps.family.poll():
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)


class _Caps:
    """Measures a box. Each cap has a cheap upper bound, and an exact figure for when that is over."""

    def __init__(self, keeper: int, scratch: Path, memory_bytes: int) -> None:
        self.family = sandbox_boot.Family(keeper)
        self._memory_cap = memory_bytes
        self._scratch = scratch
        self._scratch_cap: int | None = None
        self._free = self._free_at_start = _free_bytes(scratch)
        self._scratch_bound = 0
        self._walked = -math.inf

    def check(self) -> str | None:
        pids = self.family.poll()
        if len(pids) > MAX_PROCESSES:
            return f"The worker started more than its cap of {MAX_PROCESSES} processes."
        statuses = {pid: _fields(f"/proc/{pid}/status") for pid in pids}
        if sum(status.get("Threads", 0) for status in statuses.values()) > MAX_THREADS:
            return f"The worker started more than its cap of {MAX_THREADS} threads."
        return self._check_memory(statuses) or self._check_scratch()

    def _check_memory(self, statuses: Mapping[int, Mapping[str, int]]) -> str | None:
        files = _temporary_bytes(statuses)

        def total(usages: Sequence[tuple[int, int]]) -> int:
            # A mapped file in /dev/shm is both shared memory and a temporary file.
            return sum(own for own, _ in usages) + max(files, sum(shared for _, shared in usages))

        resident = {
            pid: (status.get("RssAnon", status.get("VmRSS", 0)), status.get("RssShmem", 0))
            for pid, status in statuses.items()
        }
        if total(list(resident.values())) <= self._memory_cap:
            return None
        used = total([_proportional(pid) or usage for pid, usage in resident.items() if _exists(pid)])
        if used <= self._memory_cap:
            return None
        return f"The worker used {_size(used)} of memory, over its cap of {_size(self._memory_cap)}."

    def _check_scratch(self) -> str | None:
        free = _free_bytes(self._scratch)
        self._scratch_bound += max(0, self._free - free)
        self._free = free
        if self._scratch_bound <= (self._scratch_cap or 0) and time.monotonic() < self._walked + 60:
            return None
        try:
            used = self._scratch_bound = _folder_bytes(self._scratch)
        except OSError as error:
            return f"The worker left a scratch folder whose size cannot be measured ({error.strerror})."
        self._walked = time.monotonic()
        if self._scratch_cap is None:
            self._scratch_cap = min(MAX_SCRATCH_BYTES, used + (self._free_at_start // 2 or MAX_SCRATCH_BYTES))
        if used <= self._scratch_cap:
            return None
        return f"The worker's scratch folder holds {_size(used)}, over its cap of {_size(self._scratch_cap)}."


def default_memory_bytes() -> int:
    """A share of the machine's memory, or of the tightest limit on this process's cgroups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for controller, path in re.findall(r"^\d+:(memory|):(.*)$", _read("/proc/self/cgroup"), re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for group in Path(path), *Path(path).parents:
            if (limit := _read(f"/sys/fs/cgroup/{controller}{group}/{name}").strip()).isdigit():
                limits.append(int(limit))
    return int(min(limits) * MEMORY_SHARE)


def _proportional(pid: int) -> tuple[int, int] | None:
    """Private and shared memory, with each page divided among the processes that map it."""
    pages = _fields(f"/proc/{pid}/smaps_rollup") or _fields(f"/proc/{pid}/smaps")
    return (pages.get("Pss_Anon", pages["Pss"]), pages.get("Pss_Shmem", 0)) if "Pss" in pages else None


def _exists(pid: int) -> bool:
    return "VmRSS" in _read(f"/proc/{pid}/status")


def _temporary_bytes(pids: Iterable[int]) -> int:
    """What the box's private /tmp and /dev/shm hold, seen through any process inside it."""
    for pid in pids:
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}/root/dev/shm").st_dev != os.stat("/dev/shm").st_dev:
                stats = [os.statvfs(f"/proc/{pid}/root{path}") for path in ("/tmp", "/dev/shm")]
                return sum((s.f_blocks - s.f_bfree) * s.f_frsize for s in stats)
    return 0


def _folder_bytes(root: Path) -> int:
    total, folders = 0, [str(root)]
    while folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    total += max(4096, 512 * entry.stat(follow_symlinks=False).st_blocks)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    return total


def _free_bytes(path: Path) -> int:
    try:
        return shutil.disk_usage(path).free
    except OSError:
        return 0


def _fields(path: str) -> dict[str, int]:
    """The `Name: number` lines of a /proc file, with sizes in bytes and repeated names added up."""
    fields: dict[str, int] = {}
    for name, number, unit in re.findall(r"^(\w+):\s+(\d+)( kB)?$", _read(path), re.MULTILINE):
        fields[name] = fields.get(name, 0) + int(number) * (1024 if unit else 1)
    return fields


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _readable(fd: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(max(0, seconds) * 1000))


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
