"""The status of a device's pull requests, which a night reads before it spends any GPU time."""

from collections.abc import Iterable
from dataclasses import dataclass

from autokernel_ci.github.branches import branch_name
from autokernel_ci.github.carried_recipes import obsolete_by_recipe
from autokernel_ci.github.origin import Origin
from autokernel_ci.github.proposal import GainProposal, device_of, site_of
from autokernel_ci.github.remote import require_token
from autokernel_ci.project.config import Project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import JobGain
from autokernel_ci.runtime.errors import CannotRun


@dataclass(frozen=True)
class PullStatus:
    """Each table is keyed by site, and has an entry for every member of a bundle."""

    blocked: dict[str, str]  # why nothing found at the site could be published
    open: dict[str, JobGain]  # what its open pull request claims
    commits: dict[str, str]  # that pull request's head, which has been fetched
    room: int  # how many more pull requests may be opened; negative if too many are open already
    obsolete: dict[str, str]  # why an open one no longer holds, given what has become of its recipe


def read_pull_status(
    repository: Repository, project: Project, device: str, sites: Iterable[str]
) -> PullStatus:
    """Needs only a token that may read. It covers `sites`, and the sites of all open pull requests."""
    token = require_token("reading the pull requests")
    origin = Origin(repository, project.root, token, "`contents: read` and `pull-requests: read`")
    opened = [branch for branch in origin.open if device_of(branch) == device]
    wanted = list(dict.fromkeys([*(branch_name(device, site) for site in sites), *opened]))
    blocked = {
        site_of(branch): f"a person closed its pull request, number {pull.number}"
        for branch, pull in origin.declined(device, wanted).items()
    }
    gains = origin.open_gains()
    claims: dict[str, JobGain] = {}
    commits: dict[str, str] = {}
    for branch in wanted:
        site = site_of(branch)
        if origin.has_persons_commit(branch, origin.pulls(branch)):
            for held in gains[branch].sites if branch in gains else [site]:
                blocked.setdefault(held, f"its branch, {branch}, holds a person's commit")
        if branch not in origin.open:
            continue
        try:
            proposal = origin.proposal_on(branch)
        except CannotRun as error:
            blocked.setdefault(site, f"its open pull request cannot be read: {error}")
            continue
        assert isinstance(proposal, GainProposal)
        claims |= {member.site: member for member in proposal.members}
        commits |= dict.fromkeys(proposal.sites, origin.tips[branch])
    taken = sum(device_of(branch) == device for branch in origin.open)
    obsolete = {
        site: reason
        for branch, reason in obsolete_by_recipe(origin).items()
        if branch in opened
        for site in gains[branch].sites
        if site not in blocked
    }
    return PullStatus(blocked, claims, commits, project.config.pull_requests.max_open - taken, obsolete)
