"""The kernel that a site already has on the user's branch."""

from dataclasses import dataclass
from pathlib import Path

import torch

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.inputs import call, empty_tensors
from autokernel_ci.project.config import Project
from autokernel_ci.runtime.binding import Binding, read_binding
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE


@dataclass(frozen=True)
class Merged:
    candidate: Candidate
    binding: Binding
    engages: bool  # False once the model has changed under it: it then needs a new binding


def merged_folder(project: Project, device: torch.device, site: str) -> Path:
    return project.root / "kernels" / device_slug(device) / site


def merged_kernel(project: Project, problem: Problem) -> Merged | None:
    folder = merged_folder(project, problem.device, problem.id)
    try:
        binding = read_binding(folder / BINDING_FILE)
        candidate = Candidate.read(folder / KERNEL_FILE).with_values(binding.values)
    except (OSError, ValueError, CannotRun):
        return None
    return Merged(candidate, binding, engages(binding, problem))


def _is_same_code(binding: Binding, problem: Problem) -> bool:
    if problem.target.pattern:
        return binding.target.pattern == problem.target.pattern
    if binding.traces is None:
        is_same_mode = binding.guard.training == problem.guard().training
        return is_same_mode and set(problem.target.fingerprints) <= set(binding.target.fingerprints)
    return problem.computes(binding.traces, problem.cases[0])


def engages(binding: Binding, problem: Problem) -> bool:
    guard, needed, target = binding.guard, problem.guard(), problem.target
    if (
        not _is_same_code(binding, problem)
        or not all(map(binding.target.covers, target.paths))
        or guard.parameters != needed.parameters
        or (binding.outputs, binding.recipe) != (problem.outputs, problem.recipe)
        or (needed.compiles and not guard.compiles)
        or (needed.backward and not guard.backward)
    ):
        return False
    with torch.no_grad():
        case = problem.cases[0]
        return call(
            lambda *args, **kwargs: guard.accepts(args, kwargs), case, empty_tensors(case, problem.device)
        )
