"""Axes: the loops of a region.

Each dimension of a tensor is a sequence of axes, the outermost first. A view then only regroups axes, and an
operator that pairs two tensors up makes their axes the same. So views cost nothing in a kernel.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass


class Unsupported(Exception):
    """No template computes this. The message completes "no kernel can be generated, as ..."."""


@dataclass(eq=False)
class Axis:
    size: int
    parts: "tuple[Axis, ...]" = ()  # what it has been split into, or the one axis that it turned out to be


@dataclass(frozen=True)
class Fixed:
    """An axis of which a slice has taken one position."""

    at: int
    size: int


Axes = tuple[Axis, ...]
Index = tuple[Axis | Fixed, ...]  # into one dimension


def new_axes(size: int) -> Axes:
    """A dimension of one element has no axis."""
    return () if size == 1 else (Axis(size),)


def leaves(axes: Iterable[Axis]) -> Axes:
    return tuple(leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else (axis,)))


def joined(dims: Iterable[Iterable[Axis | Fixed]]) -> Axes:
    """The axes of several dimensions in a row."""
    return leaves(axis for dim in dims for axis in dim if isinstance(axis, Axis))


def extent(axes: Iterable[Axis | Fixed]) -> int:
    return math.prod(axis.size for axis in axes)


def unify(first: Axes, second: Axes) -> None:
    """Splits and merges axes until both sequences are the same. They must have the same extent."""
    while (ours := leaves(first)) != (theirs := leaves(second)):
        innermost = next(
            pair for pair in zip(ours[::-1], theirs[::-1], strict=False) if pair[0] is not pair[1]
        )
        small, large = sorted(innermost, key=lambda axis: axis.size)
        if large.size % small.size:
            raise Unsupported("a reshape mixes two of its dimensions")
        large.parts = (*new_axes(large.size // small.size), small)


def positions(axes: Axes, at: int) -> dict[Axis, Fixed]:
    """Where each of these axes stands when together they stand at `at`."""
    found = {}
    for axis in reversed(leaves(axes)):
        at, own = divmod(at, axis.size)
        found[axis] = Fixed(own, axis.size)
    return found


def without(axes: Iterable[Axis], *others: Iterable[Axis]) -> Axes:
    unwanted = {axis for each in others for axis in each}
    return tuple(axis for axis in axes if axis not in unwanted)
