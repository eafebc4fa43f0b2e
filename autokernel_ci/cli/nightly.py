"""`nightly` and `publish`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autokernel_ci.cli.running import (
    AgentOption,
    DeviceOption,
    JsonOption,
    Report,
    WorkloadArgument,
    command,
    deadline_after,
)
from autokernel_ci.runtime.errors import CannotRun

if TYPE_CHECKING:
    from autokernel_ci.optimize.night import WorkloadNight
    from autokernel_ci.project.git import Repository
    from autokernel_ci.publish.memory import Memory

BRANCH_SECONDS = 6  # kept back for drawing reports and committing
SHOWN_SHARE = 0.005


def nightly(
    workload: WorkloadArgument = None,
    minutes: Annotated[float, typer.Option(help="The time box for everything but publishing.")] = 60,
    agent: AgentOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile, optimise and verify. Each gain becomes a branch and, with a token, a pull request."""
    with command(as_json) as report:
        from autokernel_ci.cli.context import held_device
        from autokernel_ci.optimize.agents import make_agent
        from autokernel_ci.optimize.night import WorkloadNight
        from autokernel_ci.project.config import load_project
        from autokernel_ci.project.git import Repository
        from autokernel_ci.publish.memory import Memory
        from autokernel_ci.publish.pull_requests import find_token

        deadline = deadline_after(minutes) - BRANCH_SECONDS
        project = load_project(Path.cwd())
        names = project.workload_names(workload)
        repository = Repository.open(project.folder)
        repository.relative(project.root)  # fails now, not in the morning, if it is outside the repository
        chosen_agent, base = make_agent(project, agent), repository.head()
        report.data = {"improvements": [], "sites": [], "workloads": []}
        failures = []
        memory = Memory(repository, project)
        try:
            with held_device(device, deadline) as chosen:
                memory.restore(deadline)
                for index, name in enumerate(names):
                    share = (deadline - time.monotonic()) / (len(names) - index)
                    night = WorkloadNight(project, name, chosen, chosen_agent, time.monotonic() + share)
                    try:
                        night.run()
                        failures += _commit(night, repository, base, report)
                        night.end()
                        failures += night.failures
                    except CannotRun as error:  # the other workloads still get their night
                        failures.append(str(error))
                    if night.tampered:
                        break
        finally:  # failed ideas are worth keeping too
            failures += _remember(memory, report, save=True)
        branches = [improvement["branch"] for improvement in report.data["improvements"]]
        if branches and find_token():
            failures += _publish(repository, project.root, branches, report)
        elif branches:
            report.lines.append("With no GITHUB_TOKEN, each pull request's text is beside its report.")
        if failures:
            raise CannotRun("\n".join(failures))


def _commit(night: "WorkloadNight", repository: "Repository", base: str, report: Report) -> list[str]:
    """Makes the branches, and tells what happened at every site. Returns what failed."""
    from autokernel_ci.publish.branches import create_branch
    from autokernel_ci.reporting.figures import interval, percent

    failures, lines = [], []
    dirty = [
        "Measured with uncommitted changes, which this branch does not hold."
    ] * repository.has_uncommitted_changes()
    for proposal in night.proposals:
        gain = proposal.improvement.model_copy(update={"notes": [*proposal.improvement.notes, *dirty]})
        night.outcomes[gain.site] = f"{interval(gain.model_speedup)} on the whole model"
        out = night.project.scratch("reports", gain.device, gain.site)
        try:
            branch = create_branch(
                repository, night.project.root, base, gain, proposal.experiments, proposal.files, out
            )
        except CannotRun as error:
            failures.append(f"{error}. Its report is in {out}")
            continue
        speedup = gain.model_speedup
        report.data["improvements"].append(
            {
                "branch": branch.name,
                "site": gain.site,
                "speedup": speedup.ratio,
                "interval": [speedup.low, speedup.high],
                "report": str(branch.report),
            }
        )
        lines += [f"Branch {branch.name}: {night.outcomes[gain.site]}", f"  report: {branch.report}"]
    together = night.together
    costs = {site: cost.model_dump() for site, cost in night.costs.items()}
    report.data["sites"] += [
        {"id": site, "outcome": outcome, "cost": costs.get(site)} for site, outcome in night.outcomes.items()
    ]
    report.data["workloads"].append(
        {
            "name": night.name,
            "speedup": together and together.ratio,
            "interval": together and [together.low, together.high],
        }
    )
    shown = [
        [site, percent(share), night.outcomes[site]]
        for site, share in night.shares.items()
        if share >= SHOWN_SHARE
    ]
    report.table(["site", "share", "outcome"], shown, (1,))
    if len(night.proposals) > 1 and together:
        lines.append(f"Together: {interval(together)}")
    nothing = (
        "the search was cut short; see above" if night.cut_short else "nothing made the whole model faster"
    )
    report.lines += ["", *(lines or [f"{night.name}: {nothing}."]), *_spend(night), *night.notes, ""]
    return failures


def _spend(night: "WorkloadNight") -> list[str]:
    from autokernel_ci.reporting.figures import dollars

    costs = night.costs.values()
    tokens, amount = sum(c.input_tokens + c.output_tokens for c in costs), sum(c.dollars or 0 for c in costs)
    return [f"Spent: {tokens:,} tokens" + (f", {dollars(amount)}" if amount else "")] if tokens else []


def _remember(memory: "Memory", report: Report, save: bool) -> list[str]:
    """Pushes the data branch if there is a token. Returns what failed."""
    from autokernel_ci.publish.memory import BRANCH

    report.data["memory"] = outcome = {"branch": BRANCH, "pushed": False}
    step = "commit to"
    try:
        if save:
            memory.save()
        step = "push"
        outcome["pushed"] = memory.push()
    except CannotRun as error:
        outcome["error"] = failure = (
            f"could not {step} {BRANCH}, which holds the nights' experiments: {error}"
        )
        return [failure]
    report.lines += [f"{BRANCH}: up to date on origin"] if outcome["pushed"] else []
    return []


def _publish(
    repository: "Repository", root: Path, branches: Sequence[str] | None, report: Report
) -> list[str]:
    from autokernel_ci.publish import pull_requests

    failures = []
    try:
        published = pull_requests.publish(repository, root, branches)
    except CannotRun as error:
        published, failures = getattr(error, "published", []), [str(error)]
    report.data["pull_requests"] = [vars(item) for item in published]
    report.lines += [f"{item.branch}: {item.action}, {item.url}" for item in published]
    return failures


def publish(as_json: JsonOption = False) -> None:
    """Turn the autokernel/ branches that are not merged yet into pull requests."""
    with command(as_json) as report:
        from autokernel_ci.project.config import load_project
        from autokernel_ci.project.git import Repository
        from autokernel_ci.publish.memory import Memory

        project = load_project(Path.cwd())
        repository = Repository.open(project.folder)
        failures = _publish(repository, project.root, None, report)
        if not failures and not report.lines:
            report.lines = ["There is no branch to publish."]
        if failures := failures + _remember(Memory(repository, project), report, save=False):
            raise CannotRun("\n".join(failures))
