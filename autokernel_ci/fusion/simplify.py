"""Rewrites values into forms that are cheaper, or that a template knows."""

import operator
from collections.abc import Iterable

from autokernel_ci.fusion.axes import Fixed
from autokernel_ci.fusion.values import Value, constant, find, rewritten

_FOLDED = {"add": operator.add, "mul": operator.mul, "eq": operator.eq, "le": operator.le}


def simplified(roots: Iterable[Value]) -> list[Value]:
    values = rewritten(roots, _simpler)
    means = {(v.args, v.dims) for v in find("statistic", *values) if v.detail[0] == "moments"}

    def from_the_mean(value: Value) -> Value:
        """A norm that spells its mean and its variance out then needs one pass over the row for both."""
        match value:
            case Value("div", (Value("statistic", args, ("sum", _), dims), Value("count", dims=counted))):
                if (args, dims) in means and counted == dims:
                    return Value("statistic", args, ("moments", 0), dims)
        return value

    return rewritten(values, from_the_mean)


def _simpler(value: Value) -> Value:
    match value:
        case Value("position", dims=(index,)) if all(isinstance(term, Fixed) for term in index):
            position = 0
            for term in index:
                assert isinstance(term, Fixed)
                position = position * term.size + term.at
            return constant(position)
        case Value("float", (Value("constant", detail=number),)):
            return constant(float(number))
        case Value(op, (Value("constant", detail=a), Value("constant", detail=b))) if op in _FOLDED:
            return constant(_FOLDED[op](a, b))
        case Value("where", (Value("constant", detail=condition), if_true, if_false)):
            return if_true if condition else if_false
        case Value("mul" | "div", (x, Value("constant", detail=1))) | Value(
            "add", (x, Value("constant", detail=0))
        ):
            return x
        case Value("mul" | "add", (Value("constant") as number, x)):
            return Value(value.op, (x, number), type=value.type)
        case Value("mul", (Value("mul", (x, Value("constant", detail=a))), Value("constant", detail=b))) if (
            _are_moderate(a, b)
        ):
            return Value("mul", (x, constant(a * b)), type=value.type)
        case Value("div", (x, Value("constant", detail=divisor))) if _are_moderate(divisor):
            return Value("mul", (x, constant(1 / divisor)))
        case Value("add", (Value("tanh", (x,)), Value("constant", detail=1))):  # as in GELU
            return Value("mul", (Value("sigmoid", (Value("mul", (x, constant(2.0))),)), constant(2.0)))
        case Value(
            "statistic", (Value("mul", (Value("sub", (x, mean)) as deviation, again)),), ("sum", _), dims
        ):
            if again is deviation and _is_mean(mean, x, value):
                return Value("statistic", (x,), ("moments", 1), dims)
    return value


def _are_moderate(*numbers: float) -> bool:
    """So that reordering the operations cannot overflow fp32."""
    return all(1e-6 < abs(number) < 1e6 for number in numbers)


def _is_mean(mean: Value, x: Value, statistic: Value) -> bool:
    match mean:
        case Value("div", (Value("statistic", (summed,), ("sum", _), dims), Value("count", dims=counted))):
            return summed is x and dims == counted == statistic.dims
    return False
