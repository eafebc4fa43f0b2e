"""Times a workload's other ways of running, with no kernels: a change of `run` may gain more than any."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.verifier import Side, Verifier
from autokernel_ci.nightly.audit import timing_seconds
from autokernel_ci.project.formatting import interval
from autokernel_ci.project.records import Figures, RunAdvice, Speedup
from autokernel_ci.project.runs import Run, compiles, replays, without_graph
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.errors import OutOfTime, Rejected, is_out_of_memory

MOST_SECONDS = 5.0  # of timing, for one way: advice needs no narrow interval
log = logging.getLogger(__name__)


def worth_timing(run: Run, idle: bool, may_compile: bool) -> list[Run]:
    """The ways that could beat `run`, cheapest first. `idle`: the eager step leaves the GPU waiting."""
    ways: list[Run] = [] if replays(run) else ["eager", "compile"]
    if idle or replays(run):
        ways += ["cuda-graph", "compile+cuda-graph"]
    return sorted((way for way in ways if way != run and (may_compile or not compiles(way))), key=compiles)


@dataclass
class OtherRuns:
    """A way that fails is left out of `speedups`, and costs nothing else."""

    judge: JobJudge
    deadline: float
    waiting: list[Run] = field(default_factory=list)
    speedups: dict[Run, Speedup] = field(default_factory=dict)  # over the model as it is merged
    compile_differs: bool = False  # from eager: it is timed for comparison, but not to be recommended

    def _time_beside(self, verifier: Verifier, base: Side, is_ahead: bool) -> None:
        """Stops at a way that takes the worker down, as a failed capture may."""
        while self.waiting:
            way = self.waiting.pop(0)
            log.info('  %s: timing run = "%s" with no kernels', self.judge.name, way)
            try:
                side = verifier.add(f"run = {way}", [], way)
                if side.comparison.fault:
                    self._give_up(way, f"its outputs are not eager's: {side.comparison.fault}")
                    if way != "compile":  # which may differ in good faith, as with dropout
                        continue
                    self.compile_differs = True
                seconds = min(timing_seconds(self.deadline, len(self.waiting)), MOST_SECONDS)
                self.speedups[way] = verifier.speedup(base, side, seconds)
            except Rejected as error:
                if is_ahead and is_out_of_memory(error):
                    self.waiting.insert(0, way)
                    raise
                self._give_up(way, str(error))
                return
            log.info('  run = "%s": %s', way, interval(self.speedups[way]))

    def measure(self, merged: Sequence[Path], is_ahead: bool = False) -> None:
        """Those that are waiting, beside the model with its merged kernels.

        If it `is_ahead`, it shares the device's memory with the search, and a way that lacks room waits on.
        """
        with contextlib.suppress(OutOfTime, Rejected, CannotRun):
            while self.waiting:
                with self.judge.verifier(self.deadline) as verifier:
                    base = verifier.add("base", merged)
                    if base.comparison.fault:
                        return
                    self._time_beside(verifier, base, is_ahead)

    def advice(self, now: Figures | None, together: Speedup | None, margin: float) -> RunAdvice | None:
        alike = {
            way: gain for way, gain in self.speedups.items() if way != "compile" or not self.compile_differs
        }
        return advise(alike, now, together, margin) if now else None

    def _give_up(self, way: Run, reason: str) -> None:
        log.info('  run = "%s": %s', way, reason)
        if way == "compile":  # a graph would record the same code
            self.waiting = [other for other in self.waiting if without_graph(other) != way]


def advise(
    speedups: Mapping[Run, Speedup], now: Figures, together: Speedup | None, margin: float
) -> RunAdvice | None:
    """The best way, if it surely beats the night's kernels together, or with none the workload as it is."""
    ratio, high = (together.ratio, together.high) if together else (1.0, 1.0)
    unbound = now.step_us / now.original_us  # what shedding slow merged kernels gains is not due to `run`
    better = [
        RunAdvice(run=way, speedup=gain)
        for way, gain in speedups.items()
        if way != now.run and gain.low > max(high, unbound) and gain.ratio >= margin * max(ratio, unbound)
    ]
    return max(better, key=lambda advice: advice.speedup.ratio, default=None)
