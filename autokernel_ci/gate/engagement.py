"""Counts the calls that each kernel takes at each size, and finds those that HEAD's kernels have lost."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from autokernel_ci.measure.sizes import Sizes
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.declines import Declines
from autokernel_ci.runtime.explain import why_idle


class Calls(BaseModel):
    """One kernel's calls at one size."""

    taken: int
    declined: dict[str, int]  # by the reason, as `explain` words it
    idle: str  # the reason if it was offered none

    def reason(self, before: "Calls | None") -> str:
        """That of most of the declined calls, apart from those that were declined `before` too."""
        new = Counter(self.declined) - Counter(before.declined if before else {})
        return new.most_common(1)[0][0] if new else self.idle


def count_calls(
    workload: LoadedWorkload, step: Callable[[], Any], sizes: Sizes, kernels: Sequence[Any]
) -> dict[str, dict[str, Any]]:
    """`Calls` by site and size. It must be the first step, since torch.compile offers a call only once."""
    taken: dict[Any, Counter[str]] = defaultdict(Counter)
    declines: dict[Any, dict[str, Declines]] = defaultdict(lambda: defaultdict(Declines))
    workload.reset()
    for size, inputs in sizes.in_turn():
        for kernel in kernels:
            kernel.declines = declines[kernel][size]
            taken[kernel][size] -= kernel.hits
        with sizes.only(inputs):
            step()
        for kernel in kernels:
            taken[kernel][size] += kernel.hits
    return {
        kernel.binding.site: _by_size(kernel, sizes, taken[kernel], declines[kernel], workload.trains)
        for kernel in kernels
    }


def _by_size(
    kernel: Any, sizes: Sizes, taken: Mapping[str, int], declines: Mapping[str, Declines], trains: bool
) -> dict[str, Any]:
    # A region with no gradient is called through an operator of its own, which counts each call.
    counts_traces = kernel.traced_hits and (trains or kernel.binding.target.pattern is None)
    has_declined = any(each.calls for each in declines.values())
    found = {}
    for size in sizes.counts:
        declined: Counter[str] = Counter()
        for each in declines[size].commonest_first():
            example = f" (the first call: {each.example})" if each.example else ""
            declined[f"{each.refusal}{example}"] += each.calls
        reuses_graph = counts_traces and not (taken[size] or declined)
        if not (reuses_graph and has_declined):  # else that graph may or may not hold the kernel
            count = max(taken.values()) if reuses_graph else taken[size]
            found[size] = {"taken": count, "declined": dict(declined), "idle": why_idle(kernel)[0]}
    return found


def lost_sizes(before: Mapping[str, Calls], now: Mapping[str, Calls]) -> dict[str, str]:
    """With their reasons. Fewer calls alone are no loss, since the model may simply make fewer."""
    return {
        size: head.reason(base)
        for size, head in now.items()
        if (base := before.get(size))
        and head.taken < base.taken
        and (not head.taken or sum(head.declined.values()) > sum(base.declined.values()))
    }


def main_reason(before: Mapping[str, Calls], now: Mapping[str, Calls]) -> str:
    """Of a kernel that takes no call. A size that reuses a compiled graph has no declined call to tell it."""
    lost = lost_sizes(before, now)
    size = max(now, key=lambda size: (size in lost and bool(now[size].declined), bool(now[size].declined)))
    return now[size].reason(before.get(size))


def takes_same_sizes(before: Mapping[str, Calls], now: Mapping[str, Calls]) -> bool:
    return all(bool(before[size].taken) == bool(now[size].taken) for size in before.keys() & now.keys())
