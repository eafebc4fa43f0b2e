"""The rules for when a branch is pushed, and when its pull request is opened, updated or closed."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from autokernel_ci.github.branches import PREFIX
from autokernel_ci.github.copies import is_ours
from autokernel_ci.github.proposal import (
    KernelProposal,
    Proposal,
    clearly_better,
    conflicts,
    device_of,
    is_our_name,
    overlap,
    read_proposal,
)
from autokernel_ci.project.config import PullRequests
from autokernel_ci.project.formatting import times
from autokernel_ci.project.records import Improvement
from autokernel_ci.runtime.errors import CannotRun

if TYPE_CHECKING:
    from github.PullRequest import PullRequest

    from autokernel_ci.github.origin import Origin

log = logging.getLogger(__name__)

Action = Literal[
    "opened",
    "updated",
    "unchanged",
    "already merged",
    "left closed",  # a person closed its pull request, or we closed one for this very result
    "left alone",  # the remote branch holds a person's commit, or a person reopened an obsolete one
    "held back",  # not pushed: enough are open, or one at an overlapping site is
    "closed",  # as obsolete
]


class Publisher:
    def __init__(self, origin: "Origin", settings: PullRequests, obsolete: Mapping[str, str]) -> None:
        self._origin, self._settings, self._obsolete = origin, settings, obsolete
        self._repository = origin.repository
        # Kernels that we set out to open. One that fails keeps its place, for the next attempt.
        self._admitted: dict[str, Improvement] = {}
        self.done: dict[str, tuple[str, Action]] = {}  # by branch: an address, and what happened
        self.failures: list[str] = []

    def publish(self, branches: Sequence[str]) -> None:
        proposals = {}
        for branch in branches:
            with self._attempt(branch):
                proposals[branch] = self._read(branch)
        for branch, reason in self._obsolete.items():  # first, to make room
            if branch in self._origin.open and branch not in proposals:
                with self._attempt(branch):
                    self._retire(branch, reason)
        for branch, ours in sorted(proposals.items(), key=lambda item: -_gain(item[1])):
            with self._attempt(branch):
                self._offer(branch, ours)

    @contextmanager
    def _attempt(self, branch: str) -> Iterator[None]:
        try:
            yield
        except CannotRun as error:
            self.failures.append(f"could not publish {branch}: {error}")

    def _note(self, branch: str, action: Action, pull: "PullRequest | None" = None) -> None:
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

    def _retire(self, branch: str, reason: str) -> None:
        if self._origin.may_close(branch):
            self._note(branch, "closed", self._origin.close(branch, reason))
            self._repository.drop_own_branch(branch)  # or the next `publish` would offer it again
        else:
            self._note(branch, "left alone")

    def _offer(self, branch: str, ours: Proposal) -> None:
        origin, repository = self._origin, self._repository
        pulls = origin.pulls(branch)
        if branch not in origin.open and (closed := self._closed_for(ours, pulls)):
            self._note(branch, "left closed", closed)
        elif origin.is_merged(ours.commit, pulls) or ours.is_in(repository, origin.default):
            if branch in origin.open and branch in self._obsolete:
                self._retire(branch, self._obsolete[branch])
            self._note(branch, "already merged", next(iter(pulls), None))
        elif origin.has_persons_commit(branch, pulls):
            self._note(branch, "left alone")
        elif not (repository.is_ours(ours.commit) and repository.contains(origin.default, f"{ours.commit}^")):
            raise CannotRun(
                "it would bring along commits of yours that are not on origin's "
                f"{origin.github.default_branch}; push or merge those first"
            )
        elif branch in origin.open:
            self._update(branch, ours)
        elif not isinstance(ours, KernelProposal) or self._admit(branch, ours.improvement):
            self._open(branch, ours, pulls)

    def _closed_for(self, ours: Proposal, pulls: Sequence["PullRequest"]) -> "PullRequest | None":
        """The closed pull request that rules out another: for a kernel's site, or for the same cause."""
        for pull in pulls[:1] if isinstance(ours, KernelProposal) else pulls:
            if pull.merged_at:
                continue
            declined = self._origin.was_declined(pull)
            if isinstance(ours, KernelProposal):
                holds = declined or ours.repeats(self._origin.proposal_of(pull))
            elif declined:
                holds = ours.says_the_same(self._origin.proposal_of(pull))
            else:  # its cause may come back, in the very same words
                holds = ours.commit == self._origin.original_of(pull)
            if holds:
                return pull
        return None

    def _update(self, branch: str, ours: Proposal) -> None:
        origin = self._origin
        head = origin.proposal_on(branch)
        replaces = branch in self._obsolete and not ours.repeats(head)
        is_news = replaces or ours.supersedes(head) or self._mends_conflict(ours, head)
        if is_news or origin.lacks_signature(head.commit):
            if (pushed := self._push(branch, ours if is_news else head)) is None:
                return
            head = pushed
        # A body that does not name the commit is out of date. Any other edit is a person's.
        if head.commit in (origin.open[branch].body or ""):
            self._note(branch, "unchanged")
        else:
            origin.github.edit_pull(origin.open[branch], *head.text(origin.github.url))
            self._note(branch, "updated")
        self._close_rivals(branch, head)

    def _open(self, branch: str, ours: Proposal, pulls: Sequence["PullRequest"]) -> None:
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
        self._close_rivals(branch, head)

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

    def _admit(self, branch: str, new: Improvement) -> bool:
        """Whether a kernel may have a new pull request. One that replaces another needs no room."""
        origin, rivals = self._origin, self._rivals(branch, new)
        if rivals and not self._beats(new, rivals):
            log.info("%s is held back: it overlaps %s", branch, ", ".join(rivals))
            self._note(branch, "held back", origin.open.get(next(iter(rivals))))
            return False
        taken = sum(device_of(other) == device_of(branch) for other in {*origin.open, *self._admitted})
        if not rivals and taken >= self._settings.max_open:
            log.info("%s is held back: `max-open` is %d for each device", branch, self._settings.max_open)
            self._note(branch, "held back")
            return False
        self._admitted[branch] = new
        return True

    def _rivals(self, branch: str, new: Improvement) -> dict[str, Improvement]:
        """The kernels, open or about to be, that this one would undo or be undone by."""
        others = {name: found for name, found in self._admitted.items() if name not in self.done}
        for name in self._origin.open:
            if device_of(name) == device_of(branch):
                with suppress(CannotRun):  # one of another root, or of a later release
                    if isinstance(theirs := self._origin.proposal_on(name), KernelProposal):
                        others[name] = theirs.improvement
        return {
            name: other
            for name, other in others.items()
            if name != branch and device_of(name) == device_of(branch) and overlap(new, other)
        }

    def _beats(self, new: Improvement, rivals: Mapping[str, Improvement]) -> bool:
        closable = (name in self._origin.open and self._origin.may_close(name) for name in rivals)
        return clearly_better(new, list(rivals.values())) and all(closable)

    def _close_rivals(self, branch: str, head: Proposal) -> None:
        """Only once the better one is open, so that a failure in between loses neither."""
        if not isinstance(head, KernelProposal):
            return
        new = head.improvement
        if (rivals := self._rivals(branch, new)) and self._beats(new, rivals):
            for name, other in rivals.items():
                reason = (
                    f"the kernel for {new.site} covers the same code and gains more, "
                    f"{times(new.model_speedup.ratio)} against {times(other.model_speedup.ratio)}"
                )
                closed = self._origin.close(name, reason, successor=self._origin.open[branch])
                self._note(name, "closed", closed)


def _gain(proposal: Proposal) -> float:
    return proposal.improvement.model_speedup.ratio if isinstance(proposal, KernelProposal) else 0
