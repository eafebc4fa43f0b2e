"""Finds how far beyond its recorded cases a winning kernel may be trusted."""

import math
from collections.abc import Iterator
from dataclasses import replace

from autokernel_ci.judge.correctness import Examiner
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.timing import Timer, over
from autokernel_ci.judge.trials import Trial
from autokernel_ci.judge.workers import Rejected
from autokernel_ci.profiling.cases import Case
from autokernel_ci.runtime.guard import Guard

NEIGHBOUR_LOSS = 0.97


def earned_guard(problem: Problem, examiner: Examiner, timer: Timer, seed: int) -> Guard:
    """Sizes around the recorded ones are checked and timed, and the guard stops short of a loss."""
    guard = problem.guard()
    recorded = sorted(problem.timed_cases, key=_elements)
    low, high = _elements(recorded[0]), _elements(recorded[-1])
    if problem.run == "compile":  # each shape would need compiling twice over
        return replace(guard, min_elements=low, max_elements=high)
    examiner.worker.call("count_host_time")
    for case in _smaller(recorded[0]):
        if not _holds(examiner, timer, case, seed):
            guard = replace(guard, min_elements=low)
            break
        low = _elements(case)
    if not all(_holds(examiner, timer, case, seed) for case in _larger(recorded[-1])):
        guard = replace(guard, max_elements=high)
    try:
        return replace(
            guard, compiles=examiner.examine(Trial("torch.compile", recorded[-1], seed=seed), compiled=True)
        )
    except Rejected:  # it is still right in eager, and a compiled model gets the original
        return guard


def _elements(case: Case) -> int:
    return case.tensors[0].numel


def _smaller(case: Case) -> Iterator[Case]:
    """An eighth each time, down to one row."""
    sizes = case.sizes
    while math.prod(sizes) > 1:
        longest = sizes.index(max(sizes))
        sizes[longest] = max(sizes[longest] // 8, 1)
        yield replace(case.resized(sizes), count=1)


def _larger(case: Case) -> Iterator[Case]:
    """Along the shortest axis, which is the batch: a longer sequence may pass a limit of the model."""
    if case.axes and _elements(case) <= 1 << 27:
        yield replace(case.resized([*case.sizes[:-1], 3 * case.sizes[-1]]), count=1)


def _holds(examiner: Examiner, timer: Timer, case: Case, seed: int) -> bool:
    if (
        not examiner.examine(Trial("neighbours", case, seed=seed))
        or examiner.oracle.original(examiner.ran[-1]).error
    ):
        return False
    return (
        over(timer.measure([case], ["original", "candidate"], seconds=0), "original").ratio >= NEIGHBOUR_LOSS
    )
