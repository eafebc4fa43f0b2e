"""Where a device's pull requests stand, read before any GPU time is spent."""

from collections.abc import Iterable

from pydantic import Field

from autokernel_ci.github.branches import PREFIX
from autokernel_ci.github.proposal import KernelProposal, device_of
from autokernel_ci.github.remote import require_token
from autokernel_ci.project.config import Project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import Improvement, Record
from autokernel_ci.runtime.errors import CannotRun


class PullStatus(Record):
    """Each table is by site."""

    blocked: dict[str, str] = Field(default_factory=dict)  # why nothing found there could be published
    open: dict[str, Improvement] = Field(default_factory=dict)  # what each open pull request claims
    commits: dict[str, str] = Field(default_factory=dict)  # and its head, which is readable here
    room: int  # how many more may be opened


def read_pull_status(
    repository: Repository, project: Project, device: str, sites: Iterable[str]
) -> PullStatus:
    """Needs only a token that may read. Open pull requests at sites that are not in `sites` count too."""
    token = require_token("reading the pull requests")
    from autokernel_ci.github.origin import Origin  # a night with no token needs no PyGithub

    origin = Origin(repository, project.root, token, "`contents: read` and `pull-requests: read`")
    prefix = f"{PREFIX}{device}/"
    opened = [branch.removeprefix(prefix) for branch in origin.open if device_of(branch) == device]
    blocked, claims, commits = {}, {}, {}
    for site in dict.fromkeys([*sites, *opened]):
        branch = prefix + site
        pulls = origin.pulls(branch)
        if pulls and origin.was_declined(pulls[0]):
            blocked[site] = f"a person closed its pull request, number {pulls[0].number}"
        elif origin.has_persons_commit(branch, pulls):
            blocked[site] = f"its branch, {branch}, holds a person's commit"
        if branch in origin.open:
            try:
                proposal = origin.proposal_on(branch)
            except CannotRun as error:
                blocked.setdefault(site, f"its open pull request cannot be read: {error}")
                continue
            assert isinstance(proposal, KernelProposal)
            claims[site], commits[site] = proposal.improvement, origin.tips[branch]
    taken = sum(device_of(branch) == device for branch in origin.open)
    room = max(0, project.config.pull_requests.max_open - taken)
    return PullStatus(blocked=blocked, open=claims, commits=commits, room=room)
