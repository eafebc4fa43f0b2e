"""Keeps a recipe's pull request and the kernels' that carry a recipe in agreement.

A kernel's commit carries the unmerged recipe that it was judged under. All of a workload's open pull requests
then add the same file, so they merge in any order.
"""

from contextlib import suppress
from dataclasses import dataclass

from github.PullRequest import PullRequest

from autokernel_ci.github.branches import branch_name, read_recipe_text
from autokernel_ci.github.origin import Origin
from autokernel_ci.github.proposal import GainProposal, Proposal
from autokernel_ci.project.records import JobGain
from autokernel_ci.runtime.recipe import parse_recipe, recipe_site


@dataclass(frozen=True)
class Disagreement:
    reason: str
    pull: PullRequest  # the recipe's, which is open or was closed by a person


def disagreement(origin: Origin, proposal: Proposal) -> Disagreement | None:
    """Why a kernel's pull request may not be open with the recipe that it carries."""
    if not (isinstance(proposal, GainProposal) and (gain := proposal.members[0]).carries_recipe):
        return None
    branch = branch_name(gain.device, recipe_site(gain.workload))
    declined = origin.declined(gain.device, [branch]).get(branch)
    if declined and _digest_in(origin, origin.default, gain) != proposal.recipe:
        return Disagreement("it carries a recipe, and a person closed the recipe's pull request", declined)
    tip = origin.tips.get(branch) if branch in origin.open else None
    if tip and _digest_in(origin, tip, gain) not in (None, proposal.recipe):
        reason = "it carries another recipe than the recipe's own pull request does"
        return Disagreement(reason, origin.open[branch])
    return None


def obsolete_by_recipe(origin: Origin) -> dict[str, str]:
    """By branch, why an open pull request no longer holds, given what has become of its recipe."""
    reasons = {}
    for branch, proposal in origin.open_gains().items():
        if origin.has_recipe_of(proposal):
            reasons[branch] = "the default branch has this recipe already"
        elif found := disagreement(origin, proposal):
            reasons[branch] = found.reason
    return reasons


def _digest_in(origin: Origin, commit: str, gain: JobGain) -> str | None:
    text = read_recipe_text(origin.repository, origin.root, commit, gain.device, gain.workload)
    with suppress(ValueError):
        return parse_recipe(text or "").digest
    return None
