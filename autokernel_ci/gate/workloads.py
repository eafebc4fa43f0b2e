"""One workload's verdict."""

import logging
import time
from contextlib import closing
from dataclasses import replace
from operator import attrgetter

from pydantic import TypeAdapter

from autokernel_ci.gate.causes import SiteTimes, slower_sites
from autokernel_ci.gate.engagement import takes_same_sizes
from autokernel_ci.gate.kernels import brings_recipe, changed_kernels, check_kernels, excuse_unbinding
from autokernel_ci.gate.pairs import Pairs
from autokernel_ci.gate.processes import Failed, GateSide, together
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.gate.rule import Limit, SequentialTest, time_limits
from autokernel_ci.gate.sampling import SamplingBudget, comparisons, failures_noted, sample
from autokernel_ci.project.config import WorkloadConfig
from autokernel_ci.reporting.gate import mebibytes
from autokernel_ci.reporting.gate_report import SubjectReport
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.recipe import SUFFIX, recipe_path
from autokernel_ci.sandbox.errors import OutOfTime

LEAST_BYTES = 1 << 20  # a smaller growth in peak memory is within the allocator's rounding
_SITE_TIMES = TypeAdapter(SiteTimes)
log = logging.getLogger(__name__)


def gate_workload(
    name: str, revisions: Revisions, sides: list[GateSide], budget: SamplingBudget
) -> SubjectReport:
    touches_recipes = any(f"{SUFFIX}/" in path for path in revisions.changed)
    subject, pairs = SubjectReport(name=name), Pairs(sides, name, weighs_plain=touches_recipes)
    before, after = (side.checkout.project.config.workloads.get(name) for side in sides)
    if after is None:
        return SubjectReport(name=name, status="removed")
    if revisions.base_problem:
        subject.status, subject.reason = "broken-base", revisions.base_problem
    elif before is None:
        subject.status = "new"
    elif keys := _changed_keys(name, before, after, sides[1]):
        subject.status, subject.reason = "changed", f"its config entry has changed ({', '.join(keys)})."
    with closing(pairs), failures_noted(subject):
        _build(subject, pairs)
        if any(built.ran for built in pairs.built.values()):
            pairs.close()  # the checks need the device's memory
        began = time.monotonic()
        check_kernels(subject, sides, pairs.built, revisions.changed)
        if subject.status == "compared" and subject.stopped_bindings:
            excuse_unbinding(subject, sides[0], pairs.built["base"])
        if subject.status == "compared":
            budget = replace(budget, until=budget.until + time.monotonic() - began)
            _compare(subject, pairs, revisions, budget)
    return subject


def _changed_keys(name: str, before: WorkloadConfig, after: WorkloadConfig, head: GateSide) -> list[str]:
    """A workload that has a recipe of its own ignores `run`."""
    recipe = recipe_path(head.checkout.project.root / "kernels", device_slug(head.device), name)
    earlier = before.model_dump(exclude={"run"} if recipe.exists() else None)
    return [key for key, value in earlier.items() if after.model_dump()[key] != value]


def _build(subject: SubjectReport, pairs: Pairs) -> None:
    """HEAD must run, whether or not there is a base to compare it with."""
    log.info("%s: building", subject.name)
    if subject.status == "compared":
        try:
            pairs.build_both()
        except Failed as error:
            if error.side == "head":
                raise
            subject.status, subject.reason = "broken-base", str(error)
    if "head" not in pairs.built:
        with pairs.runner(pairs.sides[1]):
            pass
    shapes = [sorted(pairs.built[side].inputs) for side in ("base", "head") if side in pairs.built]
    if subject.status == "compared" and shapes[0] != shapes[1]:
        before, after = (", ".join(inputs)[:200] for inputs in shapes)
        subject.status, subject.reason = "changed", f"its inputs were {before} and are now {after}."


def _compare(subject: SubjectReport, pairs: Pairs, revisions: Revisions, budget: SamplingBudget) -> None:
    base, head = pairs.built["base"], pairs.built["head"]
    config = revisions.base_config
    threshold = config.threshold_of(subject.name)
    edited = changed_kernels(pairs.sides[1], head, revisions.changed)
    sizes = [size for size in head.sizes if size in base.sizes]
    if base.sizes and head.sizes and base.sizes.keys() != head.sizes.keys():
        subject.notes.append("its inputs are arranged differently, so some of its sizes were not compared.")
    step, each_size = time_limits(threshold, sizes)
    memory = Limit(config.gate.memory_threshold or threshold, least=LEAST_BYTES)
    if base.plain_bytes and brings_recipe(pairs.sides[1], head, revisions.changed):
        _compare_plain_memory(subject, pairs)
    limits = {"time": step, "memory": memory} | each_size
    for site in sorted(base.kernels & head.kernels):
        if takes_same_sizes(base.calls.get(site, {}), head.calls.get(site, {})):
            limits.setdefault(site, Limit(threshold, None if site in edited else "time"))
        else:  # its mean call would be another one
            subject.notes.append(f"the kernel for {site} now runs at other sizes, so it has no row.")
    evidence = SequentialTest(limits, budget.groups)
    log.info("%s: measuring", subject.name)
    sample(subject.name, evidence, pairs.draw, pairs.sides, budget)
    kinds = dict.fromkeys(limits, "kernel") | dict.fromkeys(sizes, "size")
    subject.comparisons = comparisons(evidence, kinds | {"time": "time", "memory": "memory"})
    if pairs.alone:
        subject.notes.append("the two sides did not fit together, so they ran one after the other.")
    _find_causes(subject, pairs)
    _excuse_unchanged_kernels(subject)


def _compare_plain_memory(subject: SubjectReport, pairs: Pairs) -> None:
    """A recipe pays for its speed with graphs and caches. That price is shown, and the model is judged."""
    pairs.memory = attrgetter("plain_bytes")
    before, after = (mebibytes(pairs.built[side].peak_bytes) for side in ("base", "head"))
    subject.notes.append(
        f"with the new recipe, peak memory goes from {before} to {after}. That is not held against it: "
        "the row is of an eager step with no recipe or kernel."
    )


def _find_causes(subject: SubjectReport, pairs: Pairs) -> None:
    """In the whole step if that is slower, and otherwise at the size that slowed most."""
    slower = [r for r in subject.comparisons if r.kind in ("time", "size") and r.verdict == "regression"]
    if not slower:
        return
    row = max(slower, key=lambda row: (row.kind == "time", row.ratio))
    size = row.name if row.kind == "size" else None
    added_us = (row.head - row.base) * pairs.built["head"].sizes.get(row.name, 1)
    log.info("%s: slower; looking for the cause", subject.name)
    try:
        causes = slower_sites(subject.name, *_profiles(pairs, size), added_us)
        subject.causes = [cause.model_copy(update={"size": size}) for cause in causes]
    except (Failed, OutOfTime) as error:
        subject.notes.append(f"no site could be named: {str(error) or 'the time ran out.'}")


def _excuse_unchanged_kernels(subject: SubjectReport) -> None:
    """Other code can slow an unchanged kernel through the caches, so it needs the profile's blame too."""
    blamed = {cause.site for cause in subject.causes}
    for row in subject.comparisons:
        if not row.decides and row.verdict == "regression" and row.name not in blamed:
            row.verdict = "inconclusive"


def _profiles(pairs: Pairs, size: str | None) -> tuple[list[SiteTimes], list[SiteTimes]]:
    rounds = 2 if pairs.sides[0].device.type == "cuda" else 5
    found: tuple[list[SiteTimes], list[SiteTimes]] = [], []
    if pairs.alone:
        for side, profiles in zip(pairs.sides, found, strict=True):
            with pairs.runner(side) as runner:
                profiles += [runner.process.read(_SITE_TIMES, "site_times", size) for _ in range(rounds)]
        return found
    with pairs.runners(1) as runners:
        together(lambda runner: runner.process.call("warm_profiler"), runners)
        for _ in range(rounds):
            for runner, profiles in zip(runners, found, strict=True):
                profiles.append(runner.process.read(_SITE_TIMES, "site_times", size))
    return found
