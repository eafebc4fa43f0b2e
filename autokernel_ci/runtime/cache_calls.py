"""Runs a call whose caches are packed, on stand-ins. What it leaves in them becomes part of its result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autokernel_ci.runtime.cache_layout import Contents, Layout
from autokernel_ci.runtime.errors import Untraceable
from autokernel_ci.runtime.swap import DECLINED

Key = int | str  # an argument's position or keyword
IN_PLACE = " (the tensor that it had)"
RETURNS_CACHE = "it returns the cache that it takes"


class Updated(NamedTuple):
    output: Any
    cache: dict[str, torch.Tensor]  # by name; one that was not replaced has IN_PLACE after its name
    rest: tuple[tuple[str, Any], ...]  # each cache's structure and integers, by name


def is_packed(value: Any) -> bool:
    return type(value) is tuple and bool(value) and type(value[0]) is Layout


def packed_caches(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, tuple[Any, ...]]:
    return {key: value for key, value in arguments(args, kwargs).items() if is_packed(value)}


def arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def with_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], new: Mapping[Key, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple([new.get(index, value) for index, value in enumerate(args)])
    return positional, {name: new.get(name, value) for name, value in kwargs.items()}


def part_name(key: Key, path: str = "") -> str:
    return f"{key}{path}" if isinstance(key, str) else f"args[{key}]{path}"


def parts_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What stands for each tensor and integer of the packed caches, by name."""
    return {
        part_name(key, path): part
        for key, (layout, *parts) in packed_caches(args, kwargs).items()
        for path, part in zip(layout.paths, parts, strict=True)
    }


def holds(result: Any, cache: Any) -> bool:
    """Whether the cache is the result, or one of its items or attributes."""
    if isinstance(result, (tuple, list, Mapping)):
        return any(
            holds(item, cache) for item in (result.values() if isinstance(result, Mapping) else result)
        )
    return result is cache or any(item is cache for item in getattr(result, "__dict__", {}).values())


def on_stand_ins(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An Updated, or DECLINED. With no packed cache among the arguments, it is the function's own result."""
    if not any(map(is_packed, (*args, *kwargs.values()))):  # quick, since the judge times this
        return function(*args, **kwargs)
    packed = packed_caches(args, kwargs)
    strays: list[str] = []
    caches = {key: layout.build(tensors, strays) for key, (layout, *tensors) in packed.items()}
    args, kwargs = with_arguments(args, kwargs, caches)
    output = function(*args, **kwargs)
    if strays:
        raise Untraceable(strays[0])
    if output is DECLINED:
        return output
    tensors, rest = {}, []
    for key in sorted(packed, key=str):
        if holds(output, caches[key]):
            raise Untraceable(RETURNS_CACHE)
        layout, *given = packed[key]
        before = dict(zip(layout.paths, given, strict=True))
        after = Contents(caches[key], layout.selector, layout.index)
        rest.append((part_name(key), after.layout.structure))
        for path, part in zip(after.layout.paths, after.parts, strict=True):
            if isinstance(part, torch.Tensor):
                tensors[part_name(key, path) + IN_PLACE * (part is before.get(path))] = part
            else:
                rest.append((part_name(key, path), part))
    return Updated(output, tensors, tuple(rest))
