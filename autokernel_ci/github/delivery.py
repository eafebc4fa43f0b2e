"""Takes nights' results to branches, the data branch and pull requests. No step's failure stops the next."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from autokernel_ci.github import maintenance
from autokernel_ci.github.branches import Branch, branch_name, create_branch
from autokernel_ci.github.data_branch import BRANCH, DataBranch
from autokernel_ci.github.pull_requests import Published, publish
from autokernel_ci.github.remote import find_token
from autokernel_ci.project.actions_files import append_to
from autokernel_ci.project.bundles import group_by_branch
from autokernel_ci.project.config import Project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import JobGain, Night
from autokernel_ci.reporting.night import night_summary
from autokernel_ci.runtime.errors import CannotRun


@dataclass
class Delivery:
    repository: Repository
    project: Project
    branches: list[Branch] = field(default_factory=list)
    maintenance: list[str] = field(default_factory=list)
    published: list[Published] | None = None  # None without a token
    failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.data_branch = DataBranch(self.repository, self.project)
        self.data_status: dict[str, Any] = {"branch": BRANCH, "pushed": False}
        self._obsolete: dict[str, str] = {}
        self._commits: list[str] = []

    def commit(self, improvements: Sequence[JobGain], base: str) -> None:
        """Makes a branch on the commit `base` for each recipe, each kernel proved alone and each bundle."""
        for members in group_by_branch(improvements):
            out = self.project.scratch("reports", members[0].device)
            try:
                self.branches.append(create_branch(self.repository, self.project.root, base, members, out))
            except CannotRun as error:
                saved = out / members[0].site
                self.failures.append(f"{error}. Its report is in {saved}" if saved.is_dir() else str(error))

    def commit_maintenance(self, night: Night) -> None:
        """Makes the branches that unbind or that accept a baseline, and notes obsolete pull requests.

        Call it only for a night that ran with no uncommitted changes.
        """
        self._commits.append(night.commit)
        previous = None
        with self._noting("could not read the night before"):
            previous = self.data_branch.night_before(night)
        for unbinding in night.unbindings:
            with self._noting(f"could not propose unbinding {unbinding.site}"):
                self.maintenance.append(
                    maintenance.unbind_branch(self.repository, self.project, night, unbinding)
                )
        if maintenance.wants_baseline(night, previous):
            with self._noting("could not propose a baseline"):
                self.maintenance.append(maintenance.baseline_branch(self.repository, self.project, night))
        self._obsolete |= {branch_name(night.device, site): why for site, why in night.obsolete.items()}
        self._obsolete |= maintenance.obsolete_branches(night, previous)

    def save_data(self, nights: Sequence[Night], journals: Mapping[str, dict[str, bytes]] = {}) -> None:
        with self._noting(f"could not commit to {BRANCH}, which holds the nights' experiments", True):
            self.data_branch.save(nights, journals)
            self.push_data()

    def push_data(self) -> None:
        with self._noting(f"could not push {BRANCH}, which holds the nights' experiments", True):
            self.data_status["pushed"] = self.data_branch.push()

    def publish_own(self) -> None:
        """Publishes the branches that this delivery made, if there is a token."""
        if find_token():
            self.publish([*(branch.name for branch in self.branches), *self.maintenance])

    def publish(self, branches: Sequence[str] | None) -> None:
        settings = self.project.config.pull_requests
        try:
            self.published = publish(
                self.repository,
                self.project.root,
                branches,
                settings=settings,
                obsolete=self._obsolete,
                found_at=self._commits,
            )
        except CannotRun as error:
            self.published = getattr(error, "published", [])
            self.failures.append(str(error))

    def summarise(self, nights: Sequence[Night]) -> None:
        """Writes the step summary, under GitHub Actions."""
        links = {item.branch: item.url for item in self.published or () if item.action != "held back"}
        try:
            if os.environ.get("GITHUB_STEP_SUMMARY"):  # elsewhere it is not worth drawing
                append_to("GITHUB_STEP_SUMMARY", night_summary(nights, links, self.failures))
        except OSError as error:
            self.failures.append(f"could not write the step summary: {error}")

    @contextmanager
    def _noting(self, words: str, of_data_branch: bool = False) -> Iterator[None]:
        """Turns an error into an entry of `failures`. Its message follows `words`."""
        try:
            yield
        except CannotRun as error:
            self.failures.append(f"{words}: {error}")
            if of_data_branch:
                self.data_status["error"] = self.failures[-1]
