"""The kernel that a site already has on the user's branch."""

from dataclasses import dataclass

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


def merged_kernel(project: Project, problem: Problem) -> Merged | None:
    folder = project.root / "kernels" / device_slug(problem.device) / problem.id
    try:
        binding = read_binding(folder / BINDING_FILE)
        candidate = Candidate.read(folder / KERNEL_FILE).with_values(binding.values)
    except (OSError, ValueError, CannotRun):
        return None
    return Merged(candidate, binding, engages(binding, problem))


def engages(binding: Binding, problem: Problem) -> bool:
    guard, needed, target = binding.guard, problem.guard(), problem.target
    if (
        not set(target.fingerprints) <= set(binding.target.fingerprints)
        or not all(map(binding.target.covers, target.paths))
        or (guard.parameters, guard.training) != (needed.parameters, needed.training)
        or binding.outputs != problem.outputs
        or (needed.compiles and not guard.compiles)
        or (needed.backward and not guard.backward)
    ):
        return False
    with torch.no_grad():
        case = problem.cases[0]
        return call(
            lambda *args, **kwargs: guard.accepts(args, kwargs), case, empty_tensors(case, problem.device)
        )
