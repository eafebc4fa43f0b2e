"""Gives one module instance a subclass whose `forward` offers each call to its bound kernels.

A subclass, unlike a closure or a bound method, survives deepcopy, pickle, DataParallel and
`torch.compile(fullgraph=True)`, and reads the module's weights at call time.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import torch
from torch import nn

Result = TypeVar("Result")
DECLINED: Final = object()
swapped_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class _Scope(threading.local):
    def __init__(self) -> None:
        self.functions: tuple[Any, ...] = ()  # the function kernels of the module whose forward is running
        self.inside: Any = None  # the module whose kernel is running, and may call the original


scope = _Scope()


@dataclass(frozen=True)
class Attached:
    """What is bound to one module."""

    forwards: tuple[Any, ...] = ()  # stand in for its forward: `offer(module, args, kwargs)`
    functions: tuple[Any, ...] = ()  # stand in for functions that its forward calls
    outputs: tuple[str, ...] | None = None  # under torch.compile, it returns no others


def per_class(function: Callable[[type[nn.Module]], Result]) -> Callable[[type[nn.Module]], Result]:
    """`functools.cache`, whose own signature does not take a module's class for hashable."""
    cached: Callable[..., Result] = functools.cache(function)
    return cached


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("_autokernel_base", type(module))


def attached(module: nn.Module) -> Attached:
    return vars(module).get("_autokernel", Attached())


def attach(module: nn.Module, kernels: Attached) -> None:
    vars(module)["_autokernel"] = kernels
    module.__class__ = _subclass(original_class(module))
    swapped_modules.add(module)


def detach(module: nn.Module) -> None:
    if "_autokernel_base" in vars(type(module)):
        module.__class__ = original_class(module)
        del vars(module)["_autokernel"]
    elif "_autokernel" in vars(module):  # another library has since subclassed our class, as parametrize does
        vars(module)["_autokernel"] = Attached()
    swapped_modules.discard(module)


def _new_instance(base: type[nn.Module]) -> nn.Module:
    module = object.__new__(_subclass(base))
    swapped_modules.add(module)
    return module


def _only(result: Any, names: tuple[str, ...]) -> Any:
    if isinstance(result, Mapping):
        return type(result)(**{name: value for name, value in result.items() if name in names})
    if isinstance(result, tuple):
        fields = getattr(result, "_fields", None)
        keys = fields or [str(index) for index in range(len(result))]
        kept = [value if key in names else None for key, value in zip(keys, result, strict=True)]
        return type(result)(*kept) if fields else tuple(kept)
    return result


@per_class
def _subclass(base: type[nn.Module]) -> type[nn.Module]:
    original = base.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernels = self._autokernel
        for kernel in kernels.forwards:
            result = kernel.offer(self, args, kwargs)
            if result is not DECLINED:
                return result
        if not kernels.functions and kernels.outputs is None:
            return original(self, *args, **kwargs)
        outer, scope.functions = scope.functions, kernels.functions
        try:
            result = original(self, *args, **kwargs)
        finally:
            scope.functions = outer
        drops = kernels.outputs is not None and torch.compiler.is_dynamo_compiling()
        return _only(result, kernels.outputs) if drops else result

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (base,), self.__getstate__()

    # Dynamo caches compiled code, and counts recompilations, by code object.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_{base.__name__}")
    # Libraries read the class's name and the signature of its forward, so both are kept.
    namespace = {
        "forward": functools.wraps(original)(forward),
        "__reduce_ex__": reduce,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "_autokernel_base": base,
    }
    metaclass: Any = type(base)
    return metaclass(base.__name__, (base,), namespace)
