"""Bundles: kernels whose gains are too small to prove alone, and that were proved together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from autokernel_ci.project.records import Improvement
from autokernel_ci.runtime.errors import CannotRun


def group_by_branch(improvements: Iterable[Improvement]) -> list[list[Improvement]]:
    """One list for each pull request: a kernel alone, or a bundle's members in the bundle's order.

    Each member repeats the bundle's whole-model figures, so count a gain once for each list.
    """
    groups: dict[tuple[str, ...], list[Improvement]] = defaultdict(list)
    for improvement in improvements:
        groups[improvement.device, *improvement.sites].append(improvement)
    return [
        sorted(members, key=lambda member: [*member.sites, member.site].index(member.site))
        for members in groups.values()
    ]


def check_bundle(members: Sequence[Improvement]) -> None:
    """Raises CannotRun unless these are exactly the kernels that were measured together, in order."""
    first, found = members[0], [member.site for member in members]
    names = ", ".join(first.sites)
    if found != first.sites or len(set(found)) < len(found):
        raise CannotRun(f"the gain was proved for {names}, but the kernels here are for {', '.join(found)}")
    claim = (first.device, first.workload, first.sites, first.model_speedup)
    if any((other.device, other.workload, other.sites, other.model_speedup) != claim for other in members):
        raise CannotRun(f"the kernels for {names} do not come from one measurement")
