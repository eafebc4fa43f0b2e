"""Symbolic tensors: a value, with the axes of each dimension. Rules are made of these operations."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autokernel_ci.fusion.axes import Axes, Unsupported, extent, joined, leaves, new_axes, positions, unify
from autokernel_ci.fusion.values import Value, constant, substituted

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Symbolic:
    value: Value
    dims: tuple[Axes, ...] = ()


Operand = Symbolic | bool | int | float


def type_of(dtype: torch.dtype) -> type:
    if dtype not in (*FLOATS, *_INTEGERS, torch.bool):
        raise Unsupported(f"it computes in {dtype}")
    return float if dtype in FLOATS else bool if dtype == torch.bool else int


def cast(x: Operand, wanted: type) -> Symbolic:
    if not isinstance(x, Symbolic):
        return Symbolic(constant(wanted(x)))
    if x.value.type is wanted:
        return x
    if wanted is bool:
        return pointwise("ne", x, 0)
    if x.value.type is float:
        raise Unsupported("it rounds to integers")
    return Symbolic(Value(wanted.__name__, (x.value,), type=wanted), x.dims)


def pointwise(op: str, *operands: Operand) -> Symbolic:
    """The operands are promoted to one type, and broadcast."""
    types = {x.value.type if isinstance(x, Symbolic) else type(x) for x in operands[op == "where" :]}
    common = float if float in types else int if int in types or op in _COMPARISONS else bool
    tensors = [cast(x, bool if (op, n) == ("where", 0) else common) for n, x in enumerate(operands)]
    value = Value(op, tuple(x.value for x in tensors), type=bool if op in _COMPARISONS else common)
    return Symbolic(value, functools.reduce(_broadcast, (x.dims for x in tensors)))


def _broadcast(first: tuple[Axes, ...], second: tuple[Axes, ...]) -> tuple[Axes, ...]:
    rank = max(len(first), len(second))
    pairs = list(zip(*(((),) * (rank - len(dims)) + dims for dims in (first, second)), strict=True))
    for ours, theirs in pairs:
        if ours and theirs:
            unify(ours, theirs)
    return tuple(ours or theirs for ours, theirs in pairs)


def reshaped(x: Symbolic, shape: Sequence[int]) -> Symbolic:
    dims = tuple(map(new_axes, shape))
    unify(joined(x.dims), joined(dims))
    return Symbolic(x.value, dims)


def expanded(x: Symbolic, shape: Sequence[int]) -> Symbolic:
    return Symbolic(x.value, _broadcast(x.dims, tuple(map(new_axes, shape))))


def permuted(x: Symbolic, order: Sequence[int]) -> Symbolic:
    return Symbolic(x.value, tuple(x.dims[dim] for dim in order))


def sliced(x: Symbolic, dim: int, start: int, length: int, step: int = 1) -> Symbolic:
    """One of the dimension's equal blocks, or every `step`-th element of all of it."""
    dim, size = dim % len(x.dims), extent(x.dims[dim])
    if length and step == 1 and size % length == start % length == 0:
        picked, kept = new_axes(size // length), new_axes(length)
        unify(x.dims[dim], picked + kept)
    elif length * step == size and start < step:
        picked, kept = new_axes(step), new_axes(length)
        unify(x.dims[dim], kept + picked)
    else:
        raise Unsupported("it takes an uneven slice")
    value = substituted(x.value, positions(picked, start // length if step == 1 else start))
    return Symbolic(value, (*x.dims[:dim], kept, *x.dims[dim + 1 :]))


def concatenated(parts: Sequence[Symbolic], dim: int) -> Symbolic:
    if len({tuple(map(extent, part.dims)) for part in parts}) > 1:
        raise Unsupported("it joins tensors of different sizes")
    which, result = new_axes(len(parts)), parts[-1]
    for number, part in reversed(list(enumerate(parts[:-1]))):
        result = pointwise("where", pointwise("eq", Symbolic(position(which)), number), part, result)
    dim %= len(result.dims)
    return Symbolic(result.value, (*result.dims[:dim], which + result.dims[dim], *result.dims[dim + 1 :]))


def position(axes: Axes) -> Value:
    return Value("position", dims=(axes,), type=int)


def statistics(x: Symbolic, kind: str, dims: Sequence[int]) -> tuple[Symbolic, Symbolic, Symbolic]:
    """The kind's two numbers and the count, with the reduced dimensions kept at a size of one."""
    reduced = sorted({dim % len(x.dims) for dim in dims})
    axes = joined(x.dims[dim] for dim in reduced)
    if not axes:
        raise Unsupported("it reduces a single element")
    rest = tuple(() if dim in reduced else each for dim, each in enumerate(x.dims))
    first, second = (Value("statistic", (cast(x, float).value,), (kind, n), (axes,)) for n in range(2))
    return Symbolic(first, rest), Symbolic(second, rest), Symbolic(Value("count", dims=(axes,)))


def product(left: Symbolic, right: Symbolic, dtype: torch.dtype) -> Symbolic:
    """Of two matrices, or two batches of them. A number that scales a factor scales the product instead."""
    if dtype not in FLOATS:
        raise Unsupported(f"it multiplies matrices of {dtype}")
    unify(left.dims[-1], right.dims[-2])
    dims = (*_broadcast(left.dims[:-2], right.dims[:-2]), left.dims[-2], right.dims[-1])
    (first, by), (second, also_by) = _unscaled(left.value), _unscaled(right.value)
    value = Value("product", (first, second), dtype, (leaves(left.dims[-1]),))
    return pointwise("mul", Symbolic(value, dims), by * also_by)


def _unscaled(value: Value) -> tuple[Value, Any]:
    match value:
        case Value("mul", (x, Value("constant", detail=by))) | Value(
            "mul", (Value("constant", detail=by), x)
        ):
            inner, more = _unscaled(x)
            return inner, more * by
        case Value("div", (x, Value("constant", detail=by))) if by:
            inner, more = _unscaled(x)
            return inner, more / by
    return value, 1.0
