"""Finds a case's axes: the sizes, such as batch and length, that the original lets vary.

Equal sizes need not be one axis, since a batch of 8 may meet 8 heads. So dimensions are tied by where they
stand in their tensors, and a guess counts only if the original runs with each axis at a size of its own.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autokernel_ci.profiling.cases import INDEX_DTYPES, Axis, Case, TensorSpec
from autokernel_ci.profiling.inputs import call, make_tensors

_MAX_GUESSES = 64  # for one axis
_MAX_ALTERNATIVES = 3  # as for batch, length and both
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31)  # so that no guess runs because one size divides another


def with_axes(original: Callable[..., Any], case: Case, device: torch.device) -> Case:
    """Each axis holds one dimension of the first tensor. The longest comes first."""
    specs = case.tensors
    indices = [s.sample for s in specs if s.dtype in INDEX_DTYPES and s.sample is not None]
    # A shorter axis could leave an index out of range, which on a GPU is fatal to the process.
    if indices and not (isinstance(original, nn.Module) and original.state_dict()):
        device = torch.device("cpu")
    elif indices and any(spec.dtype.is_floating_point for spec in specs):
        return case
    return with_axes_along(
        original, case, device, () if specs[0].is_weight else range(_leading_dims(specs[0]))
    )


def with_axes_along(
    original: Callable[..., Any], case: Case, device: torch.device, dims: Sequence[int]
) -> Case:
    """Adds an axis for each of these dimensions of the first tensor that the original lets vary."""
    specs, sizes = case.tensors, case.sizes
    first = specs[0]

    def runs(axes: tuple[Axis, ...], sizes: Sequence[int]) -> bool:
        return runs_at(original, replace(case, axes=axes).resized(sizes), device)

    for dim in sorted(dims, key=lambda dim: (-first.shape[dim], -dim)):
        used = {*sizes, *(size for spec in specs for size in spec.shape)}
        size = next((prime for prime in _PRIMES if prime not in used), _PRIMES[0])
        axes = itertools.islice(_guesses(case, dim), _MAX_GUESSES)
        guesses = (replace(case, axes=(*case.axes, axis)) for axis in axes)
        for guess in itertools.chain(guesses, () if dim else _with_fractions(case)):
            if runs_at(original, guess.resized([*sizes, size]), device):
                case, sizes = guess, [*sizes, size]
                break
    alternatives = (axes for axes in _with_broadcasts(case) if runs(axes, sizes))
    return replace(case, other_axes=tuple(itertools.islice(alternatives, _MAX_ALTERNATIVES)))


def _with_fractions(case: Case) -> Iterator[Case]:
    """The first tensor's batch may count windows, where another's counts the images that have them."""
    batch, axis = case.tensors[0].shape[0], next(_guesses(case, 0))
    taken = {place for each in (axis, *case.axes) for place in each}
    for index, spec in enumerate(case.tensors):
        is_free = spec.shape and not spec.is_weight and (index, 0) not in taken
        if is_free and 0 < spec.shape[0] < batch and batch % spec.shape[0] == 0:
            fraction = (index, 0), batch // spec.shape[0]
            yield replace(case, axes=(*case.axes, (*axis, (index, 0))), fractions=(fraction,))


def _leading_dims(spec: TensorSpec) -> int:
    """The last dimension of a floating-point tensor is its width, unless the original shows otherwise."""
    return len(spec.shape) - spec.dtype.is_floating_point


def _guesses(case: Case, dim: int) -> Iterator[Axis]:
    """The axes that this dimension of the first tensor may be part of, the likeliest first.

    The dimensions that line up with it are tried alone, then with one or two more of the same size, such as
    a mask's columns. Only then are any of them left out.
    """
    first, taken = case.tensors[0], {place for axis in case.axes for place in axis}
    roles: dict[Any, list[tuple[int, int]]] = defaultdict(list)  # keys and values change alike
    for index, spec in enumerate(case.tensors):
        for other, size in enumerate(spec.shape if index and not spec.is_weight else ()):
            if size == first.shape[dim] and (index, other) not in taken:
                roles[_lines_up(first, dim, spec, other), spec.shape[:-1], other].append((index, other))
    likely = [places for (lines_up, *_), places in roles.items() if lines_up]
    unlikely = [places for (lines_up, *_), places in roles.items() if not lines_up]
    for kept in _subsets(likely, range(len(likely), -1, -1)):
        for added in _subsets(unlikely, range(3)):
            yield ((0, dim), *sorted(itertools.chain(*kept, *added)))


def _subsets(items: Sequence[Any], counts: range) -> Iterator[tuple[Any, ...]]:
    return (subset for count in counts for subset in itertools.combinations(items, count))


def _lines_up(first: TensorSpec, dim: int, spec: TensorSpec, other: int) -> bool:
    """Tensors of one rank line up by position. Others share the batch, which leads, or what follows it."""
    if other >= _leading_dims(spec):
        return False
    if len(spec.shape) == len(first.shape):
        return other == dim
    return (other == 0) == (dim == 0) or _leading_dims(spec) - other == _leading_dims(first) - dim


def _with_broadcasts(case: Case) -> Iterator[tuple[Axis, ...]]:
    """An axis of size 1 cannot show whether a table or a mask grows with it, or is broadcast along it."""
    specs = case.tensors
    kinds = [(len(spec.shape), spec.shape[-1:], spec.dtype) for spec in specs]
    never_broadcast = {i for i, kind in enumerate(kinds) if kind == kinds[0]} | {*case.cache_parts.values()}
    choices = [
        dict.fromkeys([axis, tuple(place for place in axis if size > 1 or place[0] in never_broadcast)])
        for axis, size in zip(case.axes, case.sizes, strict=True)
    ]
    return (axes for axes in itertools.product(*choices) if axes != case.axes)


def runs_at(original: Callable[..., Any], case: Case, device: torch.device) -> bool:
    buffers = [(b, b.clone()) for b in original.buffers()] if isinstance(original, nn.Module) else []
    try:
        with torch.no_grad():
            call(original, case, make_tensors(case, device, "real", 0))
    except Exception:
        return False
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
    return True
