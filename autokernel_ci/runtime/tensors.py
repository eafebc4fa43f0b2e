"""Walks the nested values that models take and return."""

import inspect
import math
import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

_MAX_DEPTH = 6


def named_tensors(
    value: Any, name: str = "", depth: int = 0, convert: Callable[[Any], Any] | None = None
) -> dict[str, torch.Tensor]:
    """Every tensor in a value, by dotted path. It looks inside objects too, such as a KV cache.

    Each part of the value goes through `convert` first.
    """
    value = convert(value) if convert else value
    if isinstance(value, torch.Tensor):
        return {name or "output": value}
    if depth > _MAX_DEPTH or isinstance(value, nn.Module) or inspect.ismodule(value) or callable(value):
        return {}
    if isinstance(value, (tuple, list)):
        items: Any = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        items = value.items() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).items()
    found: dict[str, torch.Tensor] = {}
    for key, item in items:
        found |= named_tensors(item, f"{name}.{key}" if name else str(key), depth + 1, convert)
    return found


def with_tensors_replaced(value: Any, new: Mapping[int, torch.Tensor]) -> Any:
    """A result with other tensors for those whose ids are given. All but tuples are changed in place."""
    if isinstance(value, torch.Tensor):
        return new.get(id(value), value)
    if not named_tensors(value):
        return value
    if isinstance(value, tuple):
        items = [with_tensors_replaced(item, new) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    holder = value if isinstance(value, (list, MutableMapping)) else vars(value)
    for key, item in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
        holder[key] = with_tensors_replaced(item, new)
    return value


def map_leaves(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and dicts with `change` applied to each leaf of this kind."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(map_leaves(kind, change, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(kind, change, item) for key, item in value.items()}
    return value


def leaves(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(kind, found.append, value)
    return found


def sample(tensor: torch.Tensor, limit: int, seed: int = 0) -> torch.Tensor:
    """A flat copy. Past `limit`, both ends and every nth element, with n coprime to the shape."""
    flat = tensor.detach().reshape(-1)
    if flat.numel() <= limit:
        return flat.clone()
    step = 2 * math.ceil(flat.numel() / limit)
    while math.gcd(step, flat.numel()) > 1:
        step += 1
    return torch.cat(
        [flat[: limit // 8], flat[random.Random(seed).randrange(step) :: step], flat[-limit // 8 :]]
    )


def count_bytes(value: Any) -> int:
    """What reading or writing each tensor once would move. A broadcast dimension counts once."""
    total = 0
    for tensor in named_tensors(value).values():
        size = tensor.element_size()
        if tensor.is_nested or tensor.layout != torch.strided:
            total += size * tensor.numel()
            continue
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else min(length, 1)
        total += size
    return total
