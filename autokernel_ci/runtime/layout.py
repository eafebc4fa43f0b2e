"""The order of a tensor's dimensions in memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from autokernel_ci.runtime.tensors import named_tensors, with_tensors_replaced

Order = tuple[int, ...]  # the outermost dimension first
CHANNELS_LAST = (0, 2, 3, 1)


def memory_order(strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def rough_layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What stays the same when its sizes change."""
    return tensor.dtype, tensor.requires_grad, tensor.is_contiguous(), memory_order(tensor.stride())


def dense_strides(shape: Sequence[Any], order: Order) -> list[Any]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return strides


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """As torch gives them: an empty dimension counts as one."""
    return tuple(dense_strides([max(size, 1) for size in shape], tuple(range(len(shape)))))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last, gaps included."""
    return math.prod(shape) and 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """Each element once: a broadcast dimension is cut to one."""
    return tensor.detach()[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def in_order(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """Dense, with its dimensions in this order. It is copied only if need be."""
    if tensor.permute(order).is_contiguous():
        return tensor
    inverse = [order.index(dim) for dim in range(len(order))]
    return tensor.permute(order).contiguous().permute(inverse)


def laid_out(result: Any, orders: Sequence[Order] | None) -> Any:
    """A result with an order for each of its tensors. Dynamo can trace the first two kinds."""
    if not orders:
        return result
    if isinstance(result, torch.Tensor):
        return in_order(result, orders[0])
    if type(result) is tuple and all(isinstance(x, torch.Tensor) for x in result):
        return tuple([in_order(x, order) for x, order in zip(result, orders, strict=True)])
    outputs = zip(named_tensors(result).values(), orders, strict=True)
    return with_tensors_replaced(result, {id(x): in_order(x, order) for x, order in outputs})
