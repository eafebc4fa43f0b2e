"""Runs a winner under compute-sanitizer, which sees the stray reads that no output shows."""

import contextlib
import re
import shutil
import time
from pathlib import Path
from typing import Self

from autokernel_ci.judge.correctness.trials import Trial, medium
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.site_worker import SiteWorker
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.errors import OutOfTime, Rejected
from autokernel_ci.sandbox.gathering import Gathering
from autokernel_ci.sandbox.workers import ForkServer

_FINDING = re.compile(
    r"^=+ (Invalid .*|Out-of-range .*|Misaligned .*|Illegal .*)(?:\n=+ +(at .*))?", re.MULTILINE
)
_OPTIONS = (
    *("--tool", "memcheck", "--report-api-errors", "no", "--show-backtrace", "no", "--print-limit", "3"),
    *("--launch-timeout", "0"),  # else it stops listening after a minute, and a later start of CUDA hangs
)
START_SECONDS = 45  # for a worker, which keeps the device from all others meanwhile
GATHERING_SECONDS = 15  # that one winner waits for others
LEAST_SECONDS = 20  # that a check gets, though the search for the guard has used up the time


class Sanitizer:
    """Its sandbox starts at once, so that it is ready when the other checks are done."""

    def __init__(
        self, server: ForkServer, gathering: Gathering, problem: Problem, problem_file: Path
    ) -> None:
        self._gathering = gathering
        self._problem, self._problem_file, self._queue = problem, problem_file, server.host.queue
        self._server: ForkServer | None = None
        if problem.device.type == "cuda" and (program := shutil.which("compute-sanitizer")):
            # Each tensor gets an allocation of its own, so that its end is the allocation's.
            self._server = server.twin_under([program, *_OPTIONS], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._server is not None:
            self._server.close()

    def check(self, binding_file: Path, seed: int, deadline: float) -> str:
        """Raises Rejected on a finding, or OutOfTime. Returns a note if this machine cannot check."""
        if (server := self._server) is None:
            is_wanted = self._problem.device.type == "cuda"
            return "compute-sanitizer is not installed, so it did not run." * is_wanted
        with self._queue.released(), contextlib.suppress(OutOfTime, CannotRun):  # `_run` meets it again
            server.wait_until_ready(deadline)
        start_by = min(time.monotonic() + GATHERING_SECONDS, deadline - LEAST_SECONDS)
        return self._gathering.run(lambda: self._run(server, binding_file, seed, deadline), start_by)

    def _run(self, server: ForkServer, binding_file: Path, seed: int, deadline: float) -> str:
        problem, deadline = self._problem, max(deadline, time.monotonic() + LEAST_SECONDS)
        cases = [
            medium(case)
            for case in problem.cases
            if not case.optional and (problem.is_site or not (case.kwargs or case.axes))
        ]
        trials = [Trial("compute-sanitizer", case, seed=seed) for case in cases]
        started = False
        try:
            arguments = (self._problem_file, str(problem.device), False)
            start_by = min(time.monotonic() + START_SECONDS, deadline)
            with server.worker(SiteWorker, *arguments, deadline=start_by) as worker:
                worker.deadline = deadline
                worker.call("run_bare", "original", trials[0], seconds=300)
                started = True
                worker.call("load", "candidate", binding_file, seconds=300)
                for trial in trials:
                    worker.call("run_bare", "candidate", trial, seconds=300)
        except OutOfTime:
            if started or server.is_closed or time.monotonic() >= deadline:
                raise
            return f"compute-sanitizer does not work on this machine: it did not start in {START_SECONDS} s"
        except (Rejected, CannotRun) as error:
            if not started:  # it fails on the original too, as it does under gVisor
                return f"compute-sanitizer does not work on this machine: {str(error)[:200]}"
            if not (finding := _finding(server.output())):  # it may only have been too slow
                raise Rejected("CRASH", f"under compute-sanitizer: {error}") from None
            raise Rejected("FAIL", f"compute-sanitizer: {finding}") from None
        if finding := _finding(server.output()):
            raise Rejected("FAIL", f"compute-sanitizer: {finding}")
        return ""


def _finding(output: str) -> str:
    found = _FINDING.search(output)
    return " ".join(filter(None, found.groups())) if found else ""
