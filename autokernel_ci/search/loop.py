"""The experiment loop at one site: screen or judge, keep or revert, write the row, and know when to stop.

A screening only ranks candidates. Nothing is kept before the judge's verdict.
"""

import functools
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.site_judge import Judge
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.measure.stopping import is_real
from autokernel_ci.project.formatting import duration, interval, times
from autokernel_ci.project.records import Cost, Experiment, Speedup
from autokernel_ci.sandbox.device_queue import LATER, URGENT, Result
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.search.journal import Journal

MIN_GAIN = 1.01  # over the best so far, with an interval that excludes 1
CLEAR_GAIN = 1.05  # more than a screening's usual error
NEAR_CEILING = 90.0  # percent
PAST_CEILING = 125.0  # an original this fast shows that the ceiling was measured on a busy machine
# A plateau is so many configurations of one kernel in a row that bring nothing. It ends that kernel's tuning.
SHORTEST_PLATEAU, LONGEST_PLATEAU = 3, 48
WORTH_A_SCREENING = 0.001  # of a step: each such share that is left to gain lengthens the plateau by one
PLATEAU = 8  # the longest for a kernel that is far behind the best
FAR_BEHIND = 0.85
FINALISTS = 3  # the most screened candidates that get a verdict in one go
IDEAS_PLATEAU = 12  # new kernels in a row that keep nothing
OWED_SECONDS = 60.0  # that an experiment which is owed may take, even past the deadline
IDEA = "agent"  # the tag of a kernel that an agent wrote

StopReason = Literal[
    "time", "plateau", "ceiling", "exhausted", "finished", "tokens", "money", "refusal", "agent error"
]
log = logging.getLogger(__name__)


def is_gain(speedup: Speedup) -> bool:
    return is_real(speedup, MIN_GAIN)


class Stop(Exception):
    """Ends an agent's turn. With "agent error", the run exits with status 2 once its work is saved."""

    def __init__(self, reason: StopReason, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason: StopReason = reason


class Tampered(Stop):
    """A file that verdicts rest on has changed. Nothing more is judged, confirmed or verified."""

    def __init__(self, detail: str) -> None:
        super().__init__("agent error", detail)


@dataclass(frozen=True)
class Attempt:
    candidate: Candidate
    tag: str
    description: str
    is_owed: bool = False  # a kernel at its defaults goes first, and in spite of the limits
    promise: float = 1.0  # from 0 to 1: how likely it is to win some of the gain that is left


@dataclass
class Loop:
    judge: Judge
    journal: Journal
    card: CardWatch
    deadline: float
    cost: Cost  # the agent keeps this up to date
    last_start: float = math.inf  # a softer deadline: an experiment under way may finish
    confirm_by: float = math.inf
    owed_by: float = -math.inf  # how far past the deadline an experiment that is owed may run
    potential: float = 1.0  # the share of the step that would go if the site ran at the device's ceiling
    has_tuned_starters: bool = False

    def begin(self) -> None:
        """Times the original. On a GPU that also shows whether it can be captured, so it is done each run."""
        if self.journal.rows and self.judge.problem.device.type != "cuda":
            return
        try:
            latency = self.judge.time_original(self.deadline)
        except OutOfTime:
            raise Stop("time") from None
        if not self.journal.rows:
            row = self._row("baseline", "the original", Verdict("PASS", "", 0), latency, 1.0)
            self.journal.add(row.model_copy(update={"seed": None}))
            self.log(f"the original takes {duration(latency)}, {row.pct_peak:.0f}% of the ceiling")
            if (row.pct_peak or 0) >= PAST_CEILING:
                advice = " Try OMP_NUM_THREADS=1." * (self.judge.problem.device.type == "cpu")
                log.warning("  The machine was busy during the profile, so its ranking may be off.%s", advice)

    def log(self, text: str) -> None:
        log.info("  %s: %s", self.judge.problem.id, text)

    def screen(self, attempts: Sequence[Attempt]) -> list[Experiment | None]:
        """Side by side. Each gets its row, or None if it cannot fit the device."""
        queue = self.judge.slots.queue
        tasks = [
            queue.start(functools.partial(self._screen, one), URGENT if one.is_owed else LATER)
            for one in attempts
        ]
        return self.results(tasks)

    def results(self, tasks: Sequence["Future[Result]"]) -> list[Result]:
        """Waits for all of them. A Stop hides no other task's error, and a plateau no lack of time."""
        self.judge.slots.queue.wait_until(lambda: all(task.done() for task in tasks))
        if errors := [error for task in tasks if (error := task.exception())]:
            raise min(errors, key=lambda error: (error.reason != "time") if isinstance(error, Stop) else -1)
        return [task.result() for task in tasks]

    def _screen(self, attempt: Attempt) -> Experiment | None:
        candidate = attempt.candidate
        if row := self.earlier(candidate, or_screening=True):
            self.journal.remember(row, candidate)
            return row
        # Every site's starters go before any tuning, which goes by its expected gain.
        with self.judge.screening_slot(-(attempt.is_owed + attempt.promise * self.gain_left())):
            deadline = self._deadline_for(attempt)
            try:
                verdict = self.judge.screen(candidate, deadline)
            except OutOfTime:
                raise Stop("time") from None
        return self._noted(attempt, verdict, "the original")

    def experiment(
        self, candidate: Candidate, tag: str, description: str, owed: bool = False
    ) -> Experiment | None:
        """Its row, or None if it cannot fit the device. What was judged before is not judged again."""
        if row := self.earlier(candidate):
            return row
        attempt, best = Attempt(candidate, tag, description, owed), self.journal.best
        try:
            verdict = self.judge.judge(candidate, best, self._deadline_for(attempt))
        except OutOfTime:
            raise Stop("time") from None
        return self._noted(attempt, verdict, "the best so far" if best else "the original")

    def challengers(self) -> Iterator[Experiment]:
        """The best screened candidates. The caller gives each a verdict before it asks for the next.

        After one that was right, the next is worth a verdict only if it screened clearly faster.
        """
        margin = 1.0
        for _ in range(FINALISTS):
            row, best = self.journal.challenger, self.journal.best_row
            to_beat = (best.speedup_vs_pytorch if best else None) or 1
            if row is None or (row.speedup_vs_pytorch or 0) < margin * to_beat:
                return
            yield row
            if self.journal.rows[-1].correctness == "PASS":
                margin = CLEAR_GAIN

    def judge_challengers(self) -> None:
        for row in self.challengers():
            self.experiment(self.journal.candidate(row), row.tag, f"{row.description}, judged", owed=True)

    def _deadline_for(self, attempt: Attempt) -> float:
        """Raises Stop if it may not start."""
        if not attempt.is_owed:
            self.check_limits(attempt.tag)
            return self.deadline
        deadline = max(self.deadline, min(time.monotonic() + OWED_SECONDS, self.owed_by))
        if time.monotonic() >= deadline:
            raise Stop("time")
        return deadline

    def _noted(self, attempt: Attempt, verdict: Verdict, rival: str) -> Experiment | None:
        self.card.sample()
        if verdict.fits:
            return self.record(attempt.candidate, attempt.tag, attempt.description, verdict, rival)
        self.log(f"skipped, as it cannot fit the device: {attempt.description}")
        return None

    def earlier(self, candidate: Candidate, or_screening: bool = False) -> Experiment | None:
        """Its last verdict, if that stands."""
        digest = candidate.digest
        row = next((row for row in reversed(self.journal.rows) if row.candidate == digest), None)
        if row is None or row.is_untimed or (row.is_screening and not or_screening):
            return None
        if row in self.journal.this_run:
            return row
        # On an earlier night, a kernel may have lacked its compiler, or noise may have hidden a gain.
        crashed = row.correctness in ("CRASH", "TIMEOUT")
        unlucky = self.journal.best_row is None and (row.speedup_vs_pytorch or 0) >= MIN_GAIN
        unlucky &= not row.is_screening
        accused = row.tag == "merged" and row.correctness != "PASS"
        return None if crashed or unlucky or accused else row

    def record(
        self, candidate: Candidate, tag: str, description: str, verdict: Verdict, rival: str
    ) -> Experiment:
        gain, speedup = verdict.over_best, verdict.speedup
        row = self._row(
            tag,
            description,
            verdict,
            speedup.after_us if speedup else None,
            speedup.ratio if speedup else None,
        )
        update: dict[str, object] = {"candidate": candidate.digest}
        if gain is not None:
            update["kept"] = is_gain(gain)
            update["reason"] = f"{interval(gain)} over {rival}"
        row = row.model_copy(update=update)
        self.journal.add(row, candidate)
        if row.kept:  # confirming it will take about three such verdicts
            latest = self.confirm_by - 3 * (row.seconds or 0)
            self.deadline, self.owed_by = min(self.deadline, latest), min(self.owed_by, latest)
        outcome = row.correctness if gain is None else "kept" if row.kept else "reverted"
        words = (
            f"screened at {times(row.speedup_vs_pytorch)}" if row.is_screening else f"{outcome}, {row.reason}"
        )
        self.log(f"#{row.experiment} {description}: {words}")
        return row

    def check_limits(self, tag: str = "") -> None:
        """Raises Stop. Only an agent's ideas have their plateau here, since each tuner counts its own."""
        rows = [row for row in self.journal.this_run if not row.is_untimed]
        if time.monotonic() >= min(self.deadline, self.last_start):
            raise Stop("time")
        if rows and self.is_at_ceiling():
            raise Stop("ceiling")
        idle = itertools.takewhile(lambda row: not row.kept, reversed(rows))
        if tag == IDEA and sum(row.tag == IDEA for row in idle) >= IDEAS_PLATEAU:
            raise Stop("plateau")

    def is_at_ceiling(self) -> bool:
        original = self.journal.rows[0]
        return (self._leader().pct_peak or 0) >= NEAR_CEILING and (original.pct_peak or 0) < PAST_CEILING

    def gain_left(self) -> float:
        """The share of the step that lies between the leading kernel and the ceiling."""
        floor = min((self.journal.rows[0].pct_peak or 0), NEAR_CEILING) / 100  # of the original's time
        leader = 1 / (self._leader().speedup_vs_pytorch or 1)
        return self.potential * max(leader - floor, 0) / (1 - floor)

    def patience(self, speedup: float) -> int:
        """The length of the plateau for a kernel whose best configuration has this speedup."""
        longest = PLATEAU if self.closeness(speedup) < FAR_BEHIND else LONGEST_PLATEAU
        worth = min(self.gain_left() / WORTH_A_SCREENING, longest)
        return max(round(worth * self.journal.time_share), SHORTEST_PLATEAU)

    def closeness(self, speedup: float) -> float:
        """A speedup as a share of the one to beat."""
        return min(speedup / (self._leader().speedup_vs_pytorch or 1), 1)

    def _leader(self) -> Experiment:
        return self.journal.challenger or self.journal.best_row or self.journal.rows[0]

    def _row(
        self, tag: str, description: str, verdict: Verdict, latency: float | None, speedup: float | None
    ) -> Experiment:
        problem = self.judge.problem

        def rounded(value: float | None) -> float | None:
            return None if value is None else float(f"{value:.5g}")

        return Experiment(
            experiment=len(self.journal.rows),
            tag=tag,
            kernel_type=problem.family or "custom",
            throughput_tflops=rounded(latency and problem.roofline.flops / latency / 1e6),
            latency_us=rounded(latency),
            pct_peak=rounded(latency and 100 * problem.roofline.floor_us / latency),
            speedup_vs_pytorch=rounded(speedup),
            correctness=verdict.correctness,
            peak_vram_mb=rounded(verdict.peak_mb),
            description=description,
            reason=verdict.reason,
            seed=verdict.seed,
            resources="; ".join(verdict.resources),
            seconds=rounded(sum(verdict.seconds.values()) or None),
        )
