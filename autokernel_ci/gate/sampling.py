"""Draws pairs until the rule is sure or the time is up."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autokernel_ci.gate.processes import Failed, GateSide, together
from autokernel_ci.gate.rule import MIN_PAIRS, Pair, SequentialTest
from autokernel_ci.reporting.gate_report import GateComparison, SubjectReport
from autokernel_ci.sandbox.errors import OutOfTime

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplingBudget:
    """Sampling ends at `until`, but not before it has `pairs`, and enough pairs to confirm a suspicion."""

    until: float
    pairs: int
    groups: int  # the workloads and suites in the run, which share the chance of a false suspicion


def sample(
    name: str,
    evidence: SequentialTest,
    draw: Callable[[int], list[Pair]],
    sides: Sequence[GateSide],
    budget: SamplingBudget,
) -> None:
    """`draw(n)` gives at least one pair and at most n. Raises OutOfTime only if no pair was drawn."""
    try:
        while not evidence.is_done:
            has_enough = not evidence.owed and len(evidence.pairs) >= budget.pairs
            if has_enough and time.monotonic() > budget.until:
                return
            if evidence.add(draw(evidence.owed or MIN_PAIRS)):
                count = len(evidence.pairs)
                log.info("%s: looks worse after %d pairs; confirming in new interpreters", name, count)
                for renewal in together(GateSide.renew, sides):
                    renewal.result()
    except OutOfTime:
        if not evidence.pairs:
            raise


@contextlib.contextmanager
def failures_noted(subject: SubjectReport) -> Iterator[None]:
    """A side's failure, or the end of the time, becomes the status of the workload or the suite."""
    try:
        yield
    except Failed as error:
        subject.status, subject.reason = "crashed" if error.side == "head" else "broken-base", str(error)
    except OutOfTime:
        subject.status, subject.reason = "unmeasured", "the time ran out. Give it more --minutes."


def comparisons(evidence: SequentialTest, kinds: Mapping[str, Any]) -> list[GateComparison]:
    rows = []
    for name in evidence.limits:
        if estimate := evidence.estimate(name):
            base = evidence.base(name)
            ratio = math.exp(estimate.mean)
            row = GateComparison(
                name=name,
                kind=kinds[name],
                verdict=evidence.decision(name),
                decides=evidence.decides(name),
                base=base,
                head=base * ratio,
                ratio=ratio,
                interval=estimate.interval(),
                threshold=evidence.threshold(name),
                pairs=estimate.pairs,
            )
            rows.append(row)
    return rows
