"""What verifying a workload on the whole job has shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.project.records import Evidence, Figures, Speedup, Unbinding


@dataclass(frozen=True)
class Gain:
    speedup: Speedup
    comparison: Comparison
    peak_mb: float | None = None
    bundle: Sequence[str] = ()  # the sites that were proved together, if this one was not proved alone
    evidence: Evidence | None = None


@dataclass
class Findings:
    recipe: Gain | None = None
    gains: dict[str, Gain] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    disproved: set[str] = field(default_factory=set)  # of the refused, those that noise does not excuse
    wrong: list[Unbinding] = field(default_factory=list)  # merged kernels
    slower: list[Unbinding] = field(default_factory=list)
    helpful: set[str] = field(default_factory=set)  # merged kernels that surely still gain
    figures: Figures | None = None
    together: Speedup | None = None  # of all the gains: over the base at first, and in the end over today
    unfinished: str = ""  # why not all of this was measured
    failure: str = ""  # a fault of the model as it is merged, which no one kernel could be blamed for

    @property
    def pull_requests(self) -> int:
        return len({tuple(gain.bundle or [site]) for site, gain in self.gains.items()}) + bool(self.recipe)

    def best_alone(self) -> Speedup | None:
        """Over today. It stands for them all, once those that were timed together are no longer all there."""
        gains = [*self.gains.values(), *filter(None, [self.recipe])]
        speedups = [gain.evidence.step.over_today if gain.evidence else gain.speedup for gain in gains]
        return max(speedups, key=lambda speedup: speedup.ratio, default=None)

    def keep_only_best(self, reason: str) -> None:
        """For gains that were each proved alone."""
        if self.gains:
            best = max(self.gains, key=lambda site: self.gains[site].speedup.ratio)
            self.refused |= dict.fromkeys(self.gains.keys() - {best}, reason)
            self.gains, self.together = {best: self.gains[best]}, self.gains[best].speedup
