"""Divides a night's time among its workloads, and a workload's between the search and the verification."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from autokernel_ci.judge.whole_job.verifier import sample_seconds
from autokernel_ci.measure.stopping import USUAL_PAIRS
from autokernel_ci.nightly.survey import Survey
from autokernel_ci.project.runs import compiles
from autokernel_ci.search.site import CONFIRM_SECONDS

COMPILE_SECONDS = 60.0  # for the whole model with one set of kernels
MOST_WINNERS = 6  # that time is kept back for
TABLE_SIDES = 2  # today's way and the best free way, timed again beside the winners
VERIFYING_SHARE = 0.4  # the most that is kept back, of the time that the race of recipes left
Item = TypeVar("Item")


def shared_out(items: Sequence[Item], deadline: float) -> Iterator[tuple[Item, float]]:
    """Each with its deadline. Time that one leaves unused goes to the rest."""
    for index, item in enumerate(items):
        now = time.monotonic()
        yield item, now + (deadline - now) / (len(items) - index)


def search_deadlines(survey: Survey, sites: int, started: float, deadline: float) -> tuple[float, float]:
    """When the search at so many sites must end, and when the final verdicts on its winners must."""
    seconds = deadline - started - survey.recipe_seconds
    compiling = survey.recipes.in_force.first_step_seconds if survey.recipes.in_force else 0
    proving = compiling and compiling + _timing_seconds(survey, 0)  # a new recipe, which goes first
    verifying = max(min(_verifying_seconds(survey, sites), VERIFYING_SHARE * seconds), proving)
    return deadline - verifying - min(CONFIRM_SECONDS, seconds / 6), deadline - max(0.6 * verifying, proving)


def _verifying_seconds(survey: Survey, sites: int) -> float:
    """The sides are each winner, the base and three combinations, and each merged kernel."""
    run = survey.project.config.workloads[survey.name].run
    sides = min(sites, MOST_WINNERS) + 4 + len(survey.scheduler.replaced)
    compilations = sides * (compiles(run) or survey.recipes.in_force is not None)
    return 3 * survey.load_seconds + compilations * COMPILE_SECONDS + _timing_seconds(survey, sides)


def _timing_seconds(survey: Survey, sides: int) -> float:
    turn = sample_seconds(survey.profile.step_us / 1e6, survey.pool.device)
    return (sides + TABLE_SIDES) * (1 + USUAL_PAIRS * turn)
