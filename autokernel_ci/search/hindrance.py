"""Tells a turn that could try no kernel from one that tried some, or had none left to try."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.project.disk import full_disk
from autokernel_ci.project.records import Experiment
from autokernel_ci.runtime.compilers import BuildError, find_cxx
from autokernel_ci.runtime.errors import describe
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import IDEA, Stop

RAN_ITS_COURSE = ("exhausted", "plateau", "ceiling", "finished")
PROBE_SECONDS = 30
# The last is Triton's, which builds its launchers with the C compiler.
_NO_COMPILER = re.compile(r"(no C\+\+ compiler named|no nvcc:|Failed to find C compiler).*")


@dataclass(frozen=True)
class Hindrance:
    cause: str
    of_machine: bool = False  # a fault to mend, even in a night that got on at other sites


def has_tried(journal: Journal, scratch: Path) -> bool:
    """Whether a kernel got a verdict on its merits in this turn."""
    return any(_counts(row, scratch) for row in _new(journal.this_run))


def hindrance_of(journal: Journal, stop: Stop, scratch: Path) -> Hindrance | None:
    """Of a turn that has tried nothing. None if it had nothing to try."""
    if fault := _first_fault(journal.this_run, scratch):
        return fault
    failed = _new(journal.this_run)
    if not failed and stop.reason in RAN_ITS_COURSE:  # its candidates were judged on earlier nights
        failed = _new(journal.rows[1:])
        if not failed or any(_counts(row, scratch) for row in failed):
            return None
        if fault := _first_fault(failed, scratch):
            return fault
    if stop.reason == "refusal":
        return Hindrance(f"the model refused the request ({stop})")
    if failed and stop.reason in (*RAN_ITS_COURSE, "time"):
        return Hindrance(f"no kernel could be checked and timed: {failed[-1].reason}")
    if stop.reason == "time":
        return Hindrance("time ran out before an experiment was finished; raise --minutes or site-minutes")
    return Hindrance(str(stop))


def _new(rows: Sequence[Experiment]) -> list[Experiment]:
    return [row for row in rows if row.tag not in ("merged", "confirm")]


def _counts(row: Experiment, scratch: Path) -> bool:
    """A starter is known to run, so its crash is never a result. The crash of an agent's kernel can be."""
    if row.speedup_vs_pytorch is not None or row.is_wrong:
        return True
    return row.tag == IDEA and not row.has_no_verdict and not _machine_fault(row, scratch)


def _first_fault(rows: Sequence[Experiment], scratch: Path) -> Hindrance | None:
    faults = (_machine_fault(row, scratch) for row in rows)
    return next((Hindrance(fault, of_machine=True) for fault in faults if fault), None)


def _machine_fault(row: Experiment, scratch: Path) -> str:
    if row.correctness != "CRASH":
        return ""
    if missing := _NO_COMPILER.search(row.reason):
        return missing[0]
    return full_disk(row.reason, scratch) or (_broken_compiler() if "BuildError" in row.reason else "")


def _broken_compiler() -> str:
    """Why the C++ compiler cannot read even a standard header; empty if it can."""
    try:
        command = [*find_cxx(), "-x", "c++", "-fsyntax-only", "-"]
        done = subprocess.run(
            command, input="#include <cstdint>\n", capture_output=True, text=True, timeout=PROBE_SECONDS
        )
    except (BuildError, OSError, subprocess.TimeoutExpired) as error:
        return f"the C++ compiler does not work: {describe(error)}"
    said = done.stderr.strip()[-300:] or f"exit status {done.returncode}"
    return f"the C++ compiler {command[0]} does not work: {said}" if done.returncode else ""
