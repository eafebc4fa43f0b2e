"""Fits a program to the reduction template: pointwise work, one statistic, and more pointwise work.

The template loops over three indices, of which `j` is the innermost in memory. They take one of two forms:

rows      `b` picks a row, and `r` and `j` are reduced, as in LayerNorm or a GroupNorm with channels first
columns   `r` is reduced, and so is each group of `width` neighbours along `j`, as in a GroupNorm with
          channels last. With a width of 1 it is a pooling, or a norm across channels.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from autokernel_ci.fusion.axes import Axes, Axis, Unsupported, extent, joined, without
from autokernel_ci.fusion.program import Buffer, Program, Store
from autokernel_ci.fusion.triton_file import TritonFile
from autokernel_ci.fusion.values import Value, axes_of, constant, find, settled

Generated = tuple[str, dict[Value, str], list[Store], list[Value]]  # name, what it is given, stores, results


class Reduction:
    def __init__(self, stores: Sequence[Store], buffers: Mapping[str, Buffer], for_cpu: bool = False) -> None:
        """A compiler for the CPU vectorises along `j` only if no address needs a part of that index."""
        self._statistics = find("statistic", *(store.value for store in stores))
        kinds = {(each.detail[0], each.args[0], frozenset(each.consumed)) for each in self._statistics}
        if len(kinds) > 1:
            raise Unsupported("it takes more than one statistic")
        self.kind: str
        self.kind, self._x, reduced = kinds.pop() if kinds else ("none", constant(0.0), frozenset[Axis]())
        self._after = [store for store in stores if not self._statistics or find("statistic", store.value)]
        self._before = [store for store in stores if store not in self._after]
        loads = find("load", *(store.value for store in stores))
        layouts = [joined(load.dims[dim] for dim in buffers[load.detail].order) for load in loads]
        layouts += [store.in_memory for store in stores]
        order = max(layouts, key=extent)
        if not reduced <= set(order):
            raise Unsupported("none of its tensors has all of its dimensions")
        self.pools = bool(reduced) and all(reduced.isdisjoint(store.axes) for store in self._after)
        for store in stores:
            loops = without(order, reduced) if self.pools and store in self._after else order
            if set(store.axes) != set(loops) or not set(axes_of(store.value)) <= set(loops):
                raise Unsupported("its results are of different shapes")
        self._arrange(order, set(reduced) or set(order), layouts if for_cpu else None)

    def _arrange(self, order: Axes, reduced: set[Axis], layouts: Sequence[Axes] | None) -> None:
        self.width = tuple(itertools.takewhile(reduced.__contains__, order[::-1]))[::-1]
        kept = tuple(axis for axis in order if axis not in reduced)
        self.form = "rows" if len(self.width) == len(reduced) or len(self.width) > 1 else "columns"
        if self.form == "rows":
            inner = without(order, kept) if layouts is None else self.width
        else:
            outside = order[: len(order) - len(self.width)][::-1]
            inner = (*tuple(itertools.takewhile(kept.__contains__, outside))[::-1], *self.width)
        least = 1 if self.form == "rows" else len(self.width) + 1
        while len(inner) > least and not all(_is_run(inner, layout) for layout in layouts or ()):
            inner = inner[1:]
        self.indices = {"b": without(kept, inner), "r": without(order, kept, inner), "j": inner}
        if self.kind == "none":
            self.indices |= {"b": self.indices["r"], "r": ()}

    def functions(self) -> Iterator[Generated]:
        """`prologue` gives x in the first pass. `again` gives it in a second, from a result in fp32."""
        x = settled(self._x) if self.kind in ("max", "softmax") else self._x
        if self._statistics:
            yield "prologue", {}, self._before, [x]
        holders = [store.buffer for store in self._before if store.value is self._x]
        exact = (buffer.load() for buffer in holders if buffer.dtype == torch.float32)
        if self._before:
            yield "again", {}, [], [next(exact, x)]
        given = {each: ("first", "second")[each.detail[1]] for each in self._statistics}
        yield "epilogue", given | ({} if self.pools else {self._x: "x"}), self._after, []


def _is_run(axes: Axes, layout: Axes) -> bool:
    """Whether the layout has none of these axes, or has them all side by side."""
    return set(axes).isdisjoint(layout) or any(layout[n : n + len(axes)] == axes for n in range(len(layout)))


def triton_reduction(program: Program, passes: Sequence[Sequence[Store]]) -> str:
    file = TritonFile(program, "reduction")
    for number, stores in enumerate(passes, 1):
        _add_pass(file, stores, str(number) if passes[1:] else "")
    return file.text()


def _add_pass(file: TritonFile, stores: Sequence[Store], suffix: str) -> None:
    program, names = file.program, []
    work = Reduction(stores, program.buffers)
    if work.kind == "none":
        file.function(f"work{suffix}(data, j)", {"j": work.indices["j"]}, {}, stores)
        file.call("map_elements", ["t0", program.size(work.indices["j"]), f"data, work{suffix}"])
        return
    indices = {name: axes for name, axes in work.indices.items() if name != "r" or work.form == "columns"}
    for name, given, own, result in work.functions():
        more = "" if result else ", x, first, second"
        file.function(f"{name}{suffix}(data, b, r, j{more})", indices, given, own, result)
        names.append(name + suffix)
    sizes = [program.size(work.indices[name]) for name in indices]
    sizes += [program.size(work.width)] * (work.form == "columns")
    functions = f"data, {names[0]}, {names[-2]}, {names[-1]}"
    file.call(f"reduce_{work.form}", ["t0", *sizes, f'{functions}, "{work.kind}", pools={work.pools}'])
