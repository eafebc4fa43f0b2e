"""Our branches and pull requests as they stand on GitHub, and what people have done with them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from github.PullRequest import PullRequest

from autokernel_ci.github import copies
from autokernel_ci.github.api import TO_PUBLISH, GitHub
from autokernel_ci.github.branches import PREFIX
from autokernel_ci.github.proposal import (
    GainProposal,
    Proposal,
    conflicts,
    device_of,
    is_our_name,
    read_proposal,
)
from autokernel_ci.github.remote import NeedsSignature, Remote, StaleWorkflow, find_address
from autokernel_ci.project.git import EMAIL, Repository
from autokernel_ci.reporting.markdown import prose
from autokernel_ci.runtime.errors import CannotRun

# Marks a pull request that we closed. The closer's login cannot tell, since the token may be a person's.
_CLOSED = "<!-- autokernel-ci: closed as obsolete -->"
_REASON = "<!-- autokernel-ci: why it is obsolete -->"


class Origin:
    """Constructing it only reads, so a read-only token is enough for that."""

    def __init__(self, repository: Repository, root: Path, token: str, permissions: str = TO_PUBLISH) -> None:
        address = find_address(repository)
        self.repository, self.root = repository, root
        self.github = GitHub(address, token, permissions)
        self.remote = Remote(repository, address.server, token)
        self.open = {pull.head.ref: pull for pull in self.github.open_pulls() if is_our_name(pull.head.ref)}
        self.tips = self.remote.fetch_branches(self.github.default_branch, f"{PREFIX}*")
        if self.github.default_branch not in self.tips:
            raise CannotRun(f"origin has no branch {self.github.default_branch}; push it first")
        self.default = self.tips[self.github.default_branch]
        self._proposals: dict[tuple[str, str], Proposal] = {}
        self._closed: dict[str, list[PullRequest]] = {}  # by branch

    def pulls(self, branch: str) -> list[PullRequest]:
        """The branch's open pull request, or else all that it has had, from the newest."""
        if branch in self.open:
            return [self.open[branch]]
        pulls = self._closed[branch] if branch in self._closed else self.github.pulls_of(branch)
        if pulls and pulls[0].state == "open":  # the list of open ones changed while we paged through it
            self.open[branch] = pulls[0]
        else:
            self._closed[branch] = pulls
        return pulls

    def open_gains(self) -> dict[str, GainProposal]:
        """What each open pull request for a kernel or a recipe proposes, by branch."""
        found = {}
        for branch in self.open:
            with suppress(CannotRun):  # it is of another root, or of a later release
                if device_of(branch) and isinstance(proposal := self.proposal_on(branch), GainProposal):
                    found[branch] = proposal
        return found

    def declined(self, device: str | None, branches: Iterable[str]) -> dict[str, PullRequest]:
        """The kernels' and recipes' pull requests that a person closed, under each site's branch name.

        GitHub finds a pull request by its branch, which only a bundle's first site names. So this looks at
        `branches`, and also at those of the pull requests that were closed most recently.
        """
        found: dict[str, PullRequest] = {}
        recent = (name for name in self._recently_closed if device_of(name) == device)
        for branch in dict.fromkeys([*branches, *recent]):
            if (pulls := self.pulls(branch)) and self.was_declined(pulls[0]):
                proposal = self.proposal_of(pulls[0])
                if self.has_recipe_of(proposal):  # it was closed as needless, not as unwanted
                    continue
                found |= dict.fromkeys(
                    proposal.branches if isinstance(proposal, GainProposal) else [branch], pulls[0]
                )
        return found

    @cached_property
    def _recently_closed(self) -> list[str]:
        return [pull.head.ref for pull in self.github.recently_closed() if not pull.merged_at]

    def is_merged(self, commit: str, pulls: Sequence[PullRequest]) -> bool:
        merged = (pull.head.sha for pull in pulls if pull.merged_at)
        return commit in merged or self.repository.contains(self.default, commit)

    def has_recipe_of(self, proposal: Proposal | None) -> bool:
        """Whether it proposes a recipe that the default branch has, as when a kernel has carried it there."""
        if not (isinstance(proposal, GainProposal) and proposal.is_recipe):
            return False
        return proposal.is_in(self.repository, self.default)

    def has_persons_commit(self, branch: str, pulls: Sequence[PullRequest] = ()) -> bool:
        tip = self.tips.get(branch)
        return bool(tip and not copies.is_ours(self.repository, tip) and not self.is_merged(tip, pulls))

    def push(self, branch: str, commit: str) -> str:
        """Moves origin's branch to `commit`, or to a copy of it that GitHub accepts. Returns which."""
        try:
            pushed = self._push_as_required(branch, commit)
        except StaleWorkflow:
            self.default = self.remote.fetch(self.github.default_branch) or self.default
            if conflicts(self.repository, commit, self.default):  # a copy would undo that change
                raise
            pushed = self._push_as_required(branch, copies.rebased(self.repository, commit, self.default))
        self.tips[branch] = pushed
        return pushed

    def lacks_signature(self, commit: str) -> bool:
        """Whether the commit is unsigned, and a ruleset of the default branch requires signatures."""
        return not copies.is_signed(self.repository, commit) and self._requires_signatures

    @cached_property
    def _requires_signatures(self) -> bool:
        return self.github.requires_signatures(self.github.default_branch)

    def _push_as_required(self, branch: str, commit: str) -> str:
        def sign() -> str:
            return copies.signed(self.github, self.remote, commit, self.repository.resolve(f"{commit}^"))

        sent = commit
        if self._requires_signatures:
            sent = sign()
        elif self.github.has_classic_protection(self.github.default_branch):
            with suppress(CannotRun):  # that protection may not require it
                sent = sign()
        try:
            self.remote.push(branch, sent, expected=self.tips.get(branch))
        except NeedsSignature:  # by a rule for our own branches
            if sent != commit:
                raise
            self.remote.push(branch, sent := sign(), expected=self.tips.get(branch))
        return sent

    def was_declined(self, pull: PullRequest) -> bool:
        """Whether a person closed it. We close none that was reopened, so its last closing was theirs."""
        if pull.state == "open" or pull.merged_at:
            return False
        return _CLOSED not in (pull.body or "") or self._was_reopened(pull)

    def may_close(self, branch: str) -> bool:
        return not self.has_persons_commit(branch) and not self._was_reopened(self.open[branch])

    def close(self, branch: str, reason: str, successor: PullRequest | None = None) -> PullRequest:
        pull = self.open[branch]
        sequel = f"See #{successor.number}." if successor else "A later night may open another."
        comment = (
            f"{_REASON}\nClosed as obsolete: {prose(reason.strip().rstrip('.'), 2000)}.\n\n"
            f"{sequel} Reopen this one to keep it."
        )
        self.github.upsert_comment(pull, _REASON, comment, create=True)
        self.github.close_pull(pull, f"{(pull.body or '')[:65_000]}\n\n{_CLOSED}\n")
        self._closed.pop(branch, None)
        return self.open.pop(branch)

    def proposal_on(self, branch: str) -> Proposal:
        """What we last proposed on origin's branch, under any commits of people."""
        if branch not in self.tips:
            raise CannotRun("its branch has just been deleted")
        return self._last_proposal(branch, self.tips[branch])

    def proposal_of(self, pull: PullRequest) -> Proposal | None:
        """What a closed pull request proposed, if that can be read. Its branch may have moved or gone."""
        self.remote.fetch_refs({f"refs/pull/{pull.number}/head": pull.head.sha})
        try:
            return self._last_proposal(pull.head.ref, pull.head.sha)
        except CannotRun:
            return None

    def original_of(self, pull: PullRequest) -> str:
        """The commit that the night made, of which the pull request's head may be a copy."""
        self.remote.fetch_refs({f"refs/pull/{pull.number}/head": pull.head.sha})
        return copies.original_of(self.repository, pull.head.sha)

    def _last_proposal(self, branch: str, tip: str) -> Proposal:
        if (branch, tip) not in self._proposals:
            # Our commit is found by its author or by a copy's trailer. A person's rebase keeps both.
            own = ("--max-count=1", "--fixed-strings", tip, f"^{self.default}", "--")
            marks = (f"--author=<{EMAIL}>", f"--grep={copies.TRAILER}: ")
            commit = next(filter(None, (self.repository.git("rev-list", mark, *own) for mark in marks)), "")
            self._proposals[branch, tip] = read_proposal(self.repository, self.root, branch, commit or tip)
        return self._proposals[branch, tip]

    def _was_reopened(self, pull: PullRequest) -> bool:
        return any(event["event"] == "reopened" for event in self.github.events(pull))
