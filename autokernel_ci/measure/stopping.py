"""When a whole job has been timed for long enough."""

import time
from dataclasses import dataclass

from autokernel_ci.measure import stats
from autokernel_ci.project.records import Speedup

MAX_PAIRS = 300
USUAL_PAIRS = 20  # unless time runs out first
PRECISION = 0.003
LATER_CONFIDENCE = 0.998  # five later looks at this risk as much as the first one does


def is_real(gain: Speedup, margin: float) -> bool:
    return gain.low > 1 and gain.ratio >= margin


@dataclass(frozen=True)
class Question:
    """Whether a speedup is real and reaches `margin`. It may take until `deadline` to settle."""

    margin: float
    deadline: float

    def is_open(self, result: Speedup) -> bool:
        return result.high >= self.margin and not is_real(result, self.margin)


class StoppingRule:
    """Timing ends when the interval is narrow, or after `seconds`, unless that leaves the question open.

    An open question is asked again only each time that the pairs have doubled, and with a wider interval.
    Asked after every pair, it would sooner or later get a yes from noise alone.
    """

    def __init__(self, seconds: float, question: Question | None = None) -> None:
        self._end, self._question = time.monotonic() + seconds, question
        self._next_look: dict[str, int] = {}

    def confidence(self, name: str) -> float:
        return LATER_CONFIDENCE if name in self._next_look else stats.CONFIDENCE

    def stops(self, name: str, result: Speedup) -> bool:
        now, question = time.monotonic(), self._question
        if result.pairs >= MAX_PAIRS or (result.pairs >= USUAL_PAIRS and stats.is_precise(result, PRECISION)):
            return True
        if now < self._end:
            return False
        if question is None or now >= question.deadline:
            return True
        if result.pairs < self._next_look.get(name, 0):
            return False
        self._next_look[name] = 2 * result.pairs
        return not question.is_open(result)
