"""The end of a workload's night: from its sites' turns to proposals, figures and drift."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import torch

from autokernel_ci.judge.policy import isolation_notes
from autokernel_ci.measure.card import CardWatch, machine_versions
from autokernel_ci.nightly.findings import Findings, Gain
from autokernel_ci.nightly.whole_job import WholeJob
from autokernel_ci.project.baselines import comparable_baseline, drifts
from autokernel_ci.project.devices import library_versions, software_versions
from autokernel_ci.project.formatting import interval
from autokernel_ci.project.plans import NO_TIME, SiteFacts, Turn, WorkloadPlan, words_for
from autokernel_ci.project.records import (
    UNCHECKED,
    UNTIMED,
    Improvement,
    Night,
    RecipeImprovement,
    Unbinding,
    Winner,
    WorkloadOutcome,
)
from autokernel_ci.runtime.device import device_name, device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.recipe import recipe_site

MOVED = "Compiled, this model does not give eager's outputs, so the error is against the compiled model's."


def begin_night(device: torch.device, commit: str) -> Night:
    return Night(
        started=datetime.now(UTC),
        commit=commit,
        device=device_slug(device),
        device_name=device_name(device),
        versions=software_versions(device) | library_versions() | machine_versions(device),
    )


@dataclass
class Conclusion:
    outcome: WorkloadOutcome
    plan: WorkloadPlan
    turns: dict[str, Turn]
    improvements: list[Improvement] = field(default_factory=list)
    recipes: list[RecipeImprovement] = field(default_factory=list)
    unbindings: list[Unbinding] = field(default_factory=list)
    cleared: list[str] = field(default_factory=list)
    obsolete: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def cut_short(self) -> bool:
        """Whether some site's search ended, or never began, before it could show anything."""
        ended = any(turn.cut_short or turn.failure or turn.hindrance for turn in self.turns.values())
        is_lost = any(site.id not in {*self.turns, *self.plan.skipped} for site in self.plan.sites)
        return ended or is_lost or bool(self.failures) or NO_TIME in self.plan.skipped.values()

    def added_to(self, night: Night) -> Night:
        unbound = {unbinding.site: unbinding for unbinding in [*self.unbindings, *night.unbindings]}
        return night.extended(self.failures, self.notes, self.obsolete).model_copy(
            update={
                "workloads": [*night.workloads, self.outcome],
                "improvements": [*night.improvements, *self.improvements],
                "recipes": [*night.recipes, *self.recipes],
                "unbindings": list(unbound.values()),
                "cleared": [site for site in [*night.cleared, *self.cleared] if site not in unbound],
            }
        )


def conclude(
    job: WholeJob, night: Night, card: CardWatch, plan: WorkloadPlan, turns: Mapping[str, Turn]
) -> Conclusion:
    """Verifies the winners on the whole job, and says what became of each site."""
    project, failures = job.project, [turn.failure for turn in turns.values() if turn.failure]
    baseline, notes = None, [*isolation_notes()]
    try:
        baseline, why_not = comparable_baseline(project, night) if job.compares else (None, [])
        notes += why_not
    except CannotRun as error:
        failures.append(str(error))
    winners = {s.id: winner for s in plan.sites if s.id in turns and (winner := turns[s.id].winner)}
    if any(turn.tampered for turn in turns.values()):
        found = Findings()
    else:
        found = job.measure(plan, winners, baseline.workloads.get(plan.name) if baseline else None)
        card.sample()
    unbindings = _unbindings(found, turns)
    failures += [f"the merged kernel for {wrong.site} must go: {wrong.reason}" for wrong in found.wrong]
    if found.failure:
        failures.append(f"{plan.name} could not be checked as it is merged: {found.failure}")
    elif cause := _why_no_verdict(found, turns):
        failures.append(f"{plan.name} could not be run as a whole: {cause}")
    elif found.unfinished and not found.figures:
        notes.append(f"{plan.name} was not measured as it is merged: {found.unfinished}")
    words = {site.id: words_for(site.id, plan, turns) for site in plan.sites} | found.refused
    words |= {site: _gain_in_words(gain) for site, gain in found.gains.items()}
    drift, threshold = [], project.config.threshold_of(plan.name)
    if found.figures and baseline:
        drift = [item.words for item in drifts(baseline, plan.name, found.figures, night, threshold)]
    outcome = WorkloadOutcome(
        name=plan.name,
        figures=found.figures,
        together=found.together,
        sites=[site.outcome(words[site.id], turns.get(site.id)) for site in plan.sites],
        drift=drift,
    )
    caveats = [*card.notes(), *isolation_notes()]
    improvements = [
        _improvement(winners[site.id], site, found, job, night, caveats)
        for site in plan.sites
        if site.id in found.gains
    ]
    recipes = [
        RecipeImprovement(site=recipe_site(plan.name), **_job_gain(gain, found, job, night, caveats))
        for gain in filter(None, [found.recipe])
    ]
    sound = {site for site, turn in turns.items() if turn.merged_fault == ""} | {recipe_site(plan.name)}
    cleared = sorted(found.helpful & sound)
    obsolete, notes = _disproved(plan, turns, found), [*notes, *_recipe_notes(plan, found), *card.notes()]
    return Conclusion(
        outcome, plan, dict(turns), improvements, recipes, unbindings, cleared, obsolete, notes, failures
    )


def _gain_in_words(gain: Gain) -> str:
    company = f", in a bundle of {len(gain.bundle)} kernels" if gain.bundle else ""
    return f"{interval(gain.speedup)} on the whole model{company}"


def _job_gain(
    gain: Gain, found: Findings, job: WholeJob, night: Night, notes: Sequence[str]
) -> dict[str, Any]:
    """The fields that a recipe's record and a kernel's share."""
    return night.model_dump(include={"device", "device_name", "versions"}) | {
        "workload": job.judge.name,
        "run": job.judge.run,
        "model_speedup": gain.speedup,
        "together_speedup": found.together if found.pull_requests > 1 else None,
        "evidence": gain.evidence,
        "recipe": job.recipes.in_force,
        "peak_mb": gain.peak_mb,
        "original_peak_mb": found.figures.peak_mb if found.figures else None,
        "error": gain.comparison.error,
        "original_error": gain.comparison.original_error,
        "notes": list(dict.fromkeys([*notes, *[MOVED] * gain.comparison.is_moved])),
    }


def _improvement(
    winner: Winner, site: SiteFacts, found: Findings, job: WholeJob, night: Night, caveats: Sequence[str]
) -> Improvement:
    gain = found.gains[site.id]
    shared = _job_gain(gain, found, job, night, [*caveats, *winner.notes])
    facts = site.model_dump(exclude={"id", "time_us"})
    return Improvement(**(dict(winner) | shared), **facts, bundle=list(gain.bundle))


def _recipe_notes(plan: WorkloadPlan, found: Findings) -> list[str]:
    why = found.refused.get(recipe_site(plan.name)) or plan.recipes.skipped
    advice = [f"{plan.name} would be {plan.recipes.advice}."] * bool(plan.recipes.advice)
    return [f"No recipe is proposed for {plan.name}: {why}."] * bool(why) + advice


def _why_no_verdict(found: Findings, turns: Mapping[str, Turn]) -> str:
    """If there were winners, and the whole model broke off, or could neither check nor time any of them."""
    reasons = [found.refused.get(site, "") for site, turn in turns.items() if turn.winner]
    if not reasons:
        return ""
    if found.unfinished and not found.figures and all(found.unfinished in reason for reason in reasons):
        return found.unfinished
    return reasons[0] if all(UNCHECKED in reason or UNTIMED in reason for reason in reasons) else ""


def _unbindings(found: Findings, turns: Mapping[str, Turn]) -> list[Unbinding]:
    """A new kernel at such a site waits: the branches would conflict, and it was not timed against none."""
    found.wrong += [
        Unbinding(site=site, reason=f"it fails the judge at its site: {turn.merged_fault}")
        for site, turn in turns.items()
        if turn.merged_fault and site not in {wrong.site for wrong in found.wrong}
    ]
    unbindings = {unbinding.site: unbinding for unbinding in [*found.slower, *found.wrong]}
    waiting = [site for site, gain in found.gains.items() if unbindings.keys() & {site, *gain.bundle}]
    for site in waiting:
        del found.gains[site]
        found.refused[site] = "a new kernel will be proposed once the merged one is unbound"
        found.together = found.best_alone()
    return sorted(unbindings.values(), key=lambda unbinding: unbinding.site)


def _disproved(plan: WorkloadPlan, turns: Mapping[str, Turn], found: Findings) -> dict[str, str]:
    """The sites whose open pull request holds a kernel that has now been shown wrong, or no gain."""
    reasons, recipe = {}, recipe_site(plan.name)
    if recipe in found.disproved:
        reasons = dict.fromkeys(plan.carrying, f"its recipe does not hold: {found.refused[recipe]}")
    for site in plan.proposed.keys() & turns.keys():
        digest, turn = plan.proposed[site], turns[site]
        if digest in turn.overturned:
            reasons[site] = f"its kernel is wrong when judged again: {turn.overturned[digest]}"
        elif site in found.disproved and turn.winner and turn.winner.digest == digest:
            reasons[site] = found.refused[site]
    return reasons
