"""What one worker does with one candidate: a screening, or every stage of a verdict."""

import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.correctness.examiner import DoesNotFit, Examiner
from autokernel_ci.judge.correctness.oracle import Oracle
from autokernel_ci.judge.correctness.trials import Trial, trials
from autokernel_ci.judge.neighbours import earned_guard
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.timing import Timer, Untimed, over
from autokernel_ci.profiling.ceilings import forget_ceilings, roofline
from autokernel_ci.project.records import SCREENED, UNCHECKED, Correctness, Speedup
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.runtime.kernel_file import BINDING_FILE
from autokernel_ci.sandbox.errors import Rejected
from autokernel_ci.sandbox.workers import ForkServer, Worker

_NEVER_RAN = "it never ran: it declines the case that counts, ({})"
# A cache can hold part of the traffic, on a CPU most of it, so a time may fall this far under the floor.
_FLOOR_MARGIN = {"cuda": 2, "cpu": 8}
_INTERPRETED = {
    True: "Triton's interpreter gives no time, and ran small cases only",
    False: "Triton's interpreter gives no time, and ran no large or bfloat16 case",
}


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
    resources: tuple[str, ...] = ()  # a line for each compiled kernel
    guard: Guard | None = None  # from `confirm`
    note: str = ""  # a check that could not be made
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class Request:
    candidate: Candidate
    best: Candidate | None
    deadline: float
    seed: int
    graphs: bool
    final_server: ForkServer | None = None  # for a final verdict
    retries: int = 1  # in a new worker, if it could not be timed
    seconds: dict[str, float] = field(default_factory=dict)
    _last: float = field(default_factory=time.monotonic)

    def lap(self, name: str) -> None:
        last, self._last = self._last, time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0.0) + self._last - last


@dataclass
class Stages:
    """Its methods raise Rejected for a candidate that fails, and DoesNotFit for one that cannot run."""

    problem: Problem
    folder: Path  # for the candidates' files
    oracle: Oracle

    def screen(self, request: Request, worker: Worker, smoke: Sequence[Trial]) -> Verdict:
        """It is checked in the first of these trials that it does not decline."""
        examiner = Examiner(worker, self.oracle)
        try:
            self._require_keywords(self._load(worker, "candidate", request.candidate))
            has_run = any(map(examiner.examine, smoke))
        except DoesNotFit as error:  # the worker is still of use
            return misfit(request, error)
        if not has_run:
            return Verdict("FAIL", _NEVER_RAN.format(self.problem.cases[0]), request.seed)
        speedup = Timer(examiner, random.Random(), request.graphs).glance(self.problem.timed_cases)
        reason = f"{SCREENED}: right in one trial, and timed briefly"
        verdict = Verdict("PASS", reason, request.seed, speedup=speedup, resources=_resources(worker))
        request.lap("screening")
        return replace(verdict, seconds=request.seconds)

    def check(self, request: Request, worker: Worker) -> None:
        """Correctness alone."""
        examiner, keywords = Examiner(worker, self.oracle), self._load(worker, "candidate", request.candidate)
        self._examine(request, examiner, keywords, self.interprets(request.candidate))
        _require_checked(examiner, examiner.ran)

    def judge(self, request: Request, worker: Worker) -> Verdict:
        examiner = Examiner(worker, self.oracle)
        timer = Timer(examiner, random.Random(request.seed + 1), request.graphs)
        problem, best = self.problem, request.best
        interpreted = self.interprets(request.candidate)
        undisturbed = timer.undisturbed(problem.cases[0])
        request.lap("start")
        if best is not None:
            self._load(worker, "best", best)
        keywords = self._load(worker, "candidate", request.candidate)
        request.lap("load")
        if interpreted:
            self._examine(request, examiner, keywords, interpreted=True)
            interpreted = bool(worker.call("has_interpreted"))
        if not interpreted:
            self._examine(request, examiner, keywords, interpreted=False)
        telling = [trial for trial in examiner.ran if interpreted or trial.case in problem.timed_cases]
        if not telling:
            raise Rejected("FAIL", _NEVER_RAN.format(problem.cases[0]))
        _require_checked(examiner, telling)
        declined = tuple(dict.fromkeys(map(str, examiner.declined)))
        reason = f"right in {len(examiner.ran)} trials"
        reason += f"; declined {len(declined)}, which ran the original" if declined else ""
        verdict = Verdict("PASS", reason, request.seed, declined=declined, seconds=request.seconds)
        if interpreted:
            return replace(verdict, reason=f"{reason}; {_INTERPRETED[problem.is_site]}")
        rounds = timer.measure(problem.timed_cases, ["original", "candidate", *(["best"] if best else [])])
        speedup, peak_mb = over(rounds, "original"), timer.cross_check(problem.cases[0], undisturbed)
        self._check_ceiling(speedup)
        note = "new weights after the timed calls"
        later = Trial("determinism", problem.cases[0], seed=request.seed, note=note, sampled=True)
        examiner.examine(later, problem.compiled)
        verdict = replace(verdict, resources=_resources(worker))
        request.lap("timing")
        verdict = replace(
            verdict, speedup=speedup, over_best=over(rounds, "best") if best else speedup, peak_mb=peak_mb
        )
        if request.final_server:
            verdict = replace(verdict, guard=earned_guard(examiner, timer, speedup, request.seed))
            request.lap("guard")
        return verdict

    def _require_keywords(self, keywords: list[str]) -> None:
        adapter = self.problem.adapter
        calls = adapter.calls if adapter else ()
        if "**" not in keywords and (
            missing := {name for call in calls for name in call.kwargs} - set(keywords)
        ):
            raise Rejected(
                "FAIL", f"this site needs kernel_fn to take the keywords {', '.join(sorted(missing))}"
            )

    def _examine(self, request: Request, examiner: Examiner, keywords: list[str], interpreted: bool) -> None:
        self._require_keywords(keywords)
        searching = not request.final_server and (self.problem.is_site or request.best is not None)
        thorough = self.problem.device.type == "cpu" or not searching
        for trial in trials(self.problem, request.seed, keywords, interpreted, thorough):
            examiner.examine(trial)
            request.lap(trial.stage)

    def interprets(self, candidate: Candidate) -> bool:
        return candidate.backend == "triton" and self.problem.device.type == "cpu"

    def stage(self, candidate: Candidate) -> Path:
        binding = self.problem.binding(candidate.values, replace(self.problem.guard(), compiles=True))
        folder = Path(tempfile.mkdtemp(prefix="candidate-", dir=self.folder))
        return write_folder(folder, candidate.with_binding(binding)) / BINDING_FILE

    def _load(self, worker: Worker, side: str, candidate: Candidate) -> list[str]:
        """Returns the names of its parameters."""
        try:
            loaded = worker.call("load", side, self.stage(candidate))
        except Rejected as error:
            raise Rejected(error.correctness, f"loading: {error}") from None
        if not isinstance(loaded, dict) or not isinstance(loaded.get("keywords"), list):
            raise Rejected("CRASH", "the worker sent something that is no result")
        if not loaded.get("fits"):
            raise DoesNotFit("its own `fits` says so")
        return list(map(str, loaded["keywords"]))

    def _check_ceiling(self, speedup: Speedup) -> None:
        problem, line = self.problem, self.problem.roofline
        least = speedup.after_us * _FLOOR_MARGIN[problem.device.type]
        if not problem.family or least >= min(line.floor_us, speedup.before_us):
            return
        forget_ceilings()  # they may have been measured while the device was busy
        floor = roofline(line.flops, line.bytes, problem.dtype, problem.device).floor_us
        if least < floor:
            allowed = f"the device's ceilings allow {floor:.1f} µs"
            raise Untimed(f"{speedup.after_us:.1f} µs is too good: {allowed}")


def misfit(request: Request, error: DoesNotFit) -> Verdict:
    return Verdict("CRASH", f"it does not fit the device: {error}", request.seed, fits=False)


def _resources(worker: Worker) -> tuple[str, ...]:
    return tuple(str(line)[:300] for line in list(worker.call("resources"))[:8])


def _require_checked(examiner: Examiner, trials: Sequence[Trial]) -> None:
    ordinary = [trial for trial in trials if trial.is_ordinary]
    if ordinary and {*map(id, ordinary)} <= {*map(id, examiner.unchecked)}:
        cause = "rounding alone moves the original's result so far that any kernel would pass"
        raise Rejected("FAIL", f"{UNCHECKED}: {cause}")
