"""A project's pytest-benchmark suite under the gate's rule. Each pair is two whole runs of it."""

import logging
import random

from pydantic import BaseModel, TypeAdapter

from autokernel_ci.gate.pairs import Positive
from autokernel_ci.gate.processes import Failed, GateSide
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.gate.rule import Limit, Pair, SequentialTest
from autokernel_ci.gate.sampling import SamplingBudget, comparisons, failures_noted, sample
from autokernel_ci.measure.cores import cores
from autokernel_ci.reporting.gate_report import SubjectReport

NAME = "pytest-benchmark suite"
log = logging.getLogger(__name__)


class _Run(BaseModel):
    times: dict[str, Positive]
    files: dict[str, str]


def gate_suite(revisions: Revisions, sides: list[GateSide], budget: SamplingBudget) -> SubjectReport:
    before, after = (side.checkout.project.config.gate.benchmarks for side in sides)
    if not after:
        return SubjectReport(name=NAME, status="removed")
    subject = SubjectReport(name=NAME)
    with failures_noted(subject):
        head = _run(sides[1], cores())
        if not head.times:
            raise Failed("head", f"pytest ran no benchmark in {' '.join(after)}")
        if not before:
            subject.status = "new"
        elif before != after:
            subject.status, subject.reason = "changed", "the config's `benchmarks` has changed."
        else:
            _compare(subject, _run(sides[0], cores()), head, revisions, sides, budget)
    return subject


def _compare(
    subject: SubjectReport,
    base: _Run,
    head: _Run,
    revisions: Revisions,
    sides: list[GateSide],
    budget: SamplingBudget,
) -> None:
    subject.notes += [f"{test} is new." for test in head.times if test not in base.times]
    subject.doubts += [f"{test} no longer runs." for test in base.times if test not in head.times]
    limits = {test: Limit(revisions.base_config.gate.threshold) for test in head.times if test in base.times}
    changed = {str(sides[1].checkout.top / path) for path in revisions.changed}
    for file in sorted(changed & {head.files.get(test, "") for test in limits}):
        subject.doubts.append(f"{sides[1].tidy(file)} has changed, and smaller inputs can hide a slowdown.")
    evidence, order = SequentialTest(limits, budget.groups), random.sample(sides, 2)

    def draw(_: int) -> list[Pair]:
        order.reverse()
        chosen = sides[0].random_cores() if sides[0].device.type == "cpu" else cores()
        times = {side.name: _run(side, chosen).times for side in order}
        return [
            {test: (times["base"][test], us) for test, us in times["head"].items() if test in times["base"]}
        ]

    log.info("%s: measuring %d tests", NAME, len(limits))
    sample(NAME, evidence, draw, sides, budget)
    subject.comparisons = comparisons(evidence, dict.fromkeys(limits, "benchmark"))


def _run(side: GateSide, chosen: list[int]) -> _Run:
    with side.process() as process:
        process.call("pin", chosen)
        run = process.read(TypeAdapter(_Run), "suite", side.checkout.project.config.gate.benchmarks)
        side.learn_imports(process)
        return run
