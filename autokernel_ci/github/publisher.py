"""The rules for when a branch is pushed, and when its pull request is opened, updated or closed."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal
from urllib.parse import quote

from github.PullRequest import PullRequest

from autokernel_ci.github.branches import PREFIX
from autokernel_ci.github.carried_recipes import Disagreement, disagreement, obsolete_by_recipe
from autokernel_ci.github.copies import is_ours
from autokernel_ci.github.origin import Origin
from autokernel_ci.github.proposal import (
    GainProposal,
    Proposal,
    conflicts,
    device_of,
    is_our_name,
    read_proposal,
    site_of,
)
from autokernel_ci.project.config import PullRequests
from autokernel_ci.project.formatting import times
from autokernel_ci.runtime.errors import CannotRun

log = logging.getLogger(__name__)

Action = Literal[
    "opened",
    "updated",
    "unchanged",
    "already merged",
    "left closed",  # a person closed its pull request, or we closed one for this very result
    "left alone",  # the remote branch holds a person's commit, or a person reopened an obsolete one
    "held back",  # not pushed: there is no room, or another pull request has its code or another recipe
    "closed",  # as obsolete
]


class Publisher:
    def __init__(self, origin: Origin, settings: PullRequests, obsolete: Mapping[str, str]) -> None:
        self._origin, self._settings, self._repository = origin, settings, origin.repository
        self._obsolete = _with_bundles(obsolete, origin.open_gains() if obsolete else {})
        # Pull requests that we set out to open. One that fails keeps its place, for the next attempt.
        self._admitted: dict[str, GainProposal] = {}
        self._retired: set[str] = set()  # the branches that we have tried to close
        self.done: dict[str, tuple[str, Action]] = {}  # by branch: an address, and what happened
        self.failures: list[str] = []

    def publish(self, branches: Sequence[str]) -> None:
        """Recipes go first, since what becomes of them decides which kernels may be open."""
        proposals = {}
        for branch in branches:
            with self._attempt(branch):
                proposals[branch] = self._read(branch)
        recipes = {
            name: ours
            for name, ours in proposals.items()
            if isinstance(ours, GainProposal) and ours.is_recipe
        }
        self._retire_obsolete(besides=proposals)
        if recipes:
            self._offer_all(recipes)
            self._retire_obsolete(besides=proposals)
        self._offer_all({name: ours for name, ours in proposals.items() if name not in recipes})

    def _retire_obsolete(self, besides: Collection[str]) -> None:
        """Frees the sites and places of obsolete pull requests, except those that may be replaced."""
        try:
            self._obsolete = obsolete_by_recipe(self._origin) | self._obsolete
        except CannotRun as error:
            self.failures.append(f"could not check the recipes of the open pull requests: {error}")
        for branch in self._obsolete:
            if branch in self._origin.open and branch not in besides and branch not in self._retired:
                self._retired.add(branch)
                with self._attempt(branch):
                    self._retire(branch)

    def _offer_all(self, proposals: Mapping[str, Proposal]) -> None:
        """Replaces obsolete pull requests first, to free their sites, then goes by gain."""
        obsolete = self._obsolete.keys() & self._origin.open.keys()
        for branch in sorted(proposals, key=lambda name: (name not in obsolete, -_gain(proposals[name]))):
            with self._attempt(branch):
                self._offer(branch, proposals[branch])

    @contextmanager
    def _attempt(self, branch: str) -> Iterator[None]:
        try:
            yield
        except CannotRun as error:
            self.failures.append(f"could not publish {branch}: {error}")

    def _note(self, branch: str, action: Action, pull: PullRequest | None = None) -> None:
        pull = pull or self._origin.open.get(branch)
        page = "pulls" if action == "held back" else f"tree/{quote(branch)}"
        if branch not in self.done or action in ("opened", "closed"):
            self.done[branch] = (pull.html_url if pull else f"{self._origin.github.url}/{page}", action)

    def _read(self, branch: str) -> Proposal:
        if not is_our_name(branch):
            raise CannotRun(f"{branch!r} is not a branch name of the form {PREFIX}<device>/<site>")
        commit = self._repository.resolve(f"refs/heads/{branch}")
        if commit is None:
            raise CannotRun("there is no such local branch")
        return read_proposal(self._repository, self._origin.root, branch, commit)

    def _retire(self, branch: str, keep_local: bool = False) -> None:
        if not self._origin.may_close(branch):
            self._note(branch, "left alone")
            return
        self._note(branch, "closed", self._origin.close(branch, self._obsolete[branch]))
        if not keep_local:
            self._repository.drop_own_branch(branch)  # or the next `publish` would offer it again

    def _offer(self, branch: str, ours: Proposal) -> None:
        origin, repository = self._origin, self._repository
        pulls = origin.pulls(branch)
        if branch not in origin.open and (closed := self._closed_for(ours, pulls)):
            self._note(branch, "left closed", closed)
        elif origin.is_merged(ours.commit, pulls) or ours.is_in(repository, origin.default):
            if branch in origin.open and branch in self._obsolete:
                self._retire(branch)
            self._note(branch, "already merged", next(iter(pulls), None))
        elif origin.has_persons_commit(branch, pulls):
            self._note(branch, "left alone")
        elif not (repository.is_ours(ours.commit) and repository.contains(origin.default, f"{ours.commit}^")):
            raise CannotRun(
                "it would bring along commits of yours that are not on origin's "
                f"{origin.github.default_branch}; push or merge those first"
            )
        elif found := disagreement(origin, ours):
            self._withhold(branch, found)
        elif branch in origin.open:
            self._update(branch, ours)
        elif not isinstance(ours, GainProposal) or self._admit(branch, ours):
            self._open(branch, ours, pulls)

    def _withhold(self, branch: str, found: Disagreement) -> None:
        if branch in self._origin.open and branch in self._obsolete:
            self._retire(branch, keep_local=True)
        else:
            log.info("%s is not pushed: %s", branch, found.reason)
            self._note(branch, "held back" if found.pull.state == "open" else "left closed", found.pull)

    def _closed_for(self, ours: Proposal, pulls: Sequence[PullRequest]) -> PullRequest | None:
        """The closed pull request that rules out a new one for `ours`."""
        origin = self._origin
        if origin.has_recipe_of(ours):
            return None
        if isinstance(ours, GainProposal):
            if pulls and not pulls[0].merged_at and ours.repeats(origin.proposal_of(pulls[0])):
                return pulls[0]
            return self._declined(ours.branches)
        for pull in (pull for pull in pulls if not pull.merged_at):
            if origin.was_declined(pull):
                if ours.is_same_change(origin.proposal_of(pull)):
                    return pull
            # We closed it when its cause went away. The cause may come back, in a new commit.
            elif ours.commit == origin.original_of(pull):
                return pull
        return None

    def _declined(self, names: Sequence[str]) -> PullRequest | None:
        """A pull request that a person closed, and that held the site of one of these branches."""
        declined = self._origin.declined(device_of(names[0]), names) if names else {}
        return next((declined[name] for name in names if name in declined), None)

    def _update(self, branch: str, ours: Proposal) -> None:
        origin = self._origin
        head = origin.proposal_on(branch)
        is_obsolete = branch in self._obsolete and not ours.repeats(head)
        is_unusable = is_obsolete or self._mends_conflict(ours, head)
        replaces = is_unusable or ours.supersedes(head)
        if replaces and not self._may_take_sites(branch, ours, head, is_unusable):
            if is_obsolete:
                self._retire(branch, keep_local=True)
                return
            replaces = False
        if replaces or origin.lacks_signature(head.commit):
            if (pushed := self._push(branch, ours if replaces else head)) is None:
                return
            head = pushed
        # The body's links name its commit. While they match, keep the body: a person may have edited it.
        if head.commit in (origin.open[branch].body or ""):
            self._note(branch, "unchanged")
        else:
            origin.github.edit_pull(origin.open[branch], *head.text(origin.github.url))
            self._note(branch, "updated")
        self._close_overlapping(branch, head)

    def _open(self, branch: str, ours: Proposal, pulls: Sequence[PullRequest]) -> None:
        origin, head = self._origin, None
        if (tip := origin.tips.get(branch)) and not origin.is_merged(tip, pulls):
            with suppress(CannotRun):  # an earlier attempt may have got as far as the push
                pushed = origin.proposal_on(branch)
                if ours.repeats(pushed) and not self._mends_conflict(ours, pushed):
                    head = None if origin.lacks_signature(pushed.commit) else pushed
        if (head := head or self._push(branch, ours)) is None:
            return
        title, body = head.text(origin.github.url)
        origin.open[branch] = origin.github.open_pull(branch, title, body, self._settings.draft)
        self._note(branch, "opened")
        self._close_overlapping(branch, head)

    def _mends_conflict(self, ours: Proposal, head: Proposal) -> bool:
        repository, default = self._repository, self._origin.default
        return conflicts(repository, head.commit, default) and not conflicts(repository, ours.commit, default)

    def _push(self, branch: str, ours: Proposal) -> Proposal | None:
        """The proposal as origin now has it. None if a person's push came first."""
        origin = self._origin
        try:
            return replace(ours, commit=origin.push(branch, ours.commit))
        except CannotRun:
            tip = origin.remote.fetch(branch)
            if tip is None or tip == origin.tips.get(branch) or is_ours(self._repository, tip):
                raise
            origin.tips[branch] = tip
            self._note(branch, "left alone")
            return None

    def _admit(self, branch: str, ours: GainProposal) -> bool:
        """Whether it may have a new pull request. One that replaces another needs no room."""
        origin, others = self._origin, self._overlapping(branch, ours)
        for name, other in others.items():
            if name in origin.open and ours.is_same_change(other) and not self._takes_over(ours, other):
                self._note(branch, "unchanged", origin.open[name])  # the same bundle, led by another site
                return False
        if unreadable := self._unreadable(ours):
            log.info("%s is held back: %s is open, and cannot be read", branch, unreadable)
            self._note(branch, "held back", origin.open[unreadable])
            return False
        if others and not self._beats(ours, others):
            log.info("%s is held back: it overlaps %s", branch, ", ".join(others))
            self._note(branch, "held back", origin.open.get(next(iter(others))))
            return False
        taken = sum(device_of(other) == device_of(branch) for other in {*origin.open, *self._admitted})
        if not others and taken >= self._settings.max_open:
            log.info("%s is held back: `max-open` is %d for each device", branch, self._settings.max_open)
            self._note(branch, "held back")
            return False
        self._admitted[branch] = ours
        return True

    def _may_take_sites(self, branch: str, ours: Proposal, head: Proposal, head_is_unusable: bool) -> bool:
        """Whether an open pull request may move from `head` to `ours`, which can hold other sites."""
        if not (isinstance(ours, GainProposal) and isinstance(head, GainProposal)):
            return True
        added = [name for name in ours.branches if name not in head.branches]
        if self._declined(added) or self._unreadable(ours):
            return False
        others = self._overlapping(branch, ours)
        if others.keys() <= self._overlapping(branch, head).keys():
            return True
        return self._beats(ours, others, besides=[] if head_is_unusable else [head])

    def _overlapping(self, branch: str, ours: GainProposal) -> dict[str, GainProposal]:
        """The other pull requests, open or about to be, that cannot stay open beside `ours`."""
        waiting = {name: other for name, other in self._admitted.items() if name not in self.done}
        return {
            name: other
            for name, other in (waiting | self._origin.open_gains()).items()
            if name != branch and device_of(name) == device_of(branch) and ours.overlaps(other)
        }

    def _unreadable(self, ours: GainProposal) -> str | None:
        """The branch of a member's site, if it has an open pull request that cannot be compared."""
        unreadable = self._origin.open.keys() - self._origin.open_gains().keys()
        return next((name for name in ours.branches if name in unreadable), None)

    def _takes_over(self, ours: GainProposal, other: GainProposal) -> bool:
        """Whether they share a site, and only `other` conflicts with the default branch."""
        return not set(ours.sites).isdisjoint(other.sites) and self._mends_conflict(ours, other)

    def _beats(
        self,
        ours: GainProposal,
        others: Mapping[str, GainProposal],
        besides: Sequence[GainProposal] = (),
    ) -> bool:
        """Whether `others` may be closed for `ours`. The gain of one that it takes over does not count."""
        mergeable = [other for other in others.values() if not self._takes_over(ours, other)]
        closable = (name in self._origin.open and self._origin.may_close(name) for name in others)
        return ours.outgains([*mergeable, *besides]) and all(closable)

    def _close_overlapping(self, branch: str, head: Proposal) -> None:
        """Called only once the better one is open, so that a failure in between loses neither."""
        if not isinstance(head, GainProposal):
            return
        if (others := self._overlapping(branch, head)) and self._beats(head, others):
            subject = f"the {'bundle' if len(head.sites) > 1 else 'kernel'} for {', '.join(head.sites)}"
            for name, other in others.items():
                advantage = f"gains more, {times(head.speedup.ratio)} against {times(other.speedup.ratio)}"
                if head.recipe != other.recipe:
                    advantage = "gains more under another recipe"
                if self._takes_over(head, other):
                    advantage = "does not conflict with the default branch"
                reason = f"{subject} covers the same code and {advantage}"
                self._note(name, "closed", self._origin.close(name, reason, self._origin.open[branch]))


def _with_bundles(obsolete: Mapping[str, str], opened: Mapping[str, GainProposal]) -> dict[str, str]:
    """`obsolete` names each site by its own branch. A bundle is obsolete as soon as one member is."""
    reasons = dict(obsolete)
    for branch, proposal in opened.items():
        causes = [f"at {site_of(name)}, {obsolete[name]}" for name in proposal.branches if name in obsolete]
        if causes and len(proposal.sites) > 1:
            reasons[branch] = "; ".join(causes)
    return reasons


def _gain(proposal: Proposal) -> float:
    return proposal.speedup.ratio if isinstance(proposal, GainProposal) else 0
