"""Finds the nodes of a graph that need not compute its padding, and what their other readers read."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from autokernel_ci.runtime.graph import (
    closure,
    is_pure,
    is_tensor,
    may_alias,
    name_of,
    op_of,
    same_size,
    value_of,
)
from autokernel_ci.runtime.padding.places import Place, Places, Tokenwise, argument
from autokernel_ci.runtime.pattern import ATTENTION

_IN_HEADS = Place(-4, -2)
_RANDOM = re.compile("rand|dropout|bernoulli|multinomial|normal$|poisson|gumbel|rrelu|empty")


class Picks(NamedTuple):
    """A reader that takes one position of each row, as pooling by the first or last token does."""

    source: fx.Node
    place: Place


class Ignores(NamedTuple):
    """A reader that ignores the positions at which another of its inputs is all `value`."""

    other: fx.Node
    value: Any
    place: Place  # in that input


@dataclass
class Survey:
    paddings: list[fx.Node]  # the call's masks, (batch, length), which are all 0 at padding
    packed: dict[fx.Node, Tokenwise]  # in the graph's order
    readers: dict[fx.Node, Picks | Ignores]  # which get them with zeros for the tokens that were skipped


def mask_of(attention: fx.Node) -> Any:
    return argument(attention, 3, "attn_mask")


def survey(graph: fx.Graph, unread_outputs: bool) -> Survey | None:
    """None if no attention could run on packed tokens. `unread_outputs` is the user's declaration."""
    paddings = next(filter(None, map(_padding_masks, graph.nodes)), None)
    if paddings is None:
        return None
    flow, outputs = _Flow(paddings), [*filter(is_tensor, graph.output_node().all_input_nodes)]
    for node in graph.nodes:
        if flow.places.found and not is_pure(node) and any(map(_holds_tensors, node.all_input_nodes)):
            return None  # it may write to what a packed tensor was copied from
        flow.add(node)
    found = Survey(paddings, {}, {})
    for node, rule in reversed(flow.places.found.items()):
        users = [user for user in node.users if user not in found.packed and user.target != "size"]
        if unread_outputs and flow.is_of_the_tokens(node) and not _shares_memory(node, outputs, found):
            users = [user for user in users if user.op != "output"]
        readers = {user: reader for user in users if (reader := flow.reader(user, node))}
        if len(readers) == len(users) and (is_tensor(node) or found.packed.keys() >= node.users.keys()):
            found.packed[node] = rule
            found.readers |= readers
    found.packed = {
        node: rule
        for node, rule in reversed(found.packed.items())
        if all(is_tensor(each) or each in found.packed for each in rule.operands)  # not a padded split
    }
    return found if any(op_of(node) == ATTENTION for node in found.packed) else None


def _holds_tensors(node: fx.Node) -> bool:
    return isinstance(value_of(node), (torch.Tensor, list, tuple)) and type(value_of(node)) is not torch.Size


def _shares_memory(node: fx.Node, outputs: Sequence[fx.Node], found: Survey) -> bool:
    """With another output, which a write to one of them would then no longer reach."""
    apart = (each for each in outputs if each in found.packed or each not in node.users)
    return node in outputs and any(each is not node and may_alias(each, node) for each in apart)


def _padding_masks(node: fx.Node) -> list[fx.Node]:
    """The graph's inputs of shape (batch, length) from which this attention's mask is made."""
    if op_of(node) != ATTENTION or not is_tensor(mask_of(node)) or value_of(node).dim() != 4:
        return []
    batch, _, length, _ = value_of(node).shape
    if same_size(length, 1) or same_size(batch * length, 0):
        return []

    def fits(mask: torch.Tensor) -> bool:
        """By guards, since the model may never have compared the mask's sizes with those of its tokens."""
        is_matrix = mask.dim() == 2 and mask.device == value_of(node).device
        return (
            is_matrix and guard_or_false(mask.shape[0] == batch) and guard_or_false(mask.shape[1] == length)
        )

    sources = closure([mask_of(node)], lambda each: each.all_input_nodes)
    given = filter(is_tensor, node.graph.find_nodes(op="placeholder"))
    return [each for each in given if each in sources and fits(value_of(each))]


class _Flow:
    """What is known of each node from those before it."""

    def __init__(self, paddings: Sequence[fx.Node]) -> None:
        batch, self._length = value_of(paddings[0]).shape
        self.places = Places(batch, self._length)
        self._masking = set(paddings)  # with the nodes that are made from them
        self._late: set[fx.Node] = set()  # those that cannot be worked out before the tokens are chosen
        # Where each chain of tokenwise ops began, and the beginnings of those that self-attention has read.
        self._roots: dict[fx.Node, set[fx.Node]] = {}
        self._attended: set[fx.Node] = set()

    def add(self, node: fx.Node) -> None:
        inputs = set(node.all_input_nodes)
        if op_of(node) == ATTENTION:
            self._add_attention(node)
        else:
            self.places.follow(node)
        if (rule := self.places.found.get(node)) and node not in self._roots:
            starts = [x for x in rule.operands if x in self._late or not inputs & self._roots.keys()]
            self._roots[node] = set().union(*(self._roots.get(x, {x}) for x in starts))
        if inputs & self._masking:
            self._masking.add(node)
        if rule or inputs & self._late or (self.places.found and _RANDOM.search(name_of(node))):
            self._late.add(node)

    def _add_attention(self, node: fx.Node) -> None:
        """Only self-attention. A decoder's tokens are not the encoder's, even if there are as many."""
        inputs, mask = cast(list[fx.Node], list(node.args[:3])), mask_of(node)
        is_plain = not argument(node, 4, "dropout_p") and not argument(node, 5, "is_causal")
        if not (is_plain and self._is_mask(mask) and [*map(self.places.of, inputs)] == [_IN_HEADS] * 3):
            return
        roots = [self._roots[each] for each in inputs]
        has_heads = all(value_of(each).dim() == 4 for each in inputs) and _has_own_heads(node)
        has_keys = value_of(mask).dim() > 1 and same_size(value_of(mask).shape[-1], self._length)
        if has_heads and has_keys and roots[0] & roots[1]:
            self.places.add(node, Tokenwise(_IN_HEADS, dict.fromkeys(inputs, _IN_HEADS)))
            self._roots[node] = {node}
            self._attended.update({node}, *roots)

    def _is_early(self, node: Any) -> bool:
        return is_tensor(node) and node not in self._late

    def _is_mask(self, node: Any) -> bool:
        return self._is_early(node) and node in self._masking

    def is_of_the_tokens(self, node: fx.Node) -> bool:
        """Whether its positions are those that the padding mask speaks of, and not just as many."""
        return self._roots[node] <= self._attended

    def reader(self, user: fx.Node, node: fx.Node) -> Picks | Ignores | None:
        """How `user`, which runs on padded tensors, leaves some of the tokens of `node` unread."""
        name, place = name_of(user), self.places.found[node].place
        others = [each for each in user.all_input_nodes if each is not node]
        if not (is_tensor(user) and is_tensor(node) and user.args) or self._late.intersection(others):
            return None
        other: Any = user.args[1] if user.args[1:] else None
        if name == "mul" and op_of(user) and len(others) == 1 and self._is_mask(others[0]):
            return Ignores(others[0], 0, place) if _is_like(user, node) else None
        if user.args[0] is not node:
            return None
        if name == "masked_fill" and op_of(user) and self._is_mask(other) and _is_like(user, node):
            return Ignores(other, True, place)
        if op_of(user) == "F.cross_entropy" and place == (-2, -2) and value_of(node).dim() == 2:
            is_classes = is_tensor(other) and not value_of(other).is_floating_point()
            return (
                Ignores(other, argument(user, 4, "ignore_index", -100), Place(-1, -1)) if is_classes else None
            )
        is_pick = user.target in (operator.getitem, torch.gather, "gather", torch.select, "select")
        if is_pick and same_size(value_of(user).numel() * self._length, value_of(node).numel()):
            return Picks(node, place)
        return None


def _has_own_heads(attention: fx.Node) -> bool:
    """Whether only K and V are shared between heads, and both alike."""
    q, k, v, result = (value_of(each).shape[1] for each in (*attention.args[:3], attention))
    return same_size(q, result) and same_size(k, v)


def _is_like(first: fx.Node, second: fx.Node) -> bool:
    shapes = value_of(first).shape, value_of(second).shape
    return len(shapes[0]) == len(shapes[1]) and all(map(same_size, *shapes))
