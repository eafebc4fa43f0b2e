"""Splits work that one call of the reduction template cannot do, such as a statistic of statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from autokernel_ci.fusion.axes import Unsupported
from autokernel_ci.fusion.program import Buffer, Program, Store
from autokernel_ci.fusion.reduction import Reduction
from autokernel_ci.fusion.values import Value, axes_of, find, rewritten

MAX_PASSES = 4


def in_passes(program: Program, most: int) -> tuple[Program, list[Sequence[Store]]]:
    """Each pass but the last stores one statistic, to a temporary of the program that is returned."""
    passes: list[Sequence[Store]] = []
    stores: Sequence[Store] = program.stores
    while True:
        try:
            Reduction(stores, program.buffers)
            return program, [*passes, stores]
        except Unsupported:
            if len(passes) + 1 >= most or not find("statistic", *(store.value for store in stores)):
                raise
        first, stores = _without_first_statistic(stores, program.buffers)
        program = replace(program, temporaries=(*program.temporaries, *(store.buffer for store in first)))
        passes.append(first)


def _without_first_statistic(
    stores: Sequence[Store], buffers: Mapping[str, Buffer]
) -> tuple[list[Store], list[Store]]:
    """The stores of its one or two numbers, and the others, which then load those."""
    statistics = find("statistic", *(store.value for store in stores))
    first, kept = statistics[0], dict[Value, Buffer]()
    dims = tuple((axis,) for axis in axes_of(first))
    for each in statistics:
        if (each.args, each.dims, each.detail[0]) == (first.args, first.dims, first.detail[0]):
            kept[each] = Buffer(
                f"tmp{len(buffers) + len(kept)}", dims, torch.float32, tuple(range(len(dims)))
            )
    values = rewritten((store.value for store in stores), lambda x: kept[x].load() if x in kept else x)
    rest = [replace(store, value=value) for store, value in zip(stores, values, strict=True)]
    return [Store.filling(buffer, value) for value, buffer in kept.items()], rest
