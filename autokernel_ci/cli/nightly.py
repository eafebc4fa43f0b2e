"""`nightly` and `publish`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autokernel_ci.cli.night_report import (
    fail_night,
    fail_with,
    failure_in_summary,
    tell_delivery,
    tell_workload,
)
from autokernel_ci.cli.running import (
    AgentOption,
    DeviceOption,
    JsonOption,
    Report,
    WorkloadArgument,
    command,
    deadline_after,
)

if TYPE_CHECKING:
    from autokernel_ci.github.delivery import Delivery
    from autokernel_ci.project.records import Night

BRANCH_SECONDS = 6  # kept back for drawing reports and committing
log = logging.getLogger(__name__)


def nightly(
    workload: WorkloadArgument = None,
    minutes: Annotated[float, typer.Option(help="The time box for everything but publishing.")] = 60,
    agent: AgentOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile, optimise and verify. Each gain becomes a branch and, with a token, a pull request."""
    with command(as_json) as report, failure_in_summary(report):
        from autokernel_ci.cli.context import held_device, open_repository
        from autokernel_ci.github.delivery import Delivery
        from autokernel_ci.nightly.night import LocalNight
        from autokernel_ci.project.config import load_project
        from autokernel_ci.search.agents import make_agent

        deadline = deadline_after(minutes) - BRANCH_SECONDS
        project = load_project(Path.cwd())
        names, repository = project.workload_names(workload), open_repository(project)
        if repository.has_uncommitted_changes():
            log.warning("There are uncommitted changes. They are measured, but no branch will hold them.")
        delivery = Delivery(repository, project)
        work, nights = LocalNight(project, make_agent(project, agent), delivery), []
        report.data = {"improvements": [], "sites": [], "workloads": [], "memory": delivery.data_status}
        try:
            with held_device(device, deadline) as chosen:
                nights = [work.run(names, chosen, deadline)]
        finally:  # failed ideas are worth keeping too
            delivery.save_data(nights)
            for conclusion in work.conclusions:
                tell_workload(report, conclusion.outcome, conclusion.cut_short)
            if not nights:
                tell_delivery(report, delivery, nights)
        _finish(report, delivery, nights)


def _finish(report: Report, delivery: "Delivery", nights: list["Night"]) -> None:
    delivery.publish_own()
    delivery.summarise(nights)
    report.summarised = True
    tell_delivery(report, delivery, nights)
    fail_night(report, *(failure for night in nights for failure in night.failures), *delivery.failures)


def publish(
    as_json: JsonOption = False,
    source: Annotated[
        Path | None, typer.Option("--from", help="Make the branches first, from a `fleet` night's files.")
    ] = None,
) -> None:
    """Turn the autokernel/ branches that are not merged yet into pull requests."""
    with command(as_json) as report, failure_in_summary(report):
        from autokernel_ci.github.delivery import Delivery
        from autokernel_ci.project.config import load_project
        from autokernel_ci.project.git import Repository

        project = load_project(Path.cwd())
        delivery = Delivery(Repository.open(project.folder), project)
        if source is not None:
            _publish_from(source, delivery, report)
            return
        delivery.publish(None)
        if not (delivery.failures or delivery.published):
            report.lines = ["There is no branch to publish."]
        delivery.push_data()
        tell_delivery(report, delivery, [])
        fail_with(*delivery.failures)


def _publish_from(source: Path, delivery: "Delivery", report: Report) -> None:
    from autokernel_ci.github.artifacts import read_artifacts

    artifacts = read_artifacts(delivery.repository, source)
    delivery.failures += artifacts.failures
    delivery.data_branch.fetch()
    for night in artifacts.nights:
        delivery.commit(night.gains, night.commit)
        delivery.commit_maintenance(night)
        for workload in night.workloads:
            tell_workload(report, workload, bool(night.failures))
    delivery.save_data(artifacts.nights, artifacts.journals)
    _finish(report, delivery, artifacts.nights)
