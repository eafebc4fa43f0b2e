"""Counts the calls that each kernel and recipe takes at each size, and finds those that HEAD's have lost."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from autokernel_ci.gate.applied import under
from autokernel_ci.measure.sizes import Sizes
from autokernel_ci.project.warm_up import warm_up
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.declines import Declines, Reason
from autokernel_ci.runtime.explain import why_idle

NOT_REACHED = "no call has reached it"
NOT_REPLAYED = "its calls are compiled, but no longer replayed as a CUDA graph"


class Calls(BaseModel):
    """One kernel's or recipe's calls at one size."""

    taken: int
    declined: dict[str, int]  # by the reason, as `explain` words it
    idle: str  # the reason if it was offered none
    replayed: int | None = None  # of a recipe that has CUDA graphs

    def reason(self, before: "Calls | None") -> str:
        """That of most of the declined calls, apart from those that were declined `before` too."""
        new = Counter(self.declined) - Counter(before.declined if before else {})
        return new.most_common(1)[0][0] if new else self.idle


@dataclass
class _Tally:
    """One kernel's or recipe's calls in one step, by size."""

    taken: Counter[str] = field(default_factory=Counter)
    replayed: Counter[str] = field(default_factory=Counter)
    declines: dict[str, Declines] = field(default_factory=lambda: defaultdict(Declines))

    def calls(self, size: str, idle: str) -> dict[str, Any]:
        declined: Counter[str] = Counter()
        for each in self.declines[size].commonest_first():
            example = f" (the first call: {each.example})" if each.example else ""
            declined[f"{each.refusal}{example}"] += each.calls
        return {"taken": self.taken[size], "declined": dict(declined), "idle": idle}


def count_calls(
    workload: LoadedWorkload,
    step: Callable[[], Any],
    sizes: Sizes,
    kernels: Sequence[Any],
    recipes: Sequence[Any] = (),
) -> dict[str, dict[str, Any]]:
    """`Calls` by site and size. No step may have run yet, since torch.compile offers a call only once.

    Recipes are warmed up and then counted again, since one may give up only after some steps.
    """
    first = steady = _tally(workload, step, sizes, [*kernels, *recipes])
    if recipes:
        warm_up(workload, step)
        steady = _tally(workload, step, sizes, recipes)
    found = {recipe.site: _of_recipe(recipe, sizes, steady[recipe]) for recipe in recipes}
    for kernel in kernels:
        recipe = next((each for each in recipes if each.digest == under(kernel)), None)
        replayed = first[recipe].replayed if recipe else Counter[str]()
        calls = found[kernel.binding.site] = _by_size(kernel, sizes, first[kernel], replayed, workload.trains)
        if recipe:
            outside = [size for size in sizes.counts if not steady[recipe].taken[size]]
        else:  # a recipe's graphs are not searched for an older region, which so declines no call
            is_hidden = recipes and kernel.binding.target.pattern and not kernel.is_enlisted
            outside = [*sizes.counts] if is_hidden else []
        calls |= {size: first[kernel].calls(size, Reason.RECIPE.cause) | {"taken": 0} for size in outside}
    return found


def _tally(
    workload: LoadedWorkload, step: Callable[[], Any], sizes: Sizes, counters: Sequence[Any]
) -> dict[Any, _Tally]:
    tallies = {each: _Tally() for each in counters}
    workload.reset()
    for size, inputs in sizes.in_turn():
        for each, tally in tallies.items():
            each.declines = tally.declines[size]
            tally.taken[size] -= each.hits
            tally.replayed[size] -= _replays(each)
        with sizes.only(inputs):
            step()
        for each, tally in tallies.items():
            tally.taken[size] += each.hits
            tally.replayed[size] += _replays(each)
    return tallies


def _replays(counter: Any) -> int:
    return graphs.replayed if (graphs := getattr(counter, "graphs", None)) else 0


def _of_recipe(recipe: Any, sizes: Sizes, tally: _Tally) -> dict[str, Any]:
    return {
        size: tally.calls(size, NOT_REACHED) | {"replayed": tally.replayed[size] if recipe.graphs else None}
        for size in sizes.counts
    }


def _by_size(
    kernel: Any, sizes: Sizes, tally: _Tally, replayed: Mapping[str, int], trains: bool
) -> dict[str, Any]:
    # A region with no gradient is called through an operator of its own, which counts each call but a replay.
    counts_traces = kernel.traced_hits and (trains or kernel.binding.target.pattern is None)
    has_declined = any(each.calls for each in tally.declines.values())
    found = {}
    for size in sizes.counts:
        calls = tally.calls(size, why_idle(kernel)[0])
        if calls["taken"] or calls["declined"] or not (counts_traces or replayed[size]):
            found[size] = calls
        elif not has_declined:  # else the graph that it reuses may or may not hold the kernel
            found[size] = calls | {"taken": max(tally.taken.values())}
    return found


def lost_sizes(before: Mapping[str, Calls], now: Mapping[str, Calls]) -> dict[str, str]:
    """With their reasons. Fewer calls alone are no loss, since the model may simply make fewer."""
    lost = {}
    for size, head in now.items():
        if (base := before.get(size)) is None:
            continue
        declines_more = sum(head.declined.values()) > sum(base.declined.values())
        if head.taken < base.taken and (not head.taken or declines_more):
            lost[size] = head.reason(base)
        elif base.replayed and head.replayed == 0:
            lost[size] = NOT_REPLAYED
    return lost


def main_reason(before: Mapping[str, Calls], now: Mapping[str, Calls]) -> str:
    """Of one that takes no call. A size that reuses a compiled graph has no declined call to tell it."""
    lost = lost_sizes(before, now)
    size = max(now, key=lambda size: (size in lost and bool(now[size].declined), bool(now[size].declined)))
    return now[size].reason(before.get(size))


def takes_same_sizes(before: Mapping[str, Calls], now: Mapping[str, Calls]) -> bool:
    return all(bool(before[size].taken) == bool(now[size].taken) for size in before.keys() & now.keys())
