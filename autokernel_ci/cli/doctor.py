"""`doctor`."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from autokernel_ci.cli.running import DeviceOption, JsonOption, command
from autokernel_ci.runtime.errors import CannotRun


class _Advice(Exception):
    """Something is missing that a night can do without."""


def doctor(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Check the device, compilers, isolation, config and tokens, and name each fix."""
    with command(as_json) as report:
        checks: dict[str, Callable[[], str]] = {
            "device": lambda: _device(device),
            "C++ compiler": _cxx,
            "CUDA compiler": _nvcc,
            "isolation": _isolation,
            "config": _config,
            "git": _git,
            "GitHub token": _token,
        }
        rows = []
        for name, check in checks.items():
            try:
                rows.append([name, "ok", check()])
            except _Advice as advice:
                rows.append([name, "warning", str(advice)])
            except CannotRun as error:
                rows.append([name, "error", str(error)])
                report.status = 2
        report.data = {"checks": [dict(zip(("name", "status", "detail"), row, strict=True)) for row in rows]}
        report.table(["check", "status", "detail"], rows)


def _device(name: str | None) -> str:
    from autokernel_ci.judge.card import CardWatch
    from autokernel_ci.project.devices import choose_device, software_versions
    from autokernel_ci.runtime.device import device_name

    device = choose_device(name)
    found = ", ".join([device_name(device), *(f"{k} {v}" for k, v in software_versions(device).items())])
    card = CardWatch(device)
    card.sample()
    if card.notes():
        raise _Advice(f"{found}. {' '.join(card.notes())}")
    if name is None and device.type == "cpu":
        raise _Advice(f"{found}. torch sees no GPU, so nights tune C++ kernels for the CPU")
    return found


def _cxx() -> str:
    if path := shutil.which((os.environ.get("CXX") or "c++").split()[0]):
        return path
    raise CannotRun("none found. Triton and the CPU kernels need one: install g++, or set CXX")


def _nvcc() -> str:
    if path := shutil.which("nvcc") or shutil.which(
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
    ):
        return str(path)
    raise _Advice("no nvcc, so CUDA C++ kernels cannot be built. Install the CUDA toolkit, or set CUDA_HOME")


def _isolation() -> str:
    from autokernel_ci.judge.sandbox import isolation

    if isolation().method == "none":
        raise _Advice(
            f"{isolation().problem} Until then only shipped starters run, unless require-isolation = false"
        )
    return isolation().method


def _config() -> str:
    from autokernel_ci.project.config import load_project
    from autokernel_ci.project.workload import import_factory

    project = load_project(Path.cwd())
    names = project.workload_names()
    for factory in filter(None, (entry.factory for entry in project.config.workloads.values())):
        import_factory(factory, project.folder)
    return f"workloads: {', '.join(names)}"


def _git() -> str:
    from autokernel_ci.project.git import Repository

    return str(Repository.open(Path.cwd()).top)


def _token() -> str:
    from autokernel_ci.publish.pull_requests import find_token

    if find_token() is None:
        raise _Advice("none, so nights end at local branches. Set GITHUB_TOKEN to open pull requests")
    return "set"
