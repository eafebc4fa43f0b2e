"""The experiment loop at one site: judge, keep or revert, write the row, and know when to stop."""

import itertools
import logging
import math
import time
from dataclasses import dataclass
from typing import Literal

from autokernel_ci.judge.bench import Judge, Verdict
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.formatting import duration, interval
from autokernel_ci.project.records import Cost, Experiment, Speedup
from autokernel_ci.sandbox.workers import OutOfTime
from autokernel_ci.search.journal import Journal

MIN_GAIN = 1.01  # over the best so far, with an interval that excludes 1
NEAR_CEILING = 90.0  # percent
PAST_CEILING = 125.0  # an original this fast shows that the ceiling was measured on a busy machine
PLATEAU = 8  # tunings in a row that keep nothing
HOPELESS = 3  # the same, when the best of them is far behind the original
FAR_BEHIND = 0.85
IDEAS_PLATEAU = 12  # new kernels in a row that keep nothing
OWED_SECONDS = 60.0  # that an experiment which is owed may take, even past the deadline
IDEA = "agent"  # the tag of a kernel that an agent wrote

StopReason = Literal[
    "time", "plateau", "ceiling", "exhausted", "finished", "tokens", "money", "refusal", "agent error"
]
log = logging.getLogger(__name__)


def is_gain(speedup: Speedup) -> bool:
    return speedup.low > 1 and speedup.ratio >= MIN_GAIN


class Stop(Exception):
    """Ends an agent's turn. With "agent error", the run exits with status 2 once its work is saved."""

    def __init__(self, reason: StopReason, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason: StopReason = reason


class Tampered(Stop):
    """A file that verdicts rest on has changed. Nothing more is judged, confirmed or verified."""

    def __init__(self, detail: str) -> None:
        super().__init__("agent error", detail)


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

    def begin(self) -> None:
        if not self.journal.rows:
            try:
                latency = self.judge.time_original(self.deadline)
            except OutOfTime:
                raise Stop("time") from None
            row = self._row("baseline", "the original", Verdict("PASS", "", 0), latency, 1.0)
            self.journal.add(row.model_copy(update={"seed": None}))
            log.info("  the original takes %s, %.0f%% of the ceiling", duration(latency), row.pct_peak)
            if (row.pct_peak or 0) >= PAST_CEILING:
                advice = " Try OMP_NUM_THREADS=1." * (self.judge.problem.device.type == "cpu")
                log.warning("  The machine was busy during the profile, so its ranking may be off.%s", advice)

    def experiment(
        self, candidate: Candidate, tag: str, description: str, owed: bool = False
    ) -> Experiment | None:
        """Its row, or None if it cannot fit the device. What was judged before is not judged again.

        One that is `owed` runs in spite of a plateau, the ceiling and, until `owed_by`, the deadline.
        """
        best = self.journal.best
        if row := self.earlier(candidate):
            return row
        deadline = self.deadline
        if owed:
            deadline = max(deadline, min(time.monotonic() + OWED_SECONDS, self.owed_by))
            if time.monotonic() >= deadline:
                raise Stop("time")
        else:
            self.check_limits(tag)
        try:
            verdict = self.judge.judge(candidate, best, deadline)
        except OutOfTime:
            raise Stop("time") from None
        self.card.sample()
        if not verdict.fits:
            log.info("  skipped, as it cannot fit the device: %s", description)
            return None
        return self.record(
            candidate, tag, description, verdict, "the best so far" if best else "the original"
        )

    def earlier(self, candidate: Candidate) -> Experiment | None:
        """Its last verdict, if that stands."""
        digest = candidate.digest
        row = next((row for row in reversed(self.journal.rows) if row.candidate == digest), None)
        if row is None or row.is_untimed:
            return None
        if row in self.journal.this_run:
            return row
        # On an earlier night, a kernel may have lacked its compiler, or noise may have hidden a gain.
        crashed = row.correctness in ("CRASH", "TIMEOUT")
        unlucky = self.journal.best_row is None and (row.speedup_vs_pytorch or 0) >= MIN_GAIN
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
        log.info("  %2d %-8s %s: %s", row.experiment, outcome, description, row.reason)
        return row

    def check_limits(self, tag: str) -> None:
        """Tuning and ideas each have a plateau of their own, and a new idea gives tuning a fresh start."""
        rows = [row for row in self.journal.this_run if not row.is_untimed]
        if time.monotonic() >= min(self.deadline, self.last_start):
            raise Stop("time")
        if rows and self.is_at_ceiling():
            raise Stop("ceiling")
        idle = list(itertools.takewhile(lambda row: not row.kept, reversed(rows)))
        if tag == IDEA:
            stalled = sum(row.tag == IDEA for row in idle) >= IDEAS_PLATEAU
        else:
            tuned = list(itertools.takewhile(lambda row: row.tag != IDEA, idle))
            speedups = [row.speedup_vs_pytorch for row in tuned if row.speedup_vs_pytorch]
            stalled = len(tuned) >= PLATEAU or (len(speedups) >= HOPELESS and max(speedups) < FAR_BEHIND)
        if stalled:
            raise Stop("plateau")

    def is_at_ceiling(self) -> bool:
        original, best = self.journal.rows[0], self.journal.best_row or self.journal.rows[0]
        return (best.pct_peak or 0) >= NEAR_CEILING and (original.pct_peak or 0) < PAST_CEILING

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
