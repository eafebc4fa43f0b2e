"""`Workload`, with which a factory describes a job that is more than one call of a module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    """What a factory returns for any job: a pipeline, several models, or training with an optimiser.

    `model` is a module, or an object or dict that holds modules: the same thing that `apply` will get.
    `step` is called with each set of `inputs` in turn, and returns what the job produces. By default it is
    `model` itself. `inputs` is a tuple of arguments, a dict of keywords, or a list of either. `reset` runs
    before each step, off the clock.
    """

    model: Any
    step: Callable[..., Any] | None = None
    inputs: Any = ()
    reset: Callable[[], Any] | None = None
