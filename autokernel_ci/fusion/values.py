"""Values: what one element of a tensor is, as an expression over axes.

Floating-point values are all fp32. A cast between floating-point types is left out, so a kernel rounds only
what it stores.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autokernel_ci.fusion.axes import Axes, Axis, Fixed, Index, joined, leaves, without


@dataclass(frozen=True, eq=False)
class Value:
    """`op` is a pointwise operator of `printing`, or one of these:

    load       an element of the buffer that `detail` names, at `dims`
    constant   the number `detail`
    position   how far along `dims[0]` the loops are
    count      the extent of `dims[0]`
    product    the sum over `dims[0]` of args[0] * args[1], with both rounded to the dtype `detail`
    statistic  over `dims[0]` of args[0]; `detail` is its kind, and which of that kind's two numbers it is:
               "sum", "max", "moments" (mean, sum of squared deviations), "softmax" (max, sum of exp(x - max))
    """

    op: str
    args: "tuple[Value, ...]" = ()
    detail: Any = None
    dims: tuple[Index, ...] = ()
    type: Any = float  # or int, or bool

    @property
    def consumed(self) -> Axes:
        """The axes that it reduces."""
        return joined(self.dims) if self.op in ("product", "statistic") else ()


def constant(number: bool | int | float) -> Value:
    return Value("constant", detail=number, type=type(number))


def settled(value: Value) -> Value:
    """For a value from which its own maximum is subtracted.

    A compiler would fuse its last multiplication into that subtraction, but not into the maximum. At a mask
    of -1e9, the two then differ by more than exp can take. An added zero uses the fusion up.
    """
    return Value("add", (value, constant(0.0))) if value.op in ("mul", "div", "neg") else value


def walk(*roots: Value) -> list[Value]:
    """Each value once, after its arguments."""
    seen: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in seen:
            for argument in value.args:
                visit(argument)
            seen[value] = None

    for root in roots:
        visit(root)
    return list(seen)


def find(op: str, *roots: Value) -> list[Value]:
    return [value for value in walk(*roots) if value.op == op]


def axes_of(root: Value) -> Axes:
    """Those that it varies along, in order of appearance."""
    found: dict[Value, Axes] = {}
    for value in walk(root):
        own = joined(value.dims) if value.op in ("load", "position") else ()
        inherited = (axis for argument in value.args for axis in found[argument])
        found[value] = without(dict.fromkeys((*own, *inherited)), value.consumed)
    return found[root]


def at(index: Index, fixed: Mapping[Axis, Fixed]) -> Index:
    """In terms of the axes as they are now split, with some of them fixed."""
    parts = (leaves([term]) if isinstance(term, Axis) else (term,) for term in index)
    return tuple(fixed.get(term, term) if isinstance(term, Axis) else term for part in parts for term in part)


def substituted(root: Value, fixed: Mapping[Axis, Fixed]) -> Value:
    """A reduction keeps all of the axes that it consumes."""
    done: dict[Value, Value] = {}

    def visit(value: Value) -> Value:
        if value not in done:
            if fixed.keys().isdisjoint(value.consumed):
                dims = value.dims if value.op == "count" else tuple(at(dim, fixed) for dim in value.dims)
                done[value] = replace(value, args=tuple(map(visit, value.args)), dims=dims)
            else:
                done[value] = substituted(
                    value, {axis: fixed[axis] for axis in without(fixed, value.consumed)}
                )
        return done[value]

    return visit(root)


def rewritten(roots: Iterable[Value], rule: Callable[[Value], Value] = lambda value: value) -> list[Value]:
    """Applies `rule` from the leaves up. Equal values become one object, so they can be compared by `is`."""
    known: dict[Any, Value] = {}
    done: dict[Value, Value] = {}

    def visit(value: Value) -> Value:
        if value not in done:
            args, dims = tuple(map(visit, value.args)), tuple(at(dim, {}) for dim in value.dims)
            key = value.op, args, repr(value.detail), dims, value.type
            if key not in known:
                is_same = (args, dims) == (value.args, value.dims)
                known[key] = rebuilt = value if is_same else replace(value, args=args, dims=dims)
                done[rebuilt] = rebuilt
                if (changed := rule(rebuilt)) is not rebuilt:
                    known[key] = visit(changed)
            done[value] = known[key]
        return done[value]

    return list(map(visit, roots))
