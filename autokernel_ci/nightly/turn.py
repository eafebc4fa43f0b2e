"""A site's turn in a night. One site's trouble does not end the night."""

import functools
import logging
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from autokernel_ci.judge.problem import Problem
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.nightly.survey import Survey
from autokernel_ci.project.config import SCRATCH, Project
from autokernel_ci.project.disk import full_disk
from autokernel_ci.project.plans import Assignment, Confirmed, Finished, Turn
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.sandbox.workers import NoWorker
from autokernel_ci.search.agents import Agent
from autokernel_ci.search.hindrance import RAN_ITS_COURSE, end_run, has_tried, hindrance_of
from autokernel_ci.search.site import SiteResult, Winner, is_wrong, optimise_site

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
    scratch = project.folder / SCRATCH
    try:
        result = optimise_site(project, problem(), agent, card, search_deadline, deadline, scheduled=True)
    except Exception as error:
        expected = isinstance(error, CannotRun)
        outcome = str(error) if expected else describe(error)
        disk = full_disk(outcome, scratch)
        log.info("  %s", outcome if expected or disk else traceback.format_exc())
        is_failure = bool(disk) or not expected or isinstance(error, NoWorker)
        return broken_off(site, disk or outcome, is_failure), None
    return _finished(site, result, card.notes(), scratch), result


def broken_off(site: str, cause: str, is_failure: bool = True) -> Finished:
    """A turn that an error ended."""
    failure = f"{site}: {cause}" if is_failure else ""
    return Finished(Turn(site=site, outcome=cause, failure=failure, hindrance=cause))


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
        end_run(result, hindered=bool(finished.turn.hindrance))
    return finished


def _finished(site: str, result: SiteResult, notes: list[str], scratch: Path) -> Finished:
    reason, winner, experiments = result.stop_reason, result.winner, result.journal.this_run
    tried = has_tried(result, scratch)
    hindrance = None if tried else hindrance_of(result, scratch)
    failure = f"{site}: {hindrance.cause}" if hindrance and hindrance.of_machine else ""
    turn = Turn(
        site=site,
        outcome=result.summary + ("" if reason in RAN_ITS_COURSE else f" (stopped by {result.stop_detail})"),
        winner=_confirmed(winner) if winner else None,
        stop_reason=result.stop_detail,
        experiments=len(experiments),
        cost=result.cost,
        notes=[*notes, *([winner.note] if winner and winner.note else [])],
        failure=result.stop_detail if reason == "agent error" else failure,
        cut_short=bool(hindrance) or reason in ("tokens", "money", "refusal"),
        tried=tried,
        hindrance=hindrance.cause if hindrance else "",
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
