"""Turns some nodes of a traced graph into a pattern, which holds at other batches and lengths too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, guard_scalar

from autokernel_ci.runtime.graph import (
    arguments,
    first_result,
    is_tensor,
    is_view,
    op_of,
    same_size,
    value_of,
)
from autokernel_ci.runtime.masks import mask_kinds
from autokernel_ci.runtime.matching import Match
from autokernel_ci.runtime.pattern import ATTENTION, RESHAPES, Mask, Pattern, Ref, Size, Step


@dataclass(frozen=True)
class Proposed:
    name: str
    pattern: Pattern
    match: Match
    is_grown: bool = False  # to fit a template, and not to be a family


class NotData(Exception):
    """An argument, such as a symbolic size, that a pattern cannot hold."""


def is_weight(node: Any) -> bool:
    return is_tensor(node) and node.op == "placeholder" and isinstance(value_of(node), nn.Parameter)


def lifted(
    name: str, nodes: Sequence[fx.Node], leads: Sequence[fx.Node] = (), is_grown: bool = False
) -> Proposed:
    """The inputs are the `leads`, then in order of use, with weights last.

    The judge gives the first its extreme values, and finds the sizes that vary from it.
    """
    masks: dict[tuple[fx.Node, Any], Mask] = {
        (node, source): kinds[0]
        for node in nodes
        for source in (*node.args[3:4], node.kwargs.get("attn_mask"))
        if op_of(node) == ATTENTION and (kinds := mask_kinds(node, source))
    }
    used = [
        source
        for node in nodes
        for source in node.all_input_nodes
        if source not in nodes and is_tensor(source) and (node, source) not in masks
    ]
    inputs = list(dict.fromkeys([*leads, *used]))
    inputs.sort(key=lambda node: (is_weight(node), not value_of(node).is_floating_point()))
    refs = {node: Ref(index) for index, node in enumerate([*inputs, *nodes])}
    steps = tuple(
        _step(
            node, refs | {s: m for (n, s), m in masks.items() if n is node}, inputs[0] if is_grown else None
        )
        for node in nodes
    )
    if is_grown:
        outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
    else:
        outputs = [node for node in nodes if not any(user in nodes for user in node.users)]
    pattern = Pattern(len(inputs), steps, tuple(refs[node].index for node in outputs))
    return Proposed(name, pattern, Match(inputs, nodes, outputs), is_grown)


def _step(node: fx.Node, known: dict[fx.Node, Ref | Mask], first: fx.Node | None) -> Step:
    """With the `first` input, a reshape's other sizes are left open where they can be."""
    op, args = op_of(node), arguments(node)
    assert op is not None
    if is_view(node) and (rows := _as_rows(node)):
        args = (args[0], *rows)
    elif is_view(node) and first is not None:
        args = (args[0], *_open(node, first, known))
    elif op in RESHAPES:
        args = (args[0], *_relative(args[1:], value_of(args[0]).shape))
    if op == "operator.getitem" and isinstance(args[1], list):
        raise NotData
    kwargs = {key: _data(value, known) for key, value in node.kwargs.items()}
    return Step(op, _data(args, known), kwargs, first_result(node).dtype)


def _as_rows(node: fx.Node) -> tuple[Any, ...]:
    """The sizes of a reshape that merges all leading dimensions, in a form that holds at any batch."""
    before, after = value_of(node.args[0]).shape, value_of(node).shape
    if len(after) == 1 <= len(before):
        return (-1,)
    return (-1, Size(-1)) if len(after) == 2 <= len(before) and same_size(after[1], before[-1]) else ()


def _relative(sizes: Sequence[Any], shape: Sequence[Any]) -> list[Any]:
    """Sizes that a reshape keeps, from either end, stand as such. So the pattern holds at other sizes too."""
    found = list(sizes)
    for dims in (range(min(len(sizes), len(shape))), range(-1, -1 - min(len(sizes), len(shape)), -1)):
        for dim in dims:
            if not same_size(value_of(found[dim]), shape[dim]):
                break
            found[dim] = Size(dim)
    return found


def _open(node: fx.Node, first: fx.Node, known: dict[fx.Node, Ref | Mask]) -> list[Any]:
    """Rows that were merged get the first input's sizes back. Else the batch, or one new size, is -1."""
    source, shape, leading = node.all_input_nodes[0], value_of(node).shape, value_of(first).shape[:-1]
    sizes = _relative(shape, value_of(source).shape)
    new = [dim for dim, size in enumerate(sizes) if not isinstance(size, Size)]
    is_unmerged = new == list(range(len(leading))) and all(map(same_size, shape, leading))
    if is_unmerged and _is_made_from(source, first, known):
        return [*(Size(dim, 0) for dim in new), *sizes[len(new) :]]
    if len(new) == 1 or new[:1] == [0]:
        sizes[new[0]] = -1
    elif spelt := [dim for dim, size in enumerate(arguments(node)[1:]) if dim in new and size == -1]:
        sizes[spelt[0]] = -1
    return sizes


def _is_made_from(node: fx.Node, first: fx.Node, known: dict[fx.Node, Ref | Mask]) -> bool:
    sources = {node}
    for each in reversed([each for each in known if each > first]):
        if each in sources:
            sources.update(each.all_input_nodes)
    return first in sources


def _data(value: Any, known: dict[fx.Node, Ref | Mask]) -> Any:
    if isinstance(value, fx.Node) and value in known:
        return known[value]
    number = value_of(value)
    if isinstance(number, torch.SymFloat) and not free_unbacked_symbols(number):
        value = guard_scalar(number)
    elif isinstance(number, torch.SymInt) and not free_symbols(number):
        value = int(number)
    if isinstance(value, (tuple, list)):
        return tuple(_data(item, known) for item in value)
    if isinstance(value, slice) and all(type(end) in (int, type(None)) for end in value.__reduce__()[1]):
        return value
    if value is None or value is ... or type(value) in (bool, int, str, Size, torch.dtype):
        return value
    if type(value) is float and not math.isnan(value):
        return value
    raise NotData
