"""A night's search and verification as jobs of their own, which pass their results on in files."""

import time

import torch

from autokernel_ci.judge.whole_job.job_judge import open_job_judge
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.nightly.conclusion import Conclusion, begin_night, conclude
from autokernel_ci.nightly.survey import Survey
from autokernel_ci.nightly.timetable import shared_out
from autokernel_ci.nightly.turns import Turns
from autokernel_ci.nightly.whole_job import WholeJob
from autokernel_ci.project.config import Project
from autokernel_ci.project.handoff import Handoff
from autokernel_ci.project.nothing_tried import failed_if_nothing_tried
from autokernel_ci.project.plans import Assignment, NightPlan, Turn
from autokernel_ci.project.records import Night
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.agents import Agent

MOST_CONFIRM_SECONDS = 600.0  # no other site waits for an assigned turn


def search_assigned(
    project: Project, plan: NightPlan, assignment: Assignment, device: torch.device, agent: Agent
) -> Turn:
    """Its time starts once the workload has been profiled again."""
    (name,) = project.workload_names(assignment.workload)
    recipes = next((workload.recipes for workload in plan.workloads if workload.name == name), None)
    with Survey(project, name, device, agent.obstacle, recipes=recipes) as survey:
        sites = [site for site in survey.profile.sites if site.id == assignment.site]
        if not sites:
            raise CannotRun("the model has no such site on this runner")
        survey.scheduler.assigned = assignment.site
        end = time.monotonic() + assignment.seconds
        turns = Turns(survey, agent, CardWatch(device), end, end + MOST_CONFIRM_SECONDS)
        (turn,) = turns.take(sites)
    turns.end()
    return turn


def verify_arrived(
    project: Project, device: torch.device, source: Handoff, target: Handoff, deadline: float, accept: bool
) -> tuple[Night, list[Conclusion]]:
    """With `accept`, the night's figures are proposed as the baseline."""
    plan = source.plan()
    here = begin_night(device, plan.night.commit)
    if here.device != plan.night.device:
        raise CannotRun(f"the plan is for {plan.night.device}, and this runner has {here.device}")
    turns, lost = source.turns(plan)
    night = plan.night.model_copy(update={"versions": here.versions, "accept_baseline": accept})
    night, conclusions = night.extended(failures=lost), []
    for workload, end in shared_out(plan.workloads, deadline):
        own = {site.id: turns[site.id] for site in workload.sites if site.id in turns}
        try:
            with open_job_judge(project, workload.name, device) as judge:
                job = WholeJob(project, judge, workload.recipes, end)
                conclusions.append(conclude(job, night, CardWatch(device), workload, own))
            night = conclusions[-1].added_to(night)
        except CannotRun as error:
            night = night.extended(failures=[str(error)])
        target.write_night(night)
    target.write_night(night := failed_if_nothing_tried(night, plan.workloads, turns))
    return night, conclusions
