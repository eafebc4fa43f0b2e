"""The judge: one verdict for one candidate. This process never imports a candidate."""

import functools
import math
import random
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.correctness.examiner import DoesNotFit, Examiner
from autokernel_ci.judge.correctness.oracle import Oracle
from autokernel_ci.judge.correctness.sanitizer import Sanitizer
from autokernel_ci.judge.correctness.trials import Trial, trials
from autokernel_ci.judge.inspection.inspector import Inspector
from autokernel_ci.judge.neighbours import earned_guard
from autokernel_ci.judge.policy import is_shipped
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.site_worker import SiteWorker
from autokernel_ci.judge.timing import Timer, Untimed, over
from autokernel_ci.profiling.ceilings import forget_ceilings, roofline
from autokernel_ci.project.records import SCREENED, UNCHECKED, Correctness, Speedup
from autokernel_ci.project.runs import replays
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.runtime.kernel_file import BINDING_FILE
from autokernel_ci.sandbox.errors import Rejected
from autokernel_ci.sandbox.pool import WorkerPool
from autokernel_ci.sandbox.workers import COMPILER_MODULES, ForkServer, Worker

VERDICT = -math.inf  # the priority of a verdict's slot, which goes before any screening's
_WORKER_BYTES = 1 << 30  # before any tensor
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
class _Request:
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


class Judge:
    """Of one problem. Several may share a pool, each in threads of its own."""

    def __init__(self, problem: Problem, pool: WorkerPool) -> None:
        self.pool, self.slots = pool, pool.slots
        self._folder = Path(tempfile.mkdtemp(prefix="site-", dir=pool.folder))
        self._problem_file = self._folder / "problem.pt"
        try:
            problem.save(self._problem_file)
            self.problem = Problem.load(self._problem_file)
        except Exception as error:
            self._problem_file.unlink(missing_ok=True)
            raise CannotRun(f"{problem.id} cannot be copied to a worker: {describe(error)}") from error
        pool.refuse_secrets(self._problem_file)
        self._oracle = Oracle(self.problem)
        self._graphs = True
        self._screening = Trial("smoke", self.problem.cases[0], seed=secrets.randbits(32), sampled=True)
        inputs = max(sum(spec.span * spec.dtype.itemsize for spec in case.tensors) for case in problem.cases)
        self._nbytes = _WORKER_BYTES + 4 * max(inputs, problem.roofline.bytes)  # of a worker that screens

    def close(self) -> None:
        self.end_screening()
        shutil.rmtree(self._folder, ignore_errors=True)

    def wait_until_ready(self, deadline: float) -> None:
        """Afterwards the sandbox has imported its code, and touches no file until the next request."""
        self._worker(self.pool.server, self._graphs, deadline).end()

    def time_original(self, deadline: float) -> float:
        """Microseconds for a mean call."""
        try:
            with self.screening_slot(VERDICT), self._screening_worker(self._graphs, deadline) as worker:
                timer = Timer(Examiner(worker, self._oracle), random.Random(), self._graphs)
                cases = self.problem.timed_cases
                times = [min(timer.undisturbed(case) for _ in range(3)) * case.count for case in cases]
                return sum(times) / sum(case.count for case in cases)
        except Rejected as error:
            if error.kind != "NotCapturable":
                raise CannotRun(f"{self.problem.id} does not run by itself: {error}") from None
        self._graphs = False
        return self.time_original(deadline)

    def screening_slot(self, priority: float) -> AbstractContextManager[None]:
        return self.slots.take(self._nbytes, priority)

    def screen(self, candidate: Candidate, deadline: float = math.inf) -> Verdict:
        """Inside a `screening_slot`: one check and a short timing. They rank, and prove nothing."""
        if not is_shipped(candidate):
            self.pool.distrust()
        request = _Request(candidate, None, deadline, self._screening.seed, self._graphs, retries=0)
        return self._verdict(request, self._judged if self._interprets(candidate) else self._screened)

    def end_screening(self) -> None:
        for graphs in True, False:
            self.slots.end_idle((self._folder, graphs))

    def judge(
        self,
        candidate: Candidate,
        best: Candidate | None = None,
        deadline: float = math.inf,
        seed: int | None = None,
    ) -> Verdict:
        """Check it, then time it beside the original and the best so far. May raise OutOfTime."""
        if not all(map(is_shipped, filter(None, (candidate, best)))):
            self.pool.distrust()
        seed = secrets.randbits(32) if seed is None else seed
        with self._verdict_slot():
            return self._verdict(_Request(candidate, best, deadline, seed, self._graphs), self._judged)

    def confirm(self, candidate: Candidate, best: Candidate | None, deadline: float = math.inf) -> Verdict:
        """The final verdict: every stage in a clean sandbox with new seeds, and the guard that it earns."""
        self.end_screening()
        are_shipped = all(map(is_shipped, filter(None, (candidate, best))))
        with (
            self._verdict_slot(),
            self.pool.clean_server(are_shipped) as server,
            Sanitizer(server, self.problem, self._problem_file) as sanitizer,
        ):
            request = _Request(candidate, best, deadline, secrets.randbits(32), self._graphs, server)
            verdict = self._verdict(request, self._judged)
            if verdict.correctness != "PASS":
                return verdict
            try:
                note = sanitizer.check(self._stage(candidate), request.seed, deadline)
            except Rejected as error:
                return Verdict(error.correctness, str(error), request.seed, seconds=request.seconds)
        request.lap("sanitizer")
        return replace(verdict, note=note)

    def check(self, candidate: Candidate, seeds: int) -> Iterator[str]:
        """The five stages alone, for one new seed after another. Yields each fault, or an empty string."""
        interpreted = self._interprets(candidate)
        self.pool.distrust()
        while seeds:
            with self._worker(self.pool.server, False, math.inf) as worker:
                examiner = Examiner(worker, self._oracle)
                keywords, fault = self._load(worker, "candidate", candidate), ""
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
        self.pool.distrust()
        inspector = Inspector(self.problem, self._problem_file, self.pool.server)
        return inspector.report(self._stage(candidate), what, deadline)

    def _verdict(self, request: _Request, attempt: Callable[[_Request], Verdict]) -> Verdict:
        try:
            return attempt(request)
        except DoesNotFit as error:
            return _misfit(request, error)
        except Rejected as error:
            if isinstance(error, Untimed) and request.retries:
                request.retries -= 1
            elif error.kind == "NotCapturable" and request.graphs and not replays(self.problem.run):
                request.graphs = False
            else:
                request.lap("rejected")
                return Verdict(error.correctness, str(error), request.seed, seconds=request.seconds)
        finally:
            torch.cuda.empty_cache()
        return self._verdict(request, attempt)

    def _screened(self, request: _Request) -> Verdict:
        with self._screening_worker(request.graphs, request.deadline) as worker:
            examiner = Examiner(worker, self._oracle)
            try:
                self._require_keywords(self._load(worker, "candidate", request.candidate))
                has_run = examiner.examine(self._screening)
            except DoesNotFit as error:  # the worker is still of use
                return _misfit(request, error)
            if not has_run:
                return Verdict("FAIL", _NEVER_RAN.format(self.problem.cases[0]), request.seed)
            speedup = Timer(examiner, random.Random(), request.graphs).glance(self.problem.timed_cases)
            resources = _resources(worker)
            worker.call("rest")
        request.lap("screening")
        reason = f"{SCREENED}: right in one trial, and timed briefly"
        return Verdict(
            "PASS", reason, request.seed, speedup=speedup, resources=resources, seconds=request.seconds
        )

    def _judged(self, request: _Request) -> Verdict:
        self.slots.make_room()
        with self._worker(
            request.final_server or self.pool.server, request.graphs, request.deadline
        ) as worker:
            examiner = Examiner(worker, self._oracle)
            timer = Timer(examiner, random.Random(request.seed + 1), request.graphs)
            return self._every_stage(request, examiner, timer)

    def _every_stage(self, request: _Request, examiner: Examiner, timer: Timer) -> Verdict:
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
        verdict = replace(verdict, resources=_resources(examiner.worker))
        request.lap("timing")
        verdict = replace(
            verdict, speedup=speedup, over_best=over(rounds, "best") if best else speedup, peak_mb=peak_mb
        )
        if request.final_server:
            verdict = replace(verdict, guard=earned_guard(problem, examiner, timer, request.seed))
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

    def _examine(self, request: _Request, examiner: Examiner, keywords: list[str], interpreted: bool) -> None:
        self._require_keywords(keywords)
        searching = not request.final_server and (self.problem.is_site or request.best is not None)
        thorough = self.problem.device.type == "cpu" or not searching
        for trial in trials(self.problem, request.seed, keywords, interpreted, thorough):
            examiner.examine(trial)
            request.lap(trial.stage)

    def _verdict_slot(self) -> AbstractContextManager[None]:
        return self.slots.take(2 * self._nbytes, VERDICT)

    def _worker(self, server: ForkServer, graphs: bool, deadline: float) -> Worker:
        return server.worker(
            SiteWorker, self._problem_file, str(self.problem.device), graphs, deadline=deadline
        )

    @contextmanager
    def _screening_worker(self, graphs: bool, deadline: float) -> Iterator[Worker]:
        """No verdict rests on it, so it serves one candidate after another."""
        start = functools.partial(self._worker, self.pool.server, graphs, deadline)
        with self.slots.reused_worker((self._folder, graphs), self._nbytes, start) as worker:
            worker.deadline = deadline
            yield worker

    def _stage(self, candidate: Candidate) -> Path:
        binding = self.problem.binding(candidate.values, replace(self.problem.guard(), compiles=True))
        folder = Path(tempfile.mkdtemp(prefix="candidate-", dir=self._folder))
        return write_folder(folder, candidate.with_binding(binding)) / BINDING_FILE

    def _load(self, worker: Worker, side: str, candidate: Candidate) -> list[str]:
        """Returns the names of its parameters."""
        try:
            loaded = worker.call("load", side, self._stage(candidate))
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


@contextmanager
def open_judge(
    problem: Problem, scratch: Path, read_only: Sequence[Path] = (), patience: float = 60
) -> Iterator[Judge]:
    """A judge with a pool of its own."""
    with problem_pool(problem, scratch, read_only, patience) as pool:
        yield Judge(problem, pool)


def problem_pool(
    problem: Problem, scratch: Path, read_only: Sequence[Path], patience: float = 60
) -> WorkerPool:
    modules = problem.module.modules() if problem.module is not None else ()
    preload = worker_modules([problem.owner, *map(type, modules)], problem.compiled)
    return WorkerPool(scratch, problem.device, read_only, preload, patience)


def worker_modules(classes: Iterable[type], compiles: bool) -> list[str]:
    """What a fork server should import, so that its workers need not."""
    return sorted({cls.__module__ for cls in (SiteWorker, *classes)}) + COMPILER_MODULES * compiles


def _misfit(request: _Request, error: DoesNotFit) -> Verdict:
    return Verdict("CRASH", f"it does not fit the device: {error}", request.seed, fits=False)


def _resources(worker: Worker) -> tuple[str, ...]:
    return tuple(str(line)[:300] for line in list(worker.call("resources"))[:8])


def _require_checked(examiner: Examiner, trials: Sequence[Trial]) -> None:
    ordinary = [trial for trial in trials if trial.is_ordinary]
    if ordinary and {*map(id, ordinary)} <= {*map(id, examiner.unchecked)}:
        cause = "rounding alone moves the original's result so far that any kernel would pass"
        raise Rejected("FAIL", f"{UNCHECKED}: {cause}")
