"""Guards: a kernel runs only on calls of the kind that it was judged on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autokernel_ci.runtime.declines import Reason
from autokernel_ci.runtime.device import autocast_dtype, dtype_name, named_dtype
from autokernel_ci.runtime.modes import is_transformed
from autokernel_ci.runtime.objects import CacheSlot, ObjectSlot
from autokernel_ci.runtime.tensors import leaves
from autokernel_ci.runtime.unrolled import Unrolled

PLAIN = {"Tensor": torch.Tensor, "Parameter": torch.nn.Parameter, "strided": torch.strided}
_LIMITS = ("max_shape", "min_shape")
Axes = Sequence[Sequence[tuple[int, int]]]  # groups of (tensor, dimension) that change size together
Range = tuple[int, int | None]  # both ends count, and None is no end
Tests = Iterator[tuple[Reason, str]]  # expressions that a call must meet, with the reason if it does not


def dense(name: str) -> str:
    """The test for data that a kernel can read: no sharded, quantised, sparse or nested stand-in."""
    return (
        f"((kind := type({name})) is Parameter or kind is Tensor)"
        f" and {name}.layout is strided and not {name}.is_nested"
    )


def is_plain(value: Any) -> bool:
    """Dense, and no view with a sign still to apply, as `z.conj().imag` is."""
    return is_dense(value) and (torch.compiler.is_compiling() or not value.is_neg())


def _dense_function() -> Callable[[Any], bool]:
    code = Unrolled("value", **PLAIN)
    code.add(f"return {dense('value')}")
    return code.function()


is_dense = _dense_function()


@dataclass(frozen=True)
class TensorSlot:
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None: the judge varied this size, so others are accepted
    max_shape: tuple[int, ...] | None = None  # the most that it tried in each dimension
    min_shape: tuple[int, ...] | None = None  # below this, the kernel was not shown to be as fast

    def conditions(self, code: Unrolled, name: str) -> Tests:
        yield Reason.DTYPE, f"{name}.dtype is {code.value(self.dtype)}"
        yield Reason.LAYOUT, f"compiling or not {name}.is_neg()"
        yield Reason.SIZE, f"len(shape := {name}.shape) == {len(self.shape)}"
        for dim, size in enumerate(self.shape):
            if size is not None:
                yield Reason.SIZE, f"shape[{dim}] == {code.value(size)}"
            elif self.max_shape is not None:
                yield Reason.SIZE, f"shape[{dim}] <= {code.value(self.max_shape[dim])}"
        for dim, least in enumerate(self.min_shape or ()):
            if least:
                yield Reason.TOO_SMALL, f"shape[{dim}] >= {code.value(least)}"


@dataclass(frozen=True)
class Form:
    """One accepted call. A slot is for a tensor, an object or a cache, a tuple of slots, or a constant."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    autocast: torch.dtype | None = None
    equal: tuple[
        tuple[tuple[int, int], ...], ...
    ] = ()  # groups of (tensor, dimension) that were varied together

    def conditions(self, code: Unrolled, tensors: dict[str, TensorSlot]) -> Tests:
        """What a call of this form meets, but for its tensors' slots, which go into `tensors` by name."""
        yield Reason.ARGUMENTS, f"len(args) == {len(self.args)} and len(kwargs) == {len(self.kwargs)}"
        for index, slot in enumerate(self.args):
            yield from _conditions(code, slot, f"args[{index}]", tensors)
        for name, slot in self.kwargs.items():
            yield Reason.ARGUMENTS, f"{code.value(name)} in kwargs"
            yield from _conditions(code, slot, f"kwargs[{code.value(name)}]", tensors)
        yield Reason.AUTOCAST, f"autocast is {code.value(self.autocast)}"

    @property
    def axes(self) -> Axes:
        """Its free sizes. Tensors are numbered as in a trace, with the keywords in alphabetical order."""
        parts = {key: leaves(TensorSlot, slot) for key, slot in [*enumerate(self.args), *self.kwargs.items()]}
        places = [(key, n) for key, slots in parts.items() for n in range(len(slots))]
        ordered = sorted(places, key=lambda place: (isinstance(place[0], str), place))
        shapes = [parts[key][n].shape for key, n in places]
        tied = [[(index, dim % len(shapes[index])) for index, dim in group] for group in self.equal]
        free = [(i, dim) for i, shape in enumerate(shapes) for dim, size in enumerate(shape) if size is None]
        groups = [*tied, *([place] for place in free if not any(place in group for group in tied))]
        return sorted(sorted((ordered.index(places[index]), dim) for index, dim in group) for group in groups)

    def equalities(self, tensors: Mapping[str, TensorSlot]) -> Iterator[str]:
        names, ranks = list(tensors), [len(slot.shape) for slot in tensors.values()]
        for index in sorted({index for group in self.equal for index, _ in group}):
            yield f"({names[index]}_shape := {names[index]}.shape) is not None"
        for group in self.equal:
            if not all(type(dim) is int and -ranks[index] <= dim < ranks[index] for index, dim in group):
                raise ValueError(f"its guard compares sizes that the call lacks: {group}")
            first, *others = (f"{names[index]}_shape[{dim}]" for index, dim in group)
            yield from (f"{other} == {first}" for other in others)


def _conditions(code: Unrolled, slot: Any, value: str, tensors: dict[str, TensorSlot]) -> Tests:
    if isinstance(slot, TensorSlot):
        name = code.variable()
        tensors[name] = slot
        yield Reason.ARGUMENTS, f"isinstance({name} := {value}, {code.value(torch.Tensor)})"
        yield Reason.LAYOUT, dense(name)
    elif isinstance(slot, (ObjectSlot, CacheSlot)):
        yield Reason.ARGUMENTS, slot.condition(code, value)
    elif isinstance(slot, tuple):
        yield Reason.ARGUMENTS, f"isinstance({value}, (tuple, list)) and len({value}) == {len(slot)}"
        for index, item in enumerate(slot):
            yield from _conditions(code, item, f"{value}[{index}]", tensors)
    else:
        yield (
            Reason.ARGUMENTS,
            f"isinstance({value}, {code.value(type(slot))}) and {value} == {code.value(slot)}",
        )


@dataclass(frozen=True)
class Guard:
    device_type: str
    forms: tuple[Form, ...]
    parameters: Mapping[str, torch.dtype]
    training: bool = False  # the mode that the site was judged in, for code that reads it
    backward: bool = False  # whether the kernel's gradients were judged
    compiles: bool = False  # whether it was seen to work under torch.compile
    # Of the first tensor, in rising order. At other sizes the kernel was slower, or was not tried.
    elements: tuple[Range, ...] = ((0, None),)
    static_only: bool = False  # it failed in a graph with symbolic sizes

    @property
    def takes_cache(self) -> bool:
        return any(leaves(CacheSlot, (form.args, form.kwargs)) for form in self.forms)

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return not self.refusal()(args, kwargs, False)

    def form_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Form:
        """Of a call that it accepts."""
        return next(form for form in self.forms if replace(self, forms=(form,)).accepts(args, kwargs))

    def refusal(self, tensor: type = torch.Tensor) -> Callable[..., int]:
        """A function of `(args, kwargs, compiling)`, which Dynamo can trace.

        It gives 0 for a call that is accepted, and else the number of a Reason: that of the nearest form.
        """
        code = Unrolled("args, kwargs, compiling", **PLAIN | {"Tensor": tensor})
        if not self.compiles:
            code.add(f"if compiling: return {Reason.NOT_COMPILABLE:d}")
        code.add(f"if not compiling and {code.value(is_transformed)}(): return {Reason.TRANSFORMED:d}")
        code.add(f"autocast = {code.value(autocast_dtype)}({code.value(self.device_type)})")
        code.add(f"nearest = {Reason.ARGUMENTS:d}")
        for form in self.forms:
            tensors: dict[str, TensorSlot] = {}
            conditions = list(form.conditions(code, tensors))
            equalities = [(Reason.SIZE, test) for test in form.equalities(tensors)]
            if tensors:
                tests = [*conditions, *self._fit(code, tensors), *equalities, *self._limits(code, *tensors)]
                failed = " or ".join(f"(0 if ({test}) else {reason:d})" for reason, test in tests)
                code.add(f"if not (reason := {failed}): return 0")
                code.add("if reason > nearest: nearest = reason")
        code.add("return nearest")
        return code.function()

    def _fit(self, code: Unrolled, tensors: Mapping[str, TensorSlot]) -> Tests:
        """All are on one device, and each is as its slot says."""
        first, *others = tensors
        yield Reason.DEVICE, f"{first}.is_cuda" if self.device_type == "cuda" else f"{first}.is_cpu"
        yield from ((Reason.DEVICE, f"{other}.device == {first}.device") for other in others)
        yield from (test for name, slot in tensors.items() for test in slot.conditions(code, name))

    def _limits(self, code: Unrolled, first: str, *others: str) -> Tests:
        # Dynamo guards each question about a symbolic size. With all ranges in one question, a model needs
        # one graph with the kernel and one without, however many ranges there are.
        yield Reason.TOO_SMALL, f"compiling or {first}.numel() >= {code.value(self.elements[0][0])}"
        yield Reason.SIZE, f"(elements := {first}.numel()) is not None"
        ranges = [
            f"(elements >= {code.value(low)})" + f" & (elements <= {code.value(high)})" * (high is not None)
            for low, high in self.elements
        ]
        yield Reason.SIZE, " | ".join(ranges)
        if not self.backward:
            wanted = " or ".join(f"{name}.requires_grad" for name in (first, *others))
            yield Reason.GRADIENT, f"not ({code.value(torch.is_grad_enabled)}() and ({wanted}))"

    def describe(self) -> list[str]:
        words = [f"called as ({_describe_form(form)})" for form in self.forms]
        if self.elements not in (((0, None),), ((1, None),)):
            words.append(f"the first tensor has {' or '.join(map(_describe_range, self.elements))} elements")
        if not self.backward:
            words.append("no gradient is needed")
        if not self.compiles:
            words.append("not under torch.compile")
        elif self.static_only:
            words.append("not in a graph with symbolic sizes")
        return words

    def to_json(self) -> dict[str, Any]:
        forms = [
            {
                "args": _slot_to_json(form.args),
                "kwargs": {name: _slot_to_json(slot) for name, slot in form.kwargs.items()},
                "autocast": dtype_name(form.autocast) if form.autocast else None,
            }
            | ({"equal": form.equal} if form.equal else {})
            for form in self.forms
        ]
        parameters = {name: dtype_name(dtype) for name, dtype in self.parameters.items()}
        return vars(self) | {"forms": forms, "parameters": parameters}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Guard":
        forms = tuple(
            Form(
                _slot_from_json(form["args"]),
                {name: _slot_from_json(slot) for name, slot in form["kwargs"].items()},
                named_dtype(form["autocast"]) if form["autocast"] else None,
                tuple(tuple((index, dim) for index, dim in group) for group in form.get("equal", ())),
            )
            for form in data["forms"]
        )
        parameters = {name: named_dtype(dtype) for name, dtype in data["parameters"].items()}
        rest = dict(data)
        if "elements" not in rest:  # up to version 3, a binding had one range
            rest["elements"] = [(rest.pop("min_elements", 0), rest.pop("max_elements", None))]
        elements = _ranges_from_json(rest["elements"])
        guard = cls(**{**rest, "forms": forms, "parameters": parameters, "elements": elements})
        for name in ("training", "backward", "compiles", "static_only"):
            if not isinstance(getattr(guard, name), bool):
                raise TypeError(f"{name} must be true or false")
        if guard.device_type not in ("cpu", "cuda"):
            raise TypeError("device_type must be cpu or cuda")
        return guard


def _ranges_from_json(data: Any) -> tuple[Range, ...]:
    is_pairs = data and all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in data)
    if not (is_pairs and all(type(low) is int and isinstance(high, int | None) for low, high in data)):
        raise TypeError(f"elements must be a list of pairs of integers: {data}")
    return tuple((low, high) for low, high in data)


def _describe_range(sizes: Range) -> str:
    low, high = sizes
    return f"at least {low:,}" if high is None else " to ".join(dict.fromkeys([f"{low:,}", f"{high:,}"]))


def describe_slot(slot: Any) -> str:
    if isinstance(slot, TensorSlot):
        free = [f"up to {size}" for size in slot.max_shape] if slot.max_shape else ["any"] * len(slot.shape)
        for dim, least in enumerate(slot.min_shape or ()):
            if least:
                free[dim] = _describe_range((least, slot.max_shape[dim] if slot.max_shape else None))
        sizes = ", ".join(free[dim] if size is None else str(size) for dim, size in enumerate(slot.shape))
        return f"{dtype_name(slot.dtype)}[{sizes}]"
    if isinstance(slot, tuple):
        return f"({', '.join(map(describe_slot, slot))})"
    return repr(slot)


def _describe_form(form: Form) -> str:
    words = [*map(describe_slot, form.args), *(f"{k}={describe_slot(v)}" for k, v in form.kwargs.items())]
    return ", ".join(words) + (f"; autocast to {dtype_name(form.autocast)}" if form.autocast else "")


def _slot_to_json(slot: Any) -> Any:
    if isinstance(slot, TensorSlot):
        limits = {name: getattr(slot, name) for name in _LIMITS if getattr(slot, name) and None in slot.shape}
        return {"dtype": dtype_name(slot.dtype), "shape": slot.shape} | limits
    if isinstance(slot, ObjectSlot):
        return {"object": slot.kind}
    if isinstance(slot, CacheSlot):
        return {"cache": slot.structure, "selector": slot.selector, "written": slot.written}
    if isinstance(slot, torch.dtype):
        return {"dtype": dtype_name(slot)}
    return [_slot_to_json(item) for item in slot] if isinstance(slot, tuple) else slot


def _slot_from_json(data: Any) -> Any:
    if isinstance(data, dict) and "object" in data:
        return ObjectSlot(str(data["object"]))
    if isinstance(data, dict) and "cache" in data:
        selector = data["selector"] and str(data["selector"])
        return CacheSlot(str(data["cache"]), selector, tuple(map(str, data["written"])))
    if isinstance(data, dict):
        dtype = named_dtype(data["dtype"])
        if not all(size is None or type(size) is int for size in data.get("shape", ())):
            raise TypeError(f"a tensor's sizes must be integers or null: {data['shape']}")
        if "shape" not in data:
            return dtype
        limits = {name: tuple(data[name]) for name in _LIMITS if data.get(name) is not None}
        for name, sizes in limits.items():
            if list(map(type, sizes)) != [int] * len(data["shape"]):
                raise TypeError(f"{name} must have an integer for each dimension: {data[name]}")
        return TensorSlot(dtype, tuple(data["shape"]), **limits)
    return tuple(map(_slot_from_json, data)) if isinstance(data, list) else data
