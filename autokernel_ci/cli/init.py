"""`init`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import JsonOption, command


def init(
    runner: Annotated[
        list[str] | None,
        typer.Option(help="A label of your self-hosted runners; once for each type of GPU. Default: gpu."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(help="The git URL or path that workflows install from. Default: this installation's."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="Each night's search time, for each type of GPU.")] = 120,
    device: Annotated[str, typer.Option(help="What the runners measure on: cuda or cpu.")] = "cuda",
    light_runner: Annotated[
        str, typer.Option(help="The label for jobs that need no GPU, those that can write among them.")
    ] = "ubuntu-latest",
    as_json: JsonOption = False,
) -> None:
    """Write the config, a workload to edit, and the nightly and gate workflows. Overwrites nothing."""
    with command(as_json) as report:
        from autokernel_ci.setup.installed import find_workflows, runner_labels
        from autokernel_ci.setup.scaffold import (
            lists_dependencies,
            plan_changes,
            repository_top,
            write_changes,
        )
        from autokernel_ci.setup.source import concern, given_source, installed_source
        from autokernel_ci.setup.workflows import ACTION, CHECK, WorkflowSettings

        folder = Path.cwd().resolve()
        top = repository_top(folder)
        settings = WorkflowSettings(
            source=installed_source(top) if source is None else given_source(source, top),
            runners=tuple(runner or ["gpu"]),
            light_runner=light_runner,
            device=device,
            minutes=minutes,
            folder=folder.relative_to(top).as_posix(),
            python_version="{}.{}".format(*sys.version_info),
            submodules=(top / ".gitmodules").is_file(),
        )
        changes = plan_changes(top, settings)
        write_changes(changes)

        files = {os.path.relpath(change.path): change.action for change in changes}
        steps = [
            f"Put your model and its inputs in {name}. It has examples for generate, Trainer, "
            "sentence-transformers and diffusers."
            for name, action in files.items()
            if name.endswith(".py") and action == "created"
        ]
        if not lists_dependencies(folder):
            steps.append(
                "List what your model needs, with your version of torch, in requirements.txt or "
                "[project] dependencies. The workflows read no other list."
            )
        if "kept" in files.values():
            steps.append(
                "A kept file ignores this run's options. To have it written afresh, delete it first."
            )
        if files[os.path.relpath(top / ACTION)] != "kept" and (reason := concern(settings.source)):
            steps.append(f"{reason}. Set `source` in {ACTION} to an https git URL.")
        steps.append("Run `autokernel-ci doctor`, then commit these files to the default branch.")
        nightly = find_workflows(top).get("nightly")
        labels = " and one labelled ".join((nightly and runner_labels(nightly)) or settings.runners)
        on_github = [
            'Actions > General: turn on "Allow GitHub Actions to create and approve pull requests".',
            f"Actions > Runners: add a self-hosted Linux runner labelled {labels}.",
            "Actions > General: require approval for all external contributors' runs, "
            "or a fork can run its code on that runner.",
            f'Rules > Rulesets: require the status check "{CHECK}" on the default branch.',
            "Secrets and variables > Actions (optional): ANTHROPIC_API_KEY, for kernels that Claude writes.",
        ]
        report.data = {
            "files": [{"path": name, "action": action} for name, action in files.items()],
            "source": settings.source,
            "next": steps,
            "settings": on_github,
        }
        report.lines += [f"{action:9}  {name}" for name, action in files.items()]
        for title, items in (
            ("Next:", steps),
            ("Only you can change these, in Settings on GitHub:", on_github),
        ):
            report.lines += ["", title, *(f"  {number}. {item}" for number, item in enumerate(items, 1))]
