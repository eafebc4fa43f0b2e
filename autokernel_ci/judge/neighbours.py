"""Finds the sizes, beyond its recorded cases, at which a winning kernel is right and no slower."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from autokernel_ci.judge.buckets import Ladder, elements, longest, winning_ranges
from autokernel_ci.judge.correctness.examiner import Examiner
from autokernel_ci.judge.correctness.trials import Trial
from autokernel_ci.judge.timing import Timer
from autokernel_ci.profiling.cases import Case
from autokernel_ci.project.records import Speedup
from autokernel_ci.runtime.guard import Form, Guard, TensorSlot
from autokernel_ci.runtime.tensors import leaves, map_leaves
from autokernel_ci.sandbox.errors import OutOfTime, Rejected

NEIGHBOUR_LOSS = 0.97
LEAST_MARGIN = 1.02  # for an original that is slower with symbolic sizes than a user's static graph would be
# A step's host time against its device time, as a multiple of that ratio in the plain eager step. Kernels
# may halve an eager step's device time, and a compiled step makes far fewer calls. A CUDA graph makes none.
_HOST_RATIOS = {"eager": 2.0, "compile": 0.25}


def earned_guard(examiner: Examiner, timer: Timer, speedup: Speedup, seed: int) -> Guard:
    """It starts at the recorded sizes, where the kernel has this `speedup`, and widens while time lasts."""
    neighbours = _Neighbours(examiner, timer, seed)
    with contextlib.suppress(OutOfTime):
        neighbours.explore(speedup)
    return neighbours.guard()


class _Neighbours:
    def __init__(self, examiner: Examiner, timer: Timer, seed: int) -> None:
        self._examiner, self._timer, self._seed = examiner, timer, seed
        self._problem = problem = examiner.oracle.subject.problem
        self._recorded = sorted(problem.timed_cases, key=elements)
        self._wins = dict.fromkeys(map(elements, self._recorded), True)  # by the first tensor's elements
        self._largest = next((case for case in self._recorded[::-1] if case.axes), None)  # that can vary
        self._ladder = Ladder.of(problem, self._largest) if self._largest else None
        self._shortest: int | None = None  # None: the kernel lost at no length on that side
        self._longest: int | None = None
        self._compiles, self._is_symbolic, self._static_only = problem.compiled, False, False
        self._margin = 1.0

    def explore(self, speedup: Speedup) -> None:
        problem, ladder = self._problem, self._ladder
        # The verdict's timing is of all cases together, so it speaks only for the costliest.
        ratios = {id(case): self._ratio(case) for case in self._recorded if self._recorded[1:]}
        for case in self._recorded:
            if elements(case) != elements(problem.cases[0]):
                self._wins[elements(case)] &= ratios[id(case)] >= NEIGHBOUR_LOSS
        static_ratio = ratios.get(id(self._largest)) or speedup.ratio
        if ladder and (not problem.compiled or self._calibrate(ladder, static_ratio)):
            self._climb(ladder)
        readings = [reading for case in self._recorded for reading in (case, *case.alternatives)]
        most = max(size for size, won in self._wins.items() if won)
        for case in {repr(case.form()): case for case in readings}.values():
            for axis in range(len(case.axes)):
                any(map(self._is_right, longest(problem, case, axis, most)))
        if any(case.takes_cache for case in problem.cases):  # its kernel runs only in eager
            return
        # If this fails, it is still right in eager, and a compiled model gets the original.
        with contextlib.suppress(Rejected):
            trial = Trial("torch.compile", self._recorded[-1], seed=self._seed)
            self._compiles = self._compiles or self._examiner.examine(trial, compiled=True)

    def guard(self) -> Guard:
        guard = self._problem.guard([*self._problem.cases, *(trial.case for trial in self._examiner.ran)])
        return replace(
            guard,
            forms=tuple(map(self._with_lengths, guard.forms)),
            elements=winning_ranges(self._wins),
            compiles=self._compiles,
            static_only=self._static_only,
        )

    def _calibrate(self, ladder: Ladder, static_ratio: float) -> bool:
        """Each size would take seconds to compile, so all are timed in one graph with symbolic sizes.

        Whatever that graph adds to the speedup at the recorded size is taken off at the others.
        False if the original has no such graph.
        """
        self._examiner.worker.call("compile_symbolically", ladder.dimensions)
        self._is_symbolic = True
        ratio = self._ratio(ladder.start, bar=static_ratio * LEAST_MARGIN)
        self._margin = max(ratio / static_ratio, LEAST_MARGIN)
        return ratio > 0

    def _climb(self, ladder: Ladder) -> None:
        """The likeliest sizes come first, as time may run out. A loss ends no walk along the elements."""
        length = ladder.start.sizes[ladder.length]
        if length_matters := ladder.length_matters:
            self._shortest = self._longest = length
        self._time_each(ladder.larger())
        if length_matters:
            for reached in self._winning_lengths(ladder, ladder.shorter()):
                self._shortest = reached
        self._time_each(ladder.smaller())
        if length_matters:
            for reached in self._winning_lengths(ladder, ladder.longer()):
                self._longest = reached
        row = ladder.one_row()
        if not self._problem.compiled:
            self._time_each([row])
        # These are checked and not timed: each shares the bucket at its end of the ladder.
        for case, end in [(row, min(self._wins)), *((case, max(self._wins)) for case in ladder.largest())]:
            is_beyond = not min(self._wins) <= elements(case) <= max(self._wins)
            if is_beyond and self._wins[end] and self._is_right(case):
                self._wins[elements(case)] = True

    def _time_each(self, cases: Iterable[Case]) -> None:
        for case in cases:
            if elements(case) not in self._wins:
                self._wins[elements(case)] = self._is_win(case)

    def _winning_lengths(self, ladder: Ladder, cases: Iterable[Case]) -> Iterator[int | None]:
        """Each length up to the first at which the kernel loses. If there is none, None comes last."""
        for case in cases:
            if not self._is_win(case):
                return
            yield case.sizes[ladder.length]
        yield None

    def _with_lengths(self, form: Form) -> Form:
        """Limits the length, in each form that has it free, but shuts no recorded case out."""
        if not self._ladder:
            return form
        (index, dim), slots = self._ladder.length_place, leaves(TensorSlot, (form.args, form.kwargs))
        rank = len(self._ladder.start.tensors[index].shape)
        if index >= len(slots) or not (first := slots[index]).max_shape:
            return form
        if len(first.shape) != rank or first.shape[dim] is not None:
            return form
        shapes = [spec.shape for case in self._recorded for spec in case.tensors[index : index + 1]]
        lengths = [shape[dim] for shape in shapes if len(shape) == rank]
        least, most = [0] * rank, list(first.max_shape)
        if self._shortest is not None:
            least[dim] = min(self._shortest, *lengths)
        if self._longest is not None:
            most[dim] = min(most[dim], max(self._longest, *lengths))
        limited = replace(first, max_shape=tuple(most), min_shape=tuple(least) if any(least) else None)
        args, kwargs = map_leaves(
            TensorSlot, lambda s: limited if s is first else s, (form.args, form.kwargs)
        )
        return replace(form, args=args, kwargs=kwargs)

    def _is_win(self, case: Case) -> bool:
        bar = NEIGHBOUR_LOSS * self._margin
        return self._is_right(case) and 0 < self._ratio(case, bar) >= bar

    def _is_right(self, case: Case) -> bool:
        """False if it was not shown. A wrong result raises Rejected."""
        trial = Trial("neighbours", case, seed=self._seed)
        with _memory_permitting():
            return self._examiner.oracle.original(trial).error is None and self._examiner.examine(trial)
        return False

    def _ratio(self, case: Case, bar: float = NEIGHBOUR_LOSS) -> float:
        """The speedup at this size, or 0 if it cannot be timed."""
        problem, share = self._problem, elements(case) / elements(self._recorded[-1])
        waits_for_host = share < min(problem.host_ratio * _HOST_RATIOS.get(problem.run, 0), 1)
        self._examiner.worker.call("count_host_time", problem.launch_bound or waits_for_host)
        with _memory_permitting():
            if repeats := self._warm_up(case):
                return self._timer.ratio_near(case, bar, repeats)
        return 0

    def _warm_up(self, case: Case) -> int:
        """0 if even the original fails with symbolic sizes. If the kernel does, it is timed uncompiled."""
        try:
            return self._timer.warm_up(case)
        except Rejected as error:
            is_raised = error.kind and error.kind not in ("OutOfMemoryError", "NotCapturable")
            if not (self._is_symbolic and is_raised):
                raise
        if self._static_only:
            return 0
        self._static_only = True
        self._examiner.worker.call("leave_uncompiled", "candidate")
        return self._warm_up(case)


@contextlib.contextmanager
def _memory_permitting() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        pass
    except Rejected as error:
        if error.kind != "OutOfMemoryError":
            raise
    finally:
        torch.cuda.empty_cache()
