"""Reads from a launcher's text what it will ask `load_native` to build. Nothing of it is run."""

import ast
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from autokernel_ci.runtime.kernel_file import Scalar, constants

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"bool": bool, "int": int, "max": max, "min": min}


def native_defines(tree: ast.Module, values: Mapping[str, Scalar]) -> list[dict[str, Scalar]]:
    """The macros of each call, with `values` in place of the constants. ValueError if they are not fixed."""
    known, nodes = _Constants(tree, values), list(ast.walk(tree))
    aliases = {node.asname for node in nodes if isinstance(node, ast.alias) and node.name == "load_native"}
    names = {"load_native", *filter(None, aliases)}
    uses = [node for node in nodes if getattr(node, "attr", getattr(node, "id", None)) in names]
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.func in uses]
    if not calls or len(calls) != len(uses):
        raise ValueError("it must call load_native directly, as in load_native(__file__, THREADS=THREADS)")
    found: list[dict[str, Scalar]] = []
    for call in calls:
        if list(map(ast.unparse, call.args)) != ["__file__"]:
            raise ValueError(f"line {call.lineno}: load_native must be given __file__")
        defines = {}
        for keyword in call.keywords:
            try:
                if keyword.arg is None:
                    raise ValueError
                defines[keyword.arg] = known.evaluate(keyword.value)
            except (ValueError, TypeError, ArithmeticError, RecursionError):
                raise ValueError(
                    f"line {call.lineno}: {ast.unparse(keyword)} is known only when the kernel runs; "
                    "give load_native literals, top-level constants or arithmetic on them"
                ) from None
        found.append(defines)
    return found


class _Constants:
    def __init__(self, tree: ast.Module, values: Mapping[str, Scalar]) -> None:
        self._bound = Counter(
            node.id if isinstance(node, ast.Name) else node.arg
            for node in ast.walk(tree)
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        )
        self._expressions = {
            name: ast.Constant(values[name]) if name in values else node.value
            for name, node in constants(tree).items()
        }

    def evaluate(self, node: ast.expr | None) -> Scalar:
        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return value
            case ast.Name(id=name) if self._bound[name] == 1:
                return self.evaluate(self._expressions.get(name))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._number(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._number(left), self._number(right))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(self._number, args))
        raise ValueError

    def _number(self, node: ast.expr) -> float:
        value = self.evaluate(node)
        if isinstance(value, str):
            raise TypeError
        return value
