"""A trace: the ATen operators that a call runs, with their constants and the tensors that they read, as text.

Operators are recorded below autograd, where `linear` or attention is still one operator. That keeps a trace
the same across strides, devices and releases of torch. Nothing in it depends on how the source is spelt.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from autokernel_ci.runtime.device import dtype_name
from autokernel_ci.runtime.errors import DrawsNumbers, Untraceable
from autokernel_ci.runtime.invocation import Invocation, first_places
from autokernel_ci.runtime.objects import slot_for
from autokernel_ci.runtime.reads import Reads
from autokernel_ci.runtime.side_effects import watching
from autokernel_ci.runtime.tensors import leaves, named_tensors

Lines = tuple[str, ...]
_NODE = re.compile("\0([0-9]+)\0")
_CASTS = ("to", "_to_copy", "type_as")
_SAME_VALUES = ("alias", "contiguous", "lift_fresh")
_MAX_CONSTANT_ELEMENTS = 64
_SIZES = {
    "shape",
    "size",
    "numel",
    "nelement",
    "__len__",
    "nbytes",
    "stride",
    "is_contiguous",
    "is_same_size",
}
# These give more or fewer tensors, or skip a slice, by the sizes.
_BY_SIZE = {"__getitem__", "__setitem__", "__iter__", "unbind", "split", "chunk", "tensor_split", "squeeze"}
_ESCAPES = {
    "tolist",
    "numpy",
    "__array__",
    "__dlpack__",
    "data_ptr",
    "untyped_storage",
    "__repr__",
    "__format__",
}
_READS_VALUES = "it reads a tensor's values into Python, so what it computes may depend on them"


@dataclass(frozen=True)
class Trace:
    lines: Lines
    state: frozenset[str]  # the paths of the module's tensors that it reads
    depends_on_sizes: bool  # if not, the code runs the same operators at every size
    has_effects: bool  # such as a write in place


def with_aliases(lines: Lines, call: Invocation) -> Lines:
    """A trace as it reads for this call, which may pass one tensor in several places."""
    names = {f"x{index}": f"x{first}" for index, first in enumerate(first_places(call.tensors))}
    return tuple(re.sub(r"(?<![.\w])x[0-9]+\b", lambda name: names.get(name[0], name[0]), x) for x in lines)


def record(call: Invocation, reads: Reads, spell: Callable[[Any], str] = repr) -> Trace:
    """Runs the call, which must be a rehearsal. `spell` writes a symbolic number. May raise Untraceable."""
    recorder = _Recorder(call, spell)
    watcher = _Watcher(recorder)
    try:
        with watching(call, reads), torch._C._AutoDispatchBelowAutograd(), watcher, recorder:
            result = call.run()
    except Exception:
        if not recorder.refusal:
            raise
    if recorder.refusal:  # the code may have caught it
        raise recorder.refusal
    lines = recorder.lines(result)
    return Trace(lines, frozenset(recorder.state_read), watcher.depends_on_sizes, recorder.has_effects)


class _Recorder(TorchDispatchMode):
    def __init__(self, call: Invocation, spell: Callable[[Any], str]) -> None:
        super().__init__()
        self._spell, self._for_gradients = spell, call.needs_gradient
        self._nodes: list[str] = []
        self._names = WeakIdKeyDictionary()
        self._state = {id(tensor): path for path, tensor in reversed(call.state().items())}
        self._weights = {x.untyped_storage()._cdata for x in call.state().values() if type(x) is nn.Parameter}
        self.has_effects = False  # an operator has an effect other than its result
        self.state_read: set[str] = set()
        self.has_dynamic_shape = False
        self.refusal: Untraceable | None = None
        for index, tensor in zip(first_places(call.tensors), call.tensors, strict=True):
            self._names[tensor] = f"x{index}"
        dtypes = ", ".join(dtype_name(tensor.dtype) for tensor in call.tensors)
        args = [slot_for(value) or value for value in call.args]
        kwargs = {name: slot_for(value) or value for name, value in call.kwargs.items()}
        self._head = f"call({self._arguments(args, kwargs)}): {dtypes}"

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import Dynamo, which takes seconds

    def is_blind_to_gradient_of(self, tensor: torch.Tensor) -> bool:
        """Below autograd, no result of an operator seems to need a gradient."""
        is_result = _NODE.match(self._names.get(tensor, "")) and id(tensor) not in self._state
        return self._for_gradients and bool(is_result)

    def refuse(self, reason: str | Untraceable) -> NoReturn:
        self.refusal = self.refusal or (Untraceable(reason) if isinstance(reason, str) else reason)
        raise self.refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "prim" or name.startswith("sym_") or name in _SIZES:
            return func(*args, **kwargs)
        schema = func._schema.arguments
        given = {each.name: each.default_value for each in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if name == "lift_fresh" and args[0] not in self._names:
            self._names[args[0]] = self._constant(args[0])
        text = f"{name}({self._arguments(args, kwargs)})"
        text = text if func.namespace == "aten" else f"{func.namespace}.{text}"
        is_off = (
            given.get("train", given.get("training")) is False or given.get("p", given.get("dropout_p")) == 0
        )
        if torch.Tag.nondeterministic_seeded in func.tags and not is_off:
            self.refuse(DrawsNumbers())
        written = [given[each.name] for each in schema if each.alias_info and each.alias_info.is_write]
        if any(x.untyped_storage()._cdata in self._weights for x in leaves(torch.Tensor, written)):
            self.refuse("it changes a parameter")
        result = func(*args, **kwargs)
        if isinstance(result, (bool, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)):
            self.refuse(_READS_VALUES)
        masks = [
            x for x in leaves(torch.Tensor, given.get("indices")) if x.dtype in (torch.bool, torch.uint8)
        ]
        is_dynamic = torch.Tag.dynamic_output_shape in func.tags and (name != "index" or masks)
        self.has_dynamic_shape |= bool(is_dynamic) or (name == "where" and len(args) == 1)
        self.has_effects |= bool(written) or result is None or given.get("training") is True
        if self._changes_nothing(name, args, given, result) or ("dropout" in name and is_off):
            self._names[result] = self._names[args[0]]
            return result
        if name in _CASTS and result.dtype != args[0].dtype and result.device == args[0].device:
            text = f"to({self._names[args[0]]}, {dtype_name(result.dtype)})"
        node = self._add(text + " without gradient" * (self._for_gradients and not torch.is_grad_enabled()))
        for index, tensor in enumerate(leaves(torch.Tensor, result)):
            self._names[tensor] = node if tensor is result else f"{node}[{index}]"
        return result

    def _changes_nothing(self, name: str, args: Any, given: Mapping[str, Any], result: Any) -> bool:
        if name == "detach":  # torch itself may detach what a factory such as `ones` returns
            source = _NODE.fullmatch(self._names[args[0]])
            made_here = source and not re.search(r"\0|\bx[0-9]|self\.", self._nodes[int(source[1])])
            return bool(made_here) or not self._for_gradients
        if name in _CASTS:
            copies = name == "_to_copy" or given.get("copy")
            return (result.dtype, result.device) == (args[0].dtype, args[0].device) and not copies
        return name in _SAME_VALUES or (name == "slice" and result.shape == args[0].shape)

    def _add(self, text: str) -> str:
        self._nodes.append(text)
        return f"\0{len(self._nodes) - 1}\0"

    def _constant(self, tensor: torch.Tensor) -> str:
        if tensor.numel() > _MAX_CONSTANT_ELEMENTS:
            self.refuse(f"it makes a tensor of over {_MAX_CONSTANT_ELEMENTS} Python numbers")
        with _disable_current_modes():
            return self._add(f"tensor({tensor.tolist()}, {dtype_name(tensor.dtype)})")

    def _arguments(self, args: Any, kwargs: Mapping[str, Any]) -> str:
        keywords = (f"{key}={self._text(value)}" for key, value in sorted(kwargs.items()))
        return ", ".join([*map(self._text, args), *keywords])

    def _text(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._names[value] if value in self._names else self._read_state(value)
        if isinstance(value, (tuple, list)):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return self._spell(value)
        if isinstance(value, torch.device):
            return value.type
        return repr(value).removeprefix("torch.").replace("{", r"\x7b")  # braces mark sizes

    def _read_state(self, tensor: torch.Tensor) -> str:
        if (path := self._state.get(id(tensor))) is None:
            self.refuse("it reads a tensor that is neither an argument nor an attribute of the module")
        self.state_read.add(path)
        name = self._names[tensor] = self._add(f"self.{path}: {dtype_name(tensor.dtype)}{list(tensor.shape)}")
        return name

    def _returned(self, value: Any) -> str:
        if isinstance(value, torch.Tensor) or not named_tensors(value):
            return self._text(value)
        if isinstance(value, (tuple, list)):
            parts = list(map(self._returned, value))
        else:
            items = value.items() if isinstance(value, Mapping) else vars(value).items()
            parts = [f"{key}={self._returned(item)}" for key, item in items]
        return f"{type(value).__name__}({', '.join(parts)})"

    def lines(self, result: Any) -> Lines:
        """Ordered from the result, so that it does not matter which of two statements comes first."""
        last = f"return {self._returned(result)}"
        order = range(len(self._nodes)) if self.has_effects else list(self._needed_by(last))
        numbers = {node: f"t{number}" for number, node in enumerate(order)}
        lines = [self._head, *(f"{numbers[node]} = {self._nodes[node]}" for node in order), last]
        return tuple(_NODE.sub(lambda found: numbers[int(found[1])], line) for line in lines)

    def _needed_by(self, line: str) -> Iterator[int]:
        done: set[int] = set()
        stack = [int(node) for node in reversed(_NODE.findall(line))]
        while stack:
            waiting = [int(node) for node in _NODE.findall(self._nodes[stack[-1]]) if int(node) not in done]
            stack += reversed(waiting)
            if not waiting and (node := stack.pop()) not in done:
                done.add(node)
                yield node


class _Watcher(TorchFunctionMode):
    """Sees what code does with a tensor without an operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.depends_on_sizes = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" or name.startswith("register_") or name == "retain_grad":
            self._recorder.refuse("it sets an attribute of a tensor, or hooks its gradient")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _ESCAPES or (name in _SIZES and self._recorder.has_dynamic_shape):
            self._recorder.refuse(_READS_VALUES)
        if name in ("requires_grad", "grad_fn", "is_leaf") and self._recorder.is_blind_to_gradient_of(
            args[0]
        ):
            self._recorder.refuse("it asks whether a result needs a gradient, as it would to hook that")
        # A function of torch's that is written in Python runs unwatched.
        inner_names = getattr(getattr(func, "__code__", None), "co_names", ())
        self.depends_on_sizes |= name in _SIZES or name in _BY_SIZE or not _SIZES.isdisjoint(inner_names)
        return func(*args, **(kwargs or {}))
