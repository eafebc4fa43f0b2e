"""Adapters: data that maps a site's call onto a family's `kernel_fn`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

from autokernel_ci.runtime.unrolled import Unrolled

# Each takes a tensor first. All but `shift` give views of ordinary inputs.
OPS: dict[str, Callable[..., torch.Tensor]] = {
    "transpose": lambda x: x.t(),
    "unsqueeze": lambda x, dim: x.unsqueeze(dim),
    "half": lambda x, which: x.chunk(2)[which],
    "rows": lambda x: x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0),
    "flatten": lambda x: x.flatten(),
    "shift": lambda x: F.pad(x[..., 1:], (0, 1), value=-100),  # token n is scored against label n + 1
}


def member(module: Any, name: str) -> Any:
    """`getattr`, without the microsecond that a module takes to find a weight or a child."""
    found = module._parameters.get(name)
    if found is None:
        found = module._modules.get(name)
    return getattr(module, name) if found is None else found


def read_member(code: Unrolled, module: str, name: str, likely: str) -> str:
    """A variable for `member(module, name)`. It is looked for first in the `likely` table."""
    found = code.let(f"{module}.{likely}.get({code.value(name)})")
    code.add(f"if {found} is None: {found} = {code.value(member)}({module}, {code.value(name)})")
    return found


@dataclass(frozen=True)
class Value:
    """One argument of `kernel_fn`: where it is read, and what is done to it on the way."""

    source: str  # "arg" (a position or keyword of the call), "attr" (a path in the module) or "const"
    key: Any
    ops: tuple[tuple[Any, ...], ...] = ()

    def then(self, *op: Any) -> "Value":
        return replace(self, ops=(*self.ops, op))

    def read(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.source == "const":
            return self.key
        if self.source == "arg":
            value = kwargs[self.key] if isinstance(self.key, str) else args[self.key]
        else:
            value = module
            for name in self.key.split("."):
                value = member(value, name)
        for op in self.ops:
            value = OPS[op[0]](value, *op[1:])
        return value

    def unrolled(self, code: Unrolled) -> str:
        """An expression for what `read` gives."""
        if self.source == "const":
            return code.value(self.key)
        if self.source == "arg":
            value = f"{'kwargs' if isinstance(self.key, str) else 'args'}[{code.value(self.key)}]"
        else:
            value, (*children, last) = "module", self.key.split(".")
            for name in children:
                value = read_member(code, value, name, "_modules")
            value = read_member(code, value, last, "_parameters")
        for name, *more in self.ops:
            value = code.let(f"{code.value(OPS[name])}({', '.join([value, *map(code.value, more)])})")
        return value

    def to_json(self) -> dict[str, Any]:
        return {self.source: self.key} | ({"ops": self.ops} if self.ops else {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Value":
        (source,) = data.keys() - {"ops"}
        ops = tuple(tuple(op) for op in data.get("ops", ()))
        if source not in ("arg", "attr", "const") or any(op[0] not in OPS for op in ops):
            raise ValueError(f"unknown adapter value {dict(data)}")
        return cls(source, data[source], ops)


def const(value: Any) -> Value:
    return Value("const", value)


@dataclass(frozen=True)
class Call:
    """One call of `kernel_fn`: the family's base arguments by position, its variants by keyword."""

    args: tuple[Value, ...]
    kwargs: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Adapter:
    calls: tuple[Call, ...]  # several calls, as for the rotation of Q and K, give a tuple
    rows_like: Value | None = None  # the result gets this tensor's leading dimensions

    def arguments(
        self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[tuple[list[Any], dict[str, Any]]]:
        return [
            (
                [value.read(module, args, kwargs) for value in call.args],
                {name: value.read(module, args, kwargs) for name, value in call.kwargs.items()},
            )
            for call in self.calls
        ]

    def result(self, outputs: list[Any], module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if len(outputs) > 1:
            return tuple(outputs)
        if self.rows_like is None:
            return outputs[0]
        leading = self.rows_like.read(module, args, kwargs).shape[:-1]
        return outputs[0].reshape(*leading, outputs[0].shape[-1])

    def caller(
        self, kernel_fn: Callable[..., Any], supports: Callable[..., Any] | None, declined: Any
    ) -> Callable[..., Any]:
        """A function of `(module, args, kwargs)` that gives the kernel's result, or `declined`."""
        code = Unrolled("module, args, kwargs", kernel_fn=kernel_fn, supports=supports, declined=declined)
        calls = []
        for call in self.calls:
            positional = "".join(f"{value.unrolled(code)}, " for value in call.args)
            keywords = [f"{code.value(name)}: {value.unrolled(code)}" for name, value in call.kwargs.items()]
            calls.append(positional + (f"**{{{', '.join(keywords)}}}" if keywords else ""))
        for arguments in calls if supports else ():
            code.add(f"if not supports({arguments}): return declined")
        outputs = ", ".join(f"kernel_fn({arguments})" for arguments in calls)
        if self.rows_like is not None:
            outputs = f"{code.value(self)}.result([{outputs}], module, args, kwargs)"
        code.add(f"return {outputs}")
        return code.function()

    def to_json(self) -> dict[str, Any]:
        calls = [
            {
                "args": [value.to_json() for value in call.args],
                "kwargs": {name: value.to_json() for name, value in call.kwargs.items()},
            }
            for call in self.calls
        ]
        return {"calls": calls, "rows_like": self.rows_like.to_json() if self.rows_like else None}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Adapter":
        calls = tuple(
            Call(
                tuple(map(Value.from_json, call["args"])),
                {name: Value.from_json(value) for name, value in call["kwargs"].items()},
            )
            for call in data["calls"]
        )
        if not calls:
            raise ValueError("its adapter has no calls")
        return cls(calls, Value.from_json(data["rows_like"]) if data["rows_like"] else None)
