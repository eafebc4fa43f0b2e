"""Finds how far beyond its recorded cases a winning kernel may be trusted."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from autokernel_ci.judge.correctness.examiner import Examiner
from autokernel_ci.judge.correctness.trials import Trial
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.timing import Timer, over
from autokernel_ci.profiling.cases import Case
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.sandbox.errors import OutOfTime, Rejected

NEIGHBOUR_LOSS = 0.97
MAX_GROWTH = 64
_LARGEST_BYTES = {"cuda": 1 << 30, "cpu": 1 << 26}  # of one call's inputs and outputs
_LARGEST_FLOOR_US = 5e4
_LOOK_UP = re.compile(r"= (index|embedding|gather|scatter|take|one_hot)")


def earned_guard(problem: Problem, examiner: Examiner, timer: Timer, seed: int) -> Guard:
    """It starts at the recorded sizes, and widens as far as the kernel is seen to be right and no slower."""
    recorded = sorted(problem.timed_cases, key=_elements)
    least, most, compiles = _elements(recorded[0]), _elements(recorded[-1]), problem.compiled
    with contextlib.suppress(OutOfTime):
        if not problem.compiled:  # else each shape would need compiling twice over
            examiner.worker.call("count_host_time")
            for case in _smaller(recorded[0]):
                if not _is_right(examiner, case, seed) or not _is_no_slower(timer, case):
                    break
                least = _elements(case)
            for index, case in enumerate(_larger(problem, recorded[-1])):
                if not _is_right(examiner, case, seed) or not (index or _is_no_slower(timer, case)):
                    break
                most = _elements(case)
        readings = [reading for case in recorded for reading in (case, *case.alternatives)]
        for case in {repr(case.form()): case for case in readings}.values():
            for axis in range(len(case.axes)):
                any(_is_right(examiner, longer, seed) for longer in _longer(problem, case, axis, most))
        # If this fails, it is still right in eager, and a compiled model gets the original.
        with contextlib.suppress(Rejected):
            trial = Trial("torch.compile", recorded[-1], seed=seed)
            compiles = compiles or examiner.examine(trial, compiled=True)
    guard = problem.guard([*problem.cases, *(trial.case for trial in examiner.ran)])
    return replace(guard, min_elements=least, max_elements=most, compiles=compiles)


def _elements(case: Case) -> int:
    return case.tensors[0].numel


def _smaller(case: Case) -> Iterator[Case]:
    """A half, an eighth, and then an eighth of that each time, down to one row."""
    sizes, divisors = case.sizes, iter((2, 4))
    while math.prod(sizes) > 1:
        longest = sizes.index(max(sizes))
        sizes[longest] = max(sizes[longest] // next(divisors, 8), 1)
        yield replace(case.resized(sizes), count=1)


def _larger(problem: Problem, case: Case) -> Iterator[Case]:
    """Along the shortest axis, which is the batch: a longer sequence may pass a limit of the model."""
    line = problem.roofline
    most = min(
        MAX_GROWTH, _LARGEST_BYTES[problem.device.type] / line.bytes, _LARGEST_FLOOR_US / line.floor_us
    )
    for growth in sorted({3, max(int(most), 3)}) if case.axes and most >= 1 else ():
        yield replace(case.resized([*case.sizes[:-1], growth * case.sizes[-1]]), count=1)


def _longer(problem: Problem, case: Case, axis: int, most_elements: int) -> Iterator[Case]:
    """Long in one axis, with the others at 1 or else as they were. Its cost may grow as the square."""
    looks_up = any(_LOOK_UP.search(line) for lines in problem.traces or () for line in lines)
    if looks_up and not problem.family:  # a position past the end of a table is fatal on a GPU
        return
    line, sizes = problem.roofline, case.sizes
    room = min(_LARGEST_BYTES[problem.device.type] / line.bytes, _LARGEST_FLOOR_US / line.floor_us)
    for others in dict.fromkeys([(1,) * len(sizes), tuple(sizes)]):
        fewer = math.prod(sizes) / sizes[axis] / (math.prod(others) / others[axis])
        growth = min(most_elements / _elements(case) * fewer, math.sqrt(room * fewer))
        if (length := int(growth * sizes[axis])) > sizes[axis]:
            yield replace(case.resized([*others[:axis], length, *others[axis + 1 :]]), count=1)


def _is_right(examiner: Examiner, case: Case, seed: int) -> bool:
    """False if it was not shown. A wrong result raises Rejected."""
    trial = Trial("neighbours", case, seed=seed)
    try:
        return examiner.oracle.original(trial).error is None and examiner.examine(trial)
    except torch.OutOfMemoryError:
        return False
    except Rejected as error:
        if error.kind != "OutOfMemoryError":
            raise
        return False
    finally:
        torch.cuda.empty_cache()


def _is_no_slower(timer: Timer, case: Case) -> bool:
    return (
        over(timer.measure([case], ["original", "candidate"], seconds=0), "original").ratio >= NEIGHBOUR_LOSS
    )
