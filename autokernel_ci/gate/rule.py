"""The decision rule. Its unit is a pair of processes, one for each side; docs/gate.md gives the reasons."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit  # Student's t and its inverse; scipy.stats is far slower to import

MIN_PAIRS = 4  # for a suspicion, for its confirmation, and for a pass
MAX_PAIRS = 32
SUSPICION = 0.1  # the chance of a false one, shared out over the comparisons
CONFIRMATION = 0.05
HINT = 0.1  # the level at which a size looks worse, and is worth another pair
LOOKS = 8  # a look after every pair errs about as often as this many independent tests would
TAIL = 0.025  # on each side of the interval
LEAST_MICROSECONDS = 50  # that a call at one size must lose; less is within the host's jitter

Figures = tuple[float, float]  # base, head
Pair = Mapping[str, Figures]
Decision = Literal["pass", "regression", "inconclusive"]


@dataclass(frozen=True)
class Limit:
    threshold: float
    # Another comparison. If given, this one counts only while that one is surely worse too, and sampling
    # does not wait for it to pass.
    follows: str | None = None
    least: float = 0  # a smaller growth, in the figures' own unit, is within the threshold
    share: float = 1  # its weight when the chance of a false suspicion is shared out
    # If not, sampling waits for it only while it looks worse, and it decides only if it is suspected too.
    must_pass: bool = True


def time_limits(threshold: float, sizes: Collection[str]) -> tuple[Limit, dict[str, Limit]]:
    """The step and all of its sizes together get the chance of a false suspicion that a step alone gets."""
    if not sizes:
        return Limit(threshold), {}
    step = Limit(threshold, least=LEAST_MICROSECONDS, share=0.5)
    return step, dict.fromkeys(sizes, replace(step, share=0.5 / len(sizes), must_pass=False))


@dataclass(frozen=True)
class Estimate:
    """The ratio of head to base, with a standard error from the spread between pairs."""

    mean: float  # of the ratios' logarithms
    error: float  # the standard error of that mean
    pairs: int

    @classmethod
    def of(cls, figures: Sequence[Figures]) -> "Estimate":
        logs = [math.log(head / base) for base, head in figures]
        count, mean = len(logs), statistics.fmean(logs)
        if count < 2:
            return cls(mean, math.inf, count)
        return cls(mean, max(float(np.std(logs, ddof=1)) / math.sqrt(count), 1e-9), count)

    def is_above(self, ratio: float, chance: float) -> bool:
        return self._is_clear(self.mean - math.log(ratio), chance)

    def is_below(self, ratio: float, chance: float) -> bool:
        return self._is_clear(math.log(ratio) - self.mean, chance)

    def interval(self) -> tuple[float, float] | None:
        if self.pairs < MIN_PAIRS:
            return None
        half_width = stdtrit(self.pairs - 1, 1 - TAIL) * self.error
        return math.exp(self.mean - half_width), math.exp(self.mean + half_width)

    def _is_clear(self, margin: float, chance: float) -> bool:
        """A one-sided t test at the level `chance`."""
        return self.pairs >= MIN_PAIRS and bool(stdtr(self.pairs - 1, -margin / self.error) < chance)


def pair_figures(base: Sequence[float], head: Sequence[float]) -> Figures:
    """One pair's result from its alternating turns. The median ratio outlasts drift and stalls."""
    ratio = math.exp(statistics.median(math.log(h / b) for b, h in zip(base, head, strict=True)))
    return statistics.median(base), statistics.median(base) * ratio


class SequentialTest:
    """Takes pairs until each comparison is decided. The whole run has `groups` such tests."""

    def __init__(self, limits: Mapping[str, Limit], groups: int = 1) -> None:
        self.limits = limits
        self.pairs: list[Pair] = []
        shares = groups * sum(limit.share for limit in limits.values())
        self._chances = {name: SUSPICION / LOOKS * limit.share / shares for name, limit in limits.items()}
        self._suspected: dict[str, int] = {}  # from which pair on its evidence is fresh
        self._confirmed: set[str] = set()

    def add(self, pairs: Sequence[Pair]) -> bool:
        """True if they raise a new suspicion. Later pairs must then come from new interpreters."""
        self.pairs += pairs
        known = len(self._suspected)
        for name in self.limits.keys() - self._confirmed:
            if not self._is_worse(name, 0, self._chances[name] if name not in self._suspected else 1):
                continue
            if name not in self._suspected:
                self._suspected[name] = len(self.pairs)
            elif self._is_worse(name, self._suspected[name], CONFIRMATION / LOOKS):
                self._confirmed.add(name)
        return len(self._suspected) > known

    @property
    def is_done(self) -> bool:
        waited_for = filter(self._is_waited_for, self.limits)
        return len(self.pairs) >= MAX_PAIRS or all(self.decision(n) != "inconclusive" for n in waited_for)

    @property
    def owed(self) -> int:
        """The pairs still needed before every open comparison has had its first look."""
        starts = [start for name, start in self._suspected.items() if self.decision(name) == "inconclusive"]
        return max(0, max(starts, default=0) + MIN_PAIRS - len(self.pairs))

    def decides(self, name: str) -> bool:
        """Whether the run is inconclusive for as long as this comparison is."""
        limit = self.limits[name]
        if limit.must_pass or name in self._confirmed:
            return not limit.follows
        return name in self._suspected and self._is_worse(name, 0, HINT)

    def threshold(self, name: str) -> float:
        limit = self.limits[name]
        return max(limit.threshold, limit.least / self.base(name)) if limit.least else limit.threshold

    def base(self, name: str) -> float:
        return statistics.median(base for base, _ in self.figures(name))

    def decision(self, name: str) -> Decision:
        if name in self._confirmed:
            return "regression"
        estimate = self.estimate(name, self._suspected.get(name, 0))
        within = estimate and estimate.is_below(1 + self.threshold(name), TAIL)
        return "pass" if within else "inconclusive"

    def figures(self, name: str, start: int = 0) -> list[Figures]:
        return [pair[name] for pair in self.pairs[start:] if name in pair]

    def estimate(self, name: str, start: int = 0) -> Estimate | None:
        figures = self.figures(name, start)
        return Estimate.of(figures) if figures else None

    def _is_waited_for(self, name: str) -> bool:
        if not self.limits[name].must_pass:
            return self._is_worse(name, 0, HINT)
        return not self.limits[name].follows or name in self._suspected

    def _is_worse(self, name: str, start: int, chance: float) -> bool:
        limit, estimate = self.limits[name], self.estimate(name, start)
        if limit.follows and not ((leader := self.estimate(limit.follows)) and leader.is_above(1, TAIL)):
            return False
        return bool(
            estimate and estimate.mean >= math.log1p(self.threshold(name)) and estimate.is_above(1, chance)
        )
