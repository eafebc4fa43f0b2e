"""Takes problems one at a time from their source to a stored result."""

import gc
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.interop.kernelbench.evaluate import evaluate, opened
from autokernel_ci.interop.kernelbench.matching import match_family
from autokernel_ci.interop.kernelbench.results import Result, read_result, result_path, write_result
from autokernel_ci.interop.kernelbench.solve import AgentCannotGoOn, obstacle, solve
from autokernel_ci.interop.kernelbench.tasks import Task
from autokernel_ci.judge.workers import NoWorker
from autokernel_ci.optimize.agents import Agent
from autokernel_ci.profiling.cases import NotReplayable
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import software_versions
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun, describe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    project: Project
    visible: list[Path]
    agent: Agent
    device: torch.device
    minutes: float  # of the agent's turn at one problem
    out: Path

    def path(self, task: Task) -> Path:
        return result_path(self.out, device_slug(self.device), self.agent.name, task.level, task.slug)

    def run(self, task: Task) -> Result:
        """A turn that was finished at the same source is not taken again."""
        path = self.path(task)
        if path.exists():
            stored = read_result(path)
            if stored.digest == task.digest and stored.status in ("judged", "unsolved"):
                log.info("%s: done before", task.label)
                return stored
        found: dict[str, Any] = {}
        try:
            solution = self._attempt(task, found)
        except (AgentCannotGoOn, NoWorker):
            raise
        except CannotRun as error:
            solution, found = None, found | {"status": "error", "note": str(error)}
        except NotReplayable as error:
            solution, found = (
                None,
                found | {"status": "skipped", "note": f"our judge cannot take it: {error}"},
            )
        except Exception as error:  # one odd problem must not hold up the rest of its level
            solution, found = None, found | {"status": "error", "note": describe(error)}
        result = Result(
            level=task.level,
            level_size=task.level_size,
            name=task.slug,
            digest=task.digest,
            device=device_slug(self.device),
            agent=self.agent.name,
            software=software_versions(self.device),
            finished=datetime.now(UTC),
            **found,
        )
        write_result(path, result, solution)
        log.info("%s: %s", task.label, ": ".join(filter(None, [result.status, result.note])))
        return result

    def _attempt(self, task: Task, found: dict[str, Any]) -> str | None:
        """Fills `found` with the result's fields as it learns them, and returns the solution."""
        with opened(task, self.project.scratch("kernelbench", "work"), self.visible) as problem:
            match = match_family(problem.outline)
            found["family"] = match[0] if match else None
            if reason := obstacle(self.agent, problem.outline, match, self.device):
                found.update(status="skipped", note=reason)
                return None
            log.info("%s: optimising", task.label)
            self._free_memory()
            turn = solve(self.project, problem, match, self.agent, self.device, self.minutes)
            found.update(status="unsolved", note=turn.note, cost=turn.cost)
            if turn.solution is not None:
                self._free_memory()
                evaluation = evaluate(
                    problem, turn.solution, self.device, self.project.config.compare_compile
                )
                found.update(vars(evaluation), status="judged")
            return turn.solution

    @staticmethod
    def _free_memory() -> None:
        """What the last judge held here is memory that the next worker lacks."""
        gc.collect()
        torch.cuda.empty_cache()
