"""`fleet`: a night's steps as separate jobs, which pass files."""

import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.night_report import fail_night, fail_with, failure_in_summary, tell_workload
from autokernel_ci.cli.running import AgentOption, DeviceOption, JsonOption, Report, command, deadline_after
from autokernel_ci.project.actions_files import append_to
from autokernel_ci.project.config import load_project
from autokernel_ci.project.handoff import Handoff
from autokernel_ci.project.nothing_tried import failed_if_nothing_tried
from autokernel_ci.project.plans import Assignment, NightPlan
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.driver import check_own_torch

OVERHEAD_MINUTES = 45  # of a job: installing, waiting for a card, and confirming a winner
app = typer.Typer(help="A night's steps as separate jobs. `publish --from` ends it.", no_args_is_help=True)

FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="What the earlier steps wrote, merged.")]
RunnerOption = Annotated[str, typer.Option("--runner", help="The runners' label: one for each type of GPU.")]
OutOption = Annotated[Path, typer.Option("--out", help="Files go under OUT/<label>/.")]


@app.command()
def plan(
    out: OutOption,
    runner: RunnerOption = "gpu",
    minutes: Annotated[float, typer.Option(help="The search time, over all jobs and cards.")] = 60,
    agent: AgentOption = None,
    has_key: Annotated[
        bool, typer.Option("--has-key", envvar="AUTOKERNEL_HAS_KEY", help="The search jobs get an API key.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile, read the pull requests' standing, and share the sites out over jobs."""
    with command(as_json) as report, failure_in_summary(report):
        from autokernel_ci.cli.context import held_device, open_repository
        from autokernel_ci.nightly.conclusion import begin_night
        from autokernel_ci.nightly.fleet import cards_for
        from autokernel_ci.nightly.planning import make_plan
        from autokernel_ci.nightly.review import Reviews
        from autokernel_ci.search.agents import agent_name

        deadline_after(minutes)
        project, handoff = load_project(Path.cwd()), Handoff(out, runner)
        repository, name = open_repository(project), agent_name(project, agent, has_key)
        with held_device(device) as chosen:
            night = begin_night(chosen, repository.head())
            reviews = Reviews(repository, project, night.device)
            cards = len(cards_for(night.device, device))
            made = make_plan(project, chosen, night, name, 60 * minutes, cards, reviews.read)
        night = made.night.extended(notes=reviews.notes, obsolete=reviews.orphans)
        handoff.write_plan(made.model_copy(update={"night": night}))
        report.data = {"device": night.device, "assignments": [a.model_dump() for a in made.assignments]}
        rows = [[a.site, f"job {a.job}, for up to {a.seconds:.0f} s"] for a in made.assignments]
        rows += [[site, why] for workload in made.workloads for site, why in workload.skipped.items()]
        report.table(["site", "plan"], rows)
        fail_with(*night.failures)


@app.command()
def matrix(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """List the plans' jobs, in $GITHUB_OUTPUT too."""
    with command(as_json) as report:
        handoffs, jobs = Handoff.all_in(folder), []
        for handoff in handoffs:
            made = handoff.plan()
            for job in sorted({assignment.job for assignment in made.assignments}):
                own = [assignment for assignment in made.assignments if assignment.job == job]
                seconds = sum(a.seconds + 2 * made.setup_seconds for a in own)  # it may get only one card
                name, timeout = ", ".join(a.site for a in own), math.ceil(seconds / 60) + OVERHEAD_MINUTES
                jobs.append({"runner": handoff.label, "job": job, "name": name, "timeout": timeout})
        report.data = {"optimize": jobs, "verify": [handoff.label for handoff in handoffs]}
        report.lines = [f"{key}={json.dumps(value)}" for key, value in report.data.items()]
        append_to("GITHUB_OUTPUT", "".join(f"{line}\n" for line in report.lines))


@app.command()
def optimize(
    folder: FolderArgument,
    out: OutOption,
    job: Annotated[int, typer.Option(help="Its number in the plan.")],
    runner: RunnerOption = "gpu",
    site: Annotated[str | None, typer.Option(help="Only this one of the job's sites.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search a job's sites, each on a card of its own."""
    with command(as_json) as report, failure_in_summary(report):
        from autokernel_ci.nightly.fleet import cards_for, run_on_cards

        source, target = Handoff(folder, runner), Handoff(out, runner)
        made = source.plan()
        own = [a for a in made.assignments if a.job == job and site in (None, a.site)]
        if not own:
            raise CannotRun(f"the plan has no job {job}" + (f" for {site}" if site else ""))
        check_own_torch(device)
        cards = cards_for(made.night.device, device)
        if not cards:
            raise CannotRun(f"the plan is for {made.night.device}, and this runner has none")
        if len(own) == 1:
            _search(source, target, own[0], cards[0])
        else:
            words = [sys.executable, "-P", "-m", "autokernel_ci", "fleet", "optimize", f"--job={job}"]
            words += [f"--runner={runner}", f"--out={out}", str(folder.absolute())]
            run_on_cards(
                [a.site for a in own], cards, lambda s, card: [*words, f"--site={s}", f"--device={card}"]
            )
        _tell_turns(report, made, target, [a.site for a in own])


def _search(source: Handoff, target: Handoff, assignment: Assignment, device: str) -> None:
    from autokernel_ci.cli.context import held_device, open_repository
    from autokernel_ci.github.data_branch import DataBranch
    from autokernel_ci.nightly.fleet import with_share_of_budget
    from autokernel_ci.nightly.fleet_steps import search_assigned
    from autokernel_ci.nightly.turns import broken_off
    from autokernel_ci.search.agents import make_agent

    made, site = source.plan(), assignment.site
    planned = sum(a.seconds for handoff in source.all_in(source.top) for a in handoff.plan().assignments)
    project = with_share_of_budget(load_project(Path.cwd()), assignment.seconds / planned)
    repository = open_repository(project, made.night.commit)
    DataBranch(repository, project).restore(only=f"{made.night.device}/{site}")
    try:
        agent = make_agent(project, made.agent)
        with held_device(device) as chosen:
            turn = search_assigned(project, made, assignment, chosen, agent)
    except CannotRun as error:
        turn = broken_off(site, str(error))
    finally:  # a cancelled job hands its experiments on too
        target.write_journal(site, project.scratch("sites", made.night.device, site))
    target.write_turn(turn)


def _tell_turns(report: Report, made: NightPlan, target: Handoff, sites: list[str]) -> None:
    turns = {site: turn for site in sites if (turn := target.turn(site))}
    report.data = {"turns": [turn.model_dump() for turn in turns.values()]}
    report.lines = [f"{site}: {turn.outcome}" for site, turn in turns.items()]
    failures = [turn.failure for turn in turns.values() if turn.failure]
    failures += [f"{site}: its process ended with no result" for site in sites if site not in turns]
    night = made.night.model_copy(update={"failures": failures})
    if len(turns) == len(made.assignments):  # otherwise only `fleet verify` sees all of the night
        night = failed_if_nothing_tried(night, made.workloads, turns)
    fail_night(report, *night.failures)


@app.command()
def verify(
    folder: FolderArgument,
    out: OutOption,
    runner: RunnerOption = "gpu",
    minutes: Annotated[float, typer.Option(help="The time box, for all workloads.")] = 30,
    accept_baseline: Annotated[
        bool, typer.Option("--accept-baseline", help="Propose the night's figures as the baseline.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Try the winners that arrived on the whole model, and check the merged kernels and the baseline."""
    with command(as_json) as report, failure_in_summary(report):
        from autokernel_ci.cli.context import held_device, open_repository
        from autokernel_ci.nightly.fleet import cards_for
        from autokernel_ci.nightly.fleet_steps import verify_arrived

        deadline = deadline_after(minutes)
        project, source, target = load_project(Path.cwd()), Handoff(folder, runner), Handoff(out, runner)
        made = source.plan()
        open_repository(project, made.night.commit)
        check_own_torch(device)
        cards = cards_for(made.night.device, device)
        with held_device(cards[0] if cards else device, deadline) as chosen:
            night, conclusions = verify_arrived(project, chosen, source, target, deadline, accept_baseline)
        for conclusion in conclusions:
            tell_workload(report, conclusion.outcome, conclusion.cut_short)
        report.data["proposals"] = [gain.site for gain in night.gains]
        report.lines += night.notes
        fail_night(report, *night.failures)
