"""`init` as a user runs it, and the outside programs that check what it writes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scratch_repository import clean_environment

SOURCE = "git+https://git.example.invalid/tools/autokernel-ci@" + "0" * 40


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def tool(name):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return path or missing(f"needs {name}, which `make test` installs")


def git(folder, *arguments):
    identity = ("-c", "user.name=user", "-c", "user.email=user@example.invalid")
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def new_repository(folder):
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--initial-branch=main")
    return folder


def commit_all(folder, message="Change"):
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def run_json(folder, *arguments, status=0, env=None):
    done = subprocess.run(
        [sys.executable, "-m", "autokernel_ci", *arguments, "--json"],
        cwd=folder,
        env=clean_environment() | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return json.loads(done.stdout)


def init(folder, *options, status=0):
    return run_json(folder, "init", "--source", SOURCE, *options, status=status)
