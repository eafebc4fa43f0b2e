"""The sizes at which a winner is tried beyond its recorded cases. Two neighbouring sizes bound a bucket."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.cases import Axis, Case
from autokernel_ci.profiling.families import family_named
from autokernel_ci.profiling.sites import family_flops
from autokernel_ci.runtime.guard import Range

MAX_GROWTH = 64
_FACTORS = (2, 4, 16, 64)  # the steps are finest near the recorded size
_HALVINGS = 4  # on the way down, after which each size is a quarter of the last
_LARGEST_BYTES = {"cuda": 1 << 30, "cpu": 1 << 26}  # of one call's inputs and outputs
_LARGEST_FLOOR_US = 5e4
_LOOK_UP = re.compile(r"= (index|embedding|gather|scatter|take|one_hot)")


def elements(case: Case) -> int:
    return case.tensors[0].numel


@dataclass(frozen=True)
class Ladder:
    """Resizes one case along its batch and its length, which are the same axis if it has only one.

    It brings neither down to 1, since a graph with symbolic sizes would have to be compiled again for that.
    """

    problem: Problem
    start: Case
    batch: int  # the index of an axis
    length: int

    @classmethod
    def of(cls, problem: Problem, case: Case) -> "Ladder":
        axes = range(len(case.axes))  # the longest comes first
        batch = axes[-1] if _looks_up(problem) else min(axes, key=lambda axis: case.axes[axis][0])
        varied = {index for axis in case.axes for index, _ in axis}
        # Dense, as each resized case is, so that one graph serves them all.
        specs = [s.resized(s.shape) if index in varied else s for index, s in enumerate(case.tensors)]
        start = replace(case.with_tensors(specs), count=1)
        return cls(problem, start, batch, next((axis for axis in axes if axis != batch), batch))

    @property
    def dimensions(self) -> Axis:
        return tuple(place for axis in {self.batch, self.length} for place in self.start.axes[axis])

    @property
    def length_place(self) -> tuple[int, int]:
        """The tensor and its dimension. It is the first tensor, unless the length is a cache's."""
        return self.start.axes[self.length][0]

    def smaller(self) -> Iterator[Case]:
        """The batch shrinks first, and then the length."""
        case, divisors = self.start, itertools.repeat(2, _HALVINGS)
        for axis in (self.batch, self.length):
            while (size := case.sizes[axis]) > 2:
                yield (case := _resized(case, {axis: max(size // next(divisors, 4), 2)}))

    def one_row(self) -> Case:
        return self.start.resized([1] * len(self.start.axes))

    def larger(self) -> Iterator[Case]:
        """Along the batch, since a longer sequence may pass a limit of the model. Each is to be timed."""
        most = _room(self.problem) if self.problem.compiled else min(_room(self.problem), 4)
        return (self._grown(factor) for factor in _FACTORS if factor <= max(most, 2))

    def largest(self) -> Iterator[Case]:
        """To be checked alone. A compiled site has none: it may hold far more than its inputs and outputs."""
        if not self.problem.compiled and (room := _room(self.problem)) >= 1:
            yield self._grown(max(int(min(room, MAX_GROWTH)), 3))

    def shorter(self) -> Iterator[Case]:
        """With a larger batch, so about as many elements."""
        batch, length = self.start.sizes[self.batch], self.start.sizes[self.length]
        for factor in _FACTORS:
            if length >= 2 * factor:
                yield _resized(self.start, {self.batch: batch * factor, self.length: length // factor})

    def longer(self) -> Iterator[Case]:
        """With a smaller batch, as far as there is one."""
        batch, length = self.start.sizes[self.batch], self.start.sizes[self.length]
        for factor in () if _looks_up(self.problem) else _FACTORS[:2]:
            fewer = max(batch // factor, min(batch, 2))
            if factor**2 * fewer / batch <= max(_room(self.problem), 2):
                yield _resized(self.start, {self.batch: fewer, self.length: length * factor})

    @property
    def length_matters(self) -> bool:
        """False if the work is known to depend on the number of rows alone, as attention's does not."""
        problem = self.problem
        if self.batch == self.length:
            return False
        if not (problem.family and problem.adapter):
            return True
        flops = family_named(problem.family).flops
        cases = [_resized(self.start, {self.batch: b, self.length: n}) for b, n in ((2, 8), (8, 2))]
        return len({family_flops(flops, problem.adapter, problem.original, case) for case in cases}) > 1

    def _grown(self, factor: int) -> Case:
        return _resized(self.start, {self.batch: factor * self.start.sizes[self.batch]})


def longest(problem: Problem, case: Case, axis: int, most_elements: int) -> Iterator[Case]:
    """Long in one axis, with the others at 1 or else as they were. Its cost may grow as the square."""
    if _looks_up(problem):
        return
    sizes = case.sizes
    for others in dict.fromkeys([(1,) * len(sizes), tuple(sizes)]):
        fewer = math.prod(sizes) / sizes[axis] / (math.prod(others) / others[axis])
        growth = min(most_elements / elements(case) * fewer, math.sqrt(_room(problem) * fewer))
        if (length := int(growth * sizes[axis])) > sizes[axis]:
            yield replace(case.resized([*others[:axis], length, *others[axis + 1 :]]), count=1)


def winning_ranges(wins: Mapping[int, bool]) -> tuple[Range, ...]:
    """From whether the kernel won at each number of elements. A bucket counts if it won at both ends."""
    runs = [list(run) for won, run in itertools.groupby(sorted(wins), wins.__getitem__) if won]
    return tuple((run[0], run[-1]) for run in runs)


def _resized(case: Case, sizes: Mapping[int, int]) -> Case:
    return case.resized([sizes.get(axis, size) for axis, size in enumerate(case.sizes)])


def _room(problem: Problem) -> float:
    """How many times a mean call may grow."""
    line = problem.roofline
    return min(_LARGEST_BYTES[problem.device.type] / line.bytes, _LARGEST_FLOOR_US / line.floor_us)


def _looks_up(problem: Problem) -> bool:
    """Whether it may index a table by position. One past the table's end is fatal on a GPU."""
    lines = (line for lines in problem.traces or () for line in lines)
    return not problem.family and any(map(_LOOK_UP.search, lines))
