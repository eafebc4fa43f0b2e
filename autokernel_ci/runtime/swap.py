"""Gives one module instance a subclass whose `forward` offers each call to its bound kernels.

A subclass, unlike a closure or a bound method, survives deepcopy, pickle, DataParallel and
`torch.compile(fullgraph=True)`, and reads the module's weights at call time.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, Final, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
DECLINED: Final = object()
swapped_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_OF_EACH_CLASS = {"__doc__", "__abstractmethods__", "_abc_impl"}


class _Scope(threading.local):
    def __init__(self) -> None:
        self.functions: tuple[Any, ...] = ()  # the function kernels of the module whose forward is running
        self.inside: Any = None  # the module whose kernel is running, and may call the original
        self.originals_only = False
        self.recipe: str | None = None  # the digest of the one whose compiled code is running


scope = _Scope()


@contextlib.contextmanager
def originals_only() -> Iterator[None]:
    """No kernel takes a call in here."""
    outer, scope.originals_only = scope.originals_only, True
    try:
        yield
    finally:
        scope.originals_only = outer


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
    steps: tuple[tuple[str, Any], ...] = ()  # of recipes, each with the method that it stands in for


def per_class(function: Callable[..., Result]) -> Callable[..., Result]:
    """`functools.cache`, whose own signature does not take a module's class for hashable."""
    cached: Callable[..., Result] = functools.cache(function)
    return cached


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("_autokernel_base", type(module))


def replaced_forward(module: nn.Module) -> Callable[..., Any]:
    """The function that the module's kernels stand in for."""
    return getattr(type(module), "_autokernel_heir", type(module)).forward


def attached(module: nn.Module) -> Attached:
    return vars(module).get("_autokernel", Attached())


def attach(module: nn.Module, kernels: Attached) -> None:
    vars(module)["_autokernel"] = kernels
    module.__class__ = _subclass(original_class(module), frozenset(name for name, _ in kernels.steps))
    swapped_modules.add(module)


def detach(module: nn.Module) -> None:
    if "_autokernel_base" in vars(type(module)):
        module.__class__ = original_class(module)
        vars(module).pop("_autokernel", None)
    elif "_autokernel" in vars(module):  # another library has since subclassed our class, as parametrize does
        vars(module)["_autokernel"] = Attached()
    swapped_modules.discard(module)


def _new_instance(base: type[nn.Module], methods: frozenset[str] = frozenset()) -> nn.Module:
    module = object.__new__(_subclass(base, methods))
    swapped_modules.add(module)
    return module


def trace_time_constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@trace_time_constant
def _exports() -> bool:
    """Runs while Dynamo traces. Asked directly, torch 2.11's says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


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
def _heir(base: type[nn.Module]) -> type[nn.Module]:
    """An empty subclass, through which Dynamo can read the class's `forward`.

    It cannot read that of a class that was given to `allow_in_graph`, as most blocks of diffusers are.
    """
    return _derived(type(base), base, {"__module__": base.__module__})


def _derived(metaclass: Any, base: type[nn.Module], namespace: dict[str, Any]) -> type[nn.Module]:
    """It overrides only `namespace`, though `__init_subclass__` may wrap a method or reset a constant."""
    kind = metaclass(base.__name__, (base,), dict(namespace))
    for name in vars(kind).keys() - _OF_EACH_CLASS:
        if name in namespace:
            type.__setattr__(kind, name, namespace[name])
        elif hasattr(base, name):
            type.__delattr__(kind, name)
    return kind


def _forward_for(base: type[nn.Module]) -> Callable[..., Any]:
    """It reads no global, since it gets those of the original, which is where TorchScript looks for names."""
    heir = _heir(base)
    nothing, declined, this_scope, change_traced, only = Attached(), DECLINED, scope, set_scope, _only
    change_eagerly = functools.partial(setattr, scope)
    attribute, is_compiled, exports = getattr, is_dynamo_compiling, _exports

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A new instance of the class has no kernels, and a library's wrapper may call this after `remove`.
        kernels = attribute(self, "_autokernel", nothing)
        for name, step in kernels.steps:
            if name == "forward" and (result := step.offer(self, args, kwargs)) is not declined:
                return result
        for kernel in kernels.forwards:
            result = kernel.offer(self, args, kwargs)
            if result is not declined:
                return result
        if kernels.functions:
            # After a graph break this frame runs eagerly, and Dynamo would compile a function that it calls.
            outer, change = this_scope.functions, change_traced if is_compiled() else change_eagerly
            change("functions", kernels.functions)
            try:
                result = heir.forward(self, *args, **kwargs)
            finally:
                change("functions", outer)
        else:
            result = heir.forward(self, *args, **kwargs)
        if kernels.outputs and is_compiled() and not exports():
            return only(result, kernels.outputs)
        return result

    # Dynamo caches compiled code, and counts recompilations, by code object.
    code = forward.__code__.replace(co_name=f"forward_{base.__name__}")
    namespace = {"__name__": __name__, "__builtins__": __builtins__}
    # Libraries read the signature of a class's forward.
    return functools.update_wrapper(FunctionType(code, namespace, closure=forward.__closure__), base.forward)


def _method_for(base: type[nn.Module], name: str) -> Any:
    """Offers a call to the steps for it. The class may have a method, or a property that gives a function."""
    heir, inherited = _heir(base), inspect.getattr_static(base, name)

    def stock_of(self: Any) -> Any:
        return getattr(heir, name).__get__(self)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _offer_to_steps(self, name, stock_of(self), *args, **kwargs)

    def function(self: Any) -> Any:
        stock = stock_of(self)
        if is_dynamo_compiling():
            return stock
        return functools.update_wrapper(functools.partial(_offer_to_steps, self, name, stock), stock)

    return (
        inherited.getter(function) if isinstance(inherited, property) else functools.wraps(inherited)(method)
    )


def _offer_to_steps(module: nn.Module, name: str, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    for own, step in attached(module).steps:
        if own == name and (result := step.offer(stock, args, kwargs)) is not DECLINED:
            return result
    return stock(*args, **kwargs)


@per_class
def _subclass(base: type[nn.Module], methods: frozenset[str]) -> type[nn.Module]:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (base, methods), self.__getstate__()

    def prepare_scriptable(self: Any) -> Any:
        """TorchScript compiles the source of the function that `forward` wraps."""
        forward: Any = functools.update_wrapper(vars(subclass)["forward"], base.forward)
        names = inspect.getclosurevars(base.forward).nonlocals
        forward.__globals__.update({**base.forward.__globals__, **names, "__name__": __name__})
        own = getattr(base, "__prepare_scriptable__", None)
        return own(self) if own else self

    namespace = {
        "forward": _forward_for(base),
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": prepare_scriptable,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "_autokernel_heir": _heir(base),
        **{name: _method_for(base, name) for name in methods - {"forward"}},
    }
    namespace["_autokernel_forward"] = namespace["forward"]  # whatever a subclass or an instance puts over it
    metaclass: Any = type(base)
    subclass = _derived(_metaclass(metaclass), base, namespace)
    type.__setattr__(subclass, "_autokernel_base", base)
    return subclass


@per_class
def _metaclass(own: Any) -> Any:
    """`type(module).scale = 2` is meant for the user's class and all of its instances."""

    def set_attribute(kind: type, name: str, value: Any) -> None:
        base = vars(kind).get("_autokernel_base")
        if base is None:
            own.__setattr__(kind, name, value)
            return
        if name == "forward":  # the new one may call the one that it was read as, which must not lead back
            old = vars(kind)["forward"]
            old.__closure__[old.__code__.co_freevars.index("heir")].cell_contents = SimpleNamespace(
                forward=base.forward
            )
            vars(old)["_autokernel_replaced"] = base.forward
            is_restored = getattr(value, "__code__", None) == old.__code__
            base.forward = vars(value).get("_autokernel_replaced", value) if is_restored else value
            type.__setattr__(kind, name, forward := _forward_for(base))
            type.__setattr__(kind, "_autokernel_forward", forward)
        else:
            setattr(base, name, value)

    def delete_attribute(kind: type, name: str) -> None:
        base = vars(kind).get("_autokernel_base")
        own.__delattr__(kind, name) if base is None else delattr(base, name)

    return type(own.__name__, (own,), {"__setattr__": set_attribute, "__delattr__": delete_attribute})
