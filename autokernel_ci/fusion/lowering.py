"""Runs a function of tensors on fake ones, and follows its ATen operators with symbolic tensors."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autokernel_ci.fusion.axes import Axes, Unsupported, joined, leaves, new_axes
from autokernel_ci.fusion.launcher import as_tuple
from autokernel_ci.fusion.program import Buffer, Program, Store
from autokernel_ci.fusion.rules import COMPARISONS, RULES
from autokernel_ci.fusion.simplify import simplified
from autokernel_ci.fusion.tensors import FLOATS, Symbolic, type_of
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.layout import in_order, memory_order, writable
from autokernel_ci.runtime.modes import unobserved

MAX_OPERATORS = 200


def lower(
    function: Callable[..., Any],
    examples: Sequence[torch.Tensor],
    device: torch.device,
    held: Sequence[torch.Tensor] = (),
) -> Program:
    """Only the examples' shapes, strides and dtypes count. It runs under the caller's autocast.

    `held` are tensors that it reads by itself, as a module reads its weights. They are the last inputs.
    """
    tensors = [*examples, *held]
    inputs = [_buffer(f"t{number}", tensor) for number, tensor in enumerate(tensors)]
    with unobserved(), torch.no_grad(), FakeTensorMode():
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in tensors]
        tracer = _Tracer(dict(zip(fakes, inputs, strict=True)))
        try:
            with _Spelling(dict(zip(held, fakes[len(examples) :], strict=True))), tracer:
                returned = function(*fakes[: len(examples)])
        except Unsupported:
            raise
        except Exception as error:  # the user's code may raise anything on fake tensors
            raise Unsupported(f"it cannot be traced: {describe(error)}") from error
    nesting, results = _nesting(returned), [x for x in tree_leaves(returned) if x is not None]
    for axes in tracer.loops:
        if len(set(leaves(axes))) < len(leaves(axes)):
            raise Unsupported("it pairs a dimension with another of the same tensor")
    if not results or any(result.dtype not in FLOATS for result in results):
        raise Unsupported("a result is not of floating point")
    if len({*map(_storage, fakes), *map(_storage, results)}) < len(fakes) + len(results):
        raise Unsupported("it returns a view of an input, or of another result")
    symbolic = list(map(tracer.symbolic, results))
    values = simplified(each.value for each in symbolic)
    stores = [
        Store.filling(_resolved(Buffer(f"out{n}", symbolic[n].dims, x.dtype, x.dim_order())), values[n])
        for n, x in enumerate(results)
    ]
    return Program(tuple(map(_resolved, inputs)), tuple(stores), nesting, tracer.operators)


def _nesting(result: Any) -> str:
    if type(result) in (tuple, list):
        items = list(map(_nesting, result))
        return as_tuple(items) if type(result) is tuple else f"[{', '.join(items)}]"
    if result is None or isinstance(result, torch.Tensor):
        return "None" if result is None else "{}"
    raise Unsupported(f"it returns a {type(result).__name__}")


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _buffer(name: str, example: torch.Tensor) -> Buffer:
    if not example.numel():
        raise Unsupported("one of its tensors is empty")
    order = memory_order(example.stride())
    repeats = tuple(dim for dim, size in enumerate(example.shape) if size > 1 and not example.stride(dim))
    if writable(example).is_contiguous():
        order = tuple(range(example.dim()))
    return Buffer(name, tuple(map(new_axes, example.shape)), example.dtype, order, is_dense(example), repeats)


def is_dense(tensor: torch.Tensor) -> bool:
    """In some order of its dimensions, and but for those that repeat."""
    return writable(tensor).permute(memory_order(tensor.stride())).is_contiguous()


def _resolved(buffer: Buffer) -> Buffer:
    return replace(buffer, dims=tuple(map(leaves, buffer.dims)))


class _Tracer(TorchDispatchMode):
    def __init__(self, inputs: Mapping[torch.Tensor, Buffer]) -> None:
        super().__init__()
        self._known = {x: Symbolic(b.load(type_of(b.dtype)), b.dims) for x, b in inputs.items()}
        self._inputs = set(map(_storage, inputs))
        self._depth = 0  # of decompositions
        self.operators = 0
        # Of each input and operator. No axis may be in one twice.
        self.loops: list[Axes] = [joined(buffer.dims) for buffer in inputs.values()]

    def symbolic(self, tensor: torch.Tensor) -> Symbolic:
        if tensor not in self._known:
            raise Unsupported("it reads a tensor that is none of its inputs, or was changed through a view")
        return self._known[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "prims"):
            raise Unsupported(f"no template has its operator {func.name()}")
        self.operators += not (self._depth or func.is_view)
        if self.operators > MAX_OPERATORS:
            raise Unsupported(f"it has more than {MAX_OPERATORS} operators")
        if func._schema.is_mutable:
            return self._in_place(name, args, kwargs)
        if name not in RULES:
            decomposed = self._within(_decompositions().get(func, func.decompose), args, kwargs)
            if decomposed is NotImplemented:
                raise Unsupported(f"no template has its operator {name}")
            return decomposed
        if name in COMPARISONS:
            args = self._as_compared(*args)
        operands, options = tree_map_only(torch.Tensor, self.symbolic, (args, kwargs))
        result = func(*args, **kwargs)
        lowered = tree_leaves(RULES[name](result, *operands, **options))
        for fake, symbolic in zip(tree_leaves(result), lowered, strict=False):
            self._known[fake] = symbolic
            summed = (
                each.consumed for each in (symbolic.value, *symbolic.value.args) if each.op == "product"
            )
            self.loops.append(joined(symbolic.dims) + (next(summed, ()) if name.endswith("mm") else ()))
        return result

    def _as_compared(self, x: torch.Tensor, other: Any) -> tuple[torch.Tensor, Any]:
        """PyTorch rounds a number to the tensor's dtype first: in bf16, -1e4 is -9984."""
        if isinstance(other, torch.Tensor) or x.dtype not in (torch.float16, torch.bfloat16):
            return x, other
        with unset_fake_temporarily():
            rounded = torch.tensor(float(other), dtype=x.dtype).item()
        if rounded != other and self.symbolic(x).value.op != "load":
            raise Unsupported("it compares a rounded result with a rounded number")
        return x, rounded

    def _within(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._depth += 1
        with self:
            result = function(*args, **kwargs)
        self._depth -= 1
        return result

    def _in_place(self, name: str, args: Any, kwargs: Any) -> torch.Tensor:
        """The tensor gets a new value. Its views are forgotten, since what they show has changed."""
        if not name.endswith("_") or not isinstance(target := args[0], torch.Tensor):
            raise Unsupported(f"no template has its operator {name}")
        if _storage(target) in self._inputs:
            raise Unsupported("it writes to an input")
        result = self._within(getattr(torch.ops.aten, name[:-1]), args, kwargs)
        value = self.symbolic(result)
        if _storage(result) == _storage(target) or value.value.type is not type_of(target.dtype):
            raise Unsupported(f"no template has its operator {name}")
        self._known = {x: each for x, each in self._known.items() if _storage(x) != _storage(target)}
        self._known[target] = value
        return target


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions, get_decompositions

    activations = [getattr(torch.ops.aten, name) for name in ("elu", "leaky_relu", "hardtanh")]
    return {**core_aten_decompositions(), **get_decompositions(activations)}


class _Spelling(TorchFunctionMode):
    """Spells attention out, so that one form stands for every way of writing it, on any device.

    It also puts fake tensors in the place of those that the function holds.
    """

    def __init__(self, fakes: Mapping[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self._fakes = fakes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: self._fakes.get(x, x), (args, kwargs or {}))
        if func is torch.Tensor.view and not isinstance(args[-1], torch.dtype):
            func = torch.Tensor.reshape  # the strides below are not those of the device's own attention
        return (_attention if func is F.scaled_dot_product_attention else func)(*args, **kwargs)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> torch.Tensor:  # fmt: skip
    if dropout_p:
        raise Unsupported("it draws random numbers")
    if enable_gqa:
        key, value = (
            x.unsqueeze(-3).expand(*x.shape[:-2], query.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3)
            for x in (key, value)
        )
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if is_boolean else attn_mask)
    if is_causal:
        scores = torch.where(torch.ones_like(scores, dtype=torch.bool).tril(), scores, -math.inf)
    result = torch._safe_softmax(scores, -1).to(value.dtype) @ value
    return in_order(result, query.dim_order()) if result.dim() == query.dim() else result
