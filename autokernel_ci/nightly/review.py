"""Tells the scheduler where the pull requests stand."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from autokernel_ci.github.branches import PREFIX, folder_of
from autokernel_ci.github.pull_status import read_pull_status
from autokernel_ci.github.remote import find_token
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.nightly.survey import Review
from autokernel_ci.project.config import Project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.handoff import KERNEL
from autokernel_ci.runtime.binding import Binding, parse_binding
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE

log = logging.getLogger(__name__)


@dataclass
class Reviews:
    """Without a token, or if GitHub does not answer, every site may have its turn."""

    repository: Repository
    project: Project
    device: str
    notes: list[str] = field(default_factory=list)
    orphans: dict[str, str] = field(default_factory=dict)  # open pull requests whose workload is gone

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
        kernels = {
            site: self._kernel(site, commit)
            for site, commit in status.commits.items()
            if site not in self.orphans
        }
        return Review(status.blocked, kernels, status.room + len(self.orphans))

    def _kernel(self, site: str, commit: str) -> tuple[Candidate, Binding] | None:
        folder = folder_of(self.repository, self.project.root, "kernels", f"{PREFIX}{self.device}/{site}")
        names = self.repository.git("ls-tree", "--name-only", commit, "--", f"{folder}/").splitlines()
        files = {
            name: self.repository.read_file(commit, path) or b""
            for path in names
            if KERNEL.fullmatch(name := path.rpartition("/")[2])
        }
        with suppress(ValueError, KeyError):
            binding = parse_binding(files.pop(BINDING_FILE))
            return (Candidate(files, binding.values), binding) if KERNEL_FILE in files else None
        return None
