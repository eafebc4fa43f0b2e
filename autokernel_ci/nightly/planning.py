"""A night's plan for one type of device, fixed before any search so that jobs need not talk."""

import gc
import time
from collections.abc import Callable

import torch

from autokernel_ci.nightly.fleet import assign
from autokernel_ci.nightly.recipe_step import RecipeStep
from autokernel_ci.nightly.review import Review
from autokernel_ci.nightly.survey import Obstacle, Survey
from autokernel_ci.project.config import Project
from autokernel_ci.project.plans import NO_TIME, NightPlan, WorkloadPlan
from autokernel_ci.project.records import Night
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.agents.search import SearchAgent

MOST_SECONDS = (
    3600  # that the search for recipes takes its share of, so that the job stays inside its timeout
)


def make_plan(
    project: Project,
    device: torch.device,
    night: Night,
    agent: str,
    seconds: float,
    cards: int,
    read_review: Callable[[list[str]], Review],
) -> NightPlan:
    obstacle: Obstacle = SearchAgent().obstacle if agent == "search" else lambda *site: ""
    priorities: dict[str, float] = {}
    workloads: list[WorkloadPlan] = []
    setup_seconds = 0.0
    for name in (names := project.workload_names()):
        started = time.monotonic()
        try:
            earlier = [recipe for workload in workloads for recipe in workload.recipes.new]
            recipes = RecipeStep(project, started, started + min(seconds, MOST_SECONDS) / len(names), earlier)
            survey = Survey(project, name, device, obstacle, read_review, recipes)
            if recipes.searches:
                with survey:  # entering it finds the recipe with a pool of workers, and then profiles
                    pass
            else:
                survey.take_profile()
        except CannotRun as error:  # the other workloads still get their night
            night = night.extended(failures=[str(error)])
            continue
        setup_seconds = max(setup_seconds, time.monotonic() - started)
        scheduler = survey.scheduler
        priorities |= {s.id: scheduler.priority(s) for s in scheduler.worth_a_turn(survey.profile.sites)}
        workloads.append(survey.plan())
        night = night.extended(obsolete=survey.obsolete)
        del survey, scheduler
        gc.collect()
    assignments = assign(priorities, seconds, 60 * project.config.site_minutes, cards)
    left_out = priorities.keys() - {assignment.site for assignment in assignments}
    for workload in workloads:
        workload.skipped.update({site.id: NO_TIME for site in workload.sites if site.id in left_out})
    return NightPlan(
        night=night, agent=agent, workloads=workloads, assignments=assignments, setup_seconds=setup_seconds
    )
