"""Reports each call of a module or a traced function while a step runs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from autokernel_ci.profiling.functions import CalledFunction
from autokernel_ci.project.module_calls import forward_through
from autokernel_ci.runtime.binding import Reference, path_pattern
from autokernel_ci.runtime.fingerprint import fingerprint, function_fingerprint, plain_function
from autokernel_ci.runtime.rebind import locate, rebind


@dataclass(eq=False)
class Place:
    """A point of the model at which calls are hooked. Places that get the same calls make one site.

    It is either the modules of one class and settings at one pattern of paths, such as `layers.*.norm`, or
    one function as one class of module calls it.
    """

    original: Callable[..., Any]  # the first such module, or the function
    owner: type[nn.Module]
    digest: str
    modules: dict[str, nn.Module] = field(default_factory=dict)  # the owners, by path
    references: tuple[Reference, ...] = ()  # to a function
    running: nn.Module | None = None  # of its modules, the one that was called last

    @property
    def name(self) -> str:
        return (plain_function(self.original) if self.references else self.owner).__name__


class Listener(Protocol):
    def enter(self, place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None: ...
    def leave(self, place: Place, result: Any) -> None: ...


def find_places(model: nn.Module, functions: Sequence[CalledFunction]) -> list[Place]:
    modules: dict[tuple[type, str, str], Place] = {}
    for path, module in model.named_modules():
        digest = fingerprint(module, integers=False)
        key = (type(module), path_pattern(path), digest)
        modules.setdefault(key, Place(module, type(module), digest)).modules[path] = module
    places = list(modules.values())
    for called in functions:
        owners = {path: module for path, module in model.named_modules() if type(module) is called.owner}
        places.append(
            Place(
                called.function,
                called.owner,
                function_fingerprint(called.function),
                owners,
                called.references,
            )
        )
    return places


@contextmanager
def watching(places: Sequence[Place], listener: Listener) -> Iterator[None]:
    running: list[type[nn.Module]] = []
    functions = {(place.original, place.owner): place for place in places if place.references}

    def reported(place: Place, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = None
        listener.enter(place, args, kwargs)
        try:
            return (result := function(*args, **kwargs))
        finally:
            listener.leave(place, result)

    def run_module(
        place: Place, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        place.running = module
        running.append(place.owner)
        try:
            return reported(place, forward, *args, **kwargs)
        finally:
            running.pop()

    def watch_function(function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            is_running = not torch.compiler.is_compiling() and running  # Dynamo sees only the function
            place = functions.get((function, running[-1])) if is_running else None
            return function(*args, **kwargs) if place is None else reported(place, function, *args, **kwargs)

        vars(watched)["_autokernel_watched"] = function
        return watched

    with ExitStack() as undo:
        locations = [locate(reference, place.owner) for place in places for reference in place.references]
        for location in dict.fromkeys(locations):
            undo.callback(rebind(location, watch_function))
        for place in places:
            for module in () if place.references else place.modules.values():
                undo.enter_context(forward_through(module, functools.partial(run_module, place, module)))
        yield


@contextmanager
def hooked(modules: Mapping[nn.Module, Place], listener: Listener) -> Iterator[None]:
    """For a model that is compiled already: reports the calls that still run in Python, at its graph breaks.

    Dynamo does not guard on hooks, so its graphs stay as they are.
    """

    @torch.compiler.disable
    def enter(module: nn.Module, args: Sequence[Any]) -> None:
        listener.enter(modules[module], args, {})

    @torch.compiler.disable
    def leave(module: nn.Module, args: Sequence[Any], result: Any) -> None:
        listener.leave(modules[module], result)

    with ExitStack() as undo:
        for module in modules:
            undo.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            undo.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
