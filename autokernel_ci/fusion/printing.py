"""Prints values as the body of a function, in Triton or in C++."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autokernel_ci.fusion.addresses import Loops
from autokernel_ci.fusion.axes import Index, Unsupported, joined
from autokernel_ci.fusion.launcher import as_tuple
from autokernel_ci.fusion.program import Buffer, Store
from autokernel_ci.fusion.values import Value, walk

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_STRENGTH = {"+": 1, "-": 1, "*": 2, "/": 2}  # the other operators always get their parentheses
_ATOM = 3
_LONGEST_INLINE = 44
_FP32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Language:
    calls: Mapping[str, str]  # any other operator is a function of its own name, in the template
    infinity: str
    suffix: str  # of a floating-point number
    declarations: Mapping[type, str]
    end: str
    divide: str


TRITON = Language(
    {op: f"tl.{op}({{}})" for op in ("abs", "exp", "log", "sqrt", "rsqrt", "erf", "sin", "cos")}
    | {"where": "tl.where({}, {}, {})", "neg": "-({})", "not": "({} == 0)"}
    | {"float": "tl.cast({}, tl.float32)", "int": "tl.cast({}, tl.int64)"},
    'float("inf")', "", dict.fromkeys((float, int, bool), ""), "", "//",
)  # fmt: skip
CPP = Language(
    {op: f"std::{op}({{}})" for op in ("abs", "log", "log1p", "sqrt", "erf", "sin", "cos")}
    | {"where": "({} ? {} : {})", "neg": "-({})", "not": "!({})", "rsqrt": "(1 / std::sqrt({}))"}
    | {"exp": "exponential({})", "expm1": "exp_minus_1({})", "tanh": "hyperbolic_tangent({})"}
    | {"float": "float({})", "int": "int64_t({})"},
    "INFINITY", "f", {float: "float ", int: "int64_t ", bool: "bool "}, ";", "/",
)  # fmt: skip


class Function:
    """One generated function. `given` names the values that the template hands it."""

    def __init__(
        self, language: Language, loops: Loops, buffers: Mapping[str, Buffer], given: Mapping[Value, str]
    ) -> None:
        self._language, self._loops, self._buffers = language, loops, buffers
        self._texts = {value: (name, _ATOM) for value, name in given.items()}
        self._uses: Counter[Value] = Counter()
        self._lines: list[str] = []
        self.loaded: dict[str, Buffer] = {}

    def body(
        self, stores: Sequence[Store] = (), results: Sequence[Value] = (), in_a_tuple: bool = False
    ) -> list[str]:
        roots = [*(store.value for store in stores), *results]
        self._uses = Counter([*roots, *(argument for value in walk(*roots) for argument in value.args)])
        for store in stores:
            self._lines.append(self._store(store, self._text(store.value)[0]))
        if texts := [self._text(result)[0] for result in results]:
            returned = as_tuple(texts) if in_a_tuple else ", ".join(texts)
            self._lines.append(f"return {returned}{self._language.end}")
        return self._lines

    def _text(self, value: Value) -> tuple[str, int]:
        """With how strongly it binds. What is long, or is used again, gets a variable."""
        if value not in self._texts:
            text, strength = self._expression(value)
            is_short = value.op != "load" and self._uses[value] < 2 and len(text) <= _LONGEST_INLINE
            if not (is_short or value.op == "constant"):
                name, language = f"v{len(self._lines)}", self._language
                self._lines.append(f"{language.declarations[value.type]}{name} = {text}{language.end}")
                text, strength = name, _ATOM
            self._texts[value] = text, strength
        return self._texts[value]

    def _expression(self, value: Value) -> tuple[str, int]:
        match value.op:
            case "constant":
                return self._number(value.detail), _ATOM
            case "load":
                return self._load(value), _ATOM
            case "position":
                return self._language.calls["int"].format(self._loops.offset(value.dims[0])), _ATOM
            case "count":
                size = self._loops.program.size(value.dims[0])
                is_fixed = size.isdigit()
                return self._number(float(size)) if is_fixed else self._language.calls["float"].format(
                    size
                ), _ATOM
            case "product" | "statistic":
                raise Unsupported(f"it has one {value.op} more than a template has")
        if sign := _INFIX.get(value.op):
            strength = _STRENGTH.get(sign, 0)
            left, right = (
                self._operand(value.args[0], strength or _ATOM),
                self._operand(value.args[1], strength + 1 if strength else _ATOM),
            )
            return f"{left} {sign} {right}", strength
        call = self._language.calls.get(value.op, f"{value.op}({', '.join(['{}'] * len(value.args))})")
        return call.format(*(self._operand(each, _ATOM * (value.op == "not")) for each in value.args)), _ATOM

    def _operand(self, value: Value, least: int) -> str:
        text, strength = self._text(value)
        return text if strength >= least else f"({text})"

    def _number(self, number: bool | int | float) -> str:
        if isinstance(number, bool):
            return str(number) if self._language is TRITON else str(number).lower()
        if isinstance(number, int):
            return str(number) if self._language is TRITON else f"int64_t({number})"
        if math.isnan(number):
            raise Unsupported("one of its constants is NaN")
        if abs(number) > _FP32_MAX:
            return "-" * (number < 0) + self._language.infinity
        return f"{float(f'{number:.9g}') if abs(number) < 1e38 else number!r}{self._language.suffix}"

    def _load(self, value: Value) -> str:
        buffer = self.loaded[value.detail] = self._buffers[value.detail]
        offset = self._offset(buffer, value.dims)
        if self._language is CPP:
            return f"{buffer.name}[{offset}]"
        mask = self._mask([self._loops.index_of(axis) for axis in joined(value.dims)])
        loaded = f"tl.load({buffer.name} + {offset}{f', {mask}, 0' if mask else ''})"
        return loaded + {float: ".to(tl.float32)", int: ".to(tl.int64)", bool: " != 0"}[value.type]

    def _store(self, store: Store, text: str) -> str:
        offset = self._offset(store.buffer, store.dims)
        if self._language is CPP:
            return f"{store.buffer.name}[{offset}] = {text};"
        # An index with no axes is 0 in one lane alone, and the other lanes must not write.
        idle = [
            name for name, axes in self._loops.indices.items() if not (axes or name in self._loops.in_range)
        ]
        mask = self._mask([*map(self._loops.index_of, store.axes), *idle])
        return (
            f"tl.store({' + '.join([store.buffer.name, offset, *idle])}, {text}{f', {mask}' if mask else ''})"
        )

    def _offset(self, buffer: Buffer, dims: Sequence[Index]) -> str:
        if buffer.is_dense:
            return self._loops.offset(tuple(term for dim in buffer.order for term in dims[dim]))
        offsets = {dim: self._loops.offset(index) for dim, index in enumerate(dims) if index}
        terms = [
            f"{f'({text})' if '+' in text else text} * {buffer.name}_{dim}" for dim, text in offsets.items()
        ]
        return " + ".join(terms) or "0"

    def _mask(self, names: Sequence[str]) -> str:
        loops, names = self._loops, [name for name in names if name not in self._loops.in_range]
        tests = [
            f"{name} < {loops.program.size(axes)}" for name, axes in loops.indices.items() if name in names
        ]
        return tests[0] if len(tests) == 1 else " & ".join(f"({test})" for test in tests)


def names_in(lines: Sequence[str]) -> set[str]:
    return set(re.findall(r"\w+", "\n".join(lines)))
