"""A program: a region as loops over axes, with the buffers that it loads and what it stores."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

from autokernel_ci.fusion.axes import Axes, Axis, Fixed, Index, extent, joined
from autokernel_ci.fusion.simplify import simplified
from autokernel_ci.fusion.values import Value, at, find, substituted, walk
from autokernel_ci.runtime.layout import Order


@dataclass(frozen=True)
class Buffer:
    name: str
    dims: tuple[Axes, ...]
    dtype: torch.dtype
    order: Order  # of its dimensions in memory, as recorded
    is_dense: bool = True
    repeats: tuple[int, ...] = ()  # the dimensions that have a stride of 0

    @property
    def index(self) -> tuple[Axes, ...]:
        return tuple(() if dim in self.repeats else axes for dim, axes in enumerate(self.dims))

    @property
    def in_memory(self) -> Axes:
        """The outermost axis first."""
        return joined(self.index[dim] for dim in self.order)

    def load(self, type: type = float) -> Value:
        return Value("load", detail=self.name, dims=self.index, type=type)


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    dims: tuple[Index, ...]
    value: Value

    @classmethod
    def filling(cls, buffer: Buffer, value: Value) -> "Store":
        return cls(buffer, buffer.dims, value)

    @property
    def axes(self) -> Axes:
        return joined(self.dims)

    @property
    def in_memory(self) -> Axes:
        return joined(self.dims[dim] for dim in self.buffer.order)


@dataclass(frozen=True)
class Signature:
    """Of a `kernel_fn` that takes a site's own arguments."""

    parameters: str
    sources: tuple[str, ...]  # an expression for each input


@dataclass(frozen=True)
class Program:
    inputs: tuple[Buffer, ...]
    stores: tuple[Store, ...]  # one for each result
    returned: str  # with {} in each result's place
    operators: int  # that the original runs, not counting views
    temporaries: tuple[Buffer, ...] = ()  # that one pass leaves for the next
    signature: Signature | None = None  # if the arguments are not just the inputs
    names: Mapping[Axis, str] = field(default_factory=dict)  # of the axes whose sizes vary from call to call

    @property
    def results(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @property
    def values(self) -> list[Value]:
        return [store.value for store in self.stores]

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in (*self.inputs, *self.results, *self.temporaries)}

    def input(self, load: Value) -> Buffer:
        return next(buffer for buffer in self.inputs if buffer.name == load.detail)

    @property
    def axes(self) -> Axes:
        """All of them, in an order that depends on the structure alone."""
        buffers = (dim for buffer in (*self.inputs, *self.results) for dim in buffer.dims)
        return tuple(dict.fromkeys(joined([*buffers, *(d for v in walk(*self.values) for d in v.dims)])))

    def structure(self) -> str:
        """Equal for two programs that differ only in their axes' sizes, and in their tensors' layouts."""
        axes = {axis: number for number, axis in enumerate(self.axes)}
        values = {value: number for number, value in enumerate(walk(*self.values))}

        def numbered(dims: Iterable[Index]) -> list[list[int | Fixed]]:
            return [[axes[term] if isinstance(term, Axis) else term for term in dim] for dim in dims]

        buffers = [(b.dtype, b.repeats, numbered(b.dims)) for b in (*self.inputs, *self.results)]
        steps = [(v.op, [values[each] for each in v.args], v.detail, numbered(v.dims)) for v in values]
        return repr((buffers, steps, [values[value] for value in self.values], self.returned, self.signature))

    def size(self, axes: Iterable[Axis | Fixed]) -> str:
        """Their extent, as an expression in Python, Triton and C++ alike."""
        terms = list(axes)
        varying = [self.names[term] for term in terms if isinstance(term, Axis) and term in self.names]
        fixed = extent(term for term in terms if not (isinstance(term, Axis) and term in self.names))
        return " * ".join([*varying, *[str(fixed)] * (fixed > 1 or not varying)])

    def unrolled(self) -> list[Store]:
        """With a store for each part of a result that is made by joining tensors, as a rotation's is."""
        found = []
        for store in self.stores:
            tested = (each for value in find("eq", store.value) for each in value.args)
            joins = dict.fromkeys(joined(each.dims[0] for each in tested if each.op == "position"))
            for choice in itertools.product(
                *([Fixed(n, axis.size) for n in range(axis.size)] for axis in joins)
            ):
                fixed = dict(zip(joins, choice, strict=True))
                dims = tuple(at(dim, fixed) for dim in store.dims)
                found.append(Store(store.buffer, dims, substituted(store.value, fixed)))
        values = simplified(store.value for store in found)
        return [replace(store, value=value) for store, value in zip(found, values, strict=True)]
