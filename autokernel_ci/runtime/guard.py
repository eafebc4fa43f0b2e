"""Guards: a kernel runs only on calls of the kind that it was judged on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from autokernel_ci.runtime.device import autocast_dtype, dtype_name, named_dtype


def is_plain(value: Any) -> bool:
    """Whether this is dense data that a kernel can read, and no sharded, quantised or sparse stand-in."""
    kind = type(value)
    return (
        (kind is torch.Tensor or kind is torch.nn.Parameter)
        and value.layout == torch.strided
        and (torch.compiler.is_compiling() or not value.is_neg())  # as `z.conj().imag` is, lazily
    )


def _is_transformed() -> bool:
    """Under a tracer, vmap or forward-mode AD, tensors look plain but a kernel would lose what they carry."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


@dataclass(frozen=True)
class TensorSlot:
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None: the judge varied this size, so any is accepted


@dataclass(frozen=True)
class Form:
    """One accepted call. A slot is a TensorSlot, a tuple of slots, or a constant that must be equal."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    autocast: torch.dtype | None = None
    equal: tuple[
        tuple[tuple[int, int], ...], ...
    ] = ()  # groups of (tensor, dimension) that were varied together

    def collect(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor] | None:
        """The call's tensors if it has this form."""
        found: list[torch.Tensor] = []
        if len(args) != len(self.args) or len(kwargs) != len(self.kwargs):
            return None
        for index, slot in enumerate(self.args):
            if not _matches(slot, args[index], found):
                return None
        for name, slot in self.kwargs.items():
            if name not in kwargs or not _matches(slot, kwargs[name], found):
                return None
        for group in self.equal:
            size = found[group[0][0]].shape[group[0][1]]
            for index, dim in group[1:]:
                if found[index].shape[dim] != size:
                    return None
        return found


def _matches(slot: Any, value: Any, found: list[torch.Tensor]) -> bool:
    if isinstance(slot, TensorSlot):
        if not is_plain(value) or value.dtype != slot.dtype or value.is_nested:
            return False
        shape = value.shape
        if len(shape) != len(slot.shape):
            return False
        for dim, size in enumerate(slot.shape):
            if size is not None and size != shape[dim]:
                return False
        found.append(value)
        return True
    if isinstance(slot, tuple):
        if not isinstance(value, (tuple, list)) or len(value) != len(slot):
            return False
        return all([_matches(item, value[index], found) for index, item in enumerate(slot)])  # noqa: C419
    return isinstance(value, type(slot)) and value == slot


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

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any], weights: list[torch.Tensor]) -> bool:
        if torch.compiler.is_compiling():
            if not self.compiles:
                return False
        elif _is_transformed():
            return False
        autocast = autocast_dtype(self.device_type)
        for form in self.forms:
            tensors = form.collect(args, kwargs) if form.autocast == autocast else None
            if tensors:
                return self._accepts_tensors(tensors + weights)
        return False

    def _accepts_tensors(self, tensors: list[torch.Tensor]) -> bool:
        elements, device = tensors[0].numel(), tensors[0].device
        if elements < self.min_elements or (self.max_elements is not None and elements > self.max_elements):
            return False
        no_gradient = not self.backward and torch.is_grad_enabled()
        for tensor in tensors:
            if tensor.device != device or (no_gradient and tensor.requires_grad):
                return False
        return tensors[0].is_cuda if self.device_type == "cuda" else tensors[0].is_cpu

    def describe(self) -> list[str]:
        words = [f"called as ({_describe_form(form)})" for form in self.forms]
        if self.min_elements > 1:
            words.append(f"the first tensor has at least {self.min_elements:,} elements")
        if self.max_elements is not None:
            words.append(f"the first tensor has at most {self.max_elements:,} elements")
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
        return TensorSlot(dtype, tuple(data["shape"])) if "shape" in data else dtype
    return tuple(map(_slot_from_json, data)) if isinstance(data, list) else data
