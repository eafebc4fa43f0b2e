"""Finds the functions that a model's modules call, and the names through which they reach them."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from autokernel_ci.project.module_calls import forward_through
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.binding import Reference
from autokernel_ci.runtime.fingerprint import code_names
from autokernel_ci.runtime.rebind import home_namespace

_PLUMBING = ("torch", "autokernel_ci", "contextlib", "functools")
_Callee = CodeType | Callable[..., Any]  # Python code, or one of torch's built-in layers


@dataclass(frozen=True)
class CalledFunction:
    function: Callable[..., Any]
    owner: type[nn.Module]  # the class of the innermost module that was running
    references: tuple[Reference, ...]


def called_functions(workload: LoadedWorkload) -> list[CalledFunction]:
    found: dict[tuple[Callable[..., Any], type[nn.Module]], dict[Reference, None]] = {}
    registries = functools.cache(_registry_entries)
    for (callee, caller, owner), namespace in _trace(workload).items():
        home = "" if namespace is home_namespace(owner) else namespace.get("__name__")
        if home is None or (home and getattr(sys.modules.get(home), "__dict__", None) is not namespace):
            continue
        named = [(f, Reference(home, steps)) for steps, f in _named(namespace, caller) if _is(f, callee)]
        if not named and isinstance(callee, CodeType) and "." not in callee.co_qualname:
            package = str(namespace.get("__name__")).partition(".")[0]
            own = home_namespace(owner).get("__name__")
            named = [
                (f, Reference("", reference.steps) if reference.module == own else reference)
                for f, reference in registries(package)
                if _is(f, callee)
            ]
        for function, reference in named:
            found.setdefault((function, owner), {})[reference] = None
    return [CalledFunction(function, owner, tuple(refs)) for (function, owner), refs in found.items()]


def _trace(workload: LoadedWorkload) -> dict[tuple[_Callee, CodeType, type[nn.Module]], dict[str, Any]]:
    """Who called what with a tensor, in which module. The values are the callers' globals."""
    calls: dict[tuple[_Callee, CodeType, type[nn.Module]], dict[str, Any]] = {}
    running: list[type[nn.Module]] = []

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        caller, callee = (frame.f_back, frame.f_code) if event == "call" else (frame, argument)
        if event not in ("call", "c_call") or not running or caller is None:
            return
        if str(caller.f_globals.get("__name__")).partition(".")[0] in _PLUMBING:
            return
        if event == "c_call":
            wanted = getattr(callee, "__module__", None) == "torch._C._nn"
        else:
            wanted = any(map(_holds_tensor, frame.f_locals.values()))
        if wanted:
            calls[callee, caller.f_code, running[-1]] = caller.f_globals

    def run(owner: type[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append(owner)
        try:
            return forward(*args, **kwargs)
        finally:
            running.pop()

    workload.reset()
    with ExitStack() as undo:
        for module in workload.model.modules():
            undo.enter_context(forward_through(module, functools.partial(run, type(module))))
        undo.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(on_event)
        workload.step()
    return calls


def _holds_tensor(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value]
    return any(isinstance(item, torch.Tensor) for item in items)


def _is(function: Any, callee: _Callee) -> bool:
    if isinstance(function, nn.Module):  # a global that is a module with no state serves as a function
        return callee is nn.Module.__call__.__code__ and not function.state_dict()
    return function is callee or (inspect.isfunction(function) and function.__code__ is callee)


def _named(namespace: dict[str, Any], caller: CodeType) -> Iterator[tuple[tuple[str, ...], Any]]:
    """What the caller's code can spell: a global, or a dotted name through imported modules."""
    names = dict.fromkeys(code_names(caller))
    queue: list[tuple[tuple[str, ...], Any]] = [((f"[{n}",), namespace[n]) for n in names if n in namespace]
    while queue:
        steps, value = queue.pop(0)
        if isinstance(value, ModuleType) and len(steps) < 4:
            queue += [((*steps, f".{name}"), vars(value)[name]) for name in names if name in vars(value)]
        else:
            yield steps, value


def _registry_entries(package: str) -> list[tuple[Any, Reference]]:
    """Functions in a package's global dictionaries, and in those of its global objects."""
    entries, seen = [], set()
    for name, module in sorted(sys.modules.items()):
        if name.partition(".")[0] != package:
            continue
        for steps, table in _tables(getattr(module, "__dict__", {})):
            if id(table) not in seen:
                seen.add(id(table))
                entries += [
                    (function, Reference(name, (*steps, f"[{key}")))
                    for key, function in dict.items(table)
                    if isinstance(key, str) and inspect.isfunction(function)
                ]
    return entries


def _tables(namespace: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], dict[Any, Any]]]:
    for name, value in list(namespace.items()):
        if type(value) is dict and not name.startswith("__"):
            yield (f"[{name}",), value
        elif name.isupper():
            attributes = {**vars(type(value)), **getattr(value, "__dict__", {})}
            yield from (
                ((f"[{name}", f".{key}"), item) for key, item in attributes.items() if type(item) is dict
            )
