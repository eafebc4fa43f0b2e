"""Takes nights' results to branches, the data branch and pull requests. No step's failure stops the next."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from autokernel_ci.github import chores
from autokernel_ci.github.branches import PREFIX, Branch, create_branch
from autokernel_ci.github.memory import BRANCH, Memory
from autokernel_ci.github.pull_requests import Published, publish
from autokernel_ci.github.remote import find_token
from autokernel_ci.project.actions_files import append_to
from autokernel_ci.project.config import Project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import Improvement, Night
from autokernel_ci.reporting import night_summary
from autokernel_ci.runtime.errors import CannotRun


@dataclass
class Delivery:
    repository: Repository
    project: Project
    kernels: list[tuple[Branch, Improvement]] = field(default_factory=list)
    chores: list[str] = field(default_factory=list)
    published: list[Published] | None = None  # None without a token
    failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.memory = Memory(self.repository, self.project)
        self.remembered: dict[str, Any] = {"branch": BRANCH, "pushed": False}
        self._obsolete: dict[str, str] = {}
        self._commits: list[str] = []

    def commit(self, improvements: Sequence[Improvement], base: str) -> None:
        """Makes their branches, on the commit `base`."""
        for gain in improvements:
            out = self.project.scratch("reports", gain.device, gain.site)
            with self._noting(f"{{}}. Its report is in {out}"):
                self.kernels.append(
                    (create_branch(self.repository, self.project.root, base, gain, out), gain)
                )

    def commit_chores(self, night: Night) -> None:
        """Also notes what the night has made obsolete. It must have run on its commit, as committed."""
        self._commits.append(night.commit)
        previous = None
        with self._noting("could not read the night before: {}"):
            previous = self.memory.night_before(night)
        for unbinding in night.unbindings:
            with self._noting(f"could not propose unbinding {unbinding.site}: {{}}"):
                self.chores.append(chores.unbind_branch(self.repository, self.project, night, unbinding))
        if chores.wants_baseline(night, previous):
            with self._noting("could not propose a baseline: {}"):
                self.chores.append(chores.baseline_branch(self.repository, self.project, night))
        self._obsolete |= {f"{PREFIX}{night.device}/{site}": why for site, why in night.obsolete.items()}
        self._obsolete |= chores.lapsed_chores(night, previous)

    def remember(self, nights: Sequence[Night], journals: Mapping[str, dict[str, bytes]] = {}) -> None:
        with self._noting(f"could not commit to {BRANCH}, which holds the nights' experiments: {{}}", True):
            self.memory.save(nights, journals)
            self.push_memory()

    def push_memory(self) -> None:
        with self._noting(f"could not push {BRANCH}, which holds the nights' experiments: {{}}", True):
            self.remembered["pushed"] = self.memory.push()

    def publish_own(self) -> None:
        """The branches that were made here, if there is a token."""
        if find_token():
            self.publish([*(branch.name for branch, _ in self.kernels), *self.chores])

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
        """On the run's page, under GitHub Actions."""
        links = {item.branch: item.url for item in self.published or () if item.action != "held back"}
        try:
            if os.environ.get("GITHUB_STEP_SUMMARY"):  # elsewhere it is not worth drawing
                append_to("GITHUB_STEP_SUMMARY", night_summary(nights, links, self.failures))
        except OSError as error:
            self.failures.append(f"could not write the step summary: {error}")

    @contextmanager
    def _noting(self, words: str, of_memory: bool = False) -> Iterator[None]:
        try:
            yield
        except CannotRun as error:
            self.failures.append(words.replace("{}", str(error), 1))
            if of_memory:
                self.remembered["error"] = self.failures[-1]
