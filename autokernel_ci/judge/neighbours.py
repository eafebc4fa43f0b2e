"""Finds how far beyond its recorded cases a winning kernel may be trusted."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from autokernel_ci.judge.correctness import Examiner
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.timing import Timer, over
from autokernel_ci.judge.trials import Trial
from autokernel_ci.judge.workers import OutOfTime, Rejected
from autokernel_ci.profiling.cases import Case
from autokernel_ci.runtime.guard import Guard

NEIGHBOUR_LOSS = 0.97
MAX_GROWTH = 64
_LARGEST_BYTES = {"cuda": 1 << 30, "cpu": 1 << 26}  # of one call's inputs and outputs
_LARGEST_FLOOR_US = 5e4


def earned_guard(problem: Problem, examiner: Examiner, timer: Timer, seed: int) -> Guard:
    """It starts at the recorded sizes, and widens as far as the kernel is seen to be right and no slower."""
    recorded = sorted(problem.timed_cases, key=_elements)
    guard = replace(
        problem.guard(), min_elements=_elements(recorded[0]), max_elements=_elements(recorded[-1])
    )
    if problem.compiled:  # each shape would need compiling twice over
        return guard
    with contextlib.suppress(OutOfTime):
        examiner.worker.call("count_host_time")
        for case in _smaller(recorded[0]):
            if not _is_right(examiner, case, seed) or not _is_no_slower(timer, case):
                break
            guard = replace(guard, min_elements=_elements(case))
        for index, case in enumerate(_larger(problem, recorded[-1])):
            if not _is_right(examiner, case, seed) or not (index or _is_no_slower(timer, case)):
                break
            guard = replace(guard, max_elements=_elements(case))
        with contextlib.suppress(
            Rejected
        ):  # it is still right in eager, and a compiled model gets the original
            trial = Trial("torch.compile", recorded[-1], seed=seed)
            guard = replace(guard, compiles=examiner.examine(trial, compiled=True))
    return guard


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
