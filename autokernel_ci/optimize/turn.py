"""A site's turn in a night. One site's trouble does not end the night."""

import functools
import logging
import time
import traceback
from collections.abc import Callable

import torch

from autokernel_ci.judge.card import CardWatch
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.workers import NoWorker
from autokernel_ci.optimize.agents import Agent
from autokernel_ci.optimize.site import SiteResult, Winner, is_wrong, optimise_site
from autokernel_ci.optimize.survey import Survey
from autokernel_ci.project.config import Project
from autokernel_ci.project.plans import Assignment, Confirmed, Finished, Turn
from autokernel_ci.runtime.errors import CannotRun, describe

MOST_CONFIRM_SECONDS = 600.0  # no other site waits for an assigned turn
log = logging.getLogger(__name__)


def take_turn(
    project: Project,
    site: str,
    problem: Callable[[], Problem],
    agent: Agent,
    card: CardWatch,
    search_deadline: float,
    deadline: float,
) -> tuple[Finished, SiteResult | None]:
    try:
        result = optimise_site(project, problem(), agent, card, search_deadline, deadline, scheduled=True)
    except Exception as error:
        expected = isinstance(error, CannotRun)
        outcome = str(error) if expected else describe(error)
        log.info("  %s", error if expected else traceback.format_exc())
        failure = f"{site}: {outcome}" if not expected or isinstance(error, NoWorker) else ""
        return Finished(Turn(site=site, outcome=outcome, failure=failure)), None
    return _finished(site, result, card.notes()), result


def take_assigned_turn(
    project: Project, assignment: Assignment, device: torch.device, agent: Agent
) -> Finished:
    """In a job of its own. Its time starts once the workload has been profiled again."""
    card, site = CardWatch(device), assignment.site
    survey = Survey(project, project.workload_names(assignment.workload)[0], device, agent.obstacle)
    found = next((other for other in survey.profile.sites if other.id == site), None)
    if found is None:
        raise CannotRun("the model has no such site on this runner")
    end = time.monotonic() + assignment.seconds
    problem = functools.partial(survey.problem, found)
    finished, result = take_turn(project, site, problem, agent, card, end, end + MOST_CONFIRM_SECONDS)
    if result:
        result.end()
    return finished


def _finished(site: str, result: SiteResult, notes: list[str]) -> Finished:
    reason, winner, experiments = result.stop_reason, result.winner, result.journal.this_run
    ran_its_course = reason in ("exhausted", "plateau", "ceiling", "finished")
    turn = Turn(
        site=site,
        outcome=result.summary + ("" if ran_its_course else f" (stopped by {result.stop_detail})"),
        winner=_confirmed(winner) if winner else None,
        stop_reason=result.stop_detail,
        experiments=len(experiments),
        cost=result.cost,
        notes=[*notes, *([winner.note] if winner and winner.note else [])],
        failure=result.stop_detail if reason == "agent error" else "",
        cut_short=reason in ("tokens", "money", "refusal") or (reason == "time" and not experiments),
        merged_fault=result.merged_fault,
        overturned={
            row.candidate: row.reason for row in experiments if row.tag == "confirm" and is_wrong(row)
        },
        tampered=result.tampered,
    )
    files = (
        {path.name: path.read_bytes() for path in winner.folder.iterdir() if path.is_file()} if winner else {}
    )
    return Finished(turn, result.journal.rows, files)


def _confirmed(winner: Winner) -> Confirmed:
    return Confirmed(
        digest=winner.candidate.digest,
        backend=winner.candidate.backend,
        values=dict(winner.candidate.values),
        guard=winner.guard.describe(),
        speedup=winner.speedup,
    )
