"""Sorts a workload's inputs by size, and runs a step one size at a time."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np

from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.project.factories import Inputs
from autokernel_ci.project.step_results import named_values
from autokernel_ci.project.workload import LoadedWorkload

MAX_SIZES = 8  # rows of a report; beyond this, neighbouring sizes share one


class Sizes:
    """A size's name depends on the inputs alone, and not on their order, so both sides give the same."""

    def __init__(self, workload: LoadedWorkload) -> None:
        self._workload, self._inputs = workload, workload.inputs
        own = [_name(workload, inputs) for inputs in self._inputs]
        elements = dict(zip(own, map(_elements, self._inputs), strict=True))
        rows = _rows(sorted(elements, key=lambda name: (elements[name], len(name), name)))
        self._names = [rows[name] for name in own]
        counts = Counter(self._names)
        self.counts = {row: counts[row] for row in rows.values()}  # of inputs, from the smallest size up

    def in_turn(self) -> Iterator[tuple[str, list[Inputs]]]:
        """Each stretch of inputs of one size, in the step's order, since a call may rely on earlier ones."""
        for size, stretch in itertools.groupby(zip(self._names, self._inputs, strict=True), itemgetter(0)):
            yield size, [inputs for _, inputs in stretch]

    def time(self, step: Callable[[], object]) -> tuple[float, dict[str, float]]:
        """Microseconds for one step, and for its mean call at each size."""
        times: dict[str, float] = defaultdict(float)
        for size, inputs in self.in_turn():
            with self.only(inputs):
                times[size] += time_step(step, self._workload.device)[0]
        return sum(times.values()), {size: us / self.counts[size] for size, us in times.items()}

    def inputs_of(self, size: str) -> list[Inputs]:
        return [inputs for name, inputs in zip(self._names, self._inputs, strict=True) if name == size]

    @contextlib.contextmanager
    def only(self, inputs: list[Inputs]) -> Iterator[None]:
        """Meanwhile the workload's step, compiled or not, runs just these inputs."""
        self._workload.inputs = inputs
        try:
            yield
        finally:
            self._workload.inputs = self._inputs


def _name(workload: LoadedWorkload, inputs: Inputs) -> str:
    args, kwargs = inputs
    shapes = replace(workload, inputs=[(args, dict(sorted(kwargs.items())))]).input_sizes()
    repeats = ((shape, len(list(same))) for shape, same in itertools.groupby(shapes))
    return ", ".join(shape if count == 1 else f"{count} of {shape}" for shape, count in repeats) or "empty"


def _elements(inputs: Inputs) -> int:
    return sum(tensor.numel() for tensor in named_values(inputs).values())


def _rows(ascending: list[str]) -> dict[str, str]:
    """Each size's row. Rows grow geometrically, since it is the small sizes that the step time hides."""
    if len(ascending) <= MAX_SIZES:
        return {name: name for name in ascending}
    ends = np.unique(np.geomspace(1, len(ascending), MAX_SIZES).round()).astype(int)
    groups = [ascending[start:end] for start, end in itertools.pairwise([0, *ends])]
    return {name: f"{group[0]} to {group[-1]}" if group[1:] else name for group in groups for name in group}
