"""Turns a compiled step's times, by stacks of profiler ranges, into times by stacks of sites."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import fx

from autokernel_ci.profiling.attribution import INSIDE, Stack
from autokernel_ci.profiling.origins import GRAPH, KERNEL, NUMBER, Locator, Origins, loops_in
from autokernel_ci.profiling.watch import Place

MINOR = 8  # a node on this many times fewer elements, such as rotary's table, adds nothing to a kernel's time
Occurrences = Mapping[str, Sequence[Sequence[fx.Node]]]  # the nodes of each match, by the region's id


class KernelSites:
    def __init__(
        self,
        graphs: Sequence[Origins],
        locator: Locator,
        ranges: Mapping[Place, str],
        names: Mapping[Place, str],
        regions: Occurrences,
    ) -> None:
        self._graphs, self._locator = graphs, locator
        self._ids = {place: name.split(INSIDE)[-1] for place, name in names.items()}
        self._by_range = {ranges[place]: site for place, site in self._ids.items()}
        self._around = {self._ids[place]: name.split(INSIDE)[:-1] for place, name in names.items()}
        self._matches: dict[int, list[tuple[str, list[int]]]] = defaultdict(list)  # by graph, smallest first
        matches = [(region, nodes) for region, each in regions.items() for nodes in each]
        for region, nodes in sorted(matches, key=lambda match: len(match[1])):
            numbers = [node.meta["custom"][NUMBER] for node in nodes]
            self._matches[nodes[0].meta[GRAPH]].append((region, numbers))
        self._node_stacks = functools.cache(self._stacks_in)

    def shared_out(self, times: Mapping[Stack, float]) -> tuple[dict[Stack, float], dict[Stack, float]]:
        """Each kernel's time, split by its nodes' elements, and unsplit under the sites that hold it all."""
        split: dict[Stack, float] = defaultdict(float)
        whole: dict[Stack, float] = defaultdict(float)
        for ranges, us in times.items():
            loops = self._loops(ranges)
            elements = sum(count for loop in loops for _, count in loop)
            for loop in loops:
                for stack, count in loop:
                    split[stack] += us * count / elements
                most = max(count for _, count in loop)
                first, *others = (stack for stack, count in loop if count * MINOR > most)
                holders = tuple(site for site in first if all(site in other for other in others))
                whole[holders] += us * sum(count for _, count in loop) / elements
        return split, whole

    def _loops(self, ranges: Stack) -> list[list[tuple[Stack, int]]]:
        outer = tuple(self._by_range[name] for name in ranges if name in self._by_range)
        graph = next((name for name in reversed(ranges) if name.startswith(GRAPH)), None)
        kernel = next((name for name in reversed(ranges) if name.startswith(KERNEL)), None)
        if not (graph and kernel and (loops := loops_in(kernel))):
            return [[(outer, 1)]]
        stacks = self._node_stacks(graph)
        return [[(tuple(dict.fromkeys((*outer, *stacks[n]))), loop[n]) for n in loop] for loop in loops]

    def _stacks_in(self, label: str) -> list[list[str]]:
        """For each node of a graph's run. A region goes below all that holds it, and above what it holds."""
        index, caller = map(int, label.removeprefix(GRAPH).split())
        places = self._locator.stacks(self._graphs[index], self._locator.modules[caller])
        stacks = [[self._ids[place] for place in stack if place in self._ids] for stack in places]
        for region, numbers in self._matches[index]:
            first, *others = own = [stacks[number] for number in numbers]
            is_holder = [
                site in self._around and region not in self._around[site] and all(site in s for s in others)
                for site in first
            ]
            depth = [*is_holder, False].index(False)
            for stack in own:
                stack.insert(depth, region)
        return stacks
