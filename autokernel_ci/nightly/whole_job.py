"""All that a night measures on a whole workload. Where there is room, it compiles during the search."""

import contextlib
import functools
import gc
import logging
import resource
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

import torch

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.policy import check_may_run, is_shipped
from autokernel_ci.judge.site_judge import VERDICT
from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.sides import Sides
from autokernel_ci.nightly.audit import GLANCE_SECONDS
from autokernel_ci.nightly.other_runs import OtherRuns, worth_timing
from autokernel_ci.nightly.verification import Findings, Verification
from autokernel_ci.project.baselines import time_drift
from autokernel_ci.project.config import Project
from autokernel_ci.project.plans import WorkloadPlan
from autokernel_ci.project.records import Figures, Winner
from autokernel_ci.project.runs import compiles
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import BINDING_FILE
from autokernel_ci.runtime.store import binding_files
from autokernel_ci.sandbox.errors import OutOfTime, Rejected

HEADROOM = 1.25  # of a worker that holds the model, over what profiling it took
log = logging.getLogger(__name__)


class WholeJob:
    def __init__(self, project: Project, judge: JobJudge, deadline: float, compares: bool = True) -> None:
        """Unless it `compares`, it leaves out the accepted baseline and the other ways of running."""
        self.project, self.judge, self.compares, self._deadline = project, judge, compares, deadline
        self._sides = Sides(judge, binding_files(project.root / "kernels"), deadline)
        self.others = OtherRuns(judge, deadline)
        self._bindings: dict[str, Path] = {}
        self._has_chosen_ways = not compares
        self._may_build_ahead, self._nbytes = False, 0.0  # of a worker that holds the model
        self._ahead: list[Future[None]] = []  # each waits for those before it
        self._timing_others: Future[None] | None = None

    def work_ahead(self, is_idle: bool) -> None:
        """Call it after profiling. It takes slots from the search, if the pool has some to spare."""
        pool = self.judge.pool
        nbytes = self._nbytes = HEADROOM * _peak_bytes(pool.device)
        self._choose_ways(is_idle)
        self._may_build_ahead = compiles(self.judge.run) and pool.slots.set_aside(nbytes)
        may_time_others = any(map(compiles, self.others.waiting)) and pool.slots.set_aside(nbytes)
        if self._may_build_ahead or may_time_others:
            try:
                self.judge.compute_expected()  # now, before the search's workers take their memory
            except (torch.OutOfMemoryError, CannotRun):
                self._may_build_ahead = may_time_others = False
        self._build_ahead({})
        if may_time_others:
            self._timing_others = pool.queue.start(
                functools.partial(self.others.measure, self._sides.merged, is_ahead=True)
            )

    def expect(self, winner: Winner) -> None:
        """Its side may be compiled while other sites are still searched."""
        if is_shipped(_code_of(winner)):
            self._build_ahead({winner.site: self._staged(winner)})

    def measure(
        self, plan: WorkloadPlan, winners: Mapping[str, Winner], accepted: Figures | None
    ) -> Findings:
        """Other ways of running go last, since one may take all the time that is left."""
        pool, sides = self.judge.pool, self._sides
        doing = (
            "verifying on the whole model"
            if winners or sides.merged
            else "no kernel to verify; timing a step"
        )
        log.info("%s: %s", plan.name, doing)
        gc.collect()
        bindings = {site: self._staged(winner) for site, winner in winners.items()}
        pool.queue.results(self._ahead)
        if not all(is_shipped(_code_of(winner)) for winner in winners.values()):
            pool.distrust()
        if not pool.is_trusted:
            sides.close()
        overlaps, config = {site.id: site.overlaps for site in plan.sites}, self.project.config
        found = Verification(self.judge, sides, bindings, overlaps, config.min_speedup, self._deadline).run()
        if found.figures and accepted and time_drift(accepted, found.figures, config.threshold_of(plan.name)):
            found.figures = self._second_opinion(found.figures, accepted)
        pool.queue.results(filter(None, [self._timing_others]))
        if found.wrong:  # what was timed ahead was beside these
            self.others, self._has_chosen_ways = OtherRuns(self.judge, self._deadline), not self.compares
        if found.figures:
            self._choose_ways(plan.idle)
            is_plain = self.judge.run == "eager" and found.figures.original_us == found.figures.step_us
            if found.gains and not is_plain and "eager" not in {*self.others.waiting, *self.others.speedups}:
                self.others.waiting.insert(0, "eager")  # a pull request shows it
            self.others.measure(sides.merged)
        return found

    def _choose_ways(self, is_idle: bool) -> None:
        if not self._has_chosen_ways:
            self.others.waiting = worth_timing(self.judge.run, is_idle, self.project.config.compare_compile)
        self._has_chosen_ways = True

    def _build_ahead(self, bindings: Mapping[str, Path]) -> None:
        """One worker builds the sides in turn. While it is busy, others compile the next ones for it."""
        queue, slots, earlier = self.judge.pool.queue, self.judge.pool.slots, list(self._ahead)

        def build() -> None:
            if not all(task.done() for task in earlier) and slots.could_hold(self._nbytes):
                with slots.take(self._nbytes, VERDICT), contextlib.suppress(OutOfTime, Rejected, CannotRun):
                    slots.make_room()
                    self._sides.fill_caches(bindings)
            queue.results(earlier)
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


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
