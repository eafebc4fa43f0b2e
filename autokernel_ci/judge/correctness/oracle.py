"""Expected results, from the user's own code, in a process that never loads a candidate."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from autokernel_ci.judge.correctness.canary import Canaries
from autokernel_ci.judge.correctness.compare import FP32_EPS, Expected
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.correctness.subject import Subject
from autokernel_ci.judge.correctness.trials import Trial
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.inputs import empty_tensors
from autokernel_ci.project.devices import full_precision
from autokernel_ci.runtime.layout import writable


def wider(dtypes: list[torch.dtype]) -> torch.dtype:
    """The precision above the lowest one in use."""
    return torch.float32 if any(d.is_floating_point and d.itemsize < 4 for d in dtypes) else torch.float64


@torch.no_grad()
def nudge(tensors: Iterable[torch.Tensor], eps: float | None = None) -> None:
    """Move each value by about a rounding error."""
    for tensor in (writable(tensor) for tensor in tensors if tensor.is_floating_point()):
        noise = torch.randn(
            tensor.shape, device=tensor.device, dtype=torch.promote_types(tensor.dtype, torch.float32)
        )
        tensor.copy_(noise.mul_(eps or torch.finfo(tensor.dtype).eps).add_(1).mul_(tensor))


def _widened(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """`Module.to` would make complex buffers real."""
    return copy.deepcopy(module)._apply(
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
    )


def _is_far(original: Outcome, exact: Outcome) -> bool:
    """Whether they differ by more than rounding explains. That would excuse any kernel."""
    for name, own in original.values.items():
        wide = exact.values.get(name, own)
        if wide.shape != own.shape:
            return True
        if own.is_floating_point() and float((wide - own).nan_to_num(0, 0, 0).norm()) > 0.1 * float(
            wide.nan_to_num(0, 0, 0).norm()
        ):
            return True
    return False


class Oracle:
    def __init__(self, problem: Problem) -> None:
        self.subject = Subject(problem)
        self._wide: dict[torch.dtype, Subject] = {}
        self._latest: tuple[Trial, Expected] | None = None

    def original(self, trial: Trial) -> Outcome:
        return self.subject.observe(self.subject.original, trial, self._inputs(trial))[0]

    def expected(self, trial: Trial) -> Expected:
        """The latest is remembered, since a screening gives every candidate the same trial."""
        if self._latest is None or self._latest[0] is not trial:
            self._latest = None
            self._latest = trial, self._expected(trial)
        return self._latest[1]

    def _expected(self, trial: Trial) -> Expected:
        if trial.relaid:
            trial = replace(trial, case=trial.case.dense(), relaid=False)
        original = self.original(trial)
        tensors, state = self._inputs(trial), list(self.subject.state.values())
        length = max((size for tensor in [*tensors, *state] for size in tensor.shape), default=1)
        if original.error is not None:
            return Expected(original, {}, {}, length)
        dtype = wider(
            [tensor.dtype for tensor in [*tensors, *state]] + [trial.case.autocast or torch.float32]
        )
        exact = self._in_precision(dtype, trial, tensors)
        if exact.error is not None or (trial.is_ordinary and _is_far(original, exact)):
            # The code has dtypes of its own, so how far rounding moves its result is all there is to go by.
            nudge([*tensors, *state])
            nudged = self.subject.observe(self.subject.original, trial, tensors)[0]
            return Expected(original, original.values, nudged.values, length)
        nudged = (
            self._in_precision(dtype, trial, tensors, 2 * FP32_EPS) if dtype == torch.float64 else Outcome()
        )
        return Expected(original, exact.values, nudged.values, length)

    def _inputs(self, trial: Trial) -> list[torch.Tensor]:
        device = self.subject.problem.device
        tensors = empty_tensors(trial.case, device, Canaries(device).allocate)  # with the worker's gaps
        self.subject.prepare(trial, tensors)
        return tensors

    def _in_precision(
        self, dtype: torch.dtype, trial: Trial, tensors: list[torch.Tensor], eps: float = 0
    ) -> Outcome:
        if dtype not in self._wide:
            module = None if self.subject.module is None else _widened(self.subject.module, dtype)
            self._wide[dtype] = Subject(self.subject.problem, module)
        subject, adapter = self._wide[dtype], self.subject.problem.adapter
        # A kernel gets what the cast has rounded. That error is not its own, and would decide a lone loss.
        cast = trial.case.autocast if adapter and adapter.casts else None
        specs = [replace(s, dtype=dtype) if s.dtype.is_floating_point else s for s in trial.case.tensors]
        trial = replace(trial, case=replace(trial.case.with_tensors(specs), autocast=None))
        wide = empty_tensors(trial.case, subject.problem.device)
        for target, source in zip(
            [*wide, *subject.state.values()], [*tensors, *self.subject.state.values()], strict=True
        ):
            values = writable(source)
            writable(target).copy_(values.to(cast) if cast and values.is_floating_point() else values)
        if eps:
            nudge(wide, eps)
        with full_precision():
            return subject.observe(subject.original, trial, wide)[0]
