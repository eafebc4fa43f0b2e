"""All that a night measures on a whole workload. Where there is room, it compiles during the search."""

import contextlib
import gc
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.policy import check_may_run, is_shipped
from autokernel_ci.judge.site_judge import VERDICT
from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.sides import Sides
from autokernel_ci.nightly.audit import GLANCE_SECONDS
from autokernel_ci.nightly.evidence import Table
from autokernel_ci.nightly.findings import Findings
from autokernel_ci.nightly.overlaps import job_ratio, outdone
from autokernel_ci.nightly.verification import Verification
from autokernel_ci.project.baselines import time_drift
from autokernel_ci.project.config import Project
from autokernel_ci.project.plans import RecipePlan, WorkloadPlan
from autokernel_ci.project.records import Figures, Winner
from autokernel_ci.project.runs import compiles
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import BINDING_FILE
from autokernel_ci.runtime.recipe import parse_recipe
from autokernel_ci.runtime.store import merged_files
from autokernel_ci.sandbox.errors import OutOfTime, Rejected
from autokernel_ci.search.recipes.race import name_of

BUILDING_SHARE = 0.4  # of the time for verifying. The rest is for timing, of the recipe first
log = logging.getLogger(__name__)


class WholeJob:
    def __init__(
        self, project: Project, judge: JobJudge, recipes: RecipePlan, deadline: float, compares: bool = True
    ) -> None:
        """Unless it `compares`, it leaves out the accepted baseline."""
        self.project, self.judge, self.compares, self._deadline = project, judge, compares, deadline
        self.recipes, in_force = recipes, recipes.in_force
        new = self._staged_recipe(in_force.text) if in_force and recipes.is_new else None
        self._sides = Sides(judge, merged_files(project.root / "kernels"), deadline, new)
        self._bindings: dict[str, Path] = {}
        self._may_build_ahead = False
        self._ahead: list[Future[None]] = []  # each waits for those before it

    def work_ahead(self) -> None:
        """It takes a slot from the search, if the pool has one to spare."""
        is_compiled = compiles(self.judge.run) or self.recipes.in_force is not None
        if is_compiled and self.judge.pool.slots.set_aside(self.judge.worker_bytes):
            # Now, before the search's workers take their memory.
            self._may_build_ahead = self.judge.expect_if_possible()
        self._build_ahead({})

    def expect(self, winner: Winner) -> None:
        """Its side may be compiled while other sites are still searched."""
        if is_shipped(_code_of(winner)):
            self._build_ahead({winner.site: self._staged(winner)})

    def measure(
        self, plan: WorkloadPlan, winners: Mapping[str, Winner], accepted: Figures | None
    ) -> Findings:
        pool, sides = self.judge.pool, self._sides
        doing = (
            "verifying on the whole model"
            if winners or sides.merged or sides.recipe
            else "no kernel to verify; timing a step"
        )
        log.info("%s: %s", plan.name, doing)
        gc.collect()
        overlaps, config = {site.id: site.overlaps for site in plan.sites}, self.project.config
        won = [site for site in plan.sites if site.id in winners]
        ratios = {site.id: job_ratio(site.share, winners[site.id].site_speedup.ratio) for site in won}
        behind = outdone(ratios, overlaps)
        most_promising_first = sorted(ratios, key=lambda site: (site in behind, -ratios[site]))
        bindings = {site: self._staged(winners[site]) for site in most_promising_first}
        are_shipped = all(is_shipped(_code_of(winner)) for winner in winners.values())
        if are_shipped and len(bindings) - len(behind) > 1:
            self._build_ahead({site: path for site, path in bindings.items() if site not in behind})
        sides.end_work_ahead_by(time.monotonic() + BUILDING_SHARE * (self._deadline - time.monotonic()))
        pool.queue.results(self._ahead)
        if not are_shipped:
            pool.distrust()
        if not pool.is_trusted:
            sides.close()
        limits = config.min_speedup, self._deadline
        found = Verification(self.judge, sides, bindings, overlaps, *limits, self._table()).run()
        if found.figures and accepted and time_drift(accepted, found.figures, config.threshold_of(plan.name)):
            found.figures = self._second_opinion(found.figures, accepted)
        return found

    def _table(self) -> Table:
        recipes, free = self.recipes, self.recipes.best_free
        files = [self._staged_recipe(free)] if free else [] if recipes.is_searched else None
        words = name_of(parse_recipe(free)) if free else "the job as it is written, with no kernels"
        return Table(
            self._sides, files, words, recipes.in_force is not None and recipes.in_force.text == free
        )

    def _staged_recipe(self, text: str) -> Path:
        try:
            return self.judge.staged(replace(parse_recipe(text), workload=self.judge.name))
        except ValueError as error:
            raise CannotRun(f"the plan's recipe for {self.judge.name} cannot be read: {error}") from error

    def _build_ahead(self, bindings: Mapping[str, Path]) -> None:
        """One worker builds the sides in turn. While it is busy, others compile the next ones for it."""
        queue, slots, earlier = self.judge.pool.queue, self.judge.pool.slots, list(self._ahead)

        def build() -> None:
            if not all(task.done() for task in earlier) and slots.could_hold(self.judge.worker_bytes):
                with (
                    slots.take(self.judge.worker_bytes, VERDICT),
                    contextlib.suppress(OutOfTime, Rejected, CannotRun),
                ):
                    slots.make_room()
                    self._sides.fill_caches(bindings)
            queue.results(earlier)
            if time.monotonic() + self._sides.seconds_to_build(bindings) > self._sides.ahead_by:
                return  # the verification builds it, if it has the time
            try:
                self._sides.having(bindings)
                self._sides.verifier.rest()
            except (OutOfTime, Rejected, CannotRun):  # the verification meets it again, and says why
                self._sides.close()

        if self._may_build_ahead:
            self._ahead.append(queue.start(build))

    def _staged(self, winner: Winner) -> Path:
        if winner.site not in self._bindings:
            check_may_run(self.project, _code_of(winner))
            folder = self.judge.pool.folder / "kernels" / self.judge.device / winner.site
            self._bindings[winner.site] = write_folder(folder, winner.files) / BINDING_FILE
        return self._bindings[winner.site]

    def _second_opinion(self, now: Figures, accepted: Figures) -> Figures:
        """Where buffers lie moves a whole process's times, so drift must show in a second process too."""
        try:
            with contextlib.closing(self._sides) as sides:
                step_us, noise = sides.verifier.time(sides.base, GLANCE_SECONDS)
        except (OutOfTime, Rejected):
            return now
        if abs(step_us - accepted.step_us) >= abs(now.step_us - accepted.step_us):
            return now
        original_us = step_us * (now.original_us / now.step_us)
        return now.model_copy(update={"step_us": step_us, "noise": noise, "original_us": original_us})


def _code_of(winner: Winner) -> Candidate:
    return Candidate({name: content for name, content in winner.files.items() if name != BINDING_FILE})
