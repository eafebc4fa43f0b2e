"""Runs a function of tensors on fake ones, and follows its ATen operators with symbolic tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autokernel_ci.fusion.axes import Axes, Unsupported, joined, leaves, new_axes
from autokernel_ci.fusion.program import Buffer, Program, Store
from autokernel_ci.fusion.rules import RULES
from autokernel_ci.fusion.simplify import simplified
from autokernel_ci.fusion.tensors import FLOATS, Symbolic, type_of
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.layout import in_order, memory_order, writable
from autokernel_ci.runtime.modes import unobserved


def lower(function: Callable[..., Any], examples: Sequence[torch.Tensor], device: torch.device) -> Program:
    """Only the examples' shapes, strides and dtypes count. It runs under the caller's autocast."""
    inputs = [_buffer(f"t{number}", example) for number, example in enumerate(examples)]
    with unobserved(), torch.no_grad(), FakeTensorMode():
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in examples]
        tracer = _Tracer()
        for fake, buffer in zip(fakes, inputs, strict=True):
            tracer.known[fake] = Symbolic(buffer.load(type_of(buffer.dtype)), buffer.dims)
        try:
            with _Spelling(), tracer:
                results = tree_leaves(function(*fakes))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Unsupported(f"it cannot be traced: {describe(error)}") from error
    for axes in tracer.loops:
        if len(set(leaves(axes))) < len(leaves(axes)):
            raise Unsupported("it pairs a dimension with another of the same tensor")
    if any(result.dtype not in FLOATS for result in results):
        raise Unsupported("a result is not of floating point")
    stores = [
        Store.filling(_resolved(Buffer(f"out{n}", tracer.known[x].dims, x.dtype, x.dim_order())), value)
        for n, (x, value) in enumerate(
            zip(results, simplified(tracer.known[x].value for x in results), strict=True)
        )
    ]
    return Program(tuple(map(_resolved, inputs)), tuple(stores))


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
    def __init__(self) -> None:
        super().__init__()
        self.known: dict[torch.Tensor, Symbolic] = {}
        self.loops: list[Axes] = []  # of each operator: no axis may be in one twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        if name not in RULES:
            with self:
                decomposed = _decompositions().get(func, func.decompose)(*args, **kwargs)
            if decomposed is NotImplemented:
                raise Unsupported(f"no template has its operator {name}")
            return decomposed
        if any(isinstance(x, torch.Tensor) and x not in self.known for x in tree_leaves((args, kwargs))):
            raise Unsupported("it reads a tensor that is none of its inputs")
        result = func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, self.known.__getitem__, (args, kwargs))
        lowered = tree_leaves(RULES[name](result, *args, **kwargs))
        for fake, symbolic in zip(tree_leaves(result), lowered, strict=False):
            self.known[fake] = symbolic
            summed = (
                each.consumed for each in (symbolic.value, *symbolic.value.args) if each.op == "product"
            )
            self.loops.append(joined(symbolic.dims) + (next(summed, ()) if name.endswith("mm") else ()))
        return result


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


class _Spelling(TorchFunctionMode):
    """Spells attention out, so that one form stands for every way of writing it, on any device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.view and not isinstance(args[-1], torch.dtype):
            func = torch.Tensor.reshape  # the strides below are not those of the device's own attention
        return (_attention if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))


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
