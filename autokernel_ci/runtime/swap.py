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
from torch.compiler import is_dynamo_compiling

Result = TypeVar("Result")
DECLINED: Final = object()
swapped_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class _Scope(threading.local):
    def __init__(self) -> None:
        self.functions: tuple[Any, ...] = ()  # the function kernels of the module whose forward is running
        self.inside: Any = None  # the module whose kernel is running, and may call the original


scope = _Scope()


def set_scope(name: str, value: Any) -> None:
    """For a change that the caller undoes. In a checkpointed block, Dynamo would break its graph even so."""
    if is_dynamo_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_set, name, value)
    else:
        setattr(scope, name, value)


def _set(name: str, value: Any) -> None:
    setattr(scope, name, value)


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


def _exports() -> bool:
    """Runs while Dynamo traces. Asked directly, torch 2.11's says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


vars(_exports)["_dynamo_marked_constant"] = True


def _only(result: Any, names: tuple[str, ...]) -> Any:
    """A result that lacks one of them is of another kind of call, such as one with no labels, and stays."""
    kind: Any = type(result)
    fields = getattr(kind, "_fields", None)
    if isinstance(result, Mapping):
        parts = dict(result.items())
    elif isinstance(result, (tuple, list)):
        parts = dict(zip(fields or [str(index) for index in range(len(result))], result, strict=True))
    else:
        parts = {name: getattr(result, name) for name in getattr(kind, "__dataclass_fields__", ())}
    if any(parts.get(name) is None for name in names):
        return result
    if isinstance(result, Mapping):
        return kind(**{name: parts[name] for name in names})
    kept = {name: value if name in names else None for name, value in parts.items()}
    return kind(kept.values()) if isinstance(result, (tuple, list)) and not fields else kind(**kept)


@per_class
def _subclass(base: type[nn.Module]) -> type[nn.Module]:
    original = base.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernels = self._autokernel
        for kernel in kernels.forwards:
            result = kernel.offer(self, args, kwargs)
            if result is not DECLINED:
                return result
        if kernels.functions:
            outer = scope.functions
            set_scope("functions", kernels.functions)
            try:
                result = original(self, *args, **kwargs)
            finally:
                set_scope("functions", outer)
        else:
            result = original(self, *args, **kwargs)
        if kernels.outputs and is_dynamo_compiling() and not _exports():
            return _only(result, kernels.outputs)
        return result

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
