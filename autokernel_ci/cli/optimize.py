"""`optimize`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import AgentOption, DeviceOption, JsonOption, command, deadline_after
from autokernel_ci.runtime.errors import CannotRun


def optimize(
    site: Annotated[str, typer.Argument(help="An id from `profile`.")],
    minutes: Annotated[
        float | None, typer.Option(help="The time box. Default: the config's site-minutes.")
    ] = None,
    agent: AgentOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Look for a faster kernel at one site, inside a time box."""
    with command(as_json) as report:
        from autokernel_ci.cli.context import find_problem, held_device
        from autokernel_ci.github.data_branch import DataBranch
        from autokernel_ci.judge.policy import isolation_notes
        from autokernel_ci.measure.card import CardWatch
        from autokernel_ci.project.config import SCRATCH, load_project
        from autokernel_ci.project.git import Repository
        from autokernel_ci.search.agents import make_agent
        from autokernel_ci.search.hindrance import end_run, has_tried, hindrance_of
        from autokernel_ci.search.site import CONFIRM_SECONDS, optimise_site

        project = load_project(Path.cwd())
        deadline = deadline_after(project.config.site_minutes if minutes is None else minutes)
        chosen_agent = make_agent(project, agent)
        with held_device(device, deadline) as chosen:
            with suppress(CannotRun):  # it also works outside a git repository
                DataBranch(Repository.open(project.folder), project).restore(deadline)
            problem = find_problem(project, site, chosen)
            if obstacle := chosen_agent.obstacle(
                problem.family, chosen.type, problem.needs_gradients, problem.target.pattern
            ):
                raise CannotRun(f"{problem.id}: {obstacle}")
            card = CardWatch(chosen)
            reserve = min(CONFIRM_SECONDS, (deadline - time.monotonic()) / 4)
            result = optimise_site(project, problem, chosen_agent, card, deadline - reserve, deadline)
        journal, winner = result.journal, result.winner
        report.data = {
            "site": problem.id,
            "experiments": len(journal.this_run),
            "stop_reason": result.stop_reason,
            "stop_detail": result.stop_detail,
            "cost": result.cost.model_dump(),
            "speedup": winner and winner.speedup.ratio,
            "summary": result.summary,
            "results": str(journal.results),
            "kernels": winner and str(winner.folder.parents[1]),
            "notes": [*card.notes(), *isolation_notes()],
        }
        report.lines = [
            f"{problem.id}: {result.summary}",
            f"{len(journal.this_run)} experiments, stopped by {result.stop_detail}. See {journal.results}",
            *([f"Try it with autokernel_ci.apply(model, root={report.data['kernels']!r})"] if winner else []),
            *report.data["notes"],
        ]
        scratch = project.folder / SCRATCH
        hindrance = None if has_tried(result, scratch) else hindrance_of(result, scratch)
        end_run(result, hindered=hindrance is not None)
        if result.stop_reason == "agent error":
            raise CannotRun(result.stop_detail)
        if hindrance and hindrance.of_machine:
            raise CannotRun(hindrance.cause)
