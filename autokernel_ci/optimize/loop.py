"""The experiment loop at one site: judge, keep or revert, write the row, and know when to stop."""

import logging
import time
from dataclasses import dataclass
from typing import Literal

from autokernel_ci.judge.bench import Judge, Verdict
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.card import CardWatch
from autokernel_ci.judge.workers import OutOfTime
from autokernel_ci.optimize.journal import Journal
from autokernel_ci.project.records import Experiment, Speedup
from autokernel_ci.reporting.figures import duration, interval

MIN_GAIN = 1.01  # over the best so far, with an interval that excludes 1
PLATEAU = 8  # experiments in a row that keep nothing
HOPELESS = 3  # the same, when the best of them is far behind the original
FAR_BEHIND = 0.85
NEAR_CEILING = 90.0  # percent

StopReason = Literal["time", "plateau", "ceiling", "exhausted"]
log = logging.getLogger(__name__)


def is_gain(speedup: Speedup) -> bool:
    return speedup.low > 1 and speedup.ratio >= MIN_GAIN


class Stop(Exception):
    """Raised through the agent when the harness ends its turn."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason)
        self.reason: StopReason = reason


@dataclass
class Loop:
    judge: Judge
    journal: Journal
    card: CardWatch
    deadline: float

    def begin(self) -> None:
        if not self.journal.rows:
            try:
                latency = self.judge.time_original(self.deadline)
            except OutOfTime:
                raise Stop("time") from None
            row = self._row("baseline", "the original", Verdict("PASS", "", 0), latency, 1.0)
            self.journal.add(row.model_copy(update={"seed": None}))
            log.info("  the original takes %s, %.0f%% of the ceiling", duration(latency), row.pct_peak)

    def experiment(self, candidate: Candidate, tag: str, description: str) -> Experiment | None:
        """Its row, or None if it cannot fit the device. What was judged before is not judged again."""
        best = self.journal.best
        earlier = [row for row in self.journal.rows[1:] if row.correctness == "PASS"] if best else []
        for row in reversed([*earlier, *self.journal.this_run]):
            if row.candidate == candidate.digest:
                return row
        self._check_limits()
        try:
            verdict = self.judge.judge(candidate, best, self.deadline)
        except OutOfTime:
            raise Stop("time") from None
        self.card.sample()
        if not verdict.fits:
            log.info("  skipped, as it cannot fit the device: %s", description)
            return None
        return self.record(
            candidate, tag, description, verdict, "the best so far" if best else "the original"
        )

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
        outcome = row.correctness if gain is None else "kept" if row.kept else "reverted"
        log.info("  %2d %-8s %s: %s", row.experiment, outcome, description, row.reason)
        return row

    def _check_limits(self) -> None:
        rows = self.journal.this_run
        idle = next((count for count, row in enumerate(reversed(rows)) if row.kept), len(rows))
        speedups = [row.speedup_vs_pytorch for row in rows if row.speedup_vs_pytorch]
        if time.monotonic() >= self.deadline:
            raise Stop("time")
        if rows and ((self.journal.best_row or self.journal.rows[0]).pct_peak or 0) >= NEAR_CEILING:
            raise Stop("ceiling")
        if idle >= PLATEAU or (len(speedups) >= HOPELESS and max(speedups) < FAR_BEHIND):
            raise Stop("plateau")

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
            seconds=rounded(sum(verdict.seconds.values()) or None),
        )
