"""Branches to pull requests. Publishing again is always safe."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from autokernel_ci.project.git import Repository
from autokernel_ci.publish.branches import NAME, PREFIX, folder_of, read_report
from autokernel_ci.publish.remote import Remote, find_address
from autokernel_ci.reporting import pull_request_text
from autokernel_ci.runtime.errors import CannotRun

if TYPE_CHECKING:
    from autokernel_ci.publish.api import GitHub

Action = Literal[
    "opened",
    "updated",
    "unchanged",
    "already merged",
    "left closed",  # a person closed its pull request
    "left alone",  # the remote branch holds a person's commit
]


@dataclass(frozen=True)
class Published:
    branch: str
    url: str
    action: Action


class PublishFailed(CannotRun):
    """Some branches were not published. `published` holds the others."""

    def __init__(self, failures: Sequence[str], published: Sequence[Published]) -> None:
        done = (f"{item.branch}: {item.action}, {item.url}" for item in published)
        super().__init__("\n".join((*failures, *done)))
        self.published = list(published)


def find_token() -> str | None:
    tokens = (os.environ.get(name, "").strip() for name in ("GITHUB_TOKEN", "GH_TOKEN"))
    return next(filter(None, tokens), None)


def publish(repository: Repository, root: Path, branches: Sequence[str] | None = None) -> list[Published]:
    """Push each branch and open or update its pull request; by default, all that HEAD has not merged.

    A branch that fails does not stop the others: PublishFailed is raised once all were tried.
    """
    if branches is None:
        branches = [name for name in repository.unmerged_branches(PREFIX) if NAME.fullmatch(name)]
    if not branches:
        return []
    token = find_token()
    if token is None:
        raise CannotRun("publishing needs a token; set GITHUB_TOKEN or GH_TOKEN")
    if not re.fullmatch(r"[!-~]+", token):
        raise CannotRun("the token in GITHUB_TOKEN or GH_TOKEN holds spaces or odd characters")
    from autokernel_ci.publish.api import GitHub  # a night with no token needs no PyGithub

    address = find_address(repository)
    github = GitHub(address, token)
    remote = Remote(repository, address.server, token)
    default = remote.fetch(github.default_branch)
    if default is None:
        raise CannotRun(f"origin has no branch {github.default_branch}; push it first")

    published, failures = [], []
    for branch in branches:
        try:
            published.append(_publish_branch(github, remote, root, branch, default))
        except CannotRun as error:
            failures.append(f"could not publish {branch}: {error}")
    if failures:
        raise PublishFailed(failures, published)
    return published


def _publish_branch(github: "GitHub", remote: Remote, root: Path, branch: str, default: str) -> Published:
    repository = remote.repository
    folder = folder_of(repository, root, "reports", branch)
    commit = repository.resolve(f"refs/heads/{branch}")
    if commit is None:
        raise CannotRun("there is no such local branch")
    improvement, experiments = read_report(repository, commit, folder)

    pull = github.latest_pull(branch)
    url = pull.html_url if pull else f"{github.url}/tree/{quote(branch)}"
    merged = pull.head.sha if pull and pull.merged_at else None
    if pull and pull.state == "closed" and not merged:
        return Published(branch, url, "left closed")
    # A squash merge leaves no ancestry to follow, but it does leave the report.
    record = f"{folder}/improvement.json"
    if commit == merged or repository.read_file(default, record) == repository.read_file(commit, record):
        return Published(branch, url, "already merged")

    pushed = remote.fetch(branch)
    if pushed and not (
        repository.is_ours(pushed) or pushed == merged or repository.contains(default, pushed)
    ):
        return Published(branch, url, "left alone")
    if not (repository.is_ours(commit) and repository.contains(default, f"{commit}^")):
        raise CannotRun(
            f"it would bring along commits of yours that are not on origin's {github.default_branch}; "
            "push or merge those first"
        )

    changed = pushed is None or bool(repository.git("diff-tree", "--name-only", pushed, commit))
    if changed:
        remote.push(branch, commit, expected=pushed)
    link_base = f"{github.url}/blob/{commit if changed else pushed}/{quote(folder)}"
    title, body = pull_request_text(improvement, experiments, link_base)

    if pull is None or pull.state == "closed":
        return Published(branch, github.open_pull(branch, title, body).html_url, "opened")
    # Links name the commit, so a body without them is out of date. Any other edit is a person's.
    if link_base in (pull.body or ""):
        return Published(branch, url, "unchanged")
    github.edit_pull(pull, title, body)
    return Published(branch, url, "updated")
