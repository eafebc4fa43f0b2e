"""Rebinds the names through which a model calls a function.

The stand-in is the original everywhere but inside the forward of a module that has a kernel for it.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import nn

from autokernel_ci.runtime.binding import Reference
from autokernel_ci.runtime.swap import DECLINED, scope

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
_installed: dict["Location", Callable[[], None]] = {}


class Shadow(ModuleType):
    """One caller's view of an imported module, so that `F.cross_entropy` changes for that caller alone."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self._autokernel_module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._autokernel_module, name)


@functools.cache
def _shadow(module: ModuleType, *place: Any) -> Shadow:
    """Always the same one for a place, since Dynamo drops the code that it compiled for another."""
    return Shadow(module)


def _overridden(shadow: Shadow) -> list[str]:
    return [name for name in vars(shadow) if not name.startswith(("__", "_autokernel"))]


def _get(holder: Any, step: str) -> Any:
    return holder[step[1:]] if step[0] == "[" else getattr(holder, step[1:])


def _set(holder: Any, step: str, value: Any) -> None:
    if step[0] == "[":
        holder[step[1:]] = value
    else:
        setattr(holder, step[1:], value)


@dataclass(frozen=True)
class Location:
    """A reference, found in this process."""

    namespace: dict[str, Any] = field(compare=False, repr=False)
    identity: int
    steps: tuple[str, ...]

    @property
    def function(self) -> Callable[..., Any]:
        """The user's function, whether or not it is rebound."""
        function: Any = functools.reduce(_get, self.steps, self.namespace)
        return getattr(function, "_autokernel_original", function)

    @property
    def is_rebound(self) -> bool:
        return hasattr(functools.reduce(_get, self.steps, self.namespace), "_autokernel_original")


def home_namespace(owner: type[nn.Module]) -> dict[str, Any]:
    return getattr(inspect.unwrap(owner.forward), "__globals__", {})


def locate(reference: Reference, owner: type[nn.Module]) -> Location:
    namespace = vars(importlib.import_module(reference.module)) if reference.module else home_namespace(owner)
    return Location(namespace, id(namespace), reference.steps)


def rebind(location: Location, wrap: Wrap) -> Callable[[], None]:
    """Put `wrap(function)` in the function's place. Returns what undoes that."""
    holder: Any = location.namespace
    shadowed: list[tuple[Any, str, Shadow]] = []
    for depth, step in enumerate(location.steps[:-1], 1):
        value = _get(holder, step)
        if inspect.ismodule(value):
            if not isinstance(value, Shadow):
                value = _shadow(value, location.identity, location.steps[:depth])
                for name in _overridden(value):
                    delattr(value, name)
                _set(holder, step, value)
            shadowed.append((holder, step, value))
        holder = value
    last = location.steps[-1]
    function = _get(holder, last)
    wrapped = wrap(function)
    _set(holder, last, wrapped)

    def undo() -> None:
        if _get(holder, last) is not wrapped:  # another library has patched it since
            return
        if isinstance(holder, Shadow):
            delattr(holder, last[1:])
        else:
            _set(holder, last, function)
        for parent, step, shadow in reversed(shadowed):
            if _overridden(shadow):
                break
            if isinstance(parent, Shadow):
                delattr(parent, step[1:])
            else:
                _set(parent, step, shadow._autokernel_module)

    return undo


@functools.cache
def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        for kernel in scope.functions:
            if kernel.original is original:
                result = kernel.offer(None, args, kwargs)
                if result is not DECLINED:
                    return result
        return original(*args, **kwargs)

    if isinstance(original, nn.Module):
        return _module_stand_in(original, stand_in)
    if inspect.isfunction(original) and not (original.__module__ or "").startswith("torch."):
        functools.update_wrapper(stand_in, original)  # Dynamo would take a look-alike for torch's own
    vars(stand_in).update(_autokernel_original=original, __prepare_scriptable__=lambda: original)
    if operator := torch.jit._builtins._find_builtin(original):  # TorchScript knows these by their ids
        torch.jit._builtins._register_builtin(stand_in, operator)
    return stand_in


def _module_stand_in(original: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """The `kernels` package wraps functions in modules, and unpickles one as `type(the_global)()`."""

    class StandIn:
        _autokernel_original = original

        def __new__(cls) -> Any:
            return type(original)()

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            return getattr(original, name)

    return object.__new__(StandIn)


def install(locations: Iterable[Location]) -> None:
    for location in locations:
        if location not in _installed or not location.is_rebound:
            _installed[location] = rebind(location, _stand_in)


def uninstall_except(needed: set[Location]) -> None:
    for location in [location for location in reversed(_installed) if location not in needed]:
        _installed.pop(location)()


@contextmanager
def suspended() -> Iterator[None]:
    """Every name is the user's own in here, whatever other models have kernels."""
    locations = list(_installed)
    uninstall_except(set())
    try:
        yield
    finally:
        install(locations)
