"""Tells the scheduler which sites have an open or a declined pull request."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Self

from autokernel_ci.github.branches import branch_name, folder_of
from autokernel_ci.github.pull_status import read_pull_status
from autokernel_ci.github.remote import find_token
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.config import Project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import JobGain
from autokernel_ci.runtime.binding import Binding, parse_binding
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.includes import with_stored_template
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE
from autokernel_ci.runtime.recipe import Recipe, parse_recipe
from autokernel_ci.runtime.store import SOURCE_FILES, check_source, listed_sources, parse_document

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Review:
    """Where a device's pull requests stand."""

    blocked: Mapping[str, str] = field(default_factory=dict)  # by a person, with the reason
    open: Mapping[str, tuple[Candidate, Binding] | None] = field(default_factory=dict)  # None: unreadable
    room: float = math.inf  # for new ones
    bundles: Mapping[str, Sequence[str]] = field(default_factory=dict)  # all the sites of a site's open one
    recipes: Mapping[str, Recipe] = field(default_factory=dict)  # that open ones add, or carry

    def why_no_room(self, site: str, project: Project) -> str:
        most = project.config.pull_requests.max_open
        is_full = self.room <= 0 and site not in self.open
        return f"there is no room for another pull request (max-open = {most})" if is_full else ""

    def without(self, obsolete: Iterable[str]) -> Self:
        """Once these sites' pull requests are closed. A bundle closes whole, and frees one place."""
        closing = {tuple(self.bundles.get(site, [site])) for site in obsolete if site not in self.blocked}
        gone = {site for sites in closing for site in sites}
        still_open = {site: kernel for site, kernel in self.open.items() if site not in gone}
        return replace(self, open=still_open, room=self.room + len(closing))


@dataclass
class Reviews:
    """Without a token, or if GitHub does not answer, every site may have its turn."""

    repository: Repository
    project: Project
    device: str
    notes: list[str] = field(default_factory=list)
    orphans: dict[str, str] = field(
        default_factory=dict
    )  # open pull requests whose workload or recipe is gone

    def read(self, sites: Sequence[str]) -> Review:
        if not find_token():
            return Review()
        try:
            status = read_pull_status(self.repository, self.project, self.device, sites)
        except CannotRun as error:
            self.notes = [f"The open pull requests were not read before the search: {error}"]
            log.info("%s", self.notes[0])
            return Review()
        for site, claim in status.open.items():
            if claim.workload not in self.project.config.workloads and site not in status.blocked:
                self.orphans[site] = "its workload is no longer in the config"
        self.orphans |= status.obsolete
        kernels = {site: self._kernel(site, commit) for site, commit in status.commits.items()}
        bundles = {site: claim.sites for site, claim in status.open.items()}
        recipes = {site: recipe for site, claim in status.open.items() if (recipe := _carried(claim))}
        return Review(status.blocked, kernels, status.room, bundles, recipes).without(
            self.orphans.keys() & kernels
        )

    def _kernel(self, site: str, commit: str) -> tuple[Candidate, Binding] | None:
        folder = folder_of(self.repository, self.project.root, "kernels", branch_name(self.device, site))
        with suppress(ValueError):
            content = self.repository.read_file(commit, f"{folder}/{BINDING_FILE}") or b""
            binding, files = parse_binding(content), self._sources(commit, folder, content)
            return (Candidate(files, binding.values), binding) if KERNEL_FILE in files else None
        return None

    def _sources(self, commit: str, folder: str, binding: bytes) -> dict[str, bytes]:
        listed, files = listed_sources(parse_document(binding)), {}
        kernels = PurePosixPath(folder).parents[1]

        def read_template(name: str) -> bytes | None:
            return self.repository.read_file(commit, f"{kernels}/sources/{name}")

        for name in listed or SOURCE_FILES:
            content = self.repository.read_file(
                commit, f"{kernels}/{listed[name]}" if listed else f"{folder}/{name}"
            )
            if listed:
                content = content and with_stored_template(content, read_template)
                check_source(listed[name], content)
            if content is not None:
                files[name] = content
        return files


def _carried(claim: JobGain) -> Recipe | None:
    """The recipe that merging its pull request would add."""
    with suppress(ValueError):
        return parse_recipe(claim.recipe.text) if claim.recipe and not claim.recipe.is_merged else None
    return None
