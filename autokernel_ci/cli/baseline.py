"""`baseline`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.night_report import fail_with, tell_delivery
from autokernel_ci.cli.running import DeviceOption, JsonOption, Report, command
from autokernel_ci.project.baselines import FOLDER, Baseline, read_baseline
from autokernel_ci.project.config import Project, load_project
from autokernel_ci.project.formatting import duration, number
from autokernel_ci.project.plans import WorkloadPlan


def baseline(
    accept: Annotated[
        bool, typer.Option("--accept", help="Measure now, and propose the figures on a branch.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the accepted figures that each night is held against, or propose new ones."""
    with command(as_json) as report:
        project = load_project(Path.cwd())
        if accept:
            _accept(project, device, report)
            return
        found = [read_baseline(path) for path in sorted((project.root / FOLDER).glob("*.json"))]
        _show(list(filter(None, found)), report)
        if not found:
            report.lines = [
                "No figures are accepted yet. Run `autokernel-ci baseline --accept`, and merge its branch."
            ]


def _accept(project: Project, device: str | None, report: Report) -> None:
    from autokernel_ci.cli.context import held_device, open_repository
    from autokernel_ci.github.delivery import Delivery
    from autokernel_ci.github.maintenance import baseline_branch
    from autokernel_ci.judge.whole_job.job_judge import open_job_judge
    from autokernel_ci.measure.card import CardWatch
    from autokernel_ci.nightly.conclusion import begin_night, conclude
    from autokernel_ci.nightly.whole_job import WholeJob

    repository = open_repository(project)
    if repository.has_uncommitted_changes():
        fail_with("there are uncommitted changes, and a baseline is of a commit; commit or stash them first")
    with held_device(device) as chosen:
        night = begin_night(chosen, repository.head()).model_copy(update={"accept_baseline": True})
        for name in project.workload_names():
            with open_job_judge(project, name, chosen) as judge:
                plan = WorkloadPlan(name=name, sites=[])
                job = WholeJob(project, judge, plan.recipes, math.inf, compares=False)
                night = conclude(job, night, CardWatch(chosen), plan, {}).added_to(night)
    fail_with(*night.failures, *(f"{w.name} could not be measured" for w in night.workloads if not w.figures))
    delivery = Delivery(repository, project, maintenance=[baseline_branch(repository, project, night)])
    delivery.publish_own()
    _show([Baseline.of(night, {})], report)
    tell_delivery(report, delivery, [night])
    fail_with(*delivery.failures)


def _show(baselines: list[Baseline], report: Report) -> None:
    report.data["baselines"] = [accepted.model_dump(mode="json") for accepted in baselines]
    for accepted in baselines:
        versions = ", ".join(f"{name} {version}" for name, version in accepted.versions.items())
        report.lines.append(
            f"{accepted.device}, at {accepted.commit[:12]} on {accepted.measured:%F}: {versions}"
        )
        rows = [
            [name, duration(f.step_us), f"± {f.noise:.1%}", duration(f.original_us), number(f.peak_mb)]
            for name, f in accepted.workloads.items()
        ]
        report.table(["workload", "step", "noise", "with no kernels", "peak MiB"], rows, (1, 2, 3, 4))
        report.lines.append("")
