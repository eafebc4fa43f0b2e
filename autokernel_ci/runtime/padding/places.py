"""Follows the batch and length dimensions through the ops that treat each token by itself.

An op that has no rule here is taken to mix tokens, so it and all that feeds it keep their padding.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from autokernel_ci.runtime.graph import first_result, is_tensor, kind_of, name_of, op_of, same_size, value_of

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
# The position of `dim` among the arguments of each op that works along it.
_ALONG = dict.fromkeys(["softmax", "log_softmax", "mean", "sum", "amax", "var", "glu", "unbind"], 1)
_ALONG |= dict.fromkeys(["normalize", "norm", "chunk", "split", "repeat_interleave"], 2)


class Place(NamedTuple):
    """Two dimensions, counted from the end as broadcasting does. They are the same if one holds both."""

    batch: int
    length: int

    @property
    def is_flat(self) -> bool:
        return self.batch == self.length

    def moved(self, new: Callable[[int], int]) -> "Place":
        return Place(new(self.batch), new(self.length))


class Tokenwise(NamedTuple):
    """How an op can run on some tokens alone."""

    place: Place  # in its result
    operands: Mapping[fx.Node, Place]  # its inputs that must then hold just those tokens


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if node.args[position:] else node.kwargs.get(name, default)


class Places:
    """Of the nodes so far that could hold the real tokens alone. Each chain of them starts at a product."""

    def __init__(self, batch: Any, length: Any) -> None:
        self._batch, self._length = batch, length
        self.found: dict[fx.Node, Tokenwise] = {}

    def of(self, node: Any) -> Place | None:
        return self.found[node].place if isinstance(node, fx.Node) and node in self.found else None

    def follow(self, node: fx.Node) -> None:
        """Adds the node, if it treats each token by itself."""
        source = node.args[0] if node.args else None
        if node.target is operator.getitem and (place := self.of(source)) and not is_tensor(source):
            self.add(node, Tokenwise(place, {cast(fx.Node, source): place}))  # one of a split's results
        elif (op_of(node) or _is_plain_method(node)) and (rule := self._rule(node)):
            self.add(node, rule)

    def add(self, node: fx.Node, rule: Tokenwise) -> None:
        result = first_result(node)
        inputs = [each for each in node.all_input_nodes if each in self.found]
        agrees = all(rule.operands.get(each) == self.of(each) for each in inputs)
        stays = all(first_result(each).device == result.device for each in rule.operands)
        if agrees and stays and self._holds_tokens(result.shape, rule.place) and not result.requires_grad:
            self.found[node] = rule

    def _holds_tokens(self, shape: Sequence[Any], place: Place) -> bool:
        """With no other size that varies."""
        sizes = {place.batch: self._batch}
        sizes[place.length] = self._length * self._batch if place.is_flat else self._length
        return -min(place) <= len(shape) and all(
            same_size(shape[dim], sizes[dim]) if dim in sizes else is_concrete_int(shape[dim])
            for dim in range(-len(shape), 0)
        )

    def _rule(self, node: fx.Node) -> Tokenwise | None:
        name, source = name_of(node), cast(fx.Node, node.args[0])
        if kind_of(node) == "product":
            return self._product(node)
        if name in ("cat", "stack"):
            return self._joined(node, adds_dim=name == "stack")
        if kind_of(node) in ("pointwise", "cast") and name != "glu":
            return self._broadcast(node)
        if (place := self.of(source)) is None:
            return None
        new = self._reshaped(node, place) if name in RESHAPES else _moved(node, place)
        return Tokenwise(new, {source: place}) if new else None

    def _product(self, node: fx.Node) -> Tokenwise | None:
        """With a matrix that is the same for all tokens."""
        at = int(name_of(node) == "addmm")
        if not node.args[at + 1 :] or not all(map(is_tensor, node.args[: at + 2])):
            return None
        rows, matrix = cast(Sequence[fx.Node], node.args[at : at + 2])
        rank = value_of(rows).dim()
        place = self.of(rows) or (Place(-2, -2) if rank == 2 else Place(-rank, 1 - rank))
        others = [each for each in node.all_input_nodes if each not in (rows, matrix) and is_tensor(each)]
        is_shared = rows is not matrix and value_of(matrix).dim() == 2
        if is_shared and rank > 1 and max(place) < -1 and all(value_of(each).dim() < 2 for each in others):
            return Tokenwise(place, {rows: place})
        return None

    def _broadcast(self, node: fx.Node) -> Tokenwise | None:
        if (place := next(filter(None, map(self.of, node.all_input_nodes)), None)) is None:
            return None
        result, operands = value_of(node).shape, {}
        for each in filter(is_tensor, node.all_input_nodes):
            shape = value_of(each).shape
            dims = [dim for dim in place if -dim <= len(shape) and not same_size(shape[dim], 1)]
            if not all(-dim <= len(result) and same_size(shape[dim], result[dim]) for dim in dims):
                return None
            if dims:
                operands[each] = place
        return Tokenwise(place, operands)

    def _joined(self, node: fx.Node, adds_dim: bool) -> Tokenwise | None:
        """An empty cache joins a tensor of shape (0,) to its first keys."""
        given, dim = node.args[0], argument(node, 1, "dim", 0)
        if not isinstance(given, (list, tuple)) or type(dim) is not int or "axis" in node.kwargs:
            return None
        parts: list[Any] = [each for each in given if value_of(each).dim() > 1 or value_of(each).numel() != 0]
        if (place := next(filter(None, map(self.of, parts)), None)) is None:
            return None
        dim, operands = _from_the_end(dim, node), dict.fromkeys(parts, place)
        if adds_dim:
            return Tokenwise(place.moved(lambda each: each - (each <= dim)), operands)
        return Tokenwise(place, operands) if dim not in place or len(parts) == 1 else None

    def _reshaped(self, node: fx.Node, place: Place) -> Place | None:
        """A dimension is known by its size and by the number of elements after it."""
        before, after = value_of(node.args[0]), value_of(node)
        if before.dtype != after.dtype:
            return None

        def tail(shape: Sequence[Any], dim: int) -> Any:
            return math.prod(shape[len(shape) + dim + 1 :])

        def find(size: Any, elements: Any) -> int | None:
            dims = (dim for dim in range(-after.dim(), 0) if same_size(after.shape[dim], size))
            return next((dim for dim in dims if same_size(tail(after.shape, dim), elements)), None)

        token = tail(before.shape, place.length)
        row = token * self._length if place.is_flat else tail(before.shape, place.batch)
        batch, length = find(self._batch, row), find(self._length, token)
        if batch and length:
            return Place(batch, length)
        flat = find(self._batch * self._length, token) if same_size(row, token * self._length) else None
        return Place(flat, flat) if flat else None


def _is_plain_method(node: fx.Node) -> bool:
    """Those that no region's pattern has."""
    return node.op == "call_method" and node.target in ("squeeze", "clone") and is_tensor(node)


def _from_the_end(dim: int, node: Any) -> int:
    return dim if dim < 0 else dim - value_of(node).dim()


def _moved(node: fx.Node, place: Place) -> Place | None:
    """Where an op of one tensor leaves its tokens."""
    name, source = name_of(node), node.args[0]
    if name in ("contiguous", "clone", "expand"):
        return place
    if name in ("layer_norm", "rms_norm"):
        shape = argument(node, 1, "normalized_shape")
        return place if isinstance(shape, (list, tuple)) and max(place) < -len(shape) else None
    if name == "getitem":
        return _indexed(node.args[1], value_of(source).dim(), place)
    given = argument(node, _ALONG[name], "dim") if name in _ALONG else node.args[1:]
    dims = [each for part in _listed(given) for each in _listed(part)]
    if not dims or any(type(dim) is not int for dim in dims):
        return None
    dims = [_from_the_end(dim, source) for dim in dims]
    if name == "transpose" and len(dims) == 2:
        return place.moved(lambda dim: sum(dims) - dim if dim in dims else dim)
    if name == "permute":
        return place.moved(lambda dim: dims.index(dim) - len(dims))
    if name not in _ALONG or set(dims) & set(place):
        return None
    is_kept = first_result(node).dim() == value_of(source).dim()
    return place if is_kept else place.moved(lambda dim: dim + sum(each > dim for each in dims))


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]


def _indexed(index: Any, rank: int, place: Place) -> Place | None:
    """By numbers and slices that take all of the tokens."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(
        part is None or type(value_of(part)) in (int, torch.SymInt, slice, type(...)) for part in parts
    ):
        return None
    parts += [...] * (... not in parts)
    at, given = parts.index(...), sum(part is not None for part in parts) - 1
    parts[at : at + 1] = [slice(None)] * (rank - given)
    dim = -rank
    kept: list[int | None] = []  # for each dimension of the result, the one that it is of the source
    for part in parts:
        if part is not None and dim in place and part not in (slice(None), slice(0, None)):
            return None
        kept += [None] if part is None else [dim] * isinstance(part, slice)
        dim += part is not None
    return place.moved(lambda each: kept.index(each) - len(kept))
