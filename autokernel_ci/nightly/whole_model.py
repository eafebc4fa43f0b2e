"""Holds each site's winner against the whole model, where alone a gain counts."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.judge.timing import Untimed
from autokernel_ci.judge.whole_job.verifier import WRONG, ModelJudge, Side, Verifier
from autokernel_ci.nightly import audit
from autokernel_ci.project.config import Config
from autokernel_ci.project.formatting import interval
from autokernel_ci.project.records import Figures, RunAdvice, Speedup, Unbinding
from autokernel_ci.project.runs import Run
from autokernel_ci.sandbox.workers import OutOfTime, Rejected

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gain:
    speedup: Speedup
    comparison: Comparison
    peak_mb: float | None = None


@dataclass
class Findings:
    gains: dict[str, Gain] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    disproved: set[str] = field(default_factory=set)  # of the refused, those that noise does not excuse
    wrong: list[Unbinding] = field(default_factory=list)  # merged kernels
    slower: list[Unbinding] = field(default_factory=list)
    helpful: set[str] = field(default_factory=set)  # merged kernels that surely still gain
    figures: Figures | None = None
    together: Speedup | None = None
    other_runs: dict[Run, Speedup] = field(default_factory=dict)  # with no kernels
    compile_differs: bool = False  # from eager, in its outputs
    advice: RunAdvice | None = None
    right_together: bool = False
    unfinished: str = ""  # why not all of this was measured
    failure: str = ""  # a fault of the model as it is merged, which no one kernel could be blamed for


# Gets the worker and its base side once all else is measured, and may leave the worker dead.
Afterwards = Callable[[Verifier, Side, Findings], None]


@dataclass
class WholeModel:
    judge: ModelJudge
    config: Config
    merged: list[Path]  # the bindings of the branch that the night started from
    winners: Mapping[str, Path]  # a binding for each site, the most promising first
    deadline: float
    overlaps: Mapping[str, Collection[str]] = field(default_factory=dict)

    def measure(self, afterwards: Afterwards) -> Findings:
        found = Findings()
        try:
            is_right = self._try(found, afterwards)
            if not is_right and self.judge.follows_compiled(self.deadline):
                is_right = self._try(found, afterwards)
            if not is_right:
                found.failure = "it is wrong with its merged kernels"
                self.merged, found.wrong = audit.without_wrong_kernels(self.judge, self.merged, self.deadline)
                found.failure = ""
                if not self._try(found, afterwards):
                    raise Rejected("FAIL", "its merged kernels are wrong now and then")
            return found
        except OutOfTime:
            found.unfinished = "time ran out"
            reason = "time ran out before it could be tried on the whole model"
        except Rejected as error:
            found.unfinished = str(error)
            is_of_merged = self.merged and (found.right_together or len(found.gains) < 2)
            if found.figures is None and is_of_merged and not isinstance(error, Untimed):
                found.failure = str(error)
            found.right_together &= found.together is not None  # a timed step may have been wrong
            reason = f"on the whole model: {error}"
            log.info("  %s", reason)
        found.refused |= dict.fromkeys(self._untried(found), reason)
        if not found.right_together:  # all may be merged
            _keep_only_best(found, "faster on the whole model, but not yet tried with the others")
        return found

    def _try(self, found: Findings, afterwards: Afterwards) -> bool:
        """False if a merged kernel has become wrong."""
        while True:
            sound, current = False, ""
            try:
                with self.judge.verifier(self.deadline) as verifier:
                    base = verifier.add("base", self.merged)
                    if audit.fault_of(verifier, base):
                        return False
                    sound = True
                    if base.comparison.is_doubt and any(base.hits.values()):
                        found.failure = base.comparison.fault
                    for site in self._untried(found):
                        current = site
                        self._alone(verifier, base, site, found)
                    current = ""
                    self._drop_overlapping(found)
                    self._together(verifier, base, found)
                    self._audit(verifier, base, found)
                    afterwards(verifier, base, found)
                return True
            except Rejected as error:
                if not sound and self.merged:
                    return False
                if not current:
                    raise
                found.refused[current] = f"on the whole model: {error}"  # the others get a new worker
                if error.kind == WRONG:
                    found.disproved.add(current)

    def _untried(self, found: Findings) -> list[str]:
        return [site for site in self.winners if site not in found.gains | found.refused]

    def _alone(self, verifier: Verifier, base: Side, site: str, found: Findings) -> None:
        side = verifier.add(site, self._with([site]))
        if side.comparison.is_doubt:
            found.refused[site] = f"on the whole model: {side.comparison.fault}"
        elif side.comparison.fault:
            found.refused[site] = f"the whole model's outputs are wrong with it: {side.comparison.fault}"
            found.disproved.add(site)
        elif not side.hits.get(site):
            found.refused[site] = (
                f"it never ran in the whole model: {side.unused.get(site, 'its guard declined')}"
            )
            found.disproved.add(site)
        else:
            later = len(self._untried(found))
            speedup = verifier.speedup(base, side, self._seconds(later))
            # Stalls, or a power limit, can widen the interval past a small gain. New pairs then decide.
            if speedup.low <= 1 and speedup.ratio >= self.config.min_speedup:
                speedup = verifier.speedup(base, side, 2 * self._seconds(later))
            if audit.is_real(speedup, self.config.min_speedup):
                found.gains[site] = Gain(speedup, side.comparison, verifier.peak_mb(side))
            else:
                found.refused[site] = f"faster alone, but the whole model is only {interval(speedup)}"
                if speedup.ratio <= 1 and speedup.high < self.config.min_speedup:
                    found.disproved.add(site)
        log.info("  %s: %s", site, found.refused.get(site) or interval(found.gains[site].speedup))

    def _drop_overlapping(self, found: Findings) -> None:
        """A kernel for a parent undoes those for its children, so only one side of a nesting is proposed."""
        ratios = {site: gain.speedup.ratio for site, gain in found.gains.items()}
        kept = best_disjoint(ratios, self.overlaps)
        for site in ratios.keys() - kept:
            rivals = " and ".join(other for other in kept if other in self.overlaps.get(site, ()))
            gain = interval(found.gains.pop(site).speedup)
            found.refused[site] = f"{gain} on the whole model, but it overlaps {rivals}, with more to gain"

    def _together(self, verifier: Verifier, base: Side, found: Findings) -> None:
        if len(found.gains) < 2:
            _keep_only_best(found, "")
            return
        side = verifier.add("together", self._with(list(found.gains)))
        if side.comparison.fault:
            reason = f"right alone, but not with the night's other kernels: {side.comparison.fault}"
            _keep_only_best(found, reason)
            return
        for site in [site for site in found.gains if not side.hits.get(site)]:
            del found.gains[site]
            found.refused[site] = "it runs only inside a site that has a kernel"
        found.right_together = True
        found.together = verifier.speedup(base, side, self._seconds(0))
        log.info("  together: %s", interval(found.together))

    def _audit(self, verifier: Verifier, base: Side, found: Findings) -> None:
        found.figures = audit.figures(self.judge, verifier, base, self._seconds(1))
        own = [path for path in self.merged if path.parts[-3] == self.judge.device]
        own = [path for path in own if path.parent.name.startswith(f"{self.judge.name}.")]
        for index, path in enumerate(own):
            site, seconds = path.parent.name, self._seconds(len(own) - index)
            if not base.hits.get(site):
                continue
            gain = audit.gain_without(verifier, base, self.merged, path, self.config.min_speedup, seconds)
            if audit.is_real(gain, self.config.min_speedup):
                reason = f"it is slower than the original: the whole model gains {interval(gain)} without it"
                found.slower.append(Unbinding(site=site, reason=reason))
            elif gain.high < 1:
                found.helpful.add(site)

    def _with(self, sites: list[str]) -> list[Path]:
        """The bindings as they would be after merging these sites' branches, in `apply`'s order."""
        new = {self.winners[site].parts[-3:]: self.winners[site] for site in sites}
        return [path for _, path in sorted(({path.parts[-3:]: path for path in self.merged} | new).items())]

    def _seconds(self, later: int) -> float:
        return audit.timing_seconds(self.deadline, later)


def _keep_only_best(found: Findings, reason: str) -> None:
    if found.gains:
        best = max(found.gains, key=lambda site: found.gains[site].speedup.ratio)
        found.refused |= dict.fromkeys(found.gains.keys() - {best}, reason)
        found.gains, found.together = {best: found.gains[best]}, found.gains[best].speedup


def best_disjoint(ratios: Mapping[str, float], overlaps: Mapping[str, Collection[str]]) -> list[str]:
    """Of these sites, those that do not overlap and save the most time between them."""
    if not ratios:
        return []
    site = max(ratios, key=lambda site: sum(other in ratios for other in overlaps.get(site, ())))
    rest = {other: ratio for other, ratio in ratios.items() if other != site}
    apart = {other: ratio for other, ratio in rest.items() if other not in overlaps.get(site, ())}
    choices = [[site, *best_disjoint(apart, overlaps)]]
    if apart != rest:
        choices.append(best_disjoint(rest, overlaps))
    return max(choices, key=lambda sites: math.fsum(1 - 1 / ratios[site] for site in sites))
