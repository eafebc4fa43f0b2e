"""Guards: a kernel runs only on calls of the kind that it was judged on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from autokernel_ci.runtime.device import dtype_name, named_dtype
from autokernel_ci.runtime.likeness import Likeness, ignores_signs
from autokernel_ci.runtime.unrolled import Unrolled

_PLAIN = {"Tensor": torch.Tensor, "Parameter": torch.nn.Parameter, "strided": torch.strided}


def start_check(tensor: type = torch.Tensor) -> Unrolled:
    """A function of `(module, args, kwargs, compiling)` that will say whether a kernel takes the call."""
    code = Unrolled("module, args, kwargs, compiling", **_PLAIN | {"Tensor": tensor})
    # Under a tracer, vmap or forward-mode AD, tensors look plain but a kernel would lose what they carry.
    tracing, mapping = map(code.value, (torch._C._is_tracing, torch._C._are_functorch_transforms_active))
    code.require(
        f"compiling or not ({tracing}() or {mapping}() or {code.value(forward_ad)}._current_level >= 0)"
    )
    return code


def dense(name: str) -> str:
    """The test for data that a kernel can read: no sharded, quantised, sparse or nested stand-in."""
    return (
        f"((kind := type({name})) is Parameter or kind is Tensor)"
        f" and {name}.layout is strided and not {name}.is_nested"
    )


def is_plain(value: Any) -> bool:
    """Dense, and no view with a sign still to apply, as `z.conj().imag` is."""
    return _is_dense(value) and (torch.compiler.is_compiling() or not value.is_neg())


def _dense_function() -> Callable[[Any], bool]:
    code = Unrolled("value", **_PLAIN)
    code.add(f"return {dense('value')}")
    return code.function()


_is_dense = _dense_function()


@dataclass(frozen=True)
class TensorSlot:
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None: the judge varied this size, so any is accepted

    def conditions(self, code: Unrolled, name: str) -> Iterator[str]:
        yield f"{name}.dtype is {code.value(self.dtype)} and (compiling or not {name}.is_neg())"
        yield f"len(shape := {name}.shape) == {len(self.shape)}"
        for dim, size in enumerate(self.shape):
            if size is not None:
                yield f"shape[{dim}] == {code.value(size)}"


@dataclass(frozen=True)
class Form:
    """One accepted call. A slot is a TensorSlot, a tuple of slots, or a constant that must be equal."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    autocast: torch.dtype | None = None
    equal: tuple[
        tuple[tuple[int, int], ...], ...
    ] = ()  # groups of (tensor, dimension) that were varied together

    def conditions(self, code: Unrolled, tensors: dict[str, TensorSlot]) -> Iterator[str]:
        """What a call of this form meets, but for its tensors' slots, which go into `tensors` by name."""
        yield f"autocast is {code.value(self.autocast)}"
        yield f"len(args) == {len(self.args)} and len(kwargs) == {len(self.kwargs)}"
        for index, slot in enumerate(self.args):
            yield from _conditions(code, slot, f"args[{index}]", tensors)
        for name, slot in self.kwargs.items():
            yield f"{code.value(name)} in kwargs"
            yield from _conditions(code, slot, f"kwargs[{code.value(name)}]", tensors)

    def equalities(self, tensors: Mapping[str, TensorSlot]) -> Iterator[str]:
        names, ranks = list(tensors), [len(slot.shape) for slot in tensors.values()]
        for index in sorted({index for group in self.equal for index, _ in group}):
            yield f"({names[index]}_shape := {names[index]}.shape) is not None"
        for group in self.equal:
            if not all(type(dim) is int and -ranks[index] <= dim < ranks[index] for index, dim in group):
                raise ValueError(f"its guard compares sizes that the call lacks: {group}")
            first, *others = (f"{names[index]}_shape[{dim}]" for index, dim in group)
            yield from (f"{other} == {first}" for other in others)


def _conditions(code: Unrolled, slot: Any, value: str, tensors: dict[str, TensorSlot]) -> Iterator[str]:
    if isinstance(slot, TensorSlot):
        name = code.variable()
        tensors[name] = slot
        yield f"({name} := {value}) is not None and {dense(name)}"
    elif isinstance(slot, tuple):
        yield f"isinstance({value}, (tuple, list)) and len({value}) == {len(slot)}"
        for index, item in enumerate(slot):
            yield from _conditions(code, item, f"{value}[{index}]", tensors)
    else:
        yield f"isinstance({value}, {code.value(type(slot))}) and {value} == {code.value(slot)}"


@dataclass(frozen=True)
class Guard:
    device_type: str
    forms: tuple[Form, ...]
    parameters: Mapping[str, torch.dtype]
    training: bool = False  # the mode that the site was judged in, for code that reads it
    backward: bool = False  # whether the kernel's gradients were judged
    compiles: bool = False  # whether it was seen to work under torch.compile
    min_elements: int = 0  # of the first tensor; outside this range the original was faster
    max_elements: int | None = None

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return self.finish_check(start_check())(None, args, kwargs, False)

    def finish_check(
        self, code: Unrolled, weights: Mapping[str, TensorSlot] | None = None
    ) -> Callable[..., bool]:
        """`weights` are variables that `code` has found to be dense."""
        if not self.compiles:
            code.require("not compiling")
        # `autocast_dtype`, written out to save a Python call.
        dtype, enabled = map(code.value, (torch.get_autocast_dtype, torch.is_autocast_enabled))
        device = code.value(self.device_type)
        code.add(f"autocast = {dtype}({device}) if {enabled}({device}) else None")
        for form in self.forms:
            arguments: dict[str, TensorSlot] = {}
            conditions = list(form.conditions(code, arguments))
            equalities = list(form.equalities(arguments))
            if arguments:
                tensors = {**arguments, **(weights or {})}
                has_form = " and ".join([*conditions, self._fit(code, tensors), *equalities])
                allowed = " and ".join(self._limits(code, *tensors))
                code.add(f"if {has_form}: return True if {allowed} else False")
        code.add("return False")
        return code.function()

    def _fit(self, code: Unrolled, tensors: Mapping[str, TensorSlot]) -> str:
        """The test that each is as its slot says, on one device. Tensors like the last to pass skip it."""
        first, *others = tensors
        conditions = [test for name, slot in tensors.items() for test in slot.conditions(code, name)]
        conditions.append(f"{first}.is_cuda" if self.device_type == "cuda" else f"{first}.is_cpu")
        conditions += (f"{other}.device == {first}.device" for other in others)
        last, names = code.value(Likeness(slot.shape for slot in tensors.values())), ", ".join(tensors)
        conditions.append(f"(compiling or {last}.learn({names}))")
        alike = f"not (compiling or {code.value(ignores_signs)}()) and {last}.matches({names})"
        return f"({alike} or {' and '.join(conditions)})"

    def _limits(self, code: Unrolled, first: str, *others: str) -> Iterator[str]:
        yield f"(elements := {first}.numel()) >= {code.value(self.min_elements)}"
        if self.max_elements is not None:
            yield f"elements <= {code.value(self.max_elements)}"
        if not self.backward:
            wanted = " or ".join(f"{name}.requires_grad" for name in (first, *others))
            yield f"not ({code.value(torch.is_grad_enabled)}() and ({wanted}))"

    def describe(self) -> list[str]:
        words = [f"called as ({_describe_form(form)})" for form in self.forms]
        if self.max_elements is not None:
            sizes = dict.fromkeys(f"{size:,}" for size in (self.min_elements, self.max_elements))
            words.append(f"the first tensor has {' to '.join(sizes)} elements")
        elif self.min_elements > 1:
            words.append(f"the first tensor has at least {self.min_elements:,} elements")
        if not self.backward:
            words.append("no gradient is needed")
        if not self.compiles:
            words.append("not under torch.compile")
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
        guard = cls(**{**data, "forms": forms, "parameters": parameters})
        for name in ("training", "backward", "compiles"):
            if not isinstance(getattr(guard, name), bool):
                raise TypeError(f"{name} must be true or false")
        if not (isinstance(guard.min_elements, int) and isinstance(guard.max_elements, int | None)):
            raise TypeError("min_elements and max_elements must be integers")
        if guard.device_type not in ("cpu", "cuda"):
            raise TypeError("device_type must be cpu or cuda")
        return guard


def describe_slot(slot: Any) -> str:
    if isinstance(slot, TensorSlot):
        sizes = ", ".join("any" if size is None else str(size) for size in slot.shape)
        return f"{dtype_name(slot.dtype)}[{sizes}]"
    if isinstance(slot, tuple):
        return f"({', '.join(map(describe_slot, slot))})"
    return repr(slot)


def _describe_form(form: Form) -> str:
    words = [*map(describe_slot, form.args), *(f"{k}={describe_slot(v)}" for k, v in form.kwargs.items())]
    return ", ".join(words) + (f"; autocast to {dtype_name(form.autocast)}" if form.autocast else "")


def _slot_to_json(slot: Any) -> Any:
    if isinstance(slot, TensorSlot):
        return {"dtype": dtype_name(slot.dtype), "shape": slot.shape}
    if isinstance(slot, torch.dtype):
        return {"dtype": dtype_name(slot)}
    return [_slot_to_json(item) for item in slot] if isinstance(slot, tuple) else slot


def _slot_from_json(data: Any) -> Any:
    if isinstance(data, dict):
        dtype = named_dtype(data["dtype"])
        if not all(size is None or type(size) is int for size in data.get("shape", ())):
            raise TypeError(f"a tensor's sizes must be integers or null: {data['shape']}")
        return TensorSlot(dtype, tuple(data["shape"])) if "shape" in data else dtype
    return tuple(map(_slot_from_json, data)) if isinstance(data, list) else data
