"""One call of the user's code at a site, and ways to try it out that leave no mark on the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from autokernel_ci.runtime.cache_calls import on_stand_ins, packed_caches, parts_of
from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.layout import dense_strides, memory_order, span
from autokernel_ci.runtime.swap import originals_only, replaced_forward
from autokernel_ci.runtime.tensors import leaves, map_leaves

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Invocation:
    site: Callable[..., Any]  # a module or a function
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_module: bool  # some libraries wrap a function in a module

    @property
    def module(self) -> nn.Module | None:
        return self.site if self.is_module and isinstance(self.site, nn.Module) else None

    @property
    def tensors(self) -> list[torch.Tensor]:
        return leaves(torch.Tensor, self._arguments)

    @property
    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(self.args), dict(sorted(self.kwargs.items()))

    @property
    def cache_parts(self) -> Tensors:
        """The tensors of its packed caches, by name."""
        return parts_of(self.args, self.kwargs)

    @property
    def layers(self) -> tuple[int | None, ...]:
        """For each packed cache, the index of the entry that is this module's."""
        return tuple(layout.index for layout, *_ in packed_caches(self.args, self.kwargs).values())

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def needs_gradient(self) -> bool:
        tensors = [*self.tensors, *self.state().values()]
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def state(self) -> Tensors:
        """The module's parameters, buffers and other tensors, by path."""
        return {
            f"{path}.{name}".lstrip("."): value
            for path, part in (self.module.named_modules() if self.module is not None else ())
            for name, value in (part._parameters | part._buffers | vars(part)).items()
            if isinstance(value, torch.Tensor)
        }

    def buffers(self) -> Tensors:
        """Those of its state that are no parameters."""
        return {path: x for path, x in self.state().items() if not isinstance(x, nn.Parameter)}

    def with_tensors(self, tensors: Sequence[Any]) -> "Invocation":
        remaining = iter(tensors)
        args, kwargs = map_leaves(torch.Tensor, lambda _: next(remaining), self._arguments)
        return replace(self, args=args, kwargs=kwargs)

    def with_stand_ins(self, make: Callable[[int, torch.Tensor], torch.Tensor]) -> "Invocation":
        """`make(index, tensor)` stands in for each tensor, with its attributes, wherever that is passed."""
        tensors, made = self.tensors, list[torch.Tensor]()
        for index, first in enumerate(first_places(tensors)):
            made.append(make(index, tensors[index]) if first == index else made[first])
            if type(tensors[index]) in (torch.Tensor, nn.Parameter):
                vars(made[index]).update(vars(tensors[index]))
        return self.with_tensors(made)

    def run(self) -> Any:
        """The user's code, with no kernel in it, and without the hooks of the module itself."""
        module = self.module
        code = self.site if module is None else functools.partial(replaced_forward(module), module)
        with originals_only():
            return on_stand_ins(code, self.args, self.kwargs)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator["Invocation"]:
        """The call with copies of its tensors. A checkpoint around it does not see what it saves."""
        unseen = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        with self.buffers_kept(), self.uncached_casts(), unseen:
            yield self.with_stand_ins(lambda _, tensor: _copy(tensor))

    def uncached_casts(self) -> torch.autocast:
        """Autocast as it is, but for its cache of weights, which is neither read nor filled."""
        dtype = autocast_dtype(self.device.type)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    @contextlib.contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """Undoes writes to the module's tensors, such as a batch norm's to its statistics."""
        buffers = self.buffers().values()
        saved = [buffer.detach().clone() for buffer in buffers]
        try:
            yield
        finally:
            for buffer, values in zip(buffers, saved, strict=True):
                if not torch.equal(buffer, values):
                    buffer.data.copy_(values)


def first_places(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """For each, the index at which the same object first stands."""
    ids = list(map(id, tensors))
    return tuple(map(ids.index, ids))


def allocate_like(tensor: torch.Tensor, shape: Sequence[Any], strides: Sequence[int]) -> torch.Tensor:
    """Uninitialised and dense, in the order of `strides`, and broadcast where they are 0."""
    sizes = [size if step else 1 for size, step in zip(shape, strides, strict=True)]
    dense = dense_strides(sizes, memory_order(strides))
    steps = [step if old else 0 for step, old in zip(dense, strides, strict=True)]
    empty = torch.empty_strided(tuple(shape), steps, dtype=tensor.dtype, device=tensor.device)
    return empty.requires_grad_(tensor.requires_grad)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, and no leaf, so that the code may write to it."""
    flat = tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))
    copy = flat.clone().as_strided(tensor.shape, tensor.stride()).detach()
    return _Intermediate.apply(copy.requires_grad_()) if tensor.requires_grad else copy


class _Intermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
