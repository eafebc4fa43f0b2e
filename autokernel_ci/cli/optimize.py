"""`optimize`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import AgentOption, DeviceOption, JsonOption, command, deadline_after
from autokernel_ci.project.config import load_project
from autokernel_ci.project.git import Repository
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
        from autokernel_ci.judge.site_judge import problem_pool
        from autokernel_ci.measure.card import CardWatch
        from autokernel_ci.search.agents import make_agent
        from autokernel_ci.search.agents.search import own_starter
        from autokernel_ci.search.site import CONFIRM_SECONDS, SiteSearch, end_run

        project = load_project(Path.cwd())
        deadline = deadline_after(project.config.site_minutes if minutes is None else minutes)
        chosen_agent = make_agent(project, agent)
        with held_device(device, deadline) as chosen:
            with suppress(CannotRun):  # it also works outside a git repository
                DataBranch(Repository.open(project.folder), project).restore(deadline)
            problem = find_problem(project, site, chosen)
            if obstacle := chosen_agent.obstacle(
                problem.family, chosen.type, problem.needs_gradients, bool(own_starter(problem))
            ):
                raise CannotRun(f"{problem.id}: {obstacle}")
            card = CardWatch(chosen)
            reserve = min(CONFIRM_SECONDS, (deadline - time.monotonic()) / 4)
            with problem_pool(problem, project.scratch("work"), project.visible()) as pool:
                search = SiteSearch(project, problem, pool, card, chosen_agent, deadline)
                search.run(deadline - reserve)
                turn = search.finish()
        journal, winner = search.journal, turn.winner
        report.data = {
            "site": problem.id,
            "experiments": turn.experiments,
            "stop_reason": search.stop.reason,
            "stop_detail": str(search.stop),
            "cost": turn.cost and turn.cost.model_dump(),
            "speedup": winner and winner.site_speedup.ratio,
            "summary": search.summary,
            "results": str(journal.results),
            "kernels": winner and str(search.kernels_folder),
            "notes": [*card.notes(), *isolation_notes()],
        }
        report.lines = [
            f"{problem.id}: {search.summary}",
            f"{turn.experiments} experiments, stopped by {search.stop}. See {journal.results}",
            *([f"Try it with autokernel_ci.apply(model, root={report.data['kernels']!r})"] if winner else []),
            *report.data["notes"],
        ]
        end_run(journal, search.stop, turn)
        if turn.failure:
            raise CannotRun(turn.failure.removeprefix(f"{problem.id}: "))
