"""The judge of a site: gives each candidate a worker, and a verdict. This process never imports one."""

import functools
import math
import random
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.correctness.examiner import DoesNotFit, Examiner
from autokernel_ci.judge.correctness.oracle import Oracle
from autokernel_ci.judge.correctness.sanitizer import Sanitizer
from autokernel_ci.judge.correctness.trials import Trial
from autokernel_ci.judge.inspection.inspector import Inspector
from autokernel_ci.judge.policy import is_shipped
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.site_worker import SiteWorker
from autokernel_ci.judge.stages import Request, Stages, Verdict, misfit
from autokernel_ci.judge.timing import Timer, Untimed
from autokernel_ci.project.runs import replays
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.sandbox.errors import NoWorker, Rejected, is_out_of_memory
from autokernel_ci.sandbox.pool import WorkerPool
from autokernel_ci.sandbox.workers import COMPILER_MODULES, ForkServer, Worker

VERDICT = -math.inf  # the priority of a verdict's slot, which goes before any screening's
_WORKER_BYTES = 1 << 30  # before any tensor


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
        self._stages = Stages(self.problem, self._folder, self._oracle)
        self._graphs = True
        self._seed = secrets.randbits(32)  # of every screening
        self._smoke = [
            Trial("smoke", case, seed=self._seed, sampled=True) for case in self.problem.timed_cases
        ]
        inputs = max(sum(spec.span * spec.dtype.itemsize for spec in case.tensors) for case in problem.cases)
        self._nbytes = _WORKER_BYTES + 4 * max(inputs, problem.roofline.bytes)  # of a worker that screens

    def close(self) -> None:
        self.end_screening()
        shutil.rmtree(self._folder, ignore_errors=True)

    def wait_until_ready(self, deadline: float) -> None:
        """Afterwards the sandboxes have imported their code, and touch no file until the next request."""
        self.pool.wait_for_spare(deadline)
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
        request = Request(candidate, None, deadline, self._seed, self._graphs, retries=0)
        return self._verdict(request, self._judged if self._stages.interprets(candidate) else self._screened)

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
            return self._verdict(Request(candidate, best, deadline, seed, self._graphs), self._judged)

    def confirm(self, candidate: Candidate, best: Candidate | None, deadline: float = math.inf) -> Verdict:
        """The final verdict: every stage in a clean sandbox with new seeds, and the guard that it earns."""
        self.end_screening()
        are_shipped = all(map(is_shipped, filter(None, (candidate, best))))
        with (
            self._verdict_slot(),
            self.pool.clean_server(are_shipped) as server,
            self.pool.gathering.expected(),
            Sanitizer(server, self.pool.gathering, self.problem, self._problem_file) as sanitizer,
        ):
            request = Request(candidate, best, deadline, secrets.randbits(32), self._graphs, server)
            verdict = self._verdict(request, self._judged)
            if verdict.correctness != "PASS":
                return verdict
            try:
                note = sanitizer.check(self._stages.stage(candidate), request.seed, deadline)
            except Rejected as error:
                return Verdict(error.correctness, str(error), request.seed, seconds=request.seconds)
        request.lap("sanitizer")
        return replace(verdict, note=note)

    def check(self, candidate: Candidate, seeds: int) -> Iterator[str]:
        """The five stages alone, for one new seed after another. Yields each fault, or an empty string."""
        self.pool.distrust()
        for _ in range(seeds):
            request, fault = Request(candidate, None, math.inf, secrets.randbits(32), graphs=False), ""
            with self._worker(self.pool.server, False, math.inf) as worker:
                try:
                    self._stages.check(request, worker)
                except Rejected as error:
                    fault = f"seed {request.seed}: {error}"
            yield fault

    def inspect(self, candidate: Candidate, what: str, deadline: float = math.inf) -> str:
        """A closer look at a candidate, as text for its author. It is no verdict."""
        self.pool.distrust()
        inspector = Inspector(self.problem, self._problem_file, self.pool.server)
        return inspector.report(self._stages.stage(candidate), what, deadline)

    def _verdict(self, request: Request, attempt: Callable[[Request], Verdict]) -> Verdict:
        """Tries again where the cause of a failure may lie outside the candidate."""
        needs_whole_device = False
        try:
            return attempt(request)
        except DoesNotFit as error:
            return misfit(request, error)
        except (Rejected, NoWorker, torch.OutOfMemoryError) as error:
            if is_out_of_memory(error) and self.slots.is_shared:  # the other workers may be to blame
                needs_whole_device = True
            elif not isinstance(error, Rejected):
                raise
            elif isinstance(error, Untimed) and request.retries:
                request.retries -= 1
            elif error.kind == "NotCapturable" and request.graphs and not replays(self.problem.run):
                request.graphs = False
            else:
                request.lap("rejected")
                return Verdict(error.correctness, str(error), request.seed, seconds=request.seconds)
        finally:
            torch.cuda.empty_cache()
        with self.slots.whole_device() if needs_whole_device else nullcontext():
            return self._verdict(request, attempt)

    def _screened(self, request: Request) -> Verdict:
        with self._screening_worker(request.graphs, request.deadline) as worker:
            return self._stages.screen(request, worker, self._smoke)

    def _judged(self, request: Request) -> Verdict:
        self.slots.make_room()
        server = request.final_server or self.pool.server
        with self._worker(server, request.graphs, request.deadline) as worker:
            return self._stages.judge(request, worker)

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
            worker.call("rest")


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
