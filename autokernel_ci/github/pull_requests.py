"""Turns local branches into pull requests. Publishing again is always safe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.github.branches import PREFIX
from autokernel_ci.github.labels import add_labels_and_reviewers
from autokernel_ci.github.origin import Origin
from autokernel_ci.github.proposal import is_our_name
from autokernel_ci.github.publisher import Action, Publisher
from autokernel_ci.github.remote import find_token, require_token
from autokernel_ci.project.config import PullRequests
from autokernel_ci.project.git import Repository
from autokernel_ci.runtime.errors import CannotRun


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


def publish(
    repository: Repository,
    root: Path,
    branches: Sequence[str] | None = None,
    *,
    settings: PullRequests = PullRequests(),  # noqa: B008  (it is frozen)
    obsolete: Mapping[str, str] = {},
    found_at: Sequence[str] = (),
) -> list[Published]:
    """Push each branch and open or update its pull request; by default, all that HEAD has not merged.

    `obsolete` gives the reason for each branch whose open pull request no longer holds. A member of a bundle
    is named by the branch that it would have alone. The pull request is closed, unless `branches` names its
    branch too: then the new commit takes the old one's place. `obsolete` is ignored unless the commits that
    it was `found_at` are on the default branch.
    A branch that fails does not stop the others: PublishFailed is raised once all were tried.
    """
    if branches is None:
        found = repository.unmerged_branches(PREFIX)
        branches = [name for name in found if is_our_name(name) and name not in obsolete]
    if not (branches or obsolete or (find_token() and (settings.labels or settings.reviewers))):
        return []
    origin = Origin(repository, root, require_token("publishing"))
    if not all(repository.contains(origin.default, commit) for commit in found_at):
        obsolete = {}
    publisher = Publisher(origin, settings, obsolete)
    publisher.publish(branches)
    for pull in origin.open.values():
        add_labels_and_reviewers(origin.github, pull, settings)

    order = dict.fromkeys([*branches, *publisher.done])
    published = [Published(branch, *publisher.done[branch]) for branch in order if branch in publisher.done]
    if publisher.failures:
        raise PublishFailed(publisher.failures, published)
    return published
