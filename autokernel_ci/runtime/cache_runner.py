"""Runs a kernel on the user's own cache, and puts the cache back if the kernel raises or declines.

The checks see the call with its caches packed, so they never touch the user's.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from autokernel_ci.runtime.answers import Runner, no_answer
from autokernel_ci.runtime.cache_calls import Key, arguments, with_arguments
from autokernel_ci.runtime.cache_layout import Contents, NotPlain, index_of
from autokernel_ci.runtime.declines import REFUSALS, Reason, Refusal
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.runtime.layout import span, writable
from autokernel_ci.runtime.modes import is_transformed
from autokernel_ci.runtime.objects import CacheSlot, slot_for
from autokernel_ci.runtime.swap import DECLINED
from autokernel_ci.runtime.tensors import leaves

_OVERLAPS = Refusal(Reason.CACHE, "a tensor that the site writes shares memory with another")


@dataclass(frozen=True)
class _Argument:
    selector: str | None
    written: frozenset[str]


class CacheRunner:
    """`choose(module, args, kwargs, place)` gives the runner for a packed call."""

    def __init__(self, guard: Guard, choose: Callable[..., Runner]) -> None:
        self._choose = choose
        self._arguments: dict[Key, _Argument] = {}
        self._places: dict[int | None, Any] = {}  # for each layer, where its calls found their answer
        for form in guard.forms:
            for key, value in arguments(form.args, form.kwargs).items():
                for slot in leaves(CacheSlot, value):
                    known = self._arguments[key].written if key in self._arguments else frozenset()
                    self._arguments[key] = _Argument(slot.selector, known | set(slot.written))

    def runner(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner:
        """For this one call."""
        if is_transformed():
            return REFUSALS[Reason.TRANSFORMED]
        given = arguments(args, kwargs)
        if not (tensors := leaves(torch.Tensor, list(given.values()))):
            return REFUSALS[Reason.ARGUMENTS]
        caches, index = {}, None
        try:
            for key, argument in self._arguments.items():
                if slot_for(given.get(key)):
                    index = index_of(module, argument.selector)
                    caches[key] = Contents(given[key], argument.selector, index)
        except NotPlain as error:
            return Refusal(Reason.CACHE, str(error))
        if len({id(given[key]) for key in caches}) < len(caches):
            return Refusal(Reason.CACHE, "it is passed twice")
        packed = {key: contents.packed(tensors[0].device) for key, contents in caches.items()}
        place = self._places.get(index) or self._places.setdefault(
            index, SimpleNamespace(known_runner=no_answer)
        )
        run = self._choose(module, *with_arguments(args, kwargs, packed), place)
        if type(run) is Refusal:
            return run
        written = [
            part
            for key, contents in caches.items()
            for path, part in zip(contents.layout.paths, contents.parts, strict=True)
            if path in self._arguments[key].written and isinstance(part, torch.Tensor)
        ]
        if written and _overlap(written, tensors + leaves(torch.Tensor, [c.parts for c in caches.values()])):
            return _OVERLAPS
        undoers = [restorer(written), *(contents.undoer() for contents in caches.values())]
        return functools.partial(_run_or_undo, run, undoers)


def _run_or_undo(run: Runner, undoers: Sequence[Callable[[], None]], *call: Any) -> Any:
    result = DECLINED
    try:
        return (result := run(*call))
    finally:
        if result is DECLINED:  # it is also that if the kernel has raised
            for undo in undoers:
                undo()


def restorer(tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """It gives the tensors back the values that they have now."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        for tensor, values in saved:
            writable(tensor).copy_(values[tuple(map(slice, writable(tensor).shape))])

    return restore


def _overlap(written: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> bool:
    """The checks run on separate copies, where a write to one tensor never shows in another."""

    def extent(tensor: torch.Tensor) -> tuple[int, int]:
        return tensor.data_ptr(), tensor.data_ptr() + span(tensor.shape, tensor.stride()) * tensor.itemsize

    extents = list(map(extent, tensors))
    return any(
        sum(max(start, low) < min(end, high) for low, high in extents) > 1
        for start, end in map(extent, written)
    )
