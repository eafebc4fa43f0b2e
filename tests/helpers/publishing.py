"""A repository whose origin is the loopback server, and nights that leave branches in it."""

import os
import time
from types import SimpleNamespace

import pytest
from git_commands import git
from github_server import github_server
from made_up_nights import improvement, speedup

from autokernel_ci.github import api
from autokernel_ci.github.branches import create_branch
from autokernel_ci.github.delivery import Delivery
from autokernel_ci.github.pull_requests import publish
from autokernel_ci.github.pull_status import read_pull_status
from autokernel_ci.project.config import Config, Project, PullRequests
from autokernel_ci.project.git import Repository
from autokernel_ci.reporting import documents

BRANCH = "autokernel/h100/rmsnorm"
ROOT = "fast path"


@pytest.fixture
def server(tmp_path, monkeypatch, waits):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.delenv("GH_TOKEN", raising=False)
    for plot in ("roofline_image", "progress_image"):  # slow to draw
        monkeypatch.setattr(documents, plot, lambda subject: b"<svg/>")
    with github_server(tmp_path) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(api, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    return waits


@pytest.fixture
def repository(tmp_path, server):
    git(tmp_path, "init", "-b", "main", "work")
    git(tmp_path / "work", "commit", "--allow-empty", "-m", "Start")
    server.connect(tmp_path / "work")
    return Repository.open(tmp_path / "work")


def kernel_files(source, file="kernel.py"):
    files = {name: f"# {source}\n".encode() for name in ("kernel.py", file)}
    return files | {"binding.json": b'{"version": 3}'}


def night(repository, site="rmsnorm", after=43_500, file="kernel.py", source=None, **changes):
    """A step goes from 51,200 µs to `after`, give or take 0.01×. Another time means another kernel."""
    files = kernel_files(source or after, file)
    found = improvement(**{"site": site, "model_speedup": speedup(51_200, after), "files": files} | changes)
    return create_branch(repository, repository.top / ROOT, "HEAD", [found], repository.top.parent / "out")


def delivery_in(repository, **config):
    return Delivery(repository, Project(repository.top, Config.model_validate({"root": ROOT} | config)))


def run(repository, branches=None, obsolete=None, **settings):
    options = {"settings": _settings(settings), "obsolete": obsolete or {}}
    return [item.action for item in publish(repository, repository.top / ROOT, branches, **options)]


def pull_status(repository, *sites, **settings):
    config = Config.model_validate({"root": ROOT, "pull-requests": _settings(settings)})
    return read_pull_status(repository, Project(repository.top, config), "h100", sites)


def fresh_clone(server, name="runner"):
    folder = server.bare.parents[2] / name
    git(folder.parent, "clone", "--single-branch", server.bare.as_uri(), name)
    git(folder, "remote", "set-url", "origin", server.clone_url)
    return Repository.open(folder)


def person_pushes(server, branch):
    commit = server.git("commit-tree", "-p", branch, "-m", "Tidy", f"{branch}^{{tree}}")
    server.git("update-ref", f"refs/heads/{branch}", commit)
    return commit


def commit_to_main(repository, server, path, text):
    (repository.top / path).parent.mkdir(parents=True, exist_ok=True)
    (repository.top / path).write_text(text)
    git(repository.top, "add", path)
    git(repository.top, "commit", "-m", "Work")
    git(repository.top, "push", str(server.bare), "main")


def writes(server):
    """The pushes and changes that were asked for since the last call."""
    found = [
        f"{method} {path.rpartition('/')[2]}"
        for method, path, _ in server.requests
        if method != "GET" and not path.endswith("git-upload-pack")
    ]
    server.requests.clear()
    return found


def _settings(settings):
    return PullRequests.model_validate({key.replace("_", "-"): value for key, value in settings.items()})
