"""Rewrites a graph so that its products, norms and attention run on the tokens that are read."""

from collections.abc import Callable
from typing import Any

from torch import fx

from autokernel_ci.runtime.graph import name_of, op_of, value_of
from autokernel_ci.runtime.normal_form import normalise, rejoin_biases
from autokernel_ci.runtime.padding import tokens
from autokernel_ci.runtime.padding.attention import attend, choose_tokens
from autokernel_ci.runtime.padding.places import RESHAPES, Place, argument
from autokernel_ci.runtime.padding.survey import Ignores, Picks, Survey, mask_of, survey
from autokernel_ci.runtime.pattern import ATTENTION


def skip_padding(module: fx.GraphModule, unread_outputs: bool) -> bool:
    """Whether it could. With `unread_outputs`, outputs may get zeros at padding."""
    normalise(module.graph)
    rejoin_biases(module.graph)
    if found := survey(module.graph, unread_outputs):
        _Rewriter(module.graph, found).run()
    module.recompile()
    return found is not None


class _Rewriter:
    def __init__(self, graph: fx.Graph, found: Survey) -> None:
        self._graph, self._found = graph, found
        self._first = next(iter(found.packed))
        self._masks = [*{mask_of(node): None for node in found.packed if op_of(node) == ATTENTION}]
        self._early: dict[fx.Node, fx.Node] = {}
        self._packed: dict[tuple[fx.Node, Place], fx.Node] = {}
        with graph.inserting_before(self._first):
            reads = [self._reads(*each) for each in found.readers.items()]
            self._tokens = self._call(choose_tokens, found.paddings, reads, [*map(self._now, self._masks)])

    def run(self) -> None:
        found = self._found
        for node, rule in found.packed.items():
            with self._graph.inserting_before(node):
                new = self._packed[node, rule.place] = self._on_tokens(node)
                if padded_users := [user for user in node.users if user not in found.packed]:
                    order = tuple(value_of(node).dim_order())
                    padded = self._call(tokens.unpack, new, tuple(rule.place), order, self._tokens)
                    for user in padded_users:
                        user.replace_input_with(node, padded)
        for node in reversed(found.packed):
            self._graph.erase_node(node)

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self._graph.call_function(function, args)

    def _now(self, node: fx.Node) -> fx.Node:
        """The node, or a copy of it and its sources if they come after the choice of tokens."""
        if node > self._first and node not in self._early:
            self._early[node] = self._graph.node_copy(node, self._now)
        return self._early.get(node, node)

    def _reads(self, user: fx.Node, reader: Picks | Ignores) -> fx.Node:
        padding = self._found.paddings[0]
        if isinstance(reader, Ignores):
            value = fx.node.map_arg(reader.value, self._now)
            return self._call(tokens.differing, self._now(reader.other), value, tuple(reader.place), padding)
        source, place = reader
        numbers = self._call(tokens.numbered, padding, tuple(place), _packed_shape(source, place))
        picked = self._copy(user, lambda each: numbers if each is source else self._now(each))
        return self._call(tokens.marked, picked, padding)

    def _copy(self, node: fx.Node, input_for: Callable[[fx.Node], fx.Node]) -> fx.Node:
        copy = self._graph.node_copy(node, input_for)
        copy.meta.pop("example_value")
        return copy

    def _on_tokens(self, node: fx.Node) -> fx.Node:
        place, operands = self._found.packed[node]
        inputs = {each: self._pack(each, at) for each, at in operands.items()}
        if op_of(node) == ATTENTION:
            mask, scale = mask_of(node), argument(node, 6, "scale")
            rest = mask, self._masks.index(mask), scale, value_of(node).dtype, self._tokens
            return self._call(attend, fx.node.map_arg(node.args[:3], inputs.__getitem__), *rest)
        if name_of(node) in (*RESHAPES, "expand"):
            method = "expand" if name_of(node) == "expand" else "reshape"
            return self._call(
                tokens.resize, *inputs.values(), method, _packed_shape(node, place), self._tokens
            )
        return self._copy(node, lambda each: inputs.get(each, each))

    def _pack(self, node: fx.Node, place: Place) -> fx.Node:
        if (node, place) not in self._packed:
            self._packed[node, place] = self._call(tokens.pack, node, tuple(place), self._tokens)
        return self._packed[node, place]


def _packed_shape(node: fx.Node, place: Place) -> list[int | None]:
    """None stands for the number of tokens."""
    shape, sizes = value_of(node).shape, {place.batch: 1, place.length: None}
    return [sizes[dim] if dim in sizes else int(shape[dim]) for dim in range(-len(shape), 0)]
