"""Finds the modules in whatever holds them, such as a pipeline, a trainer or a dict of models."""

import inspect
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import nn

_MAX_DEPTH = 4
_PLAIN = (str, bytes, int, float, type(None), type)


class HeldModules(nn.Module):
    """Has the modules of a holder as its children, under the holder's names for them. It is never called."""


def as_module(model: Any) -> nn.Module | None:
    """The module itself, or one whose children are those that `model` holds. None if it holds none."""
    model = model.__self__ if inspect.ismethod(model) else model
    if isinstance(model, nn.Module):
        return model
    root, seen = HeldModules(), {id(model): model}
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), model)])
    while queue:  # breadth first, so a module that is held twice goes by its shorter path
        path, holder = queue.popleft()
        for key, item in _members(holder):
            if isinstance(item, _PLAIN) or id(item) in seen:
                continue
            seen[id(item)], place = item, (*path, str(key).replace(".", "_") or "_")
            if isinstance(item, nn.Module):
                _put(root, place, item)
            elif len(place) < _MAX_DEPTH:
                queue.append((place, item))
    return root if root._modules else None


def _members(holder: Any) -> Iterable[tuple[Any, Any]]:
    """It reads no property, since one may do work or load a model."""
    if isinstance(holder, dict):
        return holder.items()
    if isinstance(holder, (tuple, list)):
        return zip(getattr(holder, "_fields", range(len(holder))), holder, strict=True)
    if inspect.ismodule(holder) or inspect.isroutine(holder):
        return ()
    return (dict(getattr(holder, "__dict__", {})) | slots_of(holder)).items()


def slots_of(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value) if hasattr(type(value), "__slots__") else None
    return state[1] if isinstance(state, tuple) else {}


def _put(parent: Any, path: tuple[str, ...], module: nn.Module) -> None:
    """`add_module` would refuse a name that a module has a method for, such as "train" or "eval"."""
    for name in path[:-1]:
        parent = parent._modules.setdefault(name, HeldModules())
    parent._modules[path[-1]] = module
