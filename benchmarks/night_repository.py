"""A new git repository that holds jobs, and the nights that run in it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

SOURCES = ("jobs.py", "workloads.py", "resized.py")
GIT_SETTINGS = ("user.name=benchmark", "user.email=benchmark@example.invalid", "commit.gpgsign=false")


def git(folder: Path, *arguments: str) -> None:
    settings = [word for setting in GIT_SETTINGS for word in ("-c", setting)]
    subprocess.run(["git", *settings, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)


def make_repository(folder: Path, entries: Mapping[str, Mapping[str, Any]]) -> None:
    """`entries` has the config entry of each workload, by name."""
    (folder / "benchmarks").mkdir(parents=True)
    for name in SOURCES:
        shutil.copy(Path(__file__).with_name(name), folder / "benchmarks")
    (folder / "pyproject.toml").write_text(tomlkit.dumps({"tool": {"autokernel": {"workloads": entries}}}))
    for command in ["init", "--quiet"], ["add", "."], ["commit", "-m", "Add the jobs"]:
        git(folder, *command)


def start_night(folder: Path, minutes: float, report: Path, *arguments: str) -> subprocess.Popen[bytes]:
    """It writes its JSON to `report`. It gets no GitHub token, so it ends at local branches."""
    command = [sys.executable, "-m", "autokernel_ci", "nightly", *arguments, "--minutes", str(minutes)]
    env = {name: value for name, value in os.environ.items() if name not in ("GITHUB_TOKEN", "GH_TOKEN")}
    with report.open("w") as file:
        return subprocess.Popen([*command, "--json"], cwd=folder, stdout=file, env=env)
