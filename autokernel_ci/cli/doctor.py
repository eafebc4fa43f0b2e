"""`doctor`."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from autokernel_ci.cli.running import DeviceOption, JsonOption, command
from autokernel_ci.github.remote import find_address, find_token
from autokernel_ci.project.config import Project, load_project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.runs import replays
from autokernel_ci.runtime.compilers import BuildError, find_cxx, find_nvcc
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.setup.driver import check_own_torch
from autokernel_ci.setup.environment import check_environment
from autokernel_ci.setup.installed import Advice, check_workflows, find_workflows, job_settings, runner_labels

if TYPE_CHECKING:
    from autokernel_ci.setup.github_settings import RepositorySettings

Check = Callable[[], str]


def doctor(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Check the device, compilers, isolation, config, workloads, workflows and tokens, and name each fix."""
    with command(as_json) as report:
        rows: list[list[str]] = []
        for name, check in _checks(device, rows):
            try:
                rows.append([name, "ok", check()])
            except Advice as advice:
                rows.append([name, "warning", str(advice)])
            except Exception as error:  # such as a broken torch, which must not hide the other checks
                rows.append([name, "error", str(error) if isinstance(error, CannotRun) else describe(error)])
                report.status = 2
        report.data = {"checks": [dict(zip(("name", "status", "detail"), row, strict=True)) for row in rows]}
        report.table(["check", "status", "detail"], rows)


def _checks(device: str | None, rows: list[list[str]]) -> Iterator[tuple[str, Check]]:
    """`rows` holds the results so far. A check is left out once one that it builds on has failed."""

    def passed(*names: str) -> bool:
        return all(status != "error" for name, status, _ in rows if name in names)

    yield "device", lambda: _device(device)
    yield "C++ compiler", _cxx
    yield "CUDA compiler", _nvcc
    yield "isolation", _isolation
    yield "config", _config
    yield "git", _git
    yield "GitHub token", _token
    if passed("config"):
        project = load_project(Path.cwd())
        yield "agent", partial(_agent, project)
        for name in project.workload_names() if passed("device") else ():
            yield f"workload {name}", partial(_workload, project, name, device)
    if passed("git"):
        repository = Repository.open(Path.cwd())
        yield "workflows", partial(check_workflows, repository, Path.cwd())
        reached: list[RepositorySettings] = []
        yield from _on_github(repository, reached)
        if passed("config") and (nightly := find_workflows(repository.top).get("nightly")):
            yield "workflow environment", partial(_environment, repository.top, nightly, reached)


def _environment(top: Path, nightly: Path, reached: list["RepositorySettings"]) -> str:
    python = os.environ.get("AUTOKERNEL_PYTHON") or "".join(s.variable("AUTOKERNEL_PYTHON") for s in reached)
    return check_environment(Path.cwd(), job_settings(top, nightly, python))


def _on_github(repository: Repository, reached: list["RepositorySettings"]) -> Iterator[tuple[str, Check]]:
    """Adds the repository's settings to `reached`, if the token can see it."""
    if (token := find_token()) is None:
        return
    from autokernel_ci.setup.github_settings import RepositorySettings

    def connect() -> str:
        try:
            address = find_address(repository)
        except CannotRun as error:
            raise Advice(str(error)) from None
        reached.append(RepositorySettings(address, token))
        return f"the token can see {address.name}"

    yield "GitHub access", connect
    nightly = find_workflows(repository.top).get("nightly")
    for settings in reached:
        yield "pull requests", settings.pull_requests
        yield "runners", partial(settings.runners, runner_labels(nightly) if nightly else [])
        yield "forks", settings.forks
        yield "required check", settings.required_check


def _device(name: str | None) -> str:
    from autokernel_ci.measure.card import CardWatch
    from autokernel_ci.project.devices import choose_device, software_versions
    from autokernel_ci.runtime.device import device_name

    check_own_torch(name)
    device = choose_device(name)
    found = ", ".join([device_name(device), *(f"{k} {v}" for k, v in software_versions(device).items())])
    card = CardWatch(device)
    card.sample()
    if card.notes():
        raise Advice(f"{found}. {' '.join(card.notes())}")
    if name is None and device.type == "cpu":
        raise Advice(
            f"{found}. torch sees no GPU: `nightly` here tunes for the CPU, and a cuda job would fail"
        )
    return found


def _cxx() -> str:
    try:
        return str(shutil.which(find_cxx()[0]))
    except BuildError as error:
        raise CannotRun(f"{error}. Triton and the CPU kernels need one") from None


def _nvcc() -> str:
    try:
        return find_nvcc()
    except BuildError as error:
        raise Advice(f"{error}. Until then, CUDA C++ kernels cannot be built") from None


def _isolation() -> str:
    from autokernel_ci.sandbox.process import isolation

    if isolation().method == "none":
        raise Advice(
            f"{isolation().problem} Until then only shipped starters run, unless require-isolation = false"
        )
    return isolation().method


def _config() -> str:
    from autokernel_ci.project.factories import import_factory

    project = load_project(Path.cwd())
    names = project.workload_names()
    for factory in filter(None, (entry.factory for entry in project.config.workloads.values())):
        import_factory(factory, project.folder)
    return f"workloads: {', '.join(names)}"


def _agent(project: Project) -> str:
    from autokernel_ci.search.agents.credentials import has_credentials

    agent, words = project.config.agent, project.config.agent_command
    if agent == "command":
        if not words:
            raise Advice('agent = "command" needs agent-command = ["program", "argument"]')
        if not (shutil.which(words[0]) or shutil.which(project.folder / words[0])):
            raise Advice(f"there is no program {words[0]} here. Install it, or correct agent-command")
        return f"command: {words[0]}"
    if agent == "claude" and not has_credentials():
        raise Advice("claude has no key here. Set ANTHROPIC_API_KEY, and the Actions secret of that name")
    if agent is None and not has_credentials():
        return "search, which needs no key. With ANTHROPIC_API_KEY, Claude writes kernels too"
    return agent or "claude"


def _workload(project: Project, name: str, device_name: str | None) -> str:
    from autokernel_ci.project.devices import choose_device
    from autokernel_ci.project.workload import load_workload
    from autokernel_ci.runtime.apply import match
    from autokernel_ci.runtime.device import device_slug
    from autokernel_ci.runtime.recipe import recipe_path

    entry, device = project.config.workloads[name], choose_device(device_name)
    if entry.model:
        if not find_spec("transformers"):
            raise Advice("it needs transformers. Run `pip install transformers`")
        return f"{entry.model}, which doctor does not download"
    if replays(entry.run) and device.type != "cuda":
        raise Advice(f'run = "{entry.run}" needs a GPU. Run doctor on a runner to check it')
    workload = load_workload(project, name, device)
    parameters = sum(weight.numel() for weight in workload.model.parameters())
    found = f"{entry.factory} built {parameters:,} parameters and ran one {entry.step} step on {device}"
    recipe = recipe_path(project.root / "kernels", device_slug(device), name)
    if not recipe.exists():
        return found
    for reason in match(workload.model, [recipe], **entry.declared).unused.values():
        raise Advice(f"{found}, but its recipe is not used: {reason}. Delete {recipe}, and run a night")
    return f"{found}. Its recipe fits" + ", so `run` is ignored" * (entry.run != "eager")


def _git() -> str:
    repository = Repository.open(Path.cwd())
    if repository.is_shallow():
        raise Advice("the clone is shallow, and a night needs its history. Run `git fetch --unshallow`")
    return str(repository.top)


def _token() -> str:
    if find_token() is None:
        raise Advice("none, so nights end at local branches. Set GITHUB_TOKEN to open pull requests")
    return "set"
