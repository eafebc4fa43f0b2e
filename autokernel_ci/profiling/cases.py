"""Cases: the kinds of call that a site gets, as data from which inputs can be made."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autokernel_ci.profiling.snapshots import Snapshot, snapshot
from autokernel_ci.runtime.cache_calls import packed_caches, part_name, parts_of
from autokernel_ci.runtime.cache_layout import Layout
from autokernel_ci.runtime.device import dtype_name
from autokernel_ci.runtime.guard import Form, TensorSlot, is_plain
from autokernel_ci.runtime.layout import contiguous_strides, span
from autokernel_ci.runtime.tensors import leaves, map_leaves

MAX_CASES = 8  # distinct cases kept for a site; calls of any further kind run the original
SAMPLE_ELEMENTS = 1 << 16  # real values kept for each tensor of a case
INDEX_DTYPES = (torch.int32, torch.int64)
Axis = tuple[tuple[int, int], ...]  # (tensor, dimension) pairs that change size together


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    stride: tuple[int, ...]
    requires_grad: bool = False
    offset: int = 0  # elements past an aligned address
    scale: float = 1.0  # of random values
    is_weight: bool = field(default=False, repr=False)  # its sizes do not vary
    sample: torch.Tensor | None = field(default=None, compare=False, repr=False)  # real values, flat

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        return span(self.shape, self.stride)

    def resized(self, shape: Sequence[int]) -> "TensorSpec":
        """Dense, with the dimensions in the same order in memory, and still broadcast where it was."""
        stride, step = [0] * len(shape), 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.stride[dim], -dim)):
            if self.stride[dim] or self.shape[dim] == 1:
                stride[dim], step = step, step * max(shape[dim], 1)
        return replace(self, shape=tuple(shape), stride=tuple(stride))

    def __str__(self) -> str:
        dense = self.stride == contiguous_strides(self.shape) or self.numel == 0
        return f"{dtype_name(self.dtype)}{list(self.shape)}" + (
            "" if dense else f" strides {list(self.stride)}"
        )


def tensor(dtype: torch.dtype, *shape: int, **details: Any) -> TensorSpec:
    return TensorSpec(shape, dtype, contiguous_strides(shape), **details)


@dataclass(frozen=True)
class Case:
    """Arguments with a TensorSpec in each tensor's place, and a Snapshot in a config's or a function's.

    A cache is packed, as `runtime.cache_layout` describes.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    count: int = 1  # calls in one step; in a family, 0 for a case that is checked and not timed
    autocast: torch.dtype | None = None
    axes: tuple[Axis, ...] = ()
    optional: bool = False  # beyond the family's contract: a kernel may raise, but not be wrong
    other_axes: tuple[tuple[Axis, ...], ...] = ()  # that fit the call as well, where a size is 1
    # Dimensions that are a fraction of their axis, with the divisor: images, where the axis is of windows.
    fractions: tuple[tuple[tuple[int, int], int], ...] = ()

    @property
    def tensors(self) -> list[TensorSpec]:
        return leaves(TensorSpec, (self.args, self.kwargs))

    @property
    def objects(self) -> list[Any]:
        """Its configs and functions."""
        return [each.restored() for each in leaves(Snapshot, (self.args, self.kwargs))]

    @property
    def takes_cache(self) -> bool:
        return bool(packed_caches(self.args, self.kwargs))

    @property
    def cache_parts(self) -> dict[str, int]:
        """For each tensor and integer of its caches, by name, the index among its tensors."""
        numbered = self.with_tensors(range(len(self.tensors)))
        return parts_of(numbered.args, numbered.kwargs)

    @property
    def written(self) -> list[int]:
        """The indices of the tensors of its caches that the site writes in place."""
        caches, parts = packed_caches(self.args, self.kwargs), self.cache_parts
        return [
            parts[part_name(key, path)] for key, (layout, *_) in caches.items() for path in layout.written
        ]

    def with_tensors(self, tensors: Iterable[Any]) -> "Case":
        remaining = iter(tensors)
        args, kwargs = map_leaves(TensorSpec, lambda _: next(remaining), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    @property
    def sizes(self) -> list[int]:
        """The size of each axis."""
        return [self.tensors[axis[0][0]].shape[axis[0][1]] for axis in self.axes]

    @property
    def alternatives(self) -> list["Case"]:
        """The same call under each of its `other_axes`, to be checked and not timed."""
        return [replace(self, count=0, axes=axes, optional=True, other_axes=()) for axes in self.other_axes]

    def resized(self, sizes: Sequence[int]) -> "Case":
        """The sizes in an axis keep their differences, as a mask stays one longer than a cache."""
        shapes = [list(spec.shape) for spec in self.tensors]
        divisors = dict(self.fractions)
        for axis, old, size in zip(self.axes, self.sizes, sizes, strict=True):
            size += -size % math.lcm(*(divisors.get(place, 1) for place in axis))
            for index, dim in axis:
                shapes[index][dim] += (size - old) // divisors.get((index, dim), 1)
        pairs = zip(self.tensors, shapes, strict=True)
        return self.with_tensors([s if list(s.shape) == shape else s.resized(shape) for s, shape in pairs])

    def dense(self) -> "Case":
        """With the same values, in contiguous tensors. A broadcast tensor stays as it is."""
        return self.with_tensors(
            [
                replace(s, stride=contiguous_strides(s.shape), offset=0) if all(s.stride) else s
                for s in self.tensors
            ]
        )

    def small(self) -> "Case":
        """A few rows of the same kind. The first axis is the longest."""
        return self.resized([min(size, 2 if index else 7) for index, size in enumerate(self.sizes)])

    def form(self, tried: Sequence["Case"] = ()) -> Form:
        """What a guard accepts for this case: its axes are free, and all else is as recorded.

        With `tried`, an axis may be as long as it is in any of those that have the same form.
        """
        free = {place for axis in self.axes for place in axis}
        alike = [self, *(case for case in tried if case.form() == self.form())] if tried else []
        limits = [
            zip(*(case.tensors[n].shape for case in alike), strict=True) for n in range(len(self.tensors))
        ]
        slots = [
            TensorSlot(
                spec.dtype,
                tuple(None if (index, dim) in free else n for dim, n in enumerate(spec.shape)),
                tuple(map(max, limits[index]))
                if any(place[0] == index for place in free) and tried
                else None,
            )
            for index, spec in enumerate(self.tensors)
        ]
        case = self.with_tensors(slots)
        kwargs = {name: _slot(value) for name, value in case.kwargs.items()}
        return Form(_slot(case.args), kwargs, self.autocast, tuple(self._equal_sizes()))

    def _equal_sizes(self) -> Iterator[Axis]:
        specs = self.tensors
        for axis in self.axes:
            groups: dict[int, Axis] = {}
            for index, dim in axis:
                size = specs[index].shape[dim]
                groups[size] = (*groups.get(size, ()), (index, dim))
            yield from (group for group in groups.values() if group[1:])

    def __str__(self) -> str:
        words = [*map(_show, self.args), *(f"{name}={_show(value)}" for name, value in self.kwargs.items())]
        return ", ".join(words) + (f"; autocast to {dtype_name(self.autocast)}" if self.autocast else "")

    def to_json(self) -> dict[str, Any]:
        def plain(spec: TensorSpec) -> dict[str, Any]:
            return {
                "shape": spec.shape,
                "strides": spec.stride,
                "dtype": spec.dtype,
                "grad": spec.requires_grad,
            }

        args, kwargs = map_leaves(TensorSpec, plain, (self.args, self.kwargs))
        data = {"args": args, "kwargs": kwargs, "count": self.count, "autocast": self.autocast}
        return map_leaves(
            torch.dtype, dtype_name, map_leaves(Snapshot, _show, map_leaves(Layout, _show, data))
        )


def with_residuals(alone: Case, with_sum: Case) -> list[Case]:
    """Two cases of a norm, each given a residual. The second also asks for the sum."""
    return [
        replace(alone, kwargs={"residual": alone.tensors[0]}),
        replace(with_sum, kwargs={"residual": with_sum.tensors[0], "keep_sum": True}),
    ]


def _slot(value: Any) -> Any:
    if isinstance(value, (Snapshot, Layout)):
        return value.slot
    return tuple(map(_slot, value)) if isinstance(value, (tuple, list)) else value


def _show(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_show, value))})"
    return str(value) if isinstance(value, TensorSpec) else repr(_slot(value))


class NotReplayable(Exception):
    """A call holds something that cannot be made again from data."""


def describe_call(
    args: Sequence[Any], kwargs: Mapping[str, Any], autocast: torch.dtype | None, objects: bool = False
) -> Case:
    """With `objects`, an argument may also be a config or a function."""

    def argument(value: Any) -> Any:
        return (objects and snapshot(value)) or _describe(value)

    return Case(tuple(map(argument, args)), {k: argument(v) for k, v in kwargs.items()}, autocast=autocast)


def _describe(value: Any) -> Any:
    if is_plain(value):
        needs_gradient = value.requires_grad and torch.is_grad_enabled()
        is_weight = isinstance(value, torch.nn.Parameter)
        return TensorSpec(
            tuple(value.shape), value.dtype, value.stride(), needs_gradient, is_weight=is_weight
        )
    if type(value) in (tuple, list, torch.Size):
        return (list if type(value) is list else tuple)(map(_describe, value))
    if value is None or type(value) in (bool, int, float, str, torch.dtype, Layout):
        return value
    raise NotReplayable(f"it takes a {type(value).__name__}, whose state cannot be recorded and restored")


def with_samples(case: Case, tensors: Sequence[torch.Tensor]) -> Case:
    specs = []
    for spec, real in zip(case.tensors, tensors, strict=True):
        rows = real.detach().reshape(-1, real.shape[-1]) if real.dim() > 1 and real.numel() else real.detach()
        if rows.dim() > 1 and rows.numel():  # whole rows, spread over the tensor
            rows = rows[:: math.ceil(rows.numel() / SAMPLE_ELEMENTS)]
        sample = rows.flatten()[: max(SAMPLE_ELEMENTS, real.shape[-1] if real.dim() > 1 else 0)]
        specs.append(replace(spec, sample=sample.to("cpu", copy=True)))
    return case.with_tensors(specs)
