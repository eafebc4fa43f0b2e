"""Draws pairs until the rule is sure or the time is up."""

import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autokernel_ci.gate.processes import GateSide, together
from autokernel_ci.gate.rule import Evidence, Pair
from autokernel_ci.reporting.gate_report import GateComparison
from autokernel_ci.sandbox.errors import OutOfTime

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Allowance:
    """Sampling ends at `until`, once it has `pairs` and a suspicion has had its second look."""

    until: float
    pairs: int
    family: int  # the workloads and suites in the run


def sample(
    name: str,
    evidence: Evidence,
    draw: Callable[[int], list[Pair]],
    sides: Sequence[GateSide],
    allowance: Allowance,
) -> None:
    """`draw(n)` gives at least one pair and at most n."""
    with contextlib.suppress(OutOfTime):
        while not evidence.is_done:
            if (
                time.monotonic() > allowance.until
                and not evidence.owed
                and len(evidence.pairs) >= allowance.pairs
            ):
                return
            if evidence.add(draw(evidence.owed or 4)):
                log.info(
                    "%s: looks worse after %d pairs; confirming in new interpreters",
                    name,
                    len(evidence.pairs),
                )
                for renewal in together(GateSide.renew, sides):
                    renewal.result()


def comparisons(evidence: Evidence, kinds: Mapping[str, Any]) -> list[GateComparison]:
    rows = []
    for name, limit in evidence.limits.items():
        if estimate := evidence.estimate(name):
            base, ratio = (
                statistics.median(base for base, _ in evidence.figures(name)),
                math.exp(estimate.mean),
            )
            row = GateComparison(
                name=name,
                kind=kinds[name],
                verdict=evidence.ruling(name),
                decides=limit.follows is None,
                base=base,
                head=base * ratio,
                ratio=ratio,
                interval=estimate.interval(),
                threshold=limit.threshold,
                pairs=estimate.pairs,
            )
            rows.append(row)
    return rows
