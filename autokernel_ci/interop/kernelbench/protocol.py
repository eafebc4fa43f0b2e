"""KernelBench's own protocol: five trials on the problem's inputs, a fixed tolerance, and mean times."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from autokernel_ci.interop.kernelbench.models import SEED
from autokernel_ci.interop.kernelbench.protocol_worker import ProtocolWorker
from autokernel_ci.interop.kernelbench.results import ProtocolResult
from autokernel_ci.judge.correctness.examiner import read_outcome
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.project.devices import Settings
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.errors import Rejected
from autokernel_ci.sandbox.workers import ForkServer, Worker

TRIALS = 5
TOLERANCE = 1e-4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProtocolVerdict:
    finding: ProtocolResult
    own_kernel: bool | None = None
    takes_cut_batch: bool = False


class Protocol:
    """The problem's side runs first, in a process of its own, before the sandbox has run any solution."""

    def __init__(self, server: ForkServer, problem_name: str, device: torch.device, rows: int | None) -> None:
        self._server, self._rows = server, rows
        self._arguments = (problem_name, str(device), Settings.current())
        generator = torch.Generator().manual_seed(SEED)
        self._seeds = [int(torch.randint(0, 2**32 - 1, (1,), generator=generator)) for _ in range(TRIALS)]

    def judge(self, solution: Path, timed: bool, against_compile: bool) -> ProtocolVerdict:
        try:
            with self._worker() as worker:
                worker.call("load", None)
                expected = [read_outcome(worker.call("trial", seed, None)) for seed in self._seeds]
                cut = read_outcome(worker.call("trial", SEED, self._rows)) if self._rows else None
                eager_us = _time(worker) if timed else None
                compiled_us = _compiled_time(worker) if timed and against_compile else None
        except Rejected as error:
            raise CannotRun(f"the problem does not run by itself: {error}") from None
        try:
            with self._worker() as worker:
                worker.call("load", solution)
                for number, (seed, outcome) in enumerate(zip(self._seeds, expected, strict=True), 1):
                    if fault := mismatch(read_outcome(worker.call("trial", seed, None)), outcome):
                        raise Rejected("FAIL", f"trial {number}: {fault}")
                own_kernel = worker.call("has_own_kernel") is True
                latency_us = _time(worker) if timed else None
                takes_cut_batch = cut is not None and self._takes_cut_batch(worker, cut)
        except Rejected as error:
            if error.kind == "OutOfMemoryError":
                raise CannotRun(f"the solution ran out of the device's memory: {error}") from None
            return ProtocolVerdict(ProtocolResult(correctness=error.correctness, reason=str(error)))
        finding = ProtocolResult(
            correctness="PASS",
            reason=f"within {TOLERANCE:g} in {TRIALS} trials",
            latency_us=latency_us,
            speedup=eager_us / latency_us if eager_us and latency_us else None,
            speedup_vs_compile=compiled_us / latency_us if compiled_us and latency_us else None,
        )
        return ProtocolVerdict(finding, own_kernel, takes_cut_batch)

    def _worker(self) -> Worker:
        return self._server.worker(ProtocolWorker, *self._arguments)

    def _takes_cut_batch(self, worker: Worker, expected: Outcome) -> bool:
        try:
            return not mismatch(read_outcome(worker.call("trial", SEED, self._rows)), expected)
        except Rejected:
            return False


def mismatch(got: Outcome, expected: Outcome) -> str:
    if got.types != expected.types:
        return f"it returns {_types(got)}, and the problem {_types(expected)}"
    for name, theirs in expected.values.items():
        own = got.values.get(name)
        if own is None or (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
            return f"{name} is not what it is said to be"
        if not torch.allclose(theirs, own, atol=TOLERANCE, rtol=TOLERANCE):
            return f"{name} is off by up to {float((theirs.double() - own.double()).abs().max()):.3g}"
    return ""


def _types(outcome: Outcome) -> str:
    return str({name: kind for name, kind in dict(outcome.types).items() if name})[:300]


def _time(worker: Worker) -> float:
    microseconds = worker.call("time")
    if type(microseconds) is not float or not 0 < microseconds < math.inf:
        raise Rejected("FAIL", "timing: the worker reports a time that no clock gives")
    return microseconds


def _compiled_time(worker: Worker) -> float | None:
    try:
        worker.call("compile")
        return _time(worker)
    except Rejected as error:
        log.info("  torch.compile gave no time: %.300s", error)
        return None
