"""The host's cores, and how many of them other programs are using."""

import os
import re
import time
from pathlib import Path

SAMPLE_SECONDS = 0.2


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def idle_cores() -> float:
    """How many of this process's cores have nothing to do while it sleeps."""
    before, started = _idle_seconds(), time.monotonic()
    time.sleep(SAMPLE_SECONDS)
    return (_idle_seconds() - before) / (time.monotonic() - started)


def _idle_seconds() -> float:
    rows = re.findall(r"^cpu(\d+) \d+ \d+ \d+ (\d+) (\d+)", Path("/proc/stat").read_text(), re.MULTILINE)
    own = cores()
    ticks = sum(int(idle) + int(waiting) for core, idle, waiting in rows if int(core) in own)
    return ticks / os.sysconf("SC_CLK_TCK")
