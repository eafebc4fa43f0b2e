"""The caps on a sandbox's memory, processes and scratch space, and how its use of each is measured."""

import contextlib
import math
import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from autokernel_ci.sandbox import boot

MEMORY_SHARE = 2 / 3
MAX_SCRATCH_BYTES = 32 * 2**30
MAX_PROCESSES = 512
MAX_THREADS = 16384


class Caps:
    """Measures a sandbox. Each cap has a cheap upper bound, and an exact figure for when that is over."""

    def __init__(self, supervisor: int, scratch: Path, memory_bytes: int) -> None:
        self.processes = boot.ProcessTree(supervisor)
        self._memory_cap = memory_bytes
        self._scratch = scratch
        self._scratch_cap: int | None = None
        self._free = self._free_at_start = _free_bytes(scratch)
        self._scratch_bound = 0
        self._walked = -math.inf

    def check(self) -> str | None:
        pids = self.processes.poll()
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
        return f"The worker used {amount(used)} of memory, over its cap of {amount(self._memory_cap)}."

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
        cap = amount(self._scratch_cap)
        return f"The worker's scratch folder holds {amount(used)}, over its cap of {cap}."


def default_memory_bytes() -> int:
    return int(memory_limit() * MEMORY_SHARE)


def memory_limit() -> int:
    """The machine's memory, or the tightest limit on this process's cgroups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for controller, path in re.findall(r"^\d+:(memory|):(.*)$", read_proc("/proc/self/cgroup"), re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for group in Path(path), *Path(path).parents:
            if (limit := read_proc(f"/sys/fs/cgroup/{controller}{group}/{name}").strip()).isdigit():
                limits.append(int(limit))
    return min(limits)


def _proportional(pid: int) -> tuple[int, int] | None:
    """Private and shared memory, with each page divided among the processes that map it."""
    pages = _fields(f"/proc/{pid}/smaps_rollup") or _fields(f"/proc/{pid}/smaps")
    return (pages.get("Pss_Anon", pages["Pss"]), pages.get("Pss_Shmem", 0)) if "Pss" in pages else None


def _exists(pid: int) -> bool:
    return "VmRSS" in read_proc(f"/proc/{pid}/status")


def _temporary_bytes(pids: Iterable[int]) -> int:
    """What the sandbox's private /tmp and /dev/shm hold, seen through any process inside it."""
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
    for name, number, unit in re.findall(r"^(\w+):\s+(\d+)( kB)?$", read_proc(path), re.MULTILINE):
        fields[name] = fields.get(name, 0) + int(number) * (1024 if unit else 1)
    return fields


def read_proc(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def amount(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
