"""Carries a trace over to other sizes.

A stored trace spells a number that depends on the sizes as an expression in braces, such as `{x0_0*x0_1}`,
where `x0_1` is dimension 1 of the call's first tensor. Tracing with symbolic sizes finds those expressions,
and the conditions under which the code takes the same branches.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from autokernel_ci.runtime.guard import Axes
from autokernel_ci.runtime.invocation import Invocation, allocate_like
from autokernel_ci.runtime.reads import Reads
from autokernel_ci.runtime.trace import Lines, record

Sizes = Mapping[str, Any]
_EXPRESSION = re.compile(r"\{([^{}]*)\}")
_FUNCTIONS = {"min": torch.sym_min, "max": torch.sym_max, "float": torch.sym_float, "abs": abs}
_ARITHMETIC = (ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.BinOp, ast.UnaryOp, ast.BoolOp)
_OPERATORS = (ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop)


def sizes_of(tensors: Iterable[torch.Tensor]) -> dict[str, Any]:
    return {f"x{index}_{dim}": size for index, x in enumerate(tensors) for dim, size in enumerate(x.shape)}


def bucket_of(sizes: Sizes) -> tuple[int, ...]:
    """A bucket ends at each power of two."""
    return tuple([(size - 1).bit_length() for size in sizes.values()])


@functools.cache
def _compiled(expression: str) -> CodeType:
    tree = ast.parse(expression, mode="eval")
    if not all(isinstance(node, (*_ARITHMETIC, *_OPERATORS)) for node in ast.walk(tree)):
        raise ValueError(f"{expression!r} is not arithmetic on sizes")
    return compile(tree, "<autokernel-ci>", "eval")


def evaluate(expression: str, sizes: Sizes) -> Any:
    return eval(_compiled(expression), {"__builtins__": _FUNCTIONS}, sizes)


def is_trace(stored: Lines, lines: Lines, sizes: Sizes, spell: Callable[[Any], str] = repr) -> bool:
    """Whether `stored`, at these sizes, is `lines`."""
    try:
        return len(stored) == len(lines) and all(
            _EXPRESSION.sub(lambda found: spell(evaluate(found[1], sizes)), ours) == theirs
            for ours, theirs in zip(stored, lines, strict=True)
        )
    except (ValueError, SyntaxError, NameError, TypeError, ArithmeticError):
        return False


@dataclass(frozen=True)
class SymbolicTrace:
    lines: Lines
    conditions: tuple[str, ...]  # on the sizes
    is_same_as: Callable[[Lines], bool]  # a stored trace, at every size that meets the conditions


def trace_symbolically(call: Invocation, axes: Axes, least: int = 1) -> SymbolicTrace | None:
    """With fake tensors, whose axes have at least the size `least`. None if the code cannot run on them."""
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._sympy.printers import PythonPrinter

    environment, tensors = ShapeEnv(), call.tensors
    # It would note the source line of each guard, and imports all of torch.export for that.
    vars(environment)["_get_user_frame"] = lambda: None
    shapes: list[list[Any]] = [list(tensor.shape) for tensor in tensors]
    names: dict[str, str] = {}
    free = {f"x{index}_{dim}" for axis in axes for index, dim in axis}
    conditions = [f"{name} == {size}" for name, size in sizes_of(tensors).items() if name not in free]
    for (index, dim), *others in axes:
        name, size = f"x{index}_{dim}", max(shapes[index][dim], least)
        conditions.append(f"{name} > 1" if size > 1 else f"{name} == {size}")  # a symbol is never 0 or 1
        conditions += (f"x{other}_{its_dim} == {name}" for other, its_dim in others)
        symbolic: Any = size
        if size > 1:
            symbol = environment.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
            symbolic, names[str(symbol)] = environment.create_symintnode(symbol, hint=size), name
        for place in [(index, dim), *others]:
            shapes[place[0]][place[1]] = symbolic

    def printed(expression: Any) -> str:
        text = PythonPrinter().doprint(expression)
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    def spell(value: Any) -> str:
        if not hasattr(value, "node"):
            return repr(value)
        expression = value.node.expr
        return f"{{{printed(expression)}}}" if expression.free_symbols else repr(value.node.hint)

    try:
        with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True):
            fake = call.with_stand_ins(lambda index, x: allocate_like(x, shapes[index], x.stride()))
            lines = record(fake, Reads(), spell).lines
        conditions += (printed(guard.expr) for guard in environment.guards)
        list(map(_compiled, conditions))
    except Exception:
        return None
    return SymbolicTrace(
        lines, tuple(conditions), lambda ours: is_trace(ours, lines, sizes_of(fake.tensors), spell)
    )


def stored_trace(call: Invocation, axes: Axes) -> Lines:
    """For a binding. It has the call's own sizes where symbolic ones would give another computation."""
    with call.rehearsal() as rehearsal:
        trace = record(rehearsal, Reads())
        symbolic = trace_symbolically(rehearsal, axes, least=2) if trace.depends_on_sizes else None
    agrees = symbolic and is_trace(symbolic.lines, trace.lines, sizes_of(call.tensors))
    return symbolic.lines if symbolic and agrees else trace.lines
