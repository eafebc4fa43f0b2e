"""An agent's turn at one problem, in the usual loop."""

import logging
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from autokernel_ci.interop.kernelbench.evaluate import Opened
from autokernel_ci.interop.kernelbench.matching import Match
from autokernel_ci.interop.kernelbench.model_new import model_new
from autokernel_ci.interop.kernelbench.outline import Outline
from autokernel_ci.interop.kernelbench.site import as_site
from autokernel_ci.judge.bench import Judge
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.card import CardWatch
from autokernel_ci.optimize.agents import Agent, make_agent
from autokernel_ci.optimize.agents.briefing import PROGRAM, program_text
from autokernel_ci.optimize.journal import Journal
from autokernel_ci.optimize.loop import Loop, Stop
from autokernel_ci.project.config import Project
from autokernel_ci.project.records import Cost, Experiment
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun

_WIDEST_HEAD = 256
log = logging.getLogger(__name__)


class AgentCannotGoOn(CannotRun):
    """No later problem would fare better."""


@dataclass(frozen=True)
class Turn:
    solution: str | None
    cost: Cost
    note: str


@dataclass
class _Loop(Loop):
    """The journal keeps only what beats the original, and fast_0 counts a right kernel at any speed."""

    fastest: tuple[float, Candidate] | None = None

    def experiment(
        self, candidate: Candidate, tag: str, description: str, owed: bool = False
    ) -> Experiment | None:
        row = super().experiment(candidate, tag, description, owed)
        if row and row.correctness == "PASS":
            speedup = row.speedup_vs_pytorch or 0.0
            if self.fastest is None or speedup > self.fastest[0]:
                self.fastest = speedup, candidate
        return row


def briefed_agent(project: Project, name: str | None) -> Agent:
    """An agent reads `program.md` from its project's root, so it gets a root that has the longer one."""
    root, addendum = project.scratch("kernelbench", "root"), Path(__file__).with_name("addendum.md")
    text = f"{program_text(project).rstrip()}\n\n{addendum.read_text(encoding='utf-8')}"
    (root / PROGRAM).write_text(text, encoding="utf-8")
    return make_agent(replace(project, config=project.config.model_copy(update={"root": str(root)})), name)


def obstacle(agent: Agent, outline: Outline, match: Match | None, device: torch.device) -> str:
    """Why the agent can do nothing here, where that is known with no sandbox."""
    family = match[0] if match else None
    if reason := agent.obstacle(family, device.type, False):
        return reason
    if agent.name == "search" and device.type == "cuda":
        if family in ("matmul", "fused_mlp"):
            return f"the {family} starters leave fp32 products to PyTorch"
        if family == "flash_attention" and outline.inputs[0].shape[-1] > _WIDEST_HEAD:
            return f"the attention starters take heads of up to {_WIDEST_HEAD}"
    return ""


def solve(
    project: Project, problem: Opened, match: Match | None, agent: Agent, device: torch.device, minutes: float
) -> Turn:
    """A turn that was killed is carried on. Its best is not confirmed here, as its file is judged afresh."""
    outline, started = problem.outline, time.monotonic()
    site = as_site(outline, device, outline.rows_that_fit(device), match)
    torch.cuda.empty_cache()
    journal = Journal(project.scratch("kernelbench", "sites", device_slug(device), agent.name, site.id), site)
    with Judge(site, problem.folder, problem.visible) as judge:
        judge.wait_until_ready(math.inf)
        loop = _Loop(
            judge, journal, CardWatch(device), time.monotonic() + 60 * minutes, Cost(agent=agent.name)
        )
        loop.owed_by, stop = loop.deadline, Stop("exhausted")
        try:
            loop.begin()
            agent.run(loop)
        except Stop as raised:
            stop = raised.with_traceback(None)
    log.info("  stopped: %s", stop)
    best = journal.best or (loop.fastest[1] if loop.fastest else None)
    if stop.reason == "agent error" or (stop.reason in ("tokens", "money") and not journal.rows[1:]):
        raise AgentCannotGoOn(str(stop))
    if stop.reason == "time" and not journal.rows[1:]:
        raise CannotRun(f"no experiment was finished in {minutes:g} minutes")
    journal.end_run(stalled=None)
    cost = loop.cost.model_copy(update={"minutes": (time.monotonic() - started) / 60})
    if best is None:
        last = f"no candidate was right: {journal.rows[-1].reason[:300]}" if journal.rows[1:] else ""
        return Turn(None, cost, last or f"the agent stopped with no candidate: {stop}")
    return Turn(model_new(outline.task, best, site.as_taken_by(best).adapter), cost, "")
