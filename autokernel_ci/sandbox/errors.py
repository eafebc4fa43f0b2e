"""The ways in which a call to a worker fails."""

from autokernel_ci.project.records import Correctness
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.redaction import redact


class Rejected(Exception):
    """The end of a candidate, with the reason."""

    def __init__(self, correctness: Correctness, reason: str, kind: str = "") -> None:
        super().__init__(redact(reason))
        self.correctness: Correctness = correctness
        self.kind = kind  # the class of the exception in the worker, if there was one


class NoWorker(CannotRun):
    """No worker could start, which no candidate is to blame for."""


class OutOfTime(Exception):
    """The time is up, or the run was stopped. This says nothing about the candidate."""


class Misconduct(Exception):
    """Raised inside a worker: the candidate did something that no kernel may do."""


def is_out_of_memory(error: Exception) -> bool:
    """By its text, since torch, CUDA's libraries and Python each raise a class of their own."""
    signs = ("outofmemory", "out of memory", "alloc_failed", "allocate memory", "memoryerror")
    return any(sign in str(error).lower() for sign in signs)
