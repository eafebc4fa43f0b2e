"""The whole model, with and without bindings, side by side in a fresh process."""

import itertools
import logging
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from autokernel_ci.judge.correctness.compare import Comparison, Expected
from autokernel_ci.judge.correctness.examiner import read_outcome
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.timing import Untimed
from autokernel_ci.judge.whole_job.choices import Script
from autokernel_ci.judge.whole_job.compare import compare_compiled, compare_step, repeats
from autokernel_ci.judge.whole_job.worker import SETTLE_SECONDS
from autokernel_ci.measure import stats
from autokernel_ci.measure.stopping import USUAL_PAIRS, Question, StoppingRule
from autokernel_ci.project.records import Speedup
from autokernel_ci.project.runs import compiles
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.errors import Rejected
from autokernel_ci.sandbox.workers import Worker

SAMPLE_SECONDS = 0.05  # a sample is the median of as many steps as fit in this
MOST_STEPS = 20
SETTLES_ITSELF_SECONDS = 1.0  # a step this long sets the card's clocks in its own first part
WRONG = "wrong outputs"  # the kind of a rejection that no noise or busy card explains
_WARM_UP_SECONDS = 1800  # torch.compile of a large model
RESIZED = (
    "rounding tips a choice, so the two sides give outputs of other sizes and do other work. "
    "Fix the workload's length, as with min_new_tokens"
)
log = logging.getLogger(__name__)


def sample_seconds(step_seconds: float, device: torch.device) -> float:
    """For one side's turn in a race."""
    return max(step_seconds, SAMPLE_SECONDS) + max(step_seconds, SETTLE_SECONDS) * (device.type == "cuda")


@dataclass(frozen=True)
class Side:
    """The model with one set of bindings."""

    name: str
    comparison: Comparison
    hits: dict[str, int] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # why parts of recipes did not compile
    first_step_seconds: float = 0  # of one core's work


@dataclass
class Expectations:
    """Compiled code draws other dropout masks, and may round otherwise where a model magnifies that."""

    eager: Expected
    compiled: Expected | None = None  # around the compiled model's outputs, if those are not eager's


class Verifier:
    """One worker, which holds the model with any number of sets of bindings."""

    def __init__(self, worker: Worker, expected: Expectations | None, seed: int, run: str) -> None:
        """With nothing `expected`, it only times."""
        self.latest = ""  # the side that the worker last ran, which is to blame if it fails
        self._worker, self._expected, self._seed, self._run = worker, expected, seed, run
        self._is_compiled: dict[str, bool] = {}  # by its user, for each side
        self._seconds: dict[str, float] = {}  # of each side's last step
        self._first: dict[str, Outcome] = {}  # of each side that passed on the original's choices
        self._has_kernels = False
        self._rng = random.Random(seed)
        self._step_seconds = 0.0  # of the slowest side
        self._times: dict[str, list[float]] = defaultdict(list)  # of each side's settled steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.end()

    @property
    def deadline(self) -> float:
        return self._worker.deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self._worker.deadline = deadline

    def least_seconds(self, sides: int) -> float:
        """About what the shortest race of so many sides takes."""
        return stats.MIN_PAIRS * (1 + sides) * sample_seconds(self._step_seconds, self._worker.server.device)

    def rest(self) -> None:
        self._worker.call("rest")

    def inputs(self) -> str:
        return str(self._worker.call("inputs"))

    def sizes(self) -> dict[str, int]:
        return {str(size): int(count) for size, count in self._worker.call("sizes").items()}

    def add(
        self, name: str, files: Sequence[Path], is_eager: bool = False, unread_padding: bool = False
    ) -> Side:
        """Raises Rejected if the bindings take the worker down, after which it is of no use."""
        self._has_kernels |= bool(files)
        self.latest = name
        reply = self._worker.call(
            "add", name, list(files), is_eager, unread_padding, seconds=_WARM_UP_SECONDS
        )
        self._is_compiled[name] = bool(reply["is_compiled"])
        self._first.pop(name, None)
        comparison = self._check(name)
        # Only a worker that no kernel has touched may say what is expected.
        may_differ = comparison.is_wrong and not is_eager and compiles(self._run)
        if may_differ and not self._has_kernels:
            comparison = self._follow_compiled(name, comparison)
        if comparison.is_wrong and not files and not is_eager and not (may_differ and self._has_kernels):
            error = (
                f"with no kernel in it, the model differs between two processes: {comparison.fault}. "
                "The factory must take its randomness from torch's, NumPy's or Python's global generator, "
                "and return a reset() if a step changes state."
            )
            raise CannotRun(self._worker.server.hidden.explain_workload(error))
        self._step_seconds = max(self._step_seconds, self._step(name)[0] / 1e6)
        hits, unused, failures = (dict(reply[key]) for key in ("hits", "unused", "failures"))
        return Side(name, comparison, hits, unused, failures, float(reply["first_step_seconds"]))

    def check_against(self, expected: Expectations, side: Side) -> Comparison:
        """For a worker that has only timed so far."""
        self._expected = expected
        self._step(side.name)
        return self._check(side.name)

    def _follow_compiled(self, name: str, difference: Comparison) -> Comparison:
        assert self._expected is not None
        self._step(name)
        outcome = self._outcome()
        if self._expected.compiled or self.add(f"{name} in eager", [], is_eager=True).comparison.fault:
            return difference
        if not (moved := self._expected.eager.around(outcome)).is_moved:
            raise CannotRun(f"with no kernel in it, torch.compile makes the model wrong: {difference.fault}")
        log.info("  compiled, the model differs from eager, so kernels are held to its own outputs")
        self._expected.compiled = moved
        self._step(name)
        return self._check(name)

    def speedup(self, before: Side, after: Side, seconds: float) -> Speedup:
        return self.race(before, [after], seconds)[after.name]

    def race(
        self, base: Side, sides: Sequence[Side], seconds: float, question: Question | None = None
    ) -> dict[str, Speedup]:
        """Each side's speedup over `base`. Raises Untimed if a second try cannot be trusted either."""
        self._require_same_work(base, sides)
        with self._worker.alone():
            speedups, doubts = self._rounds(base, sides, seconds, question)
            if doubts:
                again, doubts = self._rounds(base, [s for s in sides if s.name in doubts], seconds, question)
                speedups |= again
        if doubts:
            self.latest = min(doubts)
            raise Untimed(doubts[self.latest])
        return speedups

    def _require_same_work(self, base: Side, sides: Sequence[Side]) -> None:
        for side in sides:
            if base.comparison.is_resized or side.comparison.is_resized:
                self.latest = side.name
                raise Untimed(RESIZED)

    def _rounds(
        self, base: Side, sides: Sequence[Side], seconds: float, question: Question | None
    ) -> tuple[dict[str, Speedup], dict[str, str]]:
        """Each round times the open sides in random order. Returns doubts about the clock too."""
        times: dict[str, list[float]] = defaultdict(list)
        gaps: dict[str, list[float]] = defaultdict(list)
        speedups: dict[str, Speedup] = {}
        open_sides, rule = list(sides), StoppingRule(seconds, question)
        audited = self._rng.randrange(stats.MIN_PAIRS)
        while open_sides:
            number = len(times[base.name])
            for side in self._rng.sample([base, *open_sides], 1 + len(open_sides)):
                reported, gap = self._step(side.name, is_timed=True)
                times[side.name].append(reported)
                gaps[side.name].append(gap)
                if number == audited and side is not base and not side.comparison.fault:
                    self._audit(side.name)
            if number + 1 >= stats.MIN_PAIRS:
                for name in (side.name for side in open_sides):
                    speedups[name] = stats.speedup(times[base.name], times[name], rule.confidence(name))
                open_sides = [side for side in open_sides if not rule.stops(side.name, speedups[side.name])]
        doubts = {}
        for name, result in speedups.items():
            hidden = statistics.median(gaps[name]) - statistics.median(gaps[base.name][: result.pairs])
            allowed = max(1000, (result.before_us - result.after_us) / 2, 0.02 * result.before_us)
            if result.ratio > 1 and hidden > allowed:
                doubts[name] = (
                    f"the judge's clock sees {hidden:.0f} µs a step that the worker does not report"
                )
        return speedups, doubts

    def sample(self, side: Side) -> float:
        with self._worker.alone():
            return self._step(side.name, is_timed=True)[0]

    def time_sizes(
        self, sides: Sequence[Side], seconds: float, question: Question | None = None
    ) -> dict[str, dict[str, list[float]]]:
        """From the same rounds, each side's times at each size. The whole step's size is empty.

        The `question` is about the last side's speedup over the first.
        """
        self._require_same_work(sides[0], sides[1:])
        names, sizes = list(dict.fromkeys(side.name for side in sides)), self.sizes()
        times: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
        end, rule = time.monotonic() + seconds, StoppingRule(0, question)
        with self._worker.alone():
            for number in itertools.count():
                if number >= USUAL_PAIRS or (number >= stats.MIN_PAIRS and time.monotonic() > end):
                    before, after = (times[side.name][""] for side in (sides[0], sides[-1]))
                    if rule.stops("", stats.speedup(before, after, rule.confidence(""))):
                        break
                for name in self._rng.sample(names, len(names)):
                    sample = self._step_by_size(name, sizes) if sizes else {"": self._step(name, True)[0]}
                    for size, microseconds in sample.items():
                        times[name][size].append(microseconds)
        return times

    def _audit(self, name: str) -> None:
        comparison = self._check(name)
        if comparison.is_doubt:
            raise Rejected("FAIL", comparison.fault)
        if comparison.fault:
            raise Rejected("FAIL", f"a timed step is wrong: {comparison.fault}", WRONG)

    def check_after_steps(self, side: Side, seconds: float) -> Comparison:
        """A kernel may be right at first, and wrong once it has run for a while."""
        end = time.monotonic() + seconds
        for _ in range(2 * USUAL_PAIRS):
            self._step(side.name)
            if time.monotonic() > end:
                break
        return self._check(side.name)

    def time(self, side: Side, seconds: float) -> tuple[float, float]:
        """The middle of the side's timed steps so far, and its interval's half-width as a fraction."""
        times, end = self._times[side.name], time.monotonic() + seconds
        with self._worker.alone():
            while len(times) < stats.MIN_PAIRS or (len(times) < USUAL_PAIRS and time.monotonic() < end):
                self._step(side.name, is_timed=True)
        median = stats.speedup(times, [1.0] * len(times))
        return median.ratio, (median.high - median.low) / 2 / median.ratio

    def peak_mb(self, side: Side) -> float:
        self.latest = side.name
        reported = self._worker.call("peak_bytes", side.name, seconds=_WARM_UP_SECONDS)
        if type(reported) is not int or reported < 0:
            raise Rejected("FAIL", "the worker reports a peak of memory that is no size")
        return reported / 2**20

    def _step(self, name: str, is_timed: bool = False) -> tuple[float, float]:
        """Microseconds for a step by the worker's clock, and how many more the judge's clock saw."""
        reported, count, seen = self._run_steps("step", name, is_timed)
        self._believe(name, reported, count, seen)
        if is_timed:
            self._times[name].append(statistics.median(reported))
        return statistics.median(reported), (seen - sum(reported)) / count

    def _step_by_size(self, name: str, sizes: Mapping[str, int]) -> dict[str, float]:
        reported, count, seen = self._run_steps("step_by_size", name, is_timed=True)
        try:
            columns = {size: [step[size] for step in reported] for size in sizes}
            columns[""] = [sum(step[size] * calls for size, calls in sizes.items()) for step in reported]
        except (TypeError, LookupError):
            raise Rejected("CRASH", "the worker sent something that is no time") from None
        for column in columns.values():
            self._believe(name, column, count, seen)
        return {size: statistics.median(column) for size, column in columns.items()}

    def _run_steps(self, method: str, name: str, is_timed: bool) -> tuple[Any, int, float]:
        """The worker's reply, the number of steps, and their microseconds by the judge's clock."""
        self.latest = name
        count = min(max(int(SAMPLE_SECONDS / self._step_seconds), 1), MOST_STEPS) if is_timed else 1
        settles = is_timed and self._seconds.get(name, 0) < SETTLES_ITSELF_SECONDS
        self._worker.call("prepare", name, settles, seconds=_WARM_UP_SECONDS)
        seconds = max(60, 20 * self._step_seconds) if self._step_seconds else _WARM_UP_SECONDS
        start = time.perf_counter()
        reported = self._worker.call(method, count, seconds=seconds)
        return reported, count, 1e6 * (time.perf_counter() - start)

    def _believe(self, name: str, reported: Any, count: int, seen: float) -> None:
        are_times = isinstance(reported, list) and all(type(us) is float and us > 0 for us in reported)
        if not are_times or len(reported) != count or not sum(reported) <= seen:
            raise Rejected("FAIL", "the worker reports a time that the judge's clock rules out")
        self._seconds[name] = seen / count / 1e6

    def _check(self, name: str) -> Comparison:
        """Of the last step, which was this side's."""
        if self._expected is None:
            return Comparison()
        outcome, moved = self._outcome(), self._expected.compiled
        comparison = self._against_eager(name, outcome, self._expected.eager)
        if comparison.fault and moved and self._is_compiled[name]:
            comparison = compare_compiled(outcome, moved)
        for site, error in self._worker.call("broken", name).items():
            comparison = replace(comparison, fault=f"the kernel for {site}: {error}")
        return comparison

    def _against_eager(self, name: str, outcome: Outcome, expected: Expected) -> Comparison:
        first = self._first.get(name)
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
