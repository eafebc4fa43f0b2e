"""Judges one `ModelNew` twice: by KernelBench's protocol and, if it passes that, by our judge."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from autokernel_ci.interop.kernelbench.meta_problem import MetaProblem
from autokernel_ci.interop.kernelbench.models import batch_size, imported
from autokernel_ci.interop.kernelbench.protocol import Protocol
from autokernel_ci.interop.kernelbench.results import ProtocolResult
from autokernel_ci.interop.kernelbench.site import as_site
from autokernel_ci.interop.kernelbench.solution_kernel import SOLUTION_FILE, Solution
from autokernel_ci.interop.kernelbench.tasks import Task
from autokernel_ci.judge.candidate import write_folder
from autokernel_ci.judge.site_judge import Judge, worker_modules
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.profiling.cases import NotReplayable
from autokernel_ci.project.work_folder import work_folder
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.sandbox.pool import WorkerPool

PATIENCE = 600.0  # seconds for one build or call: `load_inline` can take minutes
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedTask:
    meta: MetaProblem
    folder: Path  # holds the problem's module, and the working folder of each pool of workers
    visible: Sequence[Path]


@dataclass(frozen=True)
class Evaluation:
    kernelbench: ProtocolResult
    strict: ProtocolResult | None  # None: our judge cannot take this problem, and the note says why
    own_kernel: bool | None
    note: str = ""


@contextmanager
def load_task(task: Task, scratch: Path, visible: Sequence[Path]) -> Iterator[LoadedTask]:
    try:
        with work_folder(scratch) as held, imported(task, folder := held / "problem") as module:
            yield LoadedTask(MetaProblem.of(task, module), folder, [folder, *visible])
    except torch.OutOfMemoryError as error:
        raise CannotRun(f"{task.label} is too large for the device: {describe(error, 200)}") from None


def evaluate(
    problem: LoadedTask, source: str, device: torch.device, against_compile: bool, patience: float = PATIENCE
) -> Evaluation:
    """The protocol and our judge share one sandbox, so the solution is built once."""
    meta, name = problem.meta, problem.meta.module.__name__
    rows, judge, obstacle = meta.rows_that_fit(device), None, ""
    files = {SOLUTION_FILE: source.encode()}
    timed = device.type == "cuda" or Solution(files).backend != "triton"
    preload = worker_modules(map(type, meta.model.modules()), compiles=False)
    with WorkerPool(problem.folder, device, problem.visible, preload, patience) as pool:
        try:
            judge = Judge(as_site(meta, device, rows), pool)
        except (NotReplayable, torch.OutOfMemoryError) as error:
            obstacle = str(error) if isinstance(error, NotReplayable) else f"it is too large for {device}"
        torch.cuda.empty_cache()
        log.info("  KernelBench's protocol")
        staged = write_folder(problem.folder / "solution", files) / SOLUTION_FILE
        first = Protocol(pool.server, name, device, rows).judge(staged, timed, against_compile)
        if first.finding.correctness != "PASS":
            return Evaluation(first.finding, first.finding, None)
        if judge is not None and rows and not first.takes_cut_batch:
            obstacle = f"it is too large for {device}, and the solution does not take a smaller batch"
        if judge is None or obstacle:
            return Evaluation(first.finding, None, first.own_kernel, f"our judge cannot take it: {obstacle}")
        log.info("  our judge")
        try:
            verdict = judge.judge(Solution.of(source, name, judge.problem))
        except torch.OutOfMemoryError:  # here, and not in its worker
            verdict = None
    if verdict is None or "OutOfMemoryError" in verdict.reason:
        return Evaluation(first.finding, None, first.own_kernel, f"our judge ran out of memory on {device}")
    notes = [f"our judge had room for a batch of {rows}, of {batch_size(meta.inputs)}"] if rows else []
    if judge.problem.module is not None and not judge.problem.module.training:
        notes.append("our judge ran it in eval mode, to turn dropout off")
    return Evaluation(first.finding, _finding(verdict, first.finding), first.own_kernel, "; ".join(notes))


def _finding(verdict: Verdict, protocol: ProtocolResult) -> ProtocolResult:
    """The judge times against eager alone. What `torch.compile` gains over eager is the protocol's figure."""
    speedup, over_compile = verdict.speedup, None
    if speedup and protocol.speedup and protocol.speedup_vs_compile:
        over_compile = speedup.ratio * protocol.speedup_vs_compile / protocol.speedup
    return ProtocolResult(
        correctness=verdict.correctness,
        reason=verdict.reason,
        latency_us=speedup.after_us if speedup else None,
        speedup=speedup.ratio if speedup else None,
        speedup_vs_compile=over_compile,
    )
