"""The judge: one verdict for one candidate. This process never imports a candidate."""

import math
import random
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.correctness import DoesNotFit, Examiner
from autokernel_ci.judge.neighbours import earned_guard
from autokernel_ci.judge.oracle import Oracle
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.timing import Timer, over
from autokernel_ci.judge.trials import trials
from autokernel_ci.judge.workers import Rejected, Server
from autokernel_ci.project.records import Correctness, Speedup
from autokernel_ci.runtime.binding import BINDING_FILE
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.runtime.guard import Guard

# A cache can hold part of the traffic, on a CPU most of it, so a time may fall this far under the floor.
_FLOOR_MARGIN = {"cuda": 2, "cpu": 8}


@dataclass(frozen=True)
class Verdict:
    correctness: Correctness
    reason: str
    seed: int  # replays the same trials
    fits: bool = True
    speedup: Speedup | None = None  # over the original
    over_best: Speedup | None = None
    peak_mb: float | None = None
    declined: tuple[str, ...] = ()
    guard: Guard | None = None  # from `confirm`
    seconds: dict[str, float] = field(default_factory=dict)


class Judge:
    def __init__(
        self, problem: Problem, scratch: Path, read_only: Sequence[Path] = (), patience: float = 60
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="judge-", dir=scratch))
        self._problem_file = self._folder / "problem.pt"
        modules = problem.module.modules() if problem.module is not None else ()
        preload = sorted({problem.owner.__module__, *(type(module).__module__ for module in modules)})
        self._new_server = lambda: Server(self._folder, problem.device, read_only, preload, patience)
        self._server = self._new_server()
        try:
            problem.save(self._problem_file)
            self.problem = Problem.load(self._problem_file)
        except Exception as error:
            self.close()
            raise CannotRun(f"{problem.id} cannot be copied to a worker: {describe(error)}") from error
        self._oracle = Oracle(self.problem)
        self._graphs = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def time_original(self, deadline: float) -> float:
        """Microseconds for a mean call."""
        try:
            with self._session(secrets.randbits(32), deadline, self._graphs) as (_, timer):
                cases = self.problem.timed_cases
                times = [min(timer.undisturbed(case) for _ in range(3)) * case.count for case in cases]
                return sum(times) / sum(case.count for case in cases)
        except Rejected as error:
            if error.kind != "NotCapturable":
                raise CannotRun(f"{self.problem.id} does not run by itself: {error}") from None
        self._graphs = False
        return self.time_original(deadline)

    def judge(
        self,
        candidate: Candidate,
        best: Candidate | None = None,
        deadline: float = math.inf,
        seed: int | None = None,
    ) -> Verdict:
        """Check it, then time it beside the original and the best so far. Raises OutOfTime at the deadline."""
        return self._verdict(candidate, best, deadline, secrets.randbits(32) if seed is None else seed, False)

    def confirm(self, candidate: Candidate, best: Candidate | None, deadline: float) -> Verdict:
        """Judge a winner again, in a new sandbox with new seeds, and find the guard that it has earned."""
        self._server.close()
        self._server = self._new_server()
        return self._verdict(candidate, best, deadline, secrets.randbits(32), True)

    def _verdict(
        self, candidate: Candidate, best: Candidate | None, deadline: float, seed: int, final: bool
    ) -> Verdict:
        seconds: dict[str, float] = {}
        graphs = self._graphs
        while True:
            try:
                return self._attempt(candidate, best, deadline, seed, final, graphs, _Laps(seconds))
            except DoesNotFit as error:
                return Verdict(
                    "CRASH", f"it does not fit the device: {error}", seed, fits=False, seconds=seconds
                )
            except Rejected as error:
                if error.kind != "NotCapturable" or self.problem.run == "cuda-graph":
                    return Verdict(error.correctness, str(error), seed, seconds=seconds)
                graphs = False

    def _attempt(
        self,
        candidate: Candidate,
        best: Candidate | None,
        deadline: float,
        seed: int,
        final: bool,
        graphs: bool,
        laps: "_Laps",
    ) -> Verdict:
        problem = self.problem
        interpreted = candidate.backend == "triton" and problem.device.type == "cpu"
        guard = replace(problem.guard(), compiles=True)
        with self._session(seed, deadline, graphs) as (examiner, timer):
            undisturbed = 0.0 if interpreted else timer.undisturbed(problem.cases[0])
            laps.mark("start")
            loaded = self._load(examiner, "candidate", candidate, guard)
            laps.mark("load")
            for trial in trials(problem, seed, loaded["keywords"], interpreted):
                examiner.examine(trial)
                laps.mark(trial.stage)
            if (
                not any(interpreted or trial.case in problem.timed_cases for trial in examiner.ran)
                or not examiner.ran
            ):
                raise Rejected(
                    "FAIL", f"it never ran: it declines the case that counts, ({problem.cases[0]})"
                )
            declined = tuple(dict.fromkeys(map(str, examiner.declined)))
            reason = (
                f"right in {len(examiner.ran)} trials"
                + f"; declined {len(declined)}, which ran the original" * bool(declined)
            )
            verdict = Verdict("PASS", reason, seed, declined=declined, seconds=laps.seconds)
            if interpreted:
                return replace(verdict, reason=f"{reason}; Triton's interpreter gives no time")
            if best is not None:
                self._load(examiner, "best", best, guard)
            rounds = timer.measure(
                problem.timed_cases, ["original", "candidate", *(["best"] if best else [])]
            )
            verdict = replace(
                verdict,
                speedup=over(rounds, "original"),
                over_best=over(rounds, "best" if best else "original"),
                peak_mb=timer.cross_check(problem.cases[0], undisturbed),
            )
            self._check_ceiling(over(rounds, "original"))
            laps.mark("timing")
            if final:
                verdict = replace(verdict, guard=earned_guard(problem, examiner, timer, seed))
                laps.mark("guard")
            return verdict

    @contextmanager
    def _session(self, seed: int, deadline: float, graphs: bool) -> Iterator[tuple[Examiner, Timer]]:
        with self._server.worker(
            "site", self._problem_file, str(self.problem.device), graphs, deadline=deadline
        ) as worker:
            examiner = Examiner(worker, self._oracle)
            yield examiner, Timer(examiner, random.Random(seed + 1), graphs)

    def _load(
        self, examiner: Examiner, side: str, candidate: Candidate, guard: Guard
    ) -> dict[str, list[str]]:
        files = candidate.with_binding(self.problem.binding(candidate.values, guard))
        folder = write_folder(self._folder / side, files)
        for stale in {path.name for path in folder.iterdir()} - files.keys():
            (folder / stale).unlink()
        try:
            loaded = examiner.worker.call("load", side, folder / BINDING_FILE)
        except Rejected as error:
            raise Rejected(error.correctness, f"loading: {error}") from None
        if not isinstance(loaded, dict) or not isinstance(loaded.get("keywords"), list):
            raise Rejected("CRASH", "the worker sent something that is no result")
        if not loaded.get("fits"):
            raise DoesNotFit("its own `fits` says so")
        return loaded

    def _check_ceiling(self, speedup: Speedup) -> None:
        floor = min(self.problem.roofline.floor_us, speedup.before_us)
        if self.problem.family and speedup.after_us * _FLOOR_MARGIN[self.problem.device.type] < floor:
            raise Rejected(
                "FAIL",
                f"timing: {speedup.after_us:.1f} µs is too good: the device's ceilings allow {floor:.1f} µs",
            )


class _Laps:
    def __init__(self, seconds: dict[str, float]) -> None:
        self.seconds = seconds
        self._last = time.monotonic()

    def mark(self, name: str) -> None:
        last, self._last = self._last, time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0.0) + self._last - last
