"""Brings a workload's recipes to the state that they keep in a long run."""

from collections.abc import Callable
from typing import Any

import torch

from autokernel_ci.project.workload import LoadedWorkload, seed_everything
from autokernel_ci.runtime.recipes.compiled_part import MOST_COMPILATIONS

STEPS_TO_CAPTURE = 2  # after the one that compiles, since a CUDA graph is captured at a size's third call


def warm_up(workload: LoadedWorkload, step: Callable[[], Any]) -> None:
    """After a first step: more, until nothing compiles any more and the CUDA graphs are captured."""
    quiet = 0
    for _ in range(MOST_COMPILATIONS + STEPS_TO_CAPTURE):
        before = compiled_graphs()
        workload.reset()
        seed_everything(0)
        step()
        quiet = quiet + 1 if compiled_graphs() == before else 0
        if quiet == STEPS_TO_CAPTURE:
            return


def compiled_graphs() -> int:
    """How many Dynamo has traced in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])
