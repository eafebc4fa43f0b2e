"""Proposes regions of a traced graph: ops that one kernel could do, and that no small module holds.

These are guesses by structure. A region's family is found by its behaviour, as any site's is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, guard_scalar

from autokernel_ci.runtime.graph import arguments, is_tensor, is_view, op_of, same_size, value_of
from autokernel_ci.runtime.masks import mask_kinds
from autokernel_ci.runtime.matching import Match
from autokernel_ci.runtime.pattern import ATTENTION, RESHAPES, Mask, Pattern, Ref, Size, Step

MAX_STEPS = 16
_PRODUCTS = ("F.linear", "torch.addmm", "torch.matmul", "torch.mm", "operator.matmul")
_FLATTENS = (".view", ".reshape", ".flatten", "torch.flatten")
_REPEATS = (  # the ways to give grouped heads to a kernel that takes none, last op first
    (".reshape", ".expand", "operator.getitem"),
    (".reshape", ".expand", ".unsqueeze"),
    (".repeat_interleave",),
    ("torch.repeat_interleave",),
)


@dataclass(frozen=True)
class Proposed:
    name: str
    pattern: Pattern
    match: Match


def propose(graph: fx.Graph) -> Iterator[Proposed]:
    for node in graph.nodes:
        for name, find in (("loss", _product_to_loss), ("attention", _attention), ("projections", _siblings)):
            if nodes := sorted(find(node)):
                try:
                    yield _lifted(name, nodes)
                except _NotData:
                    continue


def is_weight(node: Any) -> bool:
    return is_tensor(node) and node.op == "placeholder" and isinstance(value_of(node), nn.Parameter)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.op != "output"]


def _product_to_loss(node: fx.Node) -> list[fx.Node]:
    """A product whose result goes only into one number."""
    if op_of(node) not in _PRODUCTS:
        return []
    chain = [node]
    while value_of(chain[-1]).dim():
        readers = _readers(chain[-1])
        if len(readers) != 1 or op_of(readers[0]) in (None, ATTENTION, *_PRODUCTS) or len(chain) == MAX_STEPS:
            return []
        chain += readers
    # Labels come in with their own dimensions, so that the judge can vary those with the activations'.
    for reader in chain:
        for source in reader.all_input_nodes:
            flattens = op_of(source) in _FLATTENS and len(source.users) == 1
            if flattens and not value_of(source).is_floating_point() and source not in chain:
                chain.append(source)
    return chain


def _attention(node: fx.Node) -> list[fx.Node]:
    """With the repeats of its keys and values. A compiled model may call it with a mask that eager omits."""
    if op_of(node) != ATTENTION or len(node.args) < 3 or node.kwargs.get("dropout_p") or any(node.args[4:5]):
        return []
    return [node, *_repeat(node.args[1]), *_repeat(node.args[2])]


def _repeat(last: Any) -> list[fx.Node]:
    for ops in _REPEATS:
        chain: list[fx.Node] = []
        node = last
        for op in ops:
            if op_of(node) != op or len(node.users) != 1:
                break
            chain, node = [*chain, node], node.args[0]
        else:
            return chain
    return []


def _siblings(node: fx.Node) -> list[fx.Node]:
    """Two or three linear layers of one input, found from the first."""
    if op_of(node) != "F.linear" or not node.args:
        return []
    source: Any = node.args[0]
    layers = [
        user
        for user in sorted(source.users)
        if op_of(user) == "F.linear" and user.args[:1] == (source,) and any(map(is_weight, user.args[1:2]))
    ]
    return layers if len(layers) in (2, 3) and layers[0] is node else []


class _NotData(Exception):
    """An argument, such as a symbolic size, that a pattern cannot hold."""


def _lifted(name: str, nodes: Sequence[fx.Node]) -> Proposed:
    """The inputs are in order of use, with weights last: the judge gives the first its extreme values."""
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
    inputs = list(dict.fromkeys(used))
    if name == "attention":  # as Q, K, V and the mask, though K and V are repeated first
        attention: Any = nodes[-1]
        heads: list[Any] = [(_repeat(arg)[-1].args[0] if _repeat(arg) else arg) for arg in attention.args[:3]]
        inputs = list(dict.fromkeys([*heads, *inputs]))
    inputs.sort(key=lambda node: (is_weight(node), not value_of(node).is_floating_point()))
    refs = {node: Ref(index) for index, node in enumerate([*inputs, *nodes])}
    steps = tuple(_step(node, refs | {s: m for (n, s), m in masks.items() if n is node}) for node in nodes)
    outputs = [node for node in nodes if not any(user in nodes for user in node.users)]
    pattern = Pattern(len(inputs), steps, tuple(refs[node].index for node in outputs))
    return Proposed(name, pattern, Match(inputs, nodes, outputs))


def _step(node: fx.Node, known: dict[fx.Node, Ref | Mask]) -> Step:
    op, args = op_of(node), arguments(node)
    assert op is not None
    if is_view(node) and (rows := _as_rows(node)):
        args = (args[0], *rows)
    elif op in RESHAPES:
        args = (args[0], *_relative(args[1:], value_of(args[0]).shape))
    if op == "operator.getitem" and isinstance(args[1], list):
        raise _NotData
    kwargs = {key: _data(value, known) for key, value in node.kwargs.items()}
    return Step(op, _data(args, known), kwargs, value_of(node).dtype)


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
    if type(value) is float and abs(value) < float("inf"):
        return value
    raise _NotData
