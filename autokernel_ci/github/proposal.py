"""What one of our commits proposes, and how two proposals compare.

A proposal is read back from git, so the publisher treats tonight's commit and an open pull request's alike.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from autokernel_ci.github.branches import KINDS, NAME, PREFIX, branch_name, folder_of, read_report
from autokernel_ci.github.copies import message_of
from autokernel_ci.project.bundles import check_bundle
from autokernel_ci.project.git import Repository
from autokernel_ci.project.recipe_check import checked_recipe
from autokernel_ci.project.records import Improvement, JobGain, RecipeImprovement, Speedup
from autokernel_ci.reporting.documents import MAX_BODY, MAX_TITLE, pull_request_text
from autokernel_ci.runtime.errors import CannotRun

_PART = r"[\w-][\w.-]*"
_MAINTENANCE = re.compile(rf"{PREFIX}(?:unbind/{_PART}/{_PART}|baselines/{_PART})")
_CAUSE = re.compile(r"\nAutokernel-News: *(\S+)\s*\Z")


@dataclass(frozen=True)
class GainProposal:
    """A recipe, one kernel, or a bundle of kernels."""

    commit: str
    members: Sequence[JobGain]
    branches: Sequence[str]  # the name that each member's branch would have alone; the first is in use
    trees: Mapping[str, str | None]  # by path, git's id of each member's folder under `kernels`
    report_folders: Sequence[str]
    recipe: str | None  # the digest of the recipe that it is, or that it was judged under

    @property
    def is_recipe(self) -> bool:
        return isinstance(self.members[0], RecipeImprovement)

    @property
    def sites(self) -> list[str]:
        return self.members[0].sites

    @property
    def speedup(self) -> Speedup:
        return self.members[0].model_speedup

    def is_same_change(self, other: "Proposal | None") -> bool:
        """Whether both hold the same kernels and recipe, in any order and with any figures."""
        return isinstance(other, GainProposal) and (self.trees, self.recipe) == (other.trees, other.recipe)

    def repeats(self, other: "Proposal | None") -> bool:
        """Whether both come from one measurement, as when a night is published twice."""
        is_same = isinstance(other, GainProposal) and self.members == other.members
        return is_same and self.is_same_change(other)

    def supersedes(self, other: "Proposal") -> bool:
        assert isinstance(other, GainProposal)
        return not self.is_same_change(other) and self.outgains([other])

    def outgains(self, others: Sequence["GainProposal"]) -> bool:
        """Whether it is clearly better than `others` together.

        Gains on top of different recipes do not compare, so then the gains over today's way decide.
        """
        if all(other.recipe == self.recipe for other in others):
            return clearly_better(self.speedup, [other.speedup for other in others])
        return clearly_better(self.members[0].over_today, [other.members[0].over_today for other in others])

    def overlaps(self, other: "GainProposal") -> bool:
        """Whether they share a site, or a site of one runs inside a site of the other."""
        return any(
            ours.site in (theirs.site, *_overlaps(theirs)) or theirs.site in _overlaps(ours)
            for ours in self.members
            for theirs in other.members
        )

    def is_in(self, repository: Repository, default: str) -> bool:
        """A squash merge leaves no ancestry to follow, so this compares files.

        One merged report is enough: the other members of its bundle may have been unbound since.
        """
        differing = repository.changed_paths(default, self.commit)
        if any(f"{folder}/improvement.json" not in differing for folder in self.report_folders):
            return True
        merged = {path: repository.object_id(f"{default}:{path}") for path in self.trees}
        return all(merged.values()) and merged == self.trees

    def text(self, url: str) -> tuple[str, str]:
        """The title and the body, whose links name the commit."""
        return pull_request_text(self.members, f"{url}/blob/{self.commit}/{quote(self.report_folders[0])}")


@dataclass(frozen=True)
class MaintenanceProposal:
    """An unbinding, or a new baseline."""

    commit: str
    message: str  # without the trailer
    cause: str  # the digest in its Autokernel-News trailer

    def is_same_change(self, other: "Proposal | None") -> bool:
        return isinstance(other, MaintenanceProposal) and self.cause == other.cause

    def repeats(self, other: "Proposal | None") -> bool:
        return isinstance(other, MaintenanceProposal) and replace(other, commit=self.commit) == self

    def supersedes(self, other: "Proposal") -> bool:
        return not self.is_same_change(other)

    def is_in(self, repository: Repository, default: str) -> bool:
        ours = repository.changed_paths(f"{self.commit}^", self.commit)
        return not ours & repository.changed_paths(default, self.commit)

    def text(self, url: str) -> tuple[str, str]:
        title, _, body = self.message.partition("\n")
        return title[:MAX_TITLE], f"{body.strip()[:MAX_BODY]}\n\n<!-- autokernel-ci: {self.commit} -->\n"


Proposal = GainProposal | MaintenanceProposal


def _overlaps(gain: JobGain) -> list[str]:
    return gain.overlaps if isinstance(gain, Improvement) else []


def is_maintenance(branch: str) -> bool:
    return bool(_MAINTENANCE.fullmatch(branch))


def is_our_name(branch: str) -> bool:
    return is_maintenance(branch) or bool(NAME.fullmatch(branch))


def device_of(branch: str) -> str | None:
    """None unless it is a kernel's or a recipe's branch."""
    return branch.split("/")[1] if NAME.fullmatch(branch) and not is_maintenance(branch) else None


def site_of(branch: str) -> str:
    """The site that names a kernel's branch. For a bundle, that is its first."""
    return branch.rpartition("/")[2]


def read_proposal(repository: Repository, root: Path, branch: str, commit: str) -> Proposal:
    if is_maintenance(branch):
        message = message_of(repository, commit)
        if not (trailer := _CAUSE.search(message)):
            raise CannotRun("its commit does not end with an Autokernel-News trailer")
        return MaintenanceProposal(commit, message[: trailer.start()].strip(), trailer[1])
    first = read_report(repository, commit, folder_of(repository, root, "reports", branch))
    names = [branch, *(branch_name(device_of(branch) or "", site) for site in first.sites[1:])]
    kernels, reports = ([folder_of(repository, root, kind, name) for name in names] for kind in KINDS)
    members = [first, *(read_report(repository, commit, folder) for folder in reports[1:])]
    check_bundle(members)
    trees = {path: repository.object_id(f"{commit}:{path}") for path in kernels}
    recipe = checked_recipe(first)
    return GainProposal(commit, members, names, trees, reports, recipe.digest if recipe else None)


def clearly_better(ours: Speedup, theirs: Sequence[Speedup]) -> bool:
    """Whether the least that `ours` gains is more than the most that `theirs` gain together.

    It must hold for the ratio and for the time saved. Merging another kernel shortens the step and so
    raises the ratio, and a slower runner raises the time saved, though the kernel is no better.
    """
    if ours.low <= max(1, math.prod(gain.high for gain in theirs)):
        return False
    saved = sum(gain.before_us * (1 - 1 / max(1, gain.high)) for gain in theirs)
    return ours.before_us * (1 - 1 / ours.low) > saved


def conflicts(repository: Repository, commit: str, default: str) -> bool:
    """Whether the default branch has changed, in another way, a file that `commit` changes."""
    base = f"{commit}^"
    both = repository.changed_paths(base, commit) & repository.changed_paths(base, default)
    return bool(both and both & repository.changed_paths(commit, default))
