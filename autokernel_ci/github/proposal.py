"""What one of our commits proposes, a kernel or a chore, and how two proposals compare."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from autokernel_ci.github.branches import NAME, PREFIX, folder_of, read_report
from autokernel_ci.github.copies import message_of
from autokernel_ci.project.git import GitError, Repository
from autokernel_ci.project.records import Improvement
from autokernel_ci.reporting import pull_request_text
from autokernel_ci.runtime.errors import CannotRun

MAX_TITLE, MAX_BODY = 256, 60_000
_PART = r"[\w-][\w.-]*"
_MAINTENANCE = re.compile(rf"{PREFIX}(?:unbind/{_PART}/{_PART}|baselines/{_PART})")
_NEWS = re.compile(r"\nAutokernel-News: *(\S+)\s*\Z")


@dataclass(frozen=True)
class KernelProposal:
    commit: str
    improvement: Improvement
    kernel_folder: str
    report_folder: str
    tree: str | None  # of the kernel's folder: its sources and its binding

    def says_the_same(self, other: "Proposal | None") -> bool:
        return isinstance(other, KernelProposal) and self.tree == other.tree

    def repeats(self, other: "Proposal | None") -> bool:
        """Whether both come from one measurement, as when a night is published twice."""
        return isinstance(other, KernelProposal) and (self.tree, self.improvement) == (
            other.tree,
            other.improvement,
        )

    def supersedes(self, other: "Proposal") -> bool:
        assert isinstance(other, KernelProposal)
        return self.tree != other.tree and clearly_better(self.improvement, [other.improvement])

    def is_in(self, repository: Repository, default: str) -> bool:
        # A squash merge leaves no ancestry to follow, but it does leave the files.
        record = f"{self.report_folder}/improvement.json"
        return _object(repository, default, record) == _object(repository, self.commit, record) or (
            self.tree is not None and self.tree == _object(repository, default, self.kernel_folder)
        )

    def text(self, url: str) -> tuple[str, str]:
        """The title and the body, whose links name the commit."""
        link_base = f"{url}/blob/{self.commit}/{quote(self.report_folder)}"
        return pull_request_text(self.improvement, link_base)


@dataclass(frozen=True)
class MaintenanceProposal:
    commit: str
    message: str  # without the trailer
    news: str

    def says_the_same(self, other: "Proposal | None") -> bool:
        return isinstance(other, MaintenanceProposal) and self.news == other.news

    def repeats(self, other: "Proposal | None") -> bool:
        return isinstance(other, MaintenanceProposal) and (self.news, self.message) == (
            other.news,
            other.message,
        )

    def supersedes(self, other: "Proposal") -> bool:
        return not self.says_the_same(other)

    def is_in(self, repository: Repository, default: str) -> bool:
        ours = _changed(repository, f"{self.commit}^", self.commit)
        return not ours & _changed(repository, default, self.commit)

    def text(self, url: str) -> tuple[str, str]:
        title, _, body = self.message.partition("\n")
        return title[:MAX_TITLE], f"{body.strip()[:MAX_BODY]}\n\n<!-- autokernel-ci: {self.commit} -->\n"


Proposal = KernelProposal | MaintenanceProposal


def is_maintenance(branch: str) -> bool:
    return bool(_MAINTENANCE.fullmatch(branch))


def is_our_name(branch: str) -> bool:
    return is_maintenance(branch) or bool(NAME.fullmatch(branch))


def device_of(branch: str) -> str | None:
    """None unless it is a kernel's branch."""
    return branch.split("/")[1] if NAME.fullmatch(branch) and not is_maintenance(branch) else None


def read_proposal(repository: Repository, root: Path, branch: str, commit: str) -> Proposal:
    if is_maintenance(branch):
        message = message_of(repository, commit)
        if not (news := _NEWS.search(message)):
            raise CannotRun("its commit does not end with an Autokernel-News trailer")
        return MaintenanceProposal(commit, message[: news.start()].strip(), news[1])
    kernels, reports = (folder_of(repository, root, kind, branch) for kind in ("kernels", "reports"))
    improvement = read_report(repository, commit, reports)
    return KernelProposal(commit, improvement, kernels, reports, _object(repository, commit, kernels))


def overlap(one: Improvement, other: Improvement) -> bool:
    return one.site in other.overlaps or other.site in one.overlaps


def clearly_better(new: Improvement, others: Sequence[Improvement]) -> bool:
    """Whether the least that `new` gains is more than the most that `others` gain together.

    It must hold for the ratio and for the time saved. Merging another kernel shortens the step and so
    raises the ratio, and a slower runner raises the time saved, though the kernel is no better.
    """
    ours, theirs = new.model_speedup, [other.model_speedup for other in others]
    if ours.low <= max(1, math.prod(gain.high for gain in theirs)):
        return False
    saved = sum(gain.before_us * (1 - 1 / max(1, gain.high)) for gain in theirs)
    return ours.before_us * (1 - 1 / ours.low) > saved


def conflicts(repository: Repository, commit: str, default: str) -> bool:
    """Whether the default branch has changed, in another way, a file that `commit` changes."""
    base = f"{commit}^"
    both = _changed(repository, base, commit) & _changed(repository, base, default)
    return bool(both and both & _changed(repository, commit, default))


def _changed(repository: Repository, one: str, other: str) -> set[str]:
    paths = repository.git("diff-tree", "-r", "-z", "--name-only", "--no-renames", one, other)
    return set(filter(None, paths.split("\0")))


def _object(repository: Repository, commit: str, path: str) -> str | None:
    try:
        return repository.git("rev-parse", "--verify", "--quiet", f"{commit}:{path}")
    except GitError:
        return None
