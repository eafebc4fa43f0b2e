"""An agent's turn at one problem, in the usual loop."""

import logging
import math
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from autokernel_ci.interop.kernelbench.evaluate import LoadedTask
from autokernel_ci.interop.kernelbench.matching import Match
from autokernel_ci.interop.kernelbench.meta_problem import MetaProblem
from autokernel_ci.interop.kernelbench.model_new import model_new
from autokernel_ci.interop.kernelbench.site import as_site
from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.site_judge import open_judge
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.config import Project
from autokernel_ci.project.records import Cost, Experiment
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.search.agents import Agent, make_agent
from autokernel_ci.search.agents.briefing import PROGRAM, program_text
from autokernel_ci.search.budget import NightSpent
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import FINALISTS, Loop, Stop

_WIDEST_HEAD = 256
log = logging.getLogger(__name__)


class AgentCannotGoOn(CannotRun):
    """No later problem would fare better."""


@dataclass(frozen=True)
class SolveResult:
    solution: str | None
    cost: Cost
    note: str


@dataclass(kw_only=True)
class _Loop(Loop):
    """The journal keeps only what beats the original, and fast_0 counts a right kernel at any speed."""

    right: Path  # a folder for each right candidate, so that a run that is killed loses none

    def record(
        self, candidate: Candidate, tag: str, description: str, verdict: Verdict, rival: str
    ) -> Experiment:
        if verdict.correctness == "PASS":
            write_folder(self.right / candidate.digest, candidate.inlined().files)
        return super().record(candidate, tag, description, verdict, rival)

    def is_at_ceiling(self) -> bool:
        """An original that is near the ceiling is no reason to stop before there is a kernel to score."""
        return super().is_at_ceiling() and (best := self.best()) is not None and best.backend != "pytorch"

    def judge_best(self) -> None:
        """A screening proves nothing, so the best goes to the judge even if the original is faster."""
        self.judge_challengers()
        for _ in range(FINALISTS):
            if not (ranked := self._ranked()) or not (row := ranked[0][0]).is_screening:
                return
            self.experiment(ranked[0][1], row.tag, f"{row.description}, judged", owed=True)

    def best(self) -> Candidate | None:
        """One that was only screened counts if the time ran out before any was judged right."""
        ranked = self._ranked()
        ranked.sort(key=lambda pair: (pair[1].backend == "pytorch", pair[0].is_screening))
        return ranked[0][1] if ranked else None

    def _ranked(self) -> list[tuple[Experiment, Candidate]]:
        """Those that are right by their latest row. Plain PyTorch is not scored, so kernels come first."""
        latest = {row.candidate: row for row in self.journal.rows[1:] if not row.is_untimed}
        right = [
            (row, candidate)
            for row in latest.values()
            if row.correctness == "PASS" and (candidate := self._stored(row.candidate))
        ]

        def rank(pair: tuple[Experiment, Candidate]) -> tuple[bool, bool, float]:
            row, candidate = pair
            return candidate.backend != "pytorch", row == self.journal.best_row, row.speedup_vs_pytorch or 0.0

        return sorted(right, key=rank, reverse=True)

    def _stored(self, digest: str) -> Candidate | None:
        files = {path.name: path.read_bytes() for path in (self.right / digest).glob("kernel.*")}
        return Candidate(files) if KERNEL_FILE in files and Candidate(files).digest == digest else None


def briefed_agent(project: Project, name: str | None) -> Agent:
    """A new agent reads `program.md` from its project's root, so it gets a root with the longer one."""
    addendum = Path(__file__).with_name("addendum.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory(prefix="autokernel-") as root:
        Path(root, PROGRAM).write_text(f"{program_text(project).rstrip()}\n\n{addendum}", encoding="utf-8")
        return make_agent(replace(project, config=project.config.model_copy(update={"root": root})), name)


def obstacle(agent: Agent, meta: MetaProblem, match: Match | None, device: torch.device) -> str:
    """Why the agent can do nothing here, where that is known with no sandbox."""
    family = match[0] if match else None
    if reason := agent.obstacle(family, device.type, False):
        return reason
    is_attention = agent.name == "search" and device.type == "cuda" and family == "flash_attention"
    if is_attention and meta.inputs[0].shape[-1] > _WIDEST_HEAD:
        return f"the attention starters take heads of up to {_WIDEST_HEAD}"
    return ""


def solve(
    project: Project,
    problem: LoadedTask,
    match: Match | None,
    agent: Agent,
    device: torch.device,
    minutes: float,
    card: CardWatch,
) -> SolveResult:
    """A turn that was killed is carried on. Its best is not confirmed here, as its file is judged afresh."""
    meta, started = problem.meta, time.monotonic()
    site = as_site(meta, device, meta.rows_that_fit(device), match)
    torch.cuda.empty_cache()
    home = "kernelbench", "sites", device_slug(device), agent.name, f"{site.id}.{meta.task.digest}"
    journal, right = Journal(project.scratch(*home, "journal"), site), project.scratch(*home, "right")
    with open_judge(site, problem.folder, problem.visible) as judge:
        judge.wait_until_ready(math.inf)
        loop = _Loop(
            judge, journal, card, time.monotonic() + 60 * minutes, Cost(agent=agent.name), right=right
        )
        loop.owed_by, stop = loop.deadline, Stop("exhausted")
        try:
            loop.begin()
            agent.run(loop)
        except Stop as raised:
            stop = raised.with_traceback(None)
        with suppress(Stop):
            loop.judge_best()
    log.info("  stopped: %s", stop)
    # The whole run's budget may have cut this turn short, and leaves nothing for the next.
    affords_nothing = stop.reason in ("tokens", "money") and not loop.cost.input_tokens
    if stop.reason == "agent error" or isinstance(stop, NightSpent) or affords_nothing:
        raise AgentCannotGoOn(str(stop))
    if stop.reason == "time" and not journal.rows[1:]:
        raise CannotRun(f"no experiment was finished in {minutes:g} minutes")
    journal.end_run(stalled=None)
    cost = loop.cost.model_copy(update={"minutes": (time.monotonic() - started) / 60})
    if (best := loop.best()) is None:
        last = f". The last: {journal.rows[-1].reason[:300]}" if journal.rows[1:] else ""
        return SolveResult(None, cost, f"no candidate was right when the agent stopped ({stop}){last}")
    return SolveResult(model_new(meta.task, best, site.adapter), cost, "")
