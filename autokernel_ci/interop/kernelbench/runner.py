"""Takes problems one at a time from their source to a stored result."""

import gc
import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.interop.kernelbench.evaluate import evaluate, load_task
from autokernel_ci.interop.kernelbench.matching import match_family
from autokernel_ci.interop.kernelbench.results import SUFFIX, Result, read_result, solution_path, write_result
from autokernel_ci.interop.kernelbench.solve import AgentCannotGoOn, obstacle, solve
from autokernel_ci.interop.kernelbench.tasks import Task, read_source
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.profiling.cases import NotReplayable
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import software_versions
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.sandbox.errors import NoWorker
from autokernel_ci.search.agents import Agent

log = logging.getLogger(__name__)


@dataclass
class _TaskProgress:
    """What is known of a problem so far. An error keeps it."""

    facts: dict[str, Any] = field(default_factory=dict)  # fields of its result
    solution: str | None = None


@dataclass(frozen=True)
class TaskRunner:
    project: Project
    visible: list[Path]
    agent: Agent
    device: torch.device
    minutes: float  # of the agent's turn at one problem
    out: Path

    def path(self, task: Task) -> Path:
        level = self.out / device_slug(self.device) / self.agent.name / f"level{task.level}"
        return level / f"{task.slug}{SUFFIX}"

    def run(self, task: Task) -> Result:
        """A turn that was finished at the same source is not taken again."""
        path, attempt = self.path(task), _TaskProgress()
        if path.exists() and (stored := read_result(path)).digest == task.digest:
            if stored.is_done:
                log.info("%s: done before", task.label)
                return stored
            if solution_path(path).exists():
                attempt = _TaskProgress({"cost": stored.cost}, read_source(solution_path(path), "solution"))
        try:
            self._try(task, attempt)
        except (AgentCannotGoOn, NoWorker):
            raise
        except CannotRun as error:
            attempt.facts.update(status="error", note=str(error))
        except NotReplayable as error:
            attempt.facts.update(status="skipped", note=f"our judge cannot take it: {error}")
        except Exception as error:  # one odd problem must not hold up the rest of its level
            attempt.facts.update(status="error", note=describe(error))
        result = self._store(task, attempt)
        log.info("%s: %s", task.label, ": ".join(filter(None, [result.status, result.note])))
        return result

    def _try(self, task: Task, attempt: _TaskProgress) -> None:
        with load_task(task, self.project.scratch("kernelbench", "work"), self.visible) as problem:
            match, facts = match_family(problem.meta), attempt.facts
            facts["family"] = match[0] if match else None
            if reason := obstacle(self.agent, problem.meta, match, self.device):
                facts.update(status="skipped", note=reason)
                return
            card = CardWatch(self.device)
            if attempt.solution is None:
                log.info("%s: optimising", task.label)
                self._free_memory()
                turn = solve(self.project, problem, match, self.agent, self.device, self.minutes, card)
                facts.update(status="unsolved", note=turn.note, cost=turn.cost)
                if turn.solution is None:
                    return
                attempt.solution = turn.solution
                facts.update(status="error", note="the run ended before its solution was judged")
                self._store(task, attempt)
            log.info("%s: judging its solution", task.label)
            self._free_memory()
            found = evaluate(problem, attempt.solution, self.device, self.project.config.compare_compile)
            card.sample()
            facts.update(
                vars(found), status="judged", note="; ".join(filter(None, [found.note, *card.notes()]))
            )

    def _store(self, task: Task, attempt: _TaskProgress) -> Result:
        result = Result(
            level=task.level,
            level_size=task.level_size,
            name=task.slug,
            digest=task.digest,
            device=device_slug(self.device),
            agent=self.agent.name,
            software=software_versions(self.device),
            finished=datetime.now(UTC),
            **attempt.facts,
        )
        write_result(self.path(task), result, attempt.solution)
        return result

    @staticmethod
    def _free_memory() -> None:
        """What the last judge held here is memory that the next worker lacks."""
        gc.collect()
        torch.cuda.empty_cache()
