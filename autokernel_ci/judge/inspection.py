"""A closer look at a candidate."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.workers import Server

VIEWS = ("kernels", "ptx", "counters")


@dataclass
class Inspector:
    problem: Problem
    problem_file: Path
    server: Server
    new_server: Callable[..., Server]

    def report(self, binding_file: Path, what: str, deadline: float) -> str:
        raise NotImplementedError
