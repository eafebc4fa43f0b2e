"""Bundles: kernels whose gains are too small to prove alone, and that were proved together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from autokernel_ci.project.records import JobGain
from autokernel_ci.runtime.errors import CannotRun

Gain = TypeVar("Gain", bound=JobGain)


def group_by_branch(improvements: Iterable[Gain]) -> list[list[Gain]]:
    """One list for each pull request: a recipe, a kernel alone, or a bundle's members in the bundle's order.

    Each member repeats the bundle's whole-model figures, so count a gain once for each list.
    """
    groups: dict[tuple[str, ...], list[Gain]] = defaultdict(list)
    for improvement in improvements:
        groups[improvement.device, *improvement.sites].append(improvement)
    return [
        sorted(members, key=lambda member: [*member.sites, member.site].index(member.site))
        for members in groups.values()
    ]


def check_bundle(members: Sequence[JobGain]) -> None:
    """Raises CannotRun unless these are exactly the kernels that were measured together, in order."""
    first, found = members[0], [member.site for member in members]
    names = ", ".join(first.sites)
    if found != first.sites or len(set(found)) < len(found):
        raise CannotRun(f"the gain was proved for {names}, but the kernels here are for {', '.join(found)}")
    claims = [(one.device, one.workload, one.sites, one.model_speedup, one.recipe) for one in members]
    if any(claim != claims[0] for claim in claims):
        raise CannotRun(f"the kernels for {names} do not come from one measurement")
