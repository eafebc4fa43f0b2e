"""What each ATen operator does to symbolic tensors. Any other is decomposed into these, if torch can do that.

A rule gets the operator's fake result, for its shape and dtype, and then the operator's own arguments.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autokernel_ci.fusion.axes import Unsupported, extent
from autokernel_ci.fusion.tensors import (
    Operand,
    Symbolic,
    cast,
    concatenated,
    expanded,
    permuted,
    pointwise,
    position,
    product,
    reshaped,
    sliced,
    statistics,
    type_of,
)

Result = torch.Tensor
RULES: dict[str, Callable[..., Any]] = {}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NO_END = 1 << 62  # a slice with no end gets one of at least this
_LOGIC = {"and": "and", "or": "or", "not": "not", "xor": "ne"}
add, sub, mul, div, where = (functools.partial(pointwise, op) for op in ("add", "sub", "mul", "div", "where"))


def rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _as_result(result: Result, *operands: Operand) -> list[Symbolic]:
    """In the type that the operator computes in. Integers narrower than 64 bits would have to wrap around."""
    if not result.dtype.is_floating_point and result.dtype != torch.int64:
        raise Unsupported(f"it does arithmetic in {result.dtype}")
    return [cast(x, type_of(result.dtype)) for x in operands]


def _arithmetic(op: str, result: Result, *operands: Operand, rounding_mode: str | None = None) -> Symbolic:
    if rounding_mode:
        raise Unsupported("it rounds a quotient")
    return pointwise(op, *_as_result(result, *operands))


def _logic(op: str, result: Result, *operands: Operand) -> Symbolic:
    if result.dtype != torch.bool:
        raise Unsupported("it works on the bits of integers")
    return pointwise(op, *(cast(x, bool) for x in operands))


def _comparison(op: str, result: Result, *operands: Operand) -> Symbolic:
    return pointwise(op, *operands)


for _op in "mul div neg abs exp expm1 log log1p sqrt rsqrt sigmoid tanh erf sin cos maximum minimum".split():  # noqa: SIM905
    RULES[_op] = functools.partial(_arithmetic, _op)
for _op in COMPARISONS:
    RULES[_op] = functools.partial(_comparison, _op)
for _name, _op in _LOGIC.items():
    RULES[f"bitwise_{_name}"] = RULES[f"logical_{_name}"] = functools.partial(_logic, _op)


@rule("add")
def _add(result: Result, x: Operand, y: Operand, alpha: float = 1) -> Symbolic:
    x, y = _as_result(result, x, y)
    return add(x, mul(y, alpha))


@rule("sub")
def _sub(result: Result, x: Operand, y: Operand, alpha: float = 1) -> Symbolic:
    x, y = _as_result(result, x, y)
    return sub(x, mul(y, alpha))


@rule("reciprocal")
def _reciprocal(result: Result, x: Symbolic) -> Symbolic:
    return div(1.0, x)


@rule("pow")
def _pow(result: Result, x: Operand, exponent: Operand) -> Symbolic:
    if isinstance(exponent, Symbolic) or abs(exponent) not in (0.5, 1, 2, 3, 4):
        raise Unsupported("it raises to an unusual power")
    (x,) = _as_result(result, x)
    if abs(exponent) == 0.5:
        return pointwise("sqrt" if exponent > 0 else "rsqrt", x)
    power = functools.reduce(mul, [x] * int(abs(exponent)))
    return power if exponent > 0 else div(1.0, power)


@rule("where")
def _where(result: Result, condition: Symbolic, x: Operand, y: Operand) -> Symbolic:
    return where(condition, *(cast(each, type_of(result.dtype)) for each in (x, y)))


@rule("masked_fill")
def _masked_fill(result: Result, x: Symbolic, condition: Symbolic, filling: Operand) -> Symbolic:
    return _where(result, condition, filling, x)


@rule("clamp clamp_min")
def _clamp(
    result: Result, x: Symbolic, least: Operand | None = None, most: Operand | None = None
) -> Symbolic:
    (x,) = _as_result(result, x)
    x = x if least is None else pointwise("maximum", x, least)
    return x if most is None else pointwise("minimum", x, most)


@rule("clamp_max")
def _clamp_max(result: Result, x: Symbolic, most: Operand) -> Symbolic:
    return _clamp(result, x, None, most)


@rule("relu")
def _relu(result: Result, x: Symbolic) -> Symbolic:
    return _clamp(result, x, 0)


@rule("silu")
def _silu(result: Result, x: Symbolic) -> Symbolic:
    return mul(x, pointwise("sigmoid", x))


@rule("gelu")
def _gelu(result: Result, x: Symbolic, approximate: str = "none") -> Symbolic:
    if approximate == "none":
        return mul(x, pointwise("normal_cdf", x))
    rate = 2 * math.sqrt(2 / math.pi)
    return mul(x, pointwise("sigmoid", mul(x, add(mul(mul(x, x), 0.044715 * rate), rate))))


@rule("clone alias detach lift_fresh")
def _same(result: Result, x: Symbolic, **layout: Any) -> Symbolic:
    return x


@rule("_to_copy convert_element_type")
def _convert(result: Result, x: Symbolic, *dtype: torch.dtype, **options: Any) -> Symbolic:
    wanted = type_of(result.dtype)
    return _as_result(result, x)[0] if wanted is int else cast(x, wanted)


def _filled(result: Result, number: Operand) -> Symbolic:
    return expanded(cast(number, type_of(result.dtype)), result.shape)


RULES["scalar_tensor"] = lambda result, number, **options: _filled(result, number)
RULES["full"] = RULES["full_like"] = lambda result, like, number, **options: _filled(result, number)
RULES["ones"] = RULES["ones_like"] = lambda result, like, **options: _filled(result, 1)
RULES["zeros"] = RULES["zeros_like"] = lambda result, like, **options: _filled(result, 0)


@rule("tril")
def _tril(result: Result, x: Symbolic, diagonal: int = 0) -> Symbolic:
    row, column = (Symbolic(position(axes), x.dims) for axes in x.dims[-2:])
    is_below = pointwise("le", column, add(row, diagonal))
    is_all_true = x.value.op == "constant" and x.value.detail is True
    return is_below if is_all_true else _where(result, is_below, x, 0)


@rule("squeeze")
def _squeeze(result: Result, x: Symbolic, dims: int | Sequence[int] | None = None) -> Symbolic:
    if dims is None or len(x.dims) - result.dim() < (1 if isinstance(dims, int) else len(dims)):
        raise Unsupported("it squeezes a dimension only when its size is 1")
    return reshaped(x, result.shape)


@rule("view _unsafe_view unsqueeze")
def _view(result: Result, x: Symbolic, *sizes: Any) -> Symbolic:
    if any(isinstance(size, torch.dtype) for size in sizes):
        raise Unsupported("it reinterprets bits")
    return reshaped(x, result.shape)


@rule("expand")
def _expand(result: Result, x: Symbolic, sizes: Sequence[int], implicit: bool = False) -> Symbolic:
    return expanded(x, result.shape)


@rule("permute")
def _permute(result: Result, x: Symbolic, order: Sequence[int]) -> Symbolic:
    return permuted(x, order)


@rule("transpose t")
def _transpose(result: Result, x: Symbolic, first: int = 0, second: int = -1) -> Symbolic:
    order = list(range(len(x.dims)))
    order[first], order[second] = order[second], order[first]
    return permuted(x, order)


@rule("slice")
def _slice(
    result: Result, x: Symbolic, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Symbolic:
    if any(extent(x.dims[dim]) < abs(bound or 0) < _NO_END for bound in (start, end)):
        raise Unsupported("a slice reaches past the end, and would cut a longer input")
    return sliced(x, dim, slice(start, end).indices(extent(x.dims[dim]))[0], result.shape[dim], step)


@rule("select")
def _select(result: Result, x: Symbolic, dim: int, index: int) -> Symbolic:
    return reshaped(sliced(x, dim, index % extent(x.dims[dim]), 1), result.shape)


@rule("split split_with_sizes")
def _split(results: Sequence[Result], x: Symbolic, sizes: Any, dim: int = 0) -> list[Symbolic]:
    lengths = [result.shape[dim] for result in results]
    if isinstance(sizes, int) and sizes > sum(lengths):
        raise Unsupported("a slice reaches past the end, and would cut a longer input")
    return [sliced(x, dim, sum(lengths[:number]), length) for number, length in enumerate(lengths)]


@rule("unbind")
def _unbind(results: Sequence[Result], x: Symbolic, dim: int = 0) -> list[Symbolic]:
    return [_select(result, x, dim, index) for index, result in enumerate(results)]


@rule("cat")
def _cat(result: Result, parts: Sequence[Symbolic], dim: int = 0) -> Symbolic:
    return concatenated([cast(part, type_of(result.dtype)) for part in parts], dim)


@rule("stack")
def _stack(result: Result, parts: Sequence[Symbolic], dim: int = 0) -> Symbolic:
    shape = list(result.shape)
    shape[dim] = 1
    return _cat(result, [reshaped(part, shape) for part in parts], dim)


@rule("mm bmm")
def _mm(result: Result, left: Symbolic, right: Symbolic) -> Symbolic:
    return product(left, right, result.dtype)


@rule("addmm baddbmm")
def _addmm(
    result: Result, bias: Symbolic, left: Symbolic, right: Symbolic, beta: float = 1, alpha: float = 1
) -> Symbolic:
    scaled = mul(product(left, right, result.dtype), alpha)
    return add(scaled, mul(bias, beta)) if beta else scaled  # a bias times 0 is not read, even if it is NaN


def _over(x: Symbolic, kind: str, dims: Sequence[int] | None) -> tuple[Symbolic, Symbolic, Symbolic]:
    if x.value.type is not float:
        raise Unsupported("it reduces integers")
    return statistics(x, kind, dims or range(len(x.dims)))


@rule("sum")
def _sum(result: Result, x: Symbolic, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbolic:
    return reshaped(_over(x, "sum", dims)[0], result.shape)


@rule("mean")
def _mean(
    result: Result, x: Symbolic, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Symbolic:
    total, _, count = _over(x, "sum", dims)
    return reshaped(div(total, count), result.shape)


@rule("amax")
def _amax(result: Result, x: Symbolic, dims: Any = None, keepdim: bool = False) -> Symbolic:
    return reshaped(_over(x, "max", dims)[0], result.shape)


@rule("var")
def _var(
    result: Result, x: Symbolic, dims: Any = None, correction: float | None = None, keepdim: bool = False
) -> Symbolic:
    _, squares, count = _over(x, "moments", dims)
    return reshaped(div(squares, add(count, -(1 if correction is None else correction))), result.shape)


@rule("linalg_vector_norm")
def _vector_norm(
    result: Result, x: Symbolic, order: float = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Symbolic:
    if order not in (1, 2):
        raise Unsupported(f"it takes a norm of order {order}")
    total = _sum(result, pointwise("abs", x) if order == 1 else mul(x, x), dims)
    return total if order == 1 else pointwise("sqrt", total)


@rule("_softmax")
def _softmax(result: Result, x: Symbolic, dim: int, half_to_float: bool = False) -> Symbolic:
    peak, total, _ = _over(x, "softmax", [dim])
    return div(pointwise("exp", sub(x, peak)), total)


@rule("_safe_softmax")
def _safe_softmax(result: Result, x: Symbolic, dim: int, dtype: Any = None) -> Symbolic:
    return where(pointwise("eq", _over(x, "softmax", [dim])[1], 0.0), 0.0, _softmax(result, x, dim))


@rule("_log_softmax")
def _log_softmax(result: Result, x: Symbolic, dim: int, half_to_float: bool = False) -> Symbolic:
    peak, total, _ = _over(x, "softmax", [dim])
    return sub(sub(x, peak), pointwise("log", total))


def _standardised(x: Symbolic, dims: Sequence[int], eps: float) -> Symbolic:
    mean, squares, count = _over(x, "moments", dims)
    return mul(sub(x, mean), pointwise("rsqrt", add(div(squares, count), eps)))


def _affine(x: Symbolic, weight: Symbolic | None, bias: Symbolic | None) -> list[Symbolic]:
    """A norm's first result. The others are for its backward."""
    x = x if weight is None else mul(x, weight)
    return [x if bias is None else add(x, bias)]


@rule("native_layer_norm")
def _layer_norm(
    results: Any,
    x: Symbolic,
    shape: Sequence[int],
    weight: Symbolic | None,
    bias: Symbolic | None,
    eps: float,
) -> list[Symbolic]:
    return _affine(_standardised(x, range(-len(shape), 0), eps), weight, bias)


@rule("native_group_norm")
def _group_norm(
    results: Sequence[Result], x: Symbolic, weight: Symbolic | None, bias: Symbolic | None,
    batch: int, channels: int, positions: int, groups: int, eps: float,
) -> list[Symbolic]:  # fmt: skip
    grouped = reshaped(x, (batch, groups, channels // groups, positions))
    by_channel = (channels, *[1] * (len(x.dims) - 2))
    weight, bias = (each and reshaped(each, by_channel) for each in (weight, bias))
    return _affine(reshaped(_standardised(grouped, (2, 3), eps), results[0].shape), weight, bias)


@rule("_fused_rms_norm")
def _rms_norm(
    results: Any, x: Symbolic, shape: Sequence[int], weight: Symbolic | None, eps: float | None
) -> list[Symbolic]:
    if eps is None:
        raise Unsupported("its norm takes its eps from the dtype")
    squares, _, count = _over(mul(x, x), "sum", range(-len(shape), 0))
    return _affine(mul(x, pointwise("rsqrt", add(div(squares, count), eps))), weight, None)
