"""Finds a pattern's ops in a graph, and puts one call in their place."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

from torch import SymFloat, SymInt, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from autokernel_ci.runtime.graph import (
    IS_KERNEL,
    arguments,
    between,
    first_result,
    is_pure,
    is_tensor,
    is_view,
    may_alias,
    op_of,
    same_size,
    value_of,
)
from autokernel_ci.runtime.masks import mask_kinds
from autokernel_ci.runtime.pattern import Mask, Pattern, Ref, Size, Step

_Bound = dict[int, fx.Node]


@dataclass(frozen=True)
class Match:
    inputs: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    outputs: Sequence[fx.Node]

    @property
    def needs_gradients(self) -> bool:
        return any(value_of(node).requires_grad for node in self.outputs)

    @property
    def place(self) -> fx.Node:
        """The node before which one call can do it all."""
        return max(min(self.nodes), max(self.inputs).next)

    def is_separable(self, ignored: Collection[fx.Node] = ()) -> bool:
        """Nothing else reads what is inside, nothing is read too early, and nothing is written meanwhile.

        The graph returns the `ignored` nodes, but nobody will read them there.
        """
        inside = set(self.nodes)
        distinct = len(inside) == len(self.nodes) and inside.isdisjoint(self.inputs)
        # A kernel's results are new tensors, so a later write to one would not show in another.
        pairs = itertools.product(self.outputs, (*self.inputs, *self.outputs))
        are_apart = not any(output is not other and may_alias(output, other) for output, other in pairs)
        return distinct and are_apart and self.is_in_order(ignored)

    def is_in_order(self, ignored: Collection[fx.Node] = ()) -> bool:
        inside, place = set(self.nodes), self.place
        for node in inside:
            readers = [
                u for u in node.users if u not in inside and not (u.op == "output" and node in ignored)
            ]
            if readers and (node not in self.outputs or min(readers) < place):
                return False
        return all(map(is_pure, between(min(inside), max(inside))))

    def replace(self, target: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """`target(*args)` gives a list of the outputs. Nodes that nothing reads any more go."""
        graph = self.nodes[0].graph
        with graph.inserting_before(self.place):
            call = graph.call_function(target, args)
            call.meta |= {"example_value": list(map(value_of, self.outputs)), IS_KERNEL: True}
            for index, node in enumerate(self.outputs):
                node.replace_all_uses_with(graph.call_function(getitem, (call, index)), propagate_meta=True)
        for node in sorted(self.nodes, reverse=True):
            if not node.users:
                graph.erase_node(node)


def matches(graph: fx.Graph, pattern: Pattern) -> Iterator[Match]:
    """The caller may replace each before it takes the next."""
    root, *others = pattern.outputs[-1:] if pattern.is_one_expression else pattern.outputs
    for node in list(graph.nodes):
        bound: _Bound = {}
        if not node._erased and _unify(pattern, Ref(root), node, bound, node):
            found = (_match(pattern, whole) for whole in _completions(pattern, others, bound))
            if match := next((match for match in found if match and match.is_separable()), None):
                yield match


def _completions(pattern: Pattern, outputs: Sequence[int], bound: _Bound) -> Iterator[_Bound]:
    """Further outputs are looked for among the later readers of what is bound."""
    if not outputs:
        yield bound
        return
    latest = max(node for index, node in bound.items() if index in pattern.outputs)
    for node in sorted({user for known in bound.values() for user in known.users if user > latest}):
        if _unify(pattern, Ref(outputs[0]), node, trial := dict(bound), node):
            yield from _completions(pattern, outputs[1:], trial)


def _match(pattern: Pattern, bound: _Bound) -> Match | None:
    nodes = [bound[index] for index in range(pattern.inputs + len(pattern.steps)) if index in bound]
    if len(nodes) != pattern.inputs + len(pattern.steps):
        return None
    return Match(nodes[: pattern.inputs], nodes[pattern.inputs :], [nodes[i] for i in pattern.outputs])


def _unify(pattern: Pattern, wanted: Any, given: Any, bound: _Bound, reader: fx.Node) -> bool:
    """Whether `given`, an argument of `reader`, is what the pattern has there."""
    match wanted:
        case Ref(index) if index in bound:
            return bound[index] is given
        case Ref(index):
            bound[index] = given
            return is_tensor(given) if index < pattern.inputs else _is_step(pattern, index, given, bound)
        case Size(dim, of):
            shape = getattr(value_of(reader.args[0] if of is None else bound.get(of)), "shape", ())
            return -len(shape) <= dim < len(shape) and same_size(value_of(given), shape[dim])
        case Mask():
            return wanted in mask_kinds(reader, given)
        case tuple():
            return (
                isinstance(given, (tuple, list))
                and (isinstance(given, tuple) or reader.target is not getitem)  # there, a list picks rows
                and len(given) == len(wanted)
                and all(_unify(pattern, a, b, bound, reader) for a, b in zip(wanted, given, strict=True))
            )
    number = value_of(given)
    if isinstance(number, (SymInt, SymFloat)) and not free_unbacked_symbols(number):
        # Dynamo made it symbolic. Where it has the pattern's value, the graph is guarded to keep that.
        given = guard_scalar(number) if number.node.hint == wanted else None
        return given is not None and type(given) is type(wanted)
    return type(given) is type(wanted) and given == wanted


def _is_step(pattern: Pattern, index: int, node: fx.Node, bound: _Bound) -> bool:
    step = pattern.steps[index - pattern.inputs]
    return (
        op_of(node) == step.op
        and first_result(node).dtype == step.dtype
        and node.kwargs.keys() == step.kwargs.keys()
        and _unify(pattern, step.args, _arguments_as_in(step, node), bound, node)
        and all(_unify(pattern, value, node.kwargs[key], bound, node) for key, value in step.kwargs.items())
    )


def _arguments_as_in(step: Step, node: fx.Node) -> tuple[Any, ...]:
    """A reshape is known by the shape that it gives, whether the code spells a size out or says -1."""
    wanted, shape = step.args[1:], first_result(node).shape
    if not is_view(node) or len(wanted) != len(shape) or not all(type(n) in (int, Size) for n in wanted):
        return arguments(node)
    return node.args[0], *(-1 if size == -1 else given for size, given in zip(wanted, shape, strict=True))
