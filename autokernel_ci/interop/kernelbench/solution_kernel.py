"""Makes a `ModelNew` a candidate: a `kernel_fn` that runs it on the weights of the judge's own model."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autokernel_ci.interop.kernelbench.models import build, load_solution
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import Problem
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.runtime.tensors import leaves

SOLUTION_FILE = "solution.py"
_KERNEL = """from autokernel_ci.interop.kernelbench.solution_kernel import SolutionKernel

kernel_fn = SolutionKernel({problem!r}, __file__, {device!r}, {strides!r})
supports = kernel_fn.supports
"""


class Solution(Candidate):
    @classmethod
    def of(cls, source: str, problem_name: str, site: Problem) -> "Solution":
        strides = [spec.stride for spec in site.cases[0].tensors]
        kernel = _KERNEL.format(problem=problem_name, device=str(site.device), strides=strides)
        return cls({KERNEL_FILE: kernel.encode(), SOLUTION_FILE: source.encode()})

    @property
    def backend(self) -> str:
        return Candidate({KERNEL_FILE: self.files[SOLUTION_FILE]}).backend


class SolutionKernel:
    """A `ModelNew` with the signature of a `kernel_fn`. It loads the solution, so only a worker makes one."""

    def __init__(
        self, problem_name: str, kernel_file: str, device: str, strides: list[tuple[int, ...]]
    ) -> None:
        self._strides = strides
        problem, where = importlib.import_module(problem_name), torch.device(device)
        kind = load_solution(problem_name, Path(kernel_file).with_name(SOLUTION_FILE))
        self._model = build(problem, kind, where)
        self._pairs = counterparts(_state(self._model), _state(build(problem, problem.Model, where)))
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def supports(self, module: nn.Module, *args: Any) -> bool:
        """The layout is part of the problem, and a `ModelNew` has no way to decline another."""
        tensors = leaves(torch.Tensor, args)
        return [x.stride() for x in tensors] == self._strides and not any(x.data_ptr() % 16 for x in tensors)

    def __call__(self, module: nn.Module, *args: Any) -> Any:
        if self._copies is None:
            self._copies = self._tie(module)
        for own, theirs in self._copies:
            own.copy_(theirs)
        return self._model(*args)

    def _tie(self, module: nn.Module) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Shares the judge's memory. Returns the weights that are laid out otherwise, and need copying."""
        if not module.training:
            self._model.eval()
        own, theirs, copies = _state(self._model), _state(module), []
        for name, (other, transposed) in self._pairs.items():
            source = theirs[other].data.t() if transposed else theirs[other].data.view(own[name].shape)
            if source.stride() == own[name].stride():
                own[name].data = source
            else:
                copies.append((own[name].data, source))
        return copies


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def counterparts(
    own: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]
) -> dict[str, tuple[str, bool]]:
    """For each of a solution's tensors, the model's with the same first values, and whether transposed.

    Many start as ones or zeros. Among those the whole name decides, then its last word, and then the order.
    """
    pairs: dict[str, tuple[str, bool]] = {}
    free = dict(theirs)
    for closeness in (2, 1, 0):
        for name in [name for name in own if name not in pairs]:
            for other in [other for other in free if _closeness(name, other) >= closeness]:
                if (transposed := _is_transposed(own[name], free[other])) is not None:
                    pairs[name] = other, transposed
                    del free[other]
                    break
    return pairs


def _closeness(name: str, other: str) -> int:
    if f".{name}".endswith(f".{other}"):
        return 2
    return int(name.replace("_", ".").rpartition(".")[2] == other.replace("_", ".").rpartition(".")[2])


def _is_transposed(own: torch.Tensor, other: torch.Tensor) -> bool | None:
    """None if the values differ either way."""
    if (own.dtype, own.numel()) != (other.dtype, other.numel()):
        return None
    if (own.shape == other.shape or other.is_contiguous()) and torch.equal(own.flatten(), other.flatten()):
        return False
    return True if other.dim() == 2 and torch.equal(own, other.t()) else None
