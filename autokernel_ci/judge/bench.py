"""The judge: one verdict for one candidate. This process never imports a candidate."""

import functools
import math
import random
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.correctness.examiner import DoesNotFit, Examiner
from autokernel_ci.judge.correctness.oracle import Oracle
from autokernel_ci.judge.correctness.sanitizer import Sanitizer
from autokernel_ci.judge.correctness.trials import Trial, trials
from autokernel_ci.judge.inspection.inspector import Inspector
from autokernel_ci.judge.neighbours import earned_guard
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.timing import Timer, Untimed, over
from autokernel_ci.profiling.ceilings import forget_ceilings, roofline
from autokernel_ci.project.records import UNCHECKED, Correctness, Speedup
from autokernel_ci.project.runs import replays
from autokernel_ci.project.work_folder import work_folder
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.runtime.kernel_file import BINDING_FILE
from autokernel_ci.sandbox.workers import COMPILER_MODULES, Rejected, Server, Worker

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
class _Request:
    candidate: Candidate
    best: Candidate | None
    deadline: float
    seed: int
    graphs: bool
    final: bool = False
    retries: int = 1  # in a new worker, if it could not be timed
    seconds: dict[str, float] = field(default_factory=dict)
    _last: float = field(default_factory=time.monotonic)

    def lap(self, name: str) -> None:
        last, self._last = self._last, time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0.0) + self._last - last


class Judge:
    def __init__(
        self, problem: Problem, scratch: Path, read_only: Sequence[Path] = (), patience: float = 60
    ) -> None:
        self._cleanup = ExitStack()
        self._folder = self._cleanup.enter_context(work_folder(scratch))
        self._problem_file = self._folder / "problem.pt"
        modules = problem.module.modules() if problem.module is not None else ()
        preload = sorted({problem.owner.__module__, *(type(module).__module__ for module in modules)})
        preload += COMPILER_MODULES * problem.compiled
        self._new_server = functools.partial(
            Server, self._folder, problem.device, read_only, preload, patience
        )
        self._server = self._new_server()
        # On a CPU, a second start would disturb the timings.
        self._spare = self._new_server() if problem.device.type == "cuda" and problem.is_site else None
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
        for server in filter(None, (self._server, self._spare)):
            server.close()
        self._cleanup.close()

    @property
    def folder(self) -> Path:
        """All that it stages for its workers."""
        return self._folder

    @property
    def server(self) -> Server:
        """Its sandbox, for another kind of worker that needs the same builds."""
        return self._server

    def wait_until_ready(self, deadline: float) -> None:
        """Afterwards the sandbox has imported its code, and touches no file until the next request."""
        with self._session(0, deadline, self._graphs):
            pass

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
        """Check it, then time it beside the original and the best so far. May raise OutOfTime."""
        seed = secrets.randbits(32) if seed is None else seed
        return self._verdict(_Request(candidate, best, deadline, seed, self._graphs))

    def confirm(self, candidate: Candidate, best: Candidate | None, deadline: float = math.inf) -> Verdict:
        """Judge a winner again, in a new sandbox with new seeds, and find the guard that it has earned."""
        self._server.close()
        self._server, self._spare = self._spare or self._new_server(), None
        request = _Request(candidate, best, deadline, secrets.randbits(32), self._graphs, final=True)
        with Sanitizer(self._new_server, self.problem, self._problem_file) as sanitizer:
            verdict = self._verdict(request)
            if verdict.correctness != "PASS":
                return verdict
            try:
                note = sanitizer.check(self._folder / "candidate" / BINDING_FILE, request.seed, deadline)
            except Rejected as error:
                return Verdict(error.correctness, str(error), request.seed, seconds=request.seconds)
        request.lap("sanitizer")
        return replace(verdict, note=note)

    def check(self, candidate: Candidate, seeds: int) -> Iterator[str]:
        """The five stages alone, for one new seed after another. Yields each fault, or an empty string."""
        interpreted = self._interprets(candidate)
        while seeds:
            with self._session(0, math.inf, graphs=False) as (examiner, _):
                keywords, fault = self._load(examiner.worker, "candidate", candidate), ""
                while seeds and not fault:
                    request = _Request(candidate, None, math.inf, secrets.randbits(32), graphs=False)
                    try:
                        self._examine(request, examiner, keywords, interpreted)
                        _require_checked(examiner, examiner.ran)
                    except Rejected as error:
                        fault = f"seed {request.seed}: {error}"
                    seeds -= 1
                    yield fault

    def _interprets(self, candidate: Candidate) -> bool:
        return candidate.backend == "triton" and self.problem.device.type == "cpu"

    def inspect(self, candidate: Candidate, what: str, deadline: float = math.inf) -> str:
        """A closer look at a candidate, as text for its author. It is no verdict."""
        binding_file = self._stage("candidate", candidate)
        inspector = Inspector(self.problem, self._problem_file, self._server)
        return inspector.report(binding_file, what, deadline)

    def _verdict(self, request: _Request) -> Verdict:
        try:
            with self._session(request.seed, request.deadline, request.graphs) as (examiner, timer):
                return self._attempt(request, examiner, timer)
        except DoesNotFit as error:
            return Verdict("CRASH", f"it does not fit the device: {error}", request.seed, fits=False)
        except Rejected as error:
            if isinstance(error, Untimed) and request.retries:
                request.retries -= 1
            elif error.kind == "NotCapturable" and request.graphs and not replays(self.problem.run):
                request.graphs = False
            else:
                request.lap("rejected")
                return Verdict(error.correctness, str(error), request.seed, seconds=request.seconds)
        return self._verdict(request)

    def _attempt(self, request: _Request, examiner: Examiner, timer: Timer) -> Verdict:
        problem, best = self.problem, request.best
        interpreted = self._interprets(request.candidate)
        undisturbed = timer.undisturbed(problem.cases[0])
        request.lap("start")
        if best is not None:
            self._load(examiner.worker, "best", best)
        keywords = self._load(examiner.worker, "candidate", request.candidate)
        request.lap("load")
        if interpreted:
            self._examine(request, examiner, keywords, interpreted=True)
            interpreted = bool(examiner.worker.call("has_interpreted"))
        if not interpreted:
            self._examine(request, examiner, keywords, interpreted=False)
        telling = [trial for trial in examiner.ran if interpreted or trial.case in problem.timed_cases]
        if not telling:
            raise Rejected("FAIL", f"it never ran: it declines the case that counts, ({problem.cases[0]})")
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
        resources = examiner.worker.call("resources")
        verdict = replace(verdict, resources=tuple(str(line)[:300] for line in list(resources)[:8]))
        request.lap("timing")
        verdict = replace(
            verdict, speedup=speedup, over_best=over(rounds, "best") if best else speedup, peak_mb=peak_mb
        )
        if request.final:
            verdict = replace(verdict, guard=earned_guard(problem, examiner, timer, request.seed))
            request.lap("guard")
        return verdict

    def _examine(self, request: _Request, examiner: Examiner, keywords: list[str], interpreted: bool) -> None:
        adapter = self.problem.as_taken_by(request.candidate).adapter
        calls = adapter.calls if adapter else ()
        if "**" not in keywords and (
            missing := {name for call in calls for name in call.kwargs} - set(keywords)
        ):
            raise Rejected(
                "FAIL", f"this site needs kernel_fn to take the keywords {', '.join(sorted(missing))}"
            )
        searching = not request.final and (self.problem.is_site or request.best is not None)
        thorough = self.problem.device.type == "cpu" or not searching
        for trial in trials(self.problem, request.seed, keywords, interpreted, thorough):
            examiner.examine(trial)
            request.lap(trial.stage)

    @contextmanager
    def _session(self, seed: int, deadline: float, graphs: bool) -> Iterator[tuple[Examiner, Timer]]:
        arguments = (self._problem_file, str(self.problem.device), graphs)
        with self._server.worker("site", *arguments, deadline=deadline) as worker:
            examiner = Examiner(worker, self._oracle)
            yield examiner, Timer(examiner, random.Random(seed + 1), graphs)

    def _stage(self, side: str, candidate: Candidate) -> Path:
        problem = self.problem.as_taken_by(candidate)
        binding = problem.binding(candidate.values, replace(problem.guard(), compiles=True))
        shutil.rmtree(self._folder / side, ignore_errors=True)
        return write_folder(self._folder / side, candidate.with_binding(binding)) / BINDING_FILE

    def _load(self, worker: Worker, side: str, candidate: Candidate) -> list[str]:
        """Returns the names of its parameters."""
        try:
            loaded = worker.call("load", side, self._stage(side, candidate))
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


def _require_checked(examiner: Examiner, trials: Sequence[Trial]) -> None:
    ordinary = [trial for trial in trials if trial.is_ordinary]
    if ordinary and {*map(id, ordinary)} <= {*map(id, examiner.unchecked)}:
        cause = "rounding alone moves the original's result so far that any kernel would pass"
        raise Rejected("FAIL", f"{UNCHECKED}: {cause}")
