"""Holds each site's winner against the whole model, where alone a gain counts."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autokernel_ci.judge.compare import Comparison
from autokernel_ci.judge.verify import ModelJudge, Side, Verifier
from autokernel_ci.judge.workers import OutOfTime, Rejected
from autokernel_ci.project.config import Config
from autokernel_ci.project.records import Speedup
from autokernel_ci.reporting.figures import interval

MOST_SECONDS = 20.0  # of timing, for one comparison
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gain:
    speedup: Speedup
    comparison: Comparison


@dataclass
class Findings:
    gains: dict[str, Gain] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    broken: list[str] = field(default_factory=list)  # what is wrong with merged bindings
    together: Speedup | None = None
    compile_alone: Speedup | None = None


@dataclass
class WholeModel:
    judge: ModelJudge
    config: Config
    merged: list[Path]  # the bindings of the branch that the night started from
    winners: Mapping[str, Path]  # a binding for each site, the most promising first
    deadline: float

    def measure(self, compare_compile: bool) -> Findings:
        found = Findings()
        while True:
            current = ""
            try:
                with self.judge.verifier(self.deadline) as verifier:
                    base = self._base(verifier, found)
                    for site in [site for site in self.winners if site not in found.gains | found.refused]:
                        current = site
                        self._alone(verifier, base, site, found)
                    current = ""
                    self._together(verifier, base, found)
                    if compare_compile and found.gains:
                        log.info("  timing torch.compile alone")
                        compiled = verifier.add("compile", [], "compile")
                        found.compile_alone = verifier.speedup(base, compiled, self._seconds(1))
                return found
            except OutOfTime:
                reason = "time ran out before it could be tried on the whole model"
            except Rejected as error:
                reason = f"on the whole model: {error}"
                if current:  # the worker is gone, and the other sites get a new one
                    found.refused[current] = reason
                    continue
                log.info("  %s", reason)
            found.refused |= {
                site: reason for site in self.winners if site not in found.gains | found.refused
            }
            return found

    def _base(self, verifier: Verifier, found: Findings) -> Side:
        """The model as the user runs it, less any merged kernel that has become wrong."""
        base = verifier.add("base", self.merged)
        if not base.comparison.fault:
            return base
        faults = {path: verifier.add("merged", [path]).comparison.fault for path in self.merged}
        if not any(faults.values()):
            faults = dict.fromkeys(self.merged, base.comparison.fault)
        found.broken += [
            f"a merged kernel is wrong; delete {p.parent}. {fault}" for p, fault in faults.items() if fault
        ]
        self.merged = [path for path, fault in faults.items() if not fault]
        return verifier.add("base", self.merged)

    def _alone(self, verifier: Verifier, base: Side, site: str, found: Findings) -> None:
        side = verifier.add(site, self._with([site]))
        if side.comparison.fault:
            found.refused[site] = f"the whole model's outputs are wrong with it: {side.comparison.fault}"
        elif not side.hits.get(site):
            found.refused[site] = (
                f"it never ran in the whole model: {side.unused.get(site, 'its guard declined')}"
            )
        else:
            speedup = verifier.speedup(
                base, side, self._seconds(len(self.winners) - len(found.gains | found.refused))
            )
            if speedup.low > 1 and speedup.ratio >= self.config.min_speedup:
                found.gains[site] = Gain(speedup, side.comparison)
            else:
                found.refused[site] = f"faster alone, but the whole model is only {interval(speedup)}"
        log.info("  %s: %s", site, found.refused.get(site) or interval(found.gains[site].speedup))

    def _together(self, verifier: Verifier, base: Side, found: Findings) -> None:
        """All may be merged, so they must be right together. Until that is shown, only the best stands."""
        gains = dict(found.gains)
        if len(gains) < 2:
            found.together = next((gain.speedup for gain in gains.values()), None)
            return
        best = max(gains, key=lambda site: gains[site].speedup.ratio)
        found.gains, found.together = {best: gains[best]}, gains[best].speedup
        others = gains.keys() - {best}
        found.refused |= dict.fromkeys(others, "faster on the whole model, but not yet tried with the others")
        side = verifier.add("together", self._with(list(gains)))
        if side.comparison.fault:
            reason = f"right alone, but not with the night's other kernels: {side.comparison.fault}"
            found.refused |= dict.fromkeys(others, reason)
            return
        found.refused = {site: why for site, why in found.refused.items() if site not in others}
        found.gains = {site: gain for site, gain in gains.items() if side.hits.get(site)}
        found.refused |= dict.fromkeys(
            gains.keys() - found.gains.keys(), "it runs only inside a site that has a kernel"
        )
        found.together = None
        found.together = verifier.speedup(base, side, self._seconds(0))
        log.info("  together: %s", interval(found.together))

    def _with(self, sites: list[str]) -> list[Path]:
        """The bindings as they would be after merging these sites' branches, in `apply`'s order."""
        new = {self.winners[site].parts[-3:]: self.winners[site] for site in sites}
        return [path for _, path in sorted(({path.parts[-3:]: path for path in self.merged} | new).items())]

    def _seconds(self, later: int) -> float:
        return min((self.deadline - time.monotonic()) / (later + 2), MOST_SECONDS)
