"""Runs a winner under compute-sanitizer, which sees the stray reads that no output shows."""

import re
import shutil
from pathlib import Path

from autokernel_ci.judge.correctness.trials import Trial, medium
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.site_worker import SiteWorker
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.errors import OutOfTime, Rejected
from autokernel_ci.sandbox.workers import ForkServer

_FINDING = re.compile(
    r"^=+ (Invalid .*|Out-of-range .*|Misaligned .*|Illegal .*)(?:\n=+ +(at .*))?", re.MULTILINE
)
_OPTIONS = ("--tool", "memcheck", "--report-api-errors", "no", "--show-backtrace", "no", "--print-limit", "3")


def sanitizer_for(server: ForkServer, problem: Problem) -> ForkServer | None:
    """The first call starts it, so make that early: its imports are slow."""
    if problem.device.type != "cuda" or not (program := shutil.which("compute-sanitizer")):
        return None
    # Each tensor gets an allocation of its own, so that its end is the allocation's.
    return server.under([program, *_OPTIONS], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def sanitize(
    server: ForkServer, problem: Problem, problem_file: Path, binding_file: Path, seed: int, deadline: float
) -> str:
    """Raises Rejected on a finding. Returns a note if the check could not be made."""
    cases = [
        medium(case)
        for case in problem.cases
        if not case.optional and (problem.is_site or not (case.kwargs or case.axes))
    ]
    trials = [Trial("compute-sanitizer", case, seed=seed) for case in cases]
    started = False
    try:
        if (twin := sanitizer_for(server, problem)) is None:
            return "compute-sanitizer is not installed, so it did not run." * (problem.device.type == "cuda")
        with server.host.queue.released():
            twin.wait_until_ready(deadline)
        with twin.worker(SiteWorker, problem_file, str(problem.device), False, deadline=deadline) as worker:
            worker.call("run_bare", "original", trials[0], seconds=300)
            started = True
            worker.call("load", "candidate", binding_file, seconds=300)
            for trial in trials:
                worker.call("run_bare", "candidate", trial, seconds=300)
    except OutOfTime:
        return "Time ran out before compute-sanitizer could check this kernel."
    except (Rejected, CannotRun) as error:
        if not (started and twin):  # it fails on the original too, as it does under gVisor
            return f"compute-sanitizer does not work on this machine: {str(error)[:200]}"
        raise Rejected("FAIL", f"compute-sanitizer: {_finding(twin.output()) or error}") from None
    if finding := _finding(twin.output()):
        raise Rejected("FAIL", f"compute-sanitizer: {finding}")
    return ""


def _finding(output: str) -> str:
    found = _FINDING.search(output)
    return " ".join(filter(None, found.groups())) if found else ""
