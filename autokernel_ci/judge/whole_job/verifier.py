"""The whole model, with and without bindings, side by side in a fresh process."""

import gc
import logging
import math
import random
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.judge.correctness.compare import Comparison, Expected
from autokernel_ci.judge.correctness.examiner import read_outcome
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.timing import Untimed
from autokernel_ci.judge.whole_job.choices import Script
from autokernel_ci.judge.whole_job.compare import compare_compiled, compare_step, repeats
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.measure import stats
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import Settings
from autokernel_ci.project.records import Speedup
from autokernel_ci.project.runs import compiles
from autokernel_ci.project.work_folder import work_folder
from autokernel_ci.project.workload import load_workload
from autokernel_ci.runtime.device import device_slug, dtype_name
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.tensors import named_tensors
from autokernel_ci.sandbox.workers import Rejected, Server, Worker

MAX_PAIRS = 300
MIN_PAIRS = 20  # unless time runs out first
PRECISION = 0.003
WRONG = "wrong outputs"  # the kind of a rejection that no noise or busy card explains
_WARM_UP_SECONDS = 1800  # torch.compile of a large model
RESIZED = (
    "rounding tips a choice, so the two sides give outputs of other sizes and do other work. "
    "Fix the workload's length, as with min_new_tokens"
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Side:
    """The model with one set of bindings."""

    name: str
    comparison: Comparison
    hits: dict[str, int] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)


@dataclass
class Expectations:
    """Compiled code draws other dropout masks, and may round otherwise where a model magnifies that."""

    eager: Expected
    compiled: Expected | None = None  # around the compiled model's outputs, if those are not eager's


class Verifier:
    def __init__(self, worker: Worker, expected: Expectations, seed: int, run: str) -> None:
        self._worker, self._expected, self._seed, self._run = worker, expected, seed, run
        self._runs: dict[str, str] = {}  # of each side
        self._first: dict[str, Outcome] = {}  # of each side that passed on the original's choices
        self._has_kernels = False
        self._rng = random.Random(seed)
        self._step_seconds = 0.0
        self._times: dict[str, list[float]] = defaultdict(list)  # of each side's settled steps

    def add(self, name: str, files: Sequence[Path], run: str | None = None) -> Side:
        """Raises Rejected if the bindings take the worker down, after which it is of no use."""
        self._runs[name], self._has_kernels = run or self._run, self._has_kernels or bool(files)
        reply = self._worker.call("add", name, list(files), self._runs[name], seconds=_WARM_UP_SECONDS)
        self._first.pop(name, None)
        comparison = self._check(name)
        # Only a worker that no kernel has touched may say what is expected.
        may_differ = comparison.is_wrong and run is None and compiles(self._run)
        if may_differ and not self._has_kernels:
            comparison = self._follow_compiled(name, comparison)
        if comparison.is_wrong and not files and run is None and not (may_differ and self._has_kernels):
            error = (
                f"with no kernel in it, the model differs between two processes: {comparison.fault}. "
                "The factory must take its randomness from torch's, NumPy's or Python's global generator, "
                "and return a reset() if a step changes state."
            )
            raise CannotRun(self._worker.server.hidden.explain_workload(error))
        self._step_seconds = max(self._step_seconds, self._step(name)[0] / 1e6)
        return Side(name, comparison, dict(reply["hits"]), dict(reply["unused"]))

    def _follow_compiled(self, name: str, difference: Comparison) -> Comparison:
        self._step(name)
        outcome = self._outcome()
        if self._expected.compiled or self.add(f"{name} in eager", [], "eager").comparison.fault:
            return difference
        if not (moved := self._expected.eager.around(outcome)).is_moved:
            raise CannotRun(f"with no kernel in it, torch.compile makes the model wrong: {difference.fault}")
        log.info("  compiled, the model differs from eager, so kernels are held to its own outputs")
        self._expected.compiled = moved
        self._step(name)
        return self._check(name)

    def speedup(self, before: Side, after: Side, seconds: float) -> Speedup:
        """Raises Untimed if a second measurement cannot be trusted either."""
        if before.comparison.is_resized or after.comparison.is_resized:
            raise Untimed(RESIZED)
        try:
            return self._speedup(before, after, seconds)
        except Untimed:
            return self._speedup(before, after, seconds)

    def _speedup(self, before: Side, after: Side, seconds: float) -> Speedup:
        """Steps in pairs, in random order, until the interval is narrow or `seconds` have passed."""
        times: dict[str, list[float]] = {before.name: [], after.name: []}
        gaps: dict[str, list[float]] = {before.name: [], after.name: []}
        audited, end = self._rng.randrange(stats.MIN_PAIRS), time.monotonic() + seconds
        for pair in range(1, MAX_PAIRS + 1):
            for name in self._rng.sample(list(times), 2):
                reported, seen = self._step(name, settle=True)
                times[name].append(reported)
                gaps[name].append(seen - reported)
                if pair == audited + 1 and name == after.name and not after.comparison.fault:
                    self._audit(name)
            if pair >= stats.MIN_PAIRS:
                result = stats.speedup(times[before.name], times[after.name])
                if time.monotonic() > end or (pair >= MIN_PAIRS and stats.is_precise(result, PRECISION)):
                    break
        hidden = statistics.median(gaps[after.name]) - statistics.median(gaps[before.name])
        if result.ratio > 1 and hidden > max(
            1000, (result.before_us - result.after_us) / 2, 0.02 * result.before_us
        ):
            raise Untimed(f"the judge's clock sees {hidden:.0f} µs a step that the worker does not report")
        return result

    def _audit(self, name: str) -> None:
        comparison = self._check(name)
        if comparison.is_doubt:
            raise Rejected("FAIL", comparison.fault)
        if comparison.fault:
            raise Rejected("FAIL", f"a timed step is wrong: {comparison.fault}", WRONG)

    def check_after_steps(self, side: Side, seconds: float) -> Comparison:
        """A kernel may be right at first, and wrong once it has run for a while."""
        end = time.monotonic() + seconds
        for _ in range(2 * MIN_PAIRS):
            self._step(side.name)
            if time.monotonic() > end:
                break
        return self._check(side.name)

    def time(self, side: Side, seconds: float) -> tuple[float, float]:
        """The middle of the side's timed steps so far, and its interval's half-width as a fraction."""
        times, end = self._times[side.name], time.monotonic() + seconds
        while len(times) < stats.MIN_PAIRS or (len(times) < MIN_PAIRS and time.monotonic() < end):
            self._step(side.name, settle=True)
        median = stats.speedup(times, [1.0] * len(times))
        return median.ratio, (median.high - median.low) / 2 / median.ratio

    def peak_mb(self, side: Side) -> float:
        reported = self._worker.call("peak_bytes", side.name, seconds=_WARM_UP_SECONDS)
        if type(reported) is not int or reported < 0:
            raise Rejected("FAIL", "the worker reports a peak of memory that is no size")
        return reported / 2**20

    def _step(self, name: str, settle: bool = False) -> tuple[float, float]:
        """Microseconds by the worker's clock and by the judge's."""
        self._worker.call("prepare", name, settle, seconds=_WARM_UP_SECONDS)
        start = time.perf_counter()
        reported = self._worker.call(
            "step", seconds=max(60, 20 * self._step_seconds) if self._step_seconds else _WARM_UP_SECONDS
        )
        seen = 1e6 * (time.perf_counter() - start)
        if type(reported) is not float or not 0 < reported <= seen:
            raise Rejected("FAIL", "the worker reports a time that the judge's clock rules out")
        if settle:
            self._times[name].append(reported)
        return reported, seen

    def _check(self, name: str) -> Comparison:
        """Of the last step, which was this side's."""
        outcome, moved = self._outcome(), self._expected.compiled
        comparison = self._against_eager(name, outcome)
        if comparison.fault and moved and compiles(self._runs[name]):
            comparison = compare_compiled(outcome, moved)
        for site, error in self._worker.call("broken", name).items():
            comparison = replace(comparison, fault=f"the kernel for {site}: {error}")
        return comparison

    def _against_eager(self, name: str, outcome: Outcome) -> Comparison:
        expected, first = self._expected.eager, self._first.get(name)
        if first and repeats(outcome, first, expected):
            return Comparison()

        def follow(script: Script) -> Any:
            return self._worker.call("follow", name, script, self._seed, seconds=_WARM_UP_SECONDS)

        def without_graph() -> Outcome:
            self._worker.call("step_without_graph", name, seconds=_WARM_UP_SECONDS)
            return self._outcome()

        comparison = compare_step(outcome, expected, follow, lambda: first or without_graph())
        if comparison.is_forced:
            self._first[name] = outcome
        return comparison

    def _outcome(self) -> Outcome:
        return read_outcome(self._worker.call("outcome", self._seed))


class ModelJudge:
    """Holds a workload's expected outputs, and starts workers to hold against them."""

    def __init__(
        self, project: Project, name: str, device: torch.device, read_only: Sequence[Path] = ()
    ) -> None:
        self._project, self._device = project, device
        self.name, self.device, self.run = name, device_slug(device), project.config.workloads[name].run
        self.inputs = ""  # their shapes and dtypes, once entered
        self._read_only = [*project.visible(), *read_only]
        self._seed = secrets.randbits(32)
        self._cleanup = ExitStack()

    def __enter__(self) -> "ModelJudge":
        with ExitStack() as cleanup:
            project = self._project
            folder = cleanup.enter_context(work_folder(project.scratch("work")))
            workload = load_workload(project, self.name, self._device)
            tensors = named_tensors(workload.inputs).values()
            self.inputs = ", ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in tensors)
            self.inputs += f"; autocast to {workload.config.autocast}" * bool(workload.config.autocast)
            preload = sorted({type(module).__module__ for module in workload.model.modules()})
            self._server = Server(folder, self._device, self._read_only, preload)
            cleanup.callback(self._server.close)
            self._expected = Expectations(expected_outputs(workload, self._seed))
            del workload  # the worker builds its own, and two may not fit
            gc.collect()
            torch.cuda.empty_cache()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def follows_compiled(self, deadline: float) -> bool:
        """Tries the model with no kernels. True if that has changed what is expected of them."""
        if self._expected.compiled or not compiles(self.run):
            return False
        with self.verifier(deadline) as verifier:
            verifier.add("original", [])
        return self._expected.compiled is not None

    @contextmanager
    def verifier(self, deadline: float = math.inf) -> Iterator[Verifier]:
        arguments = (self._project, self.name, str(self._device), Settings.current())
        with self._server.worker("model", *arguments, deadline=deadline) as worker:
            yield Verifier(worker, self._expected, self._seed, self.run)
