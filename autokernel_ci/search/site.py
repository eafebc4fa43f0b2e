"""One site from start to end: the agent's turn, then a second opinion on its best kernel."""

import logging
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.judge.bench import Judge, Verdict
from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.problem import Problem
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.config import Project
from autokernel_ci.project.formatting import times
from autokernel_ci.project.records import Cost, Experiment, Speedup
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.sandbox.workers import OutOfTime
from autokernel_ci.search.agents import Agent
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import PLATEAU, Loop, Stop, StopReason, Tampered
from autokernel_ci.search.merged import merged_kernel
from autokernel_ci.search.scheduler import MIN_SECONDS

CONFIRM_SECONDS = 25.0  # kept back from the search for judging its winner again
_NOTHING_LEFT = ("plateau", "ceiling", "exhausted", "finished")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Winner:
    candidate: Candidate
    guard: Guard
    speedup: Speedup  # over the original, from the second measurement
    note: str
    folder: Path  # the kernel and its binding, as `apply` loads them


@dataclass(frozen=True)
class SiteResult:
    journal: Journal
    stop_reason: StopReason
    stop_detail: str  # the reason, with its cause
    cost: Cost
    winner: Winner | None
    summary: str
    tampered: bool = False
    merged_fault: str | None = None  # of a merged kernel that engages; empty if it passed

    def end(self) -> None:
        """Until this is called, the next run carries this one on."""
        gained = any(row.kept and row.tag not in ("confirm", "merged") for row in self.journal.this_run)
        had_its_turn = self.stop_reason in _NOTHING_LEFT or (
            self.stop_reason == "time" and len(self.journal.this_run) >= PLATEAU
        )
        had_its_turn &= not any(row.is_untimed for row in self.journal.this_run)
        self.journal.end_run(stalled=not gained if gained or had_its_turn else None)


def optimise_site(
    project: Project,
    problem: Problem,
    agent: Agent,
    card: CardWatch,
    search_deadline: float,
    deadline: float,
    scheduled: bool = False,
) -> SiteResult:
    """The agent has until `search_deadline`. Confirming its best may take until `deadline`.

    A turn that the night `scheduled`, unlike one that the user asked for, is shorter at a stalled site.
    """
    slug, merged = device_slug(problem.device), merged_kernel(project, problem)
    if merged and merged.engages:
        problem = problem.as_bound_by(merged.binding)
    journal = Journal(project.scratch("sites", slug, problem.id), problem)
    started = time.monotonic()
    if scheduled:
        box = search_deadline - started
        search_deadline = started + max(box * journal.time_share, min(box, MIN_SECONDS))
    rival = merged.candidate if merged and merged.engages else None
    with Judge(problem, project.scratch("work"), project.visible()) as judge:
        loop = Loop(judge, journal, card, search_deadline, Cost(agent=agent.name), confirm_by=deadline)
        loop.owed_by = deadline - CONFIRM_SECONDS
        stop, merged_fault = Stop("exhausted"), None
        try:
            loop.begin()
            if merged is not None:
                row = loop.experiment(merged.candidate, "merged", "the merged kernel")
                if rival and row and (row.correctness == "PASS" or is_wrong(row)):
                    merged_fault = row.reason if is_wrong(row) else ""
                rival = rival if row and (row.correctness == "PASS" or row.is_untimed) else None
            agent.run(loop)
        except Stop as raised:
            stop = raised.with_traceback(None)
        except Exception as error:
            if not journal.best_row:
                raise
            stop = Stop("agent error", describe(error))  # what was kept so far still counts
        log.info("  stopped: %s", stop)
        cost = loop.cost.model_copy(update={"minutes": (time.monotonic() - started) / 60})
        if isinstance(stop, Tampered):
            return SiteResult(journal, stop.reason, str(stop), cost, None, "nothing was confirmed", True)
        winner, summary = _confirmed(loop, rival, deadline)
    return SiteResult(journal, stop.reason, str(stop), cost, winner, summary, merged_fault=merged_fault)


def is_wrong(row: Experiment) -> bool:
    """A crash, or a doubt about its timing, may be the machine's doing."""
    return row.correctness == "FAIL" and not row.has_no_verdict


def _confirmed(loop: Loop, merged: Candidate | None, deadline: float) -> tuple[Winner | None, str]:
    """The best of many noisy results is partly luck, so it counts only if it wins again."""
    journal, rival = loop.journal, "the merged kernel" if merged else "the original"
    overturned = ""
    while (best := journal.best) and (best_row := journal.best_row):
        if merged is not None and best.digest == merged.digest:
            break
        try:
            if time.monotonic() >= deadline:
                raise OutOfTime
            verdict = loop.judge.confirm(best, merged, deadline)
        except OutOfTime:
            return None, f"time ran out before its {times(best_row.speedup_vs_pytorch)} could be confirmed"
        description = best_row.description.removesuffix(", again") + ", again"
        row = loop.record(best, "confirm", description, verdict, rival)
        if row.kept:
            return _winner(loop, best, verdict), row.reason
        if row.is_untimed:
            return None, f"its best kernel is left for the next run to confirm: {row.reason}"
        overturned = f"its best kernel did not hold when judged again: {row.reason}"
    return None, overturned or _why_nothing(journal, rival)


def _winner(loop: Loop, best: Candidate, verdict: Verdict) -> Winner:
    assert verdict.guard is not None and verdict.speedup is not None
    problem = loop.judge.problem.as_taken_by(best)
    kernels = loop.journal.folder / "kernels"
    shutil.rmtree(kernels, ignore_errors=True)
    files = best.with_binding(problem.binding(best.values, verdict.guard))
    return Winner(
        best,
        verdict.guard,
        verdict.speedup,
        verdict.note,
        write_folder(kernels / device_slug(problem.device) / problem.id, files),
    )


def _why_nothing(journal: Journal, rival: str) -> str:
    rows = journal.rows[1:]
    speedups = [row.speedup_vs_pytorch for row in rows if row.speedup_vs_pytorch]
    if speedups:
        return f"none of {len(rows)} experiments clearly beat {rival}; the best had {times(max(speedups))}"
    if untimed := [row for row in rows if row.is_untimed]:
        return f"a right kernel is left for the next run: {untimed[-1].reason}"
    return f"no candidate was right: {rows[-1].reason}" if rows else "no experiment was finished"
