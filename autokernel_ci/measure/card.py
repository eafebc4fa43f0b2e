"""Keeps two runs off one GPU, and notices what else disturbs its timings."""

import contextlib
import getpass
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.boot import ProcessTree

LOCK_FOLDER = "/tmp/autokernel-ci-locks"  # not under TMPDIR, which differs between users and between jobs
HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
CONFIRM_SECONDS = 0.1

# Bits of NVML's clock event reasons. The software power cap (0x4) is normal under load.
THERMAL, POWER_BRAKE, HARDWARE = 0x20 | 0x40, 0x80, 0x8
THERMAL_POLICY = 1


def card_uuid(device: torch.device) -> str:
    """The card's identity, which no order of CUDA_VISIBLE_DEVICES changes."""
    return str(torch.cuda.get_device_properties(device).uuid)


def machine_versions(device: torch.device) -> dict[str, str]:
    """What a time depends on beyond the Python packages: a GPU's driver, or a CPU's model."""
    if device.type == "cuda":
        driver = CardWatch(device).driver()
        return {"driver": driver} if driver else {}
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return {"processor": found[1]}
    return {}


@contextlib.contextmanager
def device_lock(device: torch.device, wait_seconds: float) -> Iterator[None]:
    """Hold the card against every other run on this machine. One thread may nest these."""
    if device.type != "cuda":
        yield
        return
    folder = Path(os.environ.get("AUTOKERNEL_LOCK_DIR") or LOCK_FOLDER)
    path = folder / f"{card_uuid(device)}.lock"
    holder = path.with_suffix(".holder")
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o777)  # not sticky: there, filelock refuses a file that another user made
        lock = filelock.FileLock(path, mode=0o666, is_singleton=True)
        lock.acquire(timeout=max(0, wait_seconds))
    except filelock.Timeout:
        raise CannotRun(
            f"{device} is in use by {_read_holder(holder)}. Gave up after {wait_seconds:g} s."
        ) from None
    except OSError as error:
        raise CannotRun(
            f"Cannot lock {device}: {error}. Set AUTOKERNEL_LOCK_DIR to a folder that every run can write to."
        ) from error
    try:
        if lock.lock_counter == 1:
            _write_holder(holder)
        yield
    finally:
        lock.release()


def _write_holder(path: Path) -> None:
    """Every user can read this, so it leaves out the command's arguments."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"user {os.getuid()}"
    program, since = Path(sys.argv[0]).name, time.strftime("%Y-%m-%d %H:%M:%S %Z")
    with contextlib.suppress(OSError):
        handle, name = tempfile.mkstemp(dir=path.parent)
        with open(handle, "w", errors="replace") as file:
            os.fchmod(handle, 0o644)
            file.write(f"process {os.getpid()} of {user} ({program} in {Path.cwd()}, since {since})")
        os.replace(name, path)


def _read_holder(path: Path) -> str:
    with contextlib.suppress(OSError), open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        text = (file.read(500) or b"").decode(errors="replace")
        if text and text.isprintable():
            return text
    return "another run"


class CardWatch:
    """Collects reasons to doubt the timings taken on a card. Says nothing where NVML cannot tell."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._processes = ProcessTree(os.getpid())
        self._card_users: set[int] = set()
        self._samples = 0
        self._tenants = 0
        self._throttled: Counter[str] = Counter()
        self._nvml: Any = None
        self._handle: Any = None
        if device.type == "cuda":
            self._connect()
        self._first_hot_ns = self._hot_ns = self._thermal_ns()

    def sample(self) -> None:
        """Look at the card once. Call it between timings."""
        if self._handle is None:
            return
        self._samples += 1
        tenants, cause = self._count_tenants(), self._throttle_cause()
        # Anything new must last: NVML lists a process for a moment after its death, and flags a
        # hardware slowdown during an ordinary change of clocks.
        if tenants > self._tenants or (cause and cause not in self._throttled):
            time.sleep(CONFIRM_SECONDS)
            tenants, cause = min(tenants, self._count_tenants()), cause and self._throttle_cause()
        self._tenants = max(self._tenants, tenants)
        if cause:
            self._throttled[cause] += 1
        self._hot_ns = self._thermal_ns() or self._hot_ns

    def notes(self) -> list[str]:
        """Sentences for the report, on everything seen so far."""
        notes = []
        if self._tenants:
            who = "Another process was" if self._tenants == 1 else f"{self._tenants} other processes were"
            notes.append(f"{who} using the GPU during the run, so timings may be disturbed.")
        for cause, count in self._throttled.items():
            notes.append(f"The GPU was throttled by {cause} in {count} of {self._samples} checks.")
        if "heat" not in self._throttled and self._first_hot_ns is not None and self._hot_ns is not None:
            seconds = (self._hot_ns - self._first_hot_ns) / 1e9
            if seconds >= 0.1:
                notes.append(f"The GPU was throttled by heat for {seconds:.1f} s of the run.")
        return notes

    def driver(self) -> str | None:
        return self._ask("nvmlSystemGetDriverVersion")

    def _connect(self) -> None:
        try:
            import pynvml
        except ImportError:
            return
        self._nvml = pynvml
        self._ask("nvmlInit")
        for prefix in "GPU", "MIG":
            self._handle = self._ask("nvmlDeviceGetHandleByUUID", f"{prefix}-{card_uuid(self._device)}")
            if self._handle is not None:
                return

    def _ask(self, function: str, *args: object) -> Any:
        """NVML's answer, or None where this driver, card or version of the bindings has none."""
        if not hasattr(self._nvml, function):
            return None
        try:
            return getattr(self._nvml, function)(*args)
        except self._nvml.NVMLError:
            return None

    def _thermal_ns(self) -> int | None:
        """The driver's total of time throttled by heat, which covers the time between samples too."""
        if self._handle is None:
            return None
        status = self._ask("nvmlDeviceGetViolationStatus", self._handle, THERMAL_POLICY)
        return None if status is None else status.violationTime

    def _throttle_cause(self) -> str:
        reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons", self._handle)
        if reasons is None:
            reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", self._handle) or 0
        causes = {THERMAL: "heat", POWER_BRAKE: "its power supply", HARDWARE: "a hardware slowdown"}
        return next((cause for bits, cause in causes.items() if reasons & bits), "")

    def _count_tenants(self) -> int:
        """How many processes on the card are neither this one nor its descendants, at the least."""
        ours = self._processes.poll()
        listed = [p.pid for p in self._ask("nvmlDeviceGetComputeRunningProcesses", self._handle) or ()]
        ours |= self._processes.poll()
        unknown = [pid for pid in listed if pid not in ours and pid != os.getpid()]
        if not unknown or _in_host_pid_namespace():
            return len(unknown)
        # In a container NVML may give the host's PIDs. Each of ours that could be on the card, and
        # is not listed under its own PID, then accounts for one entry.
        self._card_users = {pid for pid in ours if pid in self._card_users or _may_use_cuda(pid)}
        users = self._card_users | ({os.getpid()} if _has_context(self._device) else set())
        return max(0, len(unknown) - len(users - set(listed)))


def _in_host_pid_namespace() -> bool:
    """False under WSL (/dev/dxg), where the card belongs to Windows."""
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid") == HOST_PID_NAMESPACE and not os.path.exists("/dev/dxg")
    return False


def _has_context(device: torch.device) -> bool:
    """Whether this process is on the card. Asking for the card's properties does not put it there."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return bool(getattr(torch._C, "_cuda_hasPrimaryContext", lambda _: True)(index))


def _may_use_cuda(pid: int) -> bool:
    try:
        handles = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    for handle in handles:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{handle}") in ("/dev/nvidia-uvm", "/dev/dxg"):
                return True
    return False
