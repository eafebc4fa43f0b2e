"""Compiles a job's recipes side by side, each in a worker of its own, and times them in turns.

These times only choose. What a pull request claims is measured later, in one process.
"""

import functools
import logging
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.verifier import Side, Verifier
from autokernel_ci.project.formatting import duration
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.recipe import Recipe
from autokernel_ci.sandbox.errors import OutOfTime, Rejected
from autokernel_ci.search.recipes.structure import Structure
from autokernel_ci.search.recipes.ways import without

FIRST_SAMPLES = 2
FINAL_ROUNDS = 5
FINALISTS = 3
NEAR = 1.1  # a way that takes so much longer than the best is out
FAR = 1.5  # and today's way needs no more timing
ORACLE_WORKERS = 3  # the expected outputs take about the memory of so many
MOST_DESCENTS = 3  # into a part that is not one graph
NOT_READY = "it was not ready in time"
log = logging.getLogger(__name__)


class Deadlines(NamedTuple):
    """For compiling."""

    first_ways: float
    combined: float  # the way that has every option which gained by itself
    last: float  # holds in place of both, while no recipe is ready


@dataclass(eq=False)
class Entrant:
    """One way to run the job. With no recipe, it is the job as it runs with these `files`."""

    recipe: Recipe | None
    files: Sequence[Path] = ()
    is_known: bool = False  # it is merged or proposed, so the race waits for it
    is_locked: bool = False  # it needs a declaration that the workload lacks, so it is only timed
    verifier: Verifier | None = None  # while it is in the race
    side: Side | None = None
    times: list[float] = field(default_factory=list)
    fault: str = ""
    is_right: bool = False  # its outputs have been checked

    def __post_init__(self) -> None:
        self.first_recipe = self.recipe  # before any part of it was found not to be one graph

    @property
    def microseconds(self) -> float:
        return statistics.median(self.times) if self.times and not self.fault else math.inf

    @property
    def outcome(self) -> str:
        return self.fault or duration(self.microseconds)

    def leave(self, fault: str = "") -> None:
        if self.verifier:
            self.verifier.close()
        self.verifier, self.fault = None, self.fault or fault


class RecipeRace:
    """Compiling ends at a round's `ready_by`, or if no recipe is ready then, at `deadline`."""

    def __init__(self, judge: JobJudge, structure: Structure, deadline: float) -> None:
        self._judge, self._structure = judge, structure
        self._ready_by = self._deadline = deadline
        self.entrants: list[Entrant] = []
        self._building: set[Verifier] = set()

    def close(self) -> None:
        for entrant in self.entrants:
            entrant.leave()

    @property
    def ranked(self) -> list[Entrant]:
        """The recipes that have been timed, from the fastest."""
        timed = [each for each in self.entrants if each.recipe and each.microseconds < math.inf]
        return sorted((each for each in timed if not each.is_locked), key=lambda each: each.microseconds)

    def enter(self, entrants: Sequence[Entrant], ready_by: float) -> None:
        """Earlier ones get a worker first. If there is room, the expected outputs wait until they compile."""
        judge, queue = self._judge, self._judge.pool.queue
        if not judge.pool.slots.could_hold(ORACLE_WORKERS * judge.worker_bytes):
            judge.expect_if_possible()
        self.entrants += entrants
        self._ready_by = ready_by
        tasks = [queue.start(functools.partial(self._try, each, n)) for n, each in enumerate(entrants)]
        expecting = queue.start(judge.expect_if_possible, math.inf)
        queue.results(tasks)
        queue.results([expecting])

    def final(self) -> list[Entrant]:
        """Times those that are left again, in turns. Returns them ranked, once their outputs are checked."""
        racing = [each for each in self.entrants if each.verifier]
        for _ in range(FINAL_ROUNDS if len(self._running) > 1 or self._is_close() else 0):
            for entrant in random.sample(racing, len(racing)):
                if entrant.verifier and time.monotonic() < self._deadline:
                    self._attempt(entrant, self._sample)
        for entrant in self._running:
            self._attempt(entrant, self._check)
        return self._running

    @property
    def _running(self) -> list[Entrant]:
        return [each for each in self.ranked if each.verifier]

    @property
    def _free_ways(self) -> list[Entrant]:
        return [each for each in self._running if each.recipe and each.recipe.is_free_way]

    def _is_close(self) -> bool:
        """Whether the job with no new recipe may be as fast as the leader."""
        others = (each.microseconds for each in self.entrants if each.recipe is None)
        return any(
            min(others) < NEAR * leader.microseconds for leader in self._free_ways[:1] or self._running[:1]
        )

    def _try(self, entrant: Entrant, priority: int) -> None:
        with self._judge.pool.slots.take(self._judge.worker_bytes, priority):
            self._attempt(entrant, self._build)
            if entrant.is_locked:
                entrant.leave()
            if entrant in self._running[:1] + self._free_ways[:1]:  # only a right way may put others out
                self._attempt(entrant, self._check)
        log.info("  %s: %s", name_of(entrant.recipe), entrant.outcome)
        # Only a free way puts others out, since the best of those is wanted whatever else is faster.
        running = self._free_ways
        leader = min((each.microseconds for each in running if each.is_right), default=math.inf)
        for place, each in enumerate(running):
            if each.microseconds > (leader if place >= FINALISTS else NEAR * leader):
                each.leave()
        for each in self.entrants:
            if each.recipe is None and each.side and each.microseconds > FAR * leader:
                each.leave()
        for verifier in self._building:
            verifier.deadline = self._compile_by

    @property
    def _compile_by(self) -> float:
        return self._ready_by if self.ranked else self._deadline

    def _attempt(self, entrant: Entrant, work: Callable[[Entrant], None]) -> None:
        try:
            work(entrant)
        except OutOfTime:
            entrant.leave(NOT_READY)
        except (Rejected, CannotRun, torch.OutOfMemoryError) as error:
            entrant.leave(str(error))

    def _build(self, entrant: Entrant) -> None:
        is_optional = entrant.recipe and not entrant.is_known
        deadline = self._compile_by if is_optional else self._deadline
        verifier = entrant.verifier = self._judge.verifier(deadline, checks=False)
        if is_optional:
            verifier.deadline = self._compile_by  # which may have moved while the worker started
            self._building.add(verifier)
        entrant.side = self._side_of(entrant, verifier)
        self._building.discard(verifier)
        verifier.deadline = math.inf
        for _ in range(FIRST_SAMPLES):
            self._sample(entrant)

    def _side_of(self, entrant: Entrant, verifier: Verifier) -> Side:
        if entrant.recipe is None:
            return verifier.add("today", entrant.files)
        for attempt in range(MOST_DESCENTS + 1):
            recipe = entrant.recipe
            side = verifier.add(
                f"recipe {attempt}", [self._judge.staged(recipe)], unread_padding=entrant.is_locked
            )
            failed = {part: cause for part in recipe.parts if (cause := side.failures.get(repr(part)))}
            if not failed and side.hits.get(recipe.site):
                return side
            entrant.recipe = without(recipe, failed, self._structure)
            is_covered = self._structure.blocks and recipe.parts == self._structure.whole
            needs_whole = recipe.static_cache or not recipe.is_free_way
            if not failed or not entrant.recipe.parts or is_covered or needs_whole:
                break
        entrant.recipe = recipe
        cause = next((f"{part} is not one graph: {cause}" for part, cause in failed.items()), "")
        raise Rejected("FAIL", cause or side.unused.get(recipe.site, "it took none of the job's calls"))

    def _sample(self, entrant: Entrant) -> None:
        assert entrant.verifier and entrant.side
        entrant.times.append(entrant.verifier.sample(entrant.side))
        entrant.verifier.rest()

    def _check(self, entrant: Entrant) -> None:
        assert entrant.verifier and entrant.side
        if entrant.is_right:
            return
        if fault := self._judge.check(entrant.verifier, entrant.side).fault:
            raise Rejected("FAIL", f"its outputs are not the job's: {fault}")
        entrant.is_right = True
        entrant.verifier.rest()


def name_of(recipe: Recipe | None) -> str:
    if recipe is None:
        return "as it runs today"
    parts = ", ".join(dict.fromkeys(map(str, recipe.parts)))
    options = ["a static cache"] * bool(recipe.static_cache) + sorted(recipe.options)
    options += ["unread-padding"] * recipe.unread_padding
    return f"{parts} compiled" + f", with {', '.join(options)}" * bool(options)
