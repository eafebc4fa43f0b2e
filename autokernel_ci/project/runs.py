"""The ways in which a workload may run."""

from typing import Literal

Run = Literal["eager", "compile", "cuda-graph", "compile+cuda-graph"]


def compiles(run: str) -> bool:
    return "compile" in run.split("+")


def replays(run: str) -> bool:
    return "cuda-graph" in run.split("+")


def with_compile(run: str) -> Run:
    return "compile+cuda-graph" if replays(run) else "compile"


def without_compile(run: str) -> Run:
    return "cuda-graph" if replays(run) else "eager"


def without_graph(run: str) -> Run:
    """The step that a graph would record."""
    return "compile" if compiles(run) else "eager"
