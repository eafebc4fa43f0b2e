"""Runs each workload under its merged recipe, so that Inductor's and Triton's caches hold its code.

Each workload gets a process of its own, as it has in production. A setting that one factory changes, such as
the precision of matrix products, would otherwise become part of the next one's cache keys.
"""

import contextlib
import json
import logging
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.project.config import NotConfigured, Project, load_project
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.warm_up import warm_up
from autokernel_ci.project.workload import load_workload
from autokernel_ci.runtime.apply import match
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.recipe import read_recipe, recipe_site
from autokernel_ci.runtime.store import RECIPE_FILE, merged_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiled:
    site: str
    device: str
    cache: str
    declined: list[str]  # why some of the workload's calls ran without it


@dataclass(frozen=True)
class Skipped:
    site: str
    device: str
    reason: str


def compile_recipes(kernels: Path) -> tuple[list[Compiled], list[Skipped]]:
    """One that lacks its device or its workload is skipped. Any other failure raises CannotRun."""
    compiled, skipped = list[Compiled](), list[Skipped]()
    for path in (path for path in merged_files(kernels.resolve()) if path.name == RECIPE_FILE):
        try:
            recipe = read_recipe(path)
        except (OSError, ValueError) as error:
            raise CannotRun(f"{path} cannot be used: {error}") from error
        names, devices = (recipe.site, recipe.device), _devices()
        if recipe.device not in devices:
            skipped.append(Skipped(*names, f"it needs that device, and here are only {', '.join(devices)}"))
        elif (project := _project_of(recipe.workload, path)) is None:
            reason = (
                f"it needs the model, and no pyproject.toml here or above {kernels} has the workload "
                f"{recipe.workload}. Run from your project's folder"
            )
            skipped.append(Skipped(*names, reason))
        else:
            log.info("compiling %s", recipe.site)
            arguments = project.folder, recipe.workload, devices[recipe.device], path.parents[2]
            compiled.append(Compiled(*names, **_in_new_process(project, recipe.site, arguments)))
    return compiled, skipped


def _devices() -> dict[str, str]:
    """The first of each kind."""
    names = ["cpu", *(f"cuda:{index}" for index in reversed(range(torch.cuda.device_count())))]
    return {device_slug(torch.device(name)): name for name in names}


def _project_of(workload: str, recipe: Path) -> Project | None:
    for folder in (Path.cwd(), *recipe.parents):
        with contextlib.suppress(NotConfigured):
            if workload in (project := load_project(folder)).config.workloads:
                return project
    return None


def _in_new_process(project: Project, site: str, arguments: tuple[object, ...]) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as reply:
        command = [sys.executable, "-B", "-P", "-m", __name__, reply.name, *map(str, arguments)]
        status = subprocess.run(command, cwd=project.folder, check=False).returncode
        found: dict[str, Any] = json.loads(reply.read() or "{}")
    if "cache" not in found:
        cause = found.get("error", f"its process ended with status {status}")
        raise CannotRun(f"{site} cannot be compiled ahead: {cause}")
    return found


def _compile(folder: str, name: str, device: str, kernels: str) -> dict[str, Any]:
    from torch._inductor.runtime.cache_dir_utils import cache_dir  # the import takes a second

    workload = load_workload(load_project(Path(folder)), name, choose_device(device))
    plan, site = (
        match(workload.model, merged_files(Path(kernels)), **workload.config.declared),
        recipe_site(name),
    )
    if site in plan.unused:
        raise CannotRun(plan.unused[site])
    plan.engage()
    workload.reset()
    workload.step()
    warm_up(workload, workload.step)
    running = next(each for each in plan.recipes if each.site == site)
    declined = [str(each.refusal) for each in running.declines.commonest_first()]
    if not any(each.hits for each in plan.recipes):  # workloads that share a model may share a recipe
        raise CannotRun(f"it takes none of the workload's calls: {next(iter(declined), 'none reaches it')}")
    return {"cache": cache_dir(), "declined": declined}


if __name__ == "__main__":
    try:
        result = _compile(*sys.argv[2:])
    except CannotRun as error:
        result = {"error": str(error)}
    Path(sys.argv[1]).write_text(json.dumps(result))
