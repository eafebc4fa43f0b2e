"""What the publishing job accepts from the jobs that ran candidates' code. It runs none of that itself."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from autokernel_ci.github.branches import PREFIX
from autokernel_ci.github.proposal import is_maintenance
from autokernel_ci.project.bundles import check_bundle, group_by_branch
from autokernel_ci.project.git import Repository
from autokernel_ci.project.handoff import Handoff
from autokernel_ci.project.nothing_tried import failed_if_nothing_tried
from autokernel_ci.project.plans import NightPlan, Turn
from autokernel_ci.project.recipe_check import checked_recipe
from autokernel_ci.project.records import JobGain, Night
from autokernel_ci.runtime.errors import CannotRun


@dataclass
class Artifacts:
    nights: list[Night] = field(default_factory=list)  # their improvements have their files
    journals: dict[str, dict[str, bytes]] = field(default_factory=dict)  # by <device>/<site>
    failures: list[str] = field(default_factory=list)


def read_artifacts(repository: Repository, folder: Path) -> Artifacts:
    """Whatever is damaged or missing is named in `failures`, and costs only itself."""
    handoffs = Handoff.all_in(folder)
    if not handoffs:
        raise CannotRun(f"{folder} holds no <label>/plan.json, so no plan job has finished")
    artifacts = Artifacts()
    for handoff in handoffs:
        try:
            _read(repository, handoff, artifacts)
        except CannotRun as error:
            artifacts.failures.append(f"{handoff.label}: {error}")
        if unexpected := handoff.unexpected():
            names = ", ".join(map(repr, unexpected[:5])) + ", …" * (len(unexpected) > 5)
            artifacts.failures.append(f"{handoff.label}: ignored files that no step writes: {names}")
    return artifacts


def _read(repository: Repository, handoff: Handoff, artifacts: Artifacts) -> None:
    plan = handoff.plan()
    device, commit = plan.night.device, plan.night.commit
    if not re.fullmatch(r"[0-9a-f]{40,64}", commit) or not (
        repository.resolve(commit) and repository.contains("HEAD", commit)
    ):
        raise CannotRun(f"its night ran on {commit[:12]!r}, which is not in this checkout's history")
    if any(night.device == device for night in artifacts.nights):
        raise CannotRun(f"another label's runners are {device} too; give each GPU type one label")
    if is_maintenance(f"{PREFIX}{device}/site") or device == "unbind":
        raise CannotRun(f"{device!r} is not a device")

    turns, failures = handoff.turns(plan)
    for site in (assignment.site for assignment in plan.assignments):
        try:
            artifacts.journals[f"{device}/{site}"] = handoff.journal(site)
        except CannotRun as error:
            failures.append(f"{site}: {error}")
    night = _night(handoff, plan, turns, failures)
    accepted = []
    for members in group_by_branch(night.improvements):  # a bundle is accepted whole or not at all
        try:
            for member in members:
                if member.device != device or member.site not in turns:
                    raise CannotRun(f"{member.device}/{member.site} had no turn in this night")
                _check_recipe(member, plan)
            check_bundle(members)
            accepted += [handoff.with_files(member) for member in members]
        except CannotRun as error:
            failures.append(str(error))
    recipes = []
    for recipe in night.recipes:
        try:
            _check_recipe(recipe, plan)
            recipes.append(recipe)
        except CannotRun as error:
            failures.append(str(error))
    checked = {"improvements": accepted, "recipes": recipes}
    artifacts.nights.append(night.extended(failures).model_copy(update=checked))


def _check_recipe(gain: JobGain, plan: NightPlan) -> None:
    is_planned = gain.device == plan.night.device and any(gain.workload == w.name for w in plan.workloads)
    if checked_recipe(gain) and not is_planned:
        raise CannotRun(f"the recipe of {gain.device}/{gain.site} is for no workload of this night")


def _night(handoff: Handoff, plan: NightPlan, turns: dict[str, Turn], failures: list[str]) -> Night:
    try:
        night = handoff.night()
        if night is None:
            raise CannotRun("the verify job was lost; its kernels are remembered for the next night")
        if (night.device, night.commit, night.started) != (
            plan.night.device,
            plan.night.commit,
            plan.night.started,
        ):
            raise CannotRun("night.json is of another night than plan.json")
    except CannotRun as error:
        failures.append(str(error))
        return failed_if_nothing_tried(plan.unverified(turns), plan.workloads, turns)
    return night
