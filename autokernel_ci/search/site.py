"""The search at one site, from its first experiment to its winner."""

import contextlib
import math
import shutil
import time
from collections.abc import Iterator

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.policy import drop_refused
from autokernel_ci.judge.problem import Problem
from autokernel_ci.judge.site_judge import Judge
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.config import SCRATCH, Project
from autokernel_ci.project.formatting import times
from autokernel_ci.project.plans import Turn
from autokernel_ci.project.records import Cost, Experiment, Winner
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import describe
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.sandbox.pool import WorkerPool
from autokernel_ci.search.agents import Agent
from autokernel_ci.search.agents.workbench import Workbench
from autokernel_ci.search.hindrance import RAN_ITS_COURSE, has_tried, hindrance_of
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import IDEA, PLATEAU, Loop, Stop, Tampered
from autokernel_ci.search.merged import merged_kernel

CONFIRM_SECONDS = 30.0  # kept back from the search for its winner's final verdict


class SiteSearch:
    """Call `run`, then `finish`. Until `end_run` is called too, the next run carries this one on."""

    def __init__(
        self,
        project: Project,
        problem: Problem,
        pool: WorkerPool,
        card: CardWatch,
        agent: Agent,
        confirm_by: float = math.inf,
        potential: float = 1.0,
    ) -> None:
        self._scratch, self._agent = project.folder / SCRATCH, agent
        self._merged = merged = merged_kernel(project, problem)
        self._rival = merged.candidate if merged and merged.engages else None  # what a winner must beat
        if merged and merged.engages:
            problem = problem.as_bound_by(merged.binding)
        folder = project.scratch("sites", device_slug(problem.device), problem.id)
        drop_refused(project, folder)
        self.journal = Journal(folder, problem)
        self.kernels_folder = self.journal.folder / "kernels"  # holds the winner, as `apply` loads it
        judge, cost = Judge(problem, pool), Cost(agent=agent.name)
        self._loop = Loop(judge, self.journal, card, 0, cost, confirm_by=confirm_by, potential=potential)
        self._merged_fault: str | None = None
        self._has_begun, self._seconds = False, 0.0
        self.stop, self.summary = Stop("time"), ""

    def tune_starters(self, deadline: float) -> None:
        """Ahead of the turn of an agent that writes kernels."""
        with self._searching(deadline):
            self._begin()
            Workbench(self._loop).tune_starters()
            self.stop = Stop("time")  # stands if the agent never gets its turn

    def run(self, deadline: float) -> None:
        with self._searching(deadline):
            self._begin()
            self._agent.run(self._loop)

    def finish(self, why_later: str = "") -> Turn:
        """Gives the best candidate its final verdict, unless there is a reason to leave that."""
        loop, stop = self._loop, self.stop
        loop.log(f"stopped: {stop}")
        cost = loop.cost.model_copy(update={"minutes": self._seconds / 60})
        is_tampered = isinstance(stop, Tampered)
        with contextlib.closing(loop.judge):
            if is_tampered:
                winner, self.summary = None, "nothing was confirmed"
            elif why_later:
                speedup = times(self.journal.best_speedup)
                winner, self.summary = None, f"its {speedup} is left for later: {why_later}"
            else:
                winner, self.summary = self._confirmed(cost)
        tried = winner is not None or has_tried(self.journal, self._scratch)
        hindrance = None if tried else hindrance_of(self.journal, stop, self._scratch)
        site, rows = loop.judge.problem.id, self.journal.this_run
        failure = f"{site}: {hindrance.cause}" if hindrance and hindrance.of_machine else ""
        return Turn(
            site=site,
            outcome=self.summary + ("" if stop.reason in RAN_ITS_COURSE else f" (stopped by {stop})"),
            winner=winner,
            experiments=len(rows),
            cost=cost,
            failure=str(stop) if stop.reason == "agent error" else failure,
            cut_short=bool(hindrance) or stop.reason in ("tokens", "money", "refusal"),
            tried=tried,
            hindrance=hindrance.cause if hindrance else "",
            refusal=str(stop) * (stop.reason == "refusal" and all(row.tag != IDEA for row in rows)),
            merged_fault=None if is_tampered else self._merged_fault,
            overturned={row.candidate: row.reason for row in rows if row.tag == "confirm" and row.is_wrong},
            tampered=is_tampered,
        )

    @contextlib.contextmanager
    def _searching(self, deadline: float) -> Iterator[None]:
        loop, started = self._loop, time.monotonic()
        loop.deadline, self.stop = deadline, Stop("exhausted")
        loop.owed_by = max(loop.confirm_by - CONFIRM_SECONDS, (deadline + loop.confirm_by) / 2)
        try:
            yield
        except Stop as raised:
            raised.__context__ = None  # its frames would keep the judge's tensors on the device
            self.stop = raised.with_traceback(None)
        except Exception as error:
            if not (self.journal.best_row or self.journal.challenger):
                raise
            self.stop = Stop("agent error", describe(error))  # what was found so far still counts
            loop.log(str(self.stop))
        finally:
            self._seconds += time.monotonic() - started
            loop.judge.end_screening()

    def _begin(self) -> None:
        """Times the original, and judges the merged kernel."""
        if self._has_begun:
            return
        self._loop.begin()
        if self._merged is not None:
            row = self._loop.experiment(self._merged.candidate, "merged", "the merged kernel")
            if self._rival and row and (row.correctness == "PASS" or row.is_wrong):
                self._merged_fault = row.reason if row.is_wrong else ""
            if not (row and (row.correctness == "PASS" or row.is_untimed)):
                self._rival = None
        self._has_begun = True

    def _confirmed(self, cost: Cost) -> tuple[Winner | None, str]:
        """The best of many noisy results is partly luck, so it counts only if it wins a new measurement."""
        loop, journal = self._loop, self.journal
        rival, overturned = "the merged kernel" if self._rival else "the original", ""
        for leader in self._finalists():
            candidate = journal.candidate(leader)
            try:
                if time.monotonic() >= loop.confirm_by:
                    raise OutOfTime
                verdict = loop.judge.confirm(candidate, self._rival, loop.confirm_by)
            except OutOfTime:
                return None, f"time ran out before its {times(leader.speedup_vs_pytorch)} could be confirmed"
            description = leader.description.removesuffix(", again").removesuffix(", judged") + ", again"
            row = loop.record(candidate, "confirm", description, verdict, rival)
            if row.kept:
                return self._winner(candidate, verdict, cost), row.reason
            if row.is_untimed:
                return None, f"its best kernel is left for the next run to confirm: {row.reason}"
            overturned = f"its best kernel did not hold when judged again: {row.reason}"
        return None, overturned or _why_nothing(journal, rival)

    def _finalists(self) -> Iterator[Experiment]:
        """Best first. Each final verdict that fails takes its kernel out of the journal's running."""
        if self._own_best():
            with contextlib.suppress(Stop):
                self._loop.judge_challengers()  # against that kernel, before either gets a final verdict
            yield from iter(self._own_best, None)
        else:
            yield from self._loop.challengers()

    def _own_best(self) -> Experiment | None:
        """The best kept row, unless that is the merged kernel's."""
        row = self.journal.best_row
        return None if row and self._rival and row.candidate == self._rival.digest else row

    def _winner(self, candidate: Candidate, verdict: Verdict, cost: Cost) -> Winner:
        assert verdict.guard is not None and verdict.speedup is not None
        problem = self._loop.judge.problem
        files = candidate.with_binding(problem.binding(candidate.values, verdict.guard))
        shutil.rmtree(self.kernels_folder, ignore_errors=True)
        write_folder(self.kernels_folder / device_slug(problem.device) / problem.id, files)
        return Winner(
            site=problem.id,
            digest=candidate.digest,
            kind=problem.target.kind,
            outputs=None if problem.outputs is None else list(problem.outputs),
            backend=candidate.backend,
            values=dict(candidate.values),
            guard=verdict.guard.describe(),
            site_speedup=verdict.speedup,
            stop_reason=str(self.stop),
            cost=cost,
            notes=[*self._loop.card.notes(), *filter(None, [verdict.note])],
            files=files,
            experiments=self.journal.rows,
        )


def end_run(journal: Journal, stop: Stop, turn: Turn) -> None:
    """A run that had its full turn and gained nothing is a stall, which shortens the site's later turns."""
    rows = journal.this_run
    known = {row.candidate for row in journal.rows[: len(journal.rows) - len(rows)] if row.kept}
    known |= {row.candidate for row in rows if row.tag == "merged"}
    gained = any(row.kept and row.candidate not in known for row in rows)
    had_its_turn = stop.reason in RAN_ITS_COURSE or (stop.reason == "time" and len(rows) >= PLATEAU)
    had_its_turn &= not any(row.is_untimed for row in rows)
    journal.end_run(stalled=not gained if not turn.hindrance and (gained or had_its_turn) else None)


def _why_nothing(journal: Journal, rival: str) -> str:
    rows = journal.rows[1:]
    speedups = [row.speedup_vs_pytorch for row in rows if row.speedup_vs_pytorch]
    if speedups:
        return f"none of {len(rows)} experiments clearly beat {rival}; the best had {times(max(speedups))}"
    if untimed := [row for row in rows if row.is_untimed]:
        return f"a right kernel is left for the next run: {untimed[-1].reason}"
    return f"no candidate was right: {rows[-1].reason}" if rows else "no experiment was finished"
