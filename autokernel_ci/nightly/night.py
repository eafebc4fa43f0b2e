"""A workload's night on one machine: profile, optimise site by site, and verify on the whole model."""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from autokernel_ci.judge.whole_job.verifier import MIN_PAIRS
from autokernel_ci.judge.whole_job.worker import SETTLE_SECONDS
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.nightly.conclusion import Concluder, Conclusion
from autokernel_ci.nightly.other_runs import worth_timing
from autokernel_ci.nightly.survey import Review, Survey
from autokernel_ci.nightly.turn import take_turn
from autokernel_ci.project.config import Project
from autokernel_ci.project.formatting import percent
from autokernel_ci.project.plans import Finished, WorkloadPlan
from autokernel_ci.project.records import Night
from autokernel_ci.project.runs import compiles
from autokernel_ci.search.agents import Agent
from autokernel_ci.search.hindrance import end_run
from autokernel_ci.search.site import CONFIRM_SECONDS, SiteResult

COMPILE_SECONDS = 300.0  # the most that is kept back for compiling the model to compare with
log = logging.getLogger(__name__)


@dataclass
class WorkloadNight:
    project: Project
    name: str
    device: torch.device
    agent: Agent
    deadline: float
    read_review: Callable[[list[str]], Review] = lambda sites: Review()

    def __post_init__(self) -> None:
        self._card = CardWatch(self.device)
        self._finished: dict[str, Finished] = {}
        self._results: dict[str, SiteResult] = {}

    def run(self, night: Night) -> Conclusion:
        plan, obsolete = self._optimise()
        concluder = Concluder(self.project, self.device, night, self._card, self.deadline)
        conclusion = concluder.conclude(plan, self._finished)
        conclusion.obsolete |= obsolete
        return conclusion

    @property
    def tampered(self) -> bool:
        return any(item.turn.tampered for item in self._finished.values())

    def end(self) -> None:
        """Until this is called, the next night carries this one on."""
        for site, result in self._results.items():
            end_run(result, hindered=bool(self._finished[site].turn.hindrance))

    def _optimise(self) -> tuple[WorkloadPlan, dict[str, str]]:
        """What it returns does not hold the model: the next step builds it again, and two may not fit."""
        box = self.deadline - time.monotonic()
        survey = Survey(self.project, self.name, self.device, self.agent.obstacle, self.read_review)
        scheduler, merged = survey.scheduler, len(survey.scheduler.replaced)
        comparing = self._comparing_seconds(survey, box)

        def last_moment() -> float:
            return self.deadline - min(self._verify_seconds(survey, merged) + comparing, box / 2)

        def seconds_left() -> float:
            return last_moment() - min(CONFIRM_SECONDS, box / 5) - time.monotonic()

        for site, seconds in scheduler.turns(seconds_left, 60 * self.project.config.site_minutes):
            kind, share = site.family or "no family", percent(site.total_share)
            log.info("%s: %s, %s of a step, for up to %.0f s", site.id, kind, share, seconds)
            problem, ends = (
                functools.partial(survey.problem, site),
                (time.monotonic() + seconds, last_moment() + 10),
            )
            finished, result = take_turn(self.project, site.id, problem, self.agent, self._card, *ends)
            self._finished[site.id] = finished
            self._results |= {site.id: result} if result else {}
            if finished.kernel:
                scheduler.replaced.add(site.id)
            if self.tampered:
                waiting = (
                    {s.id for s in survey.profile.sites} - self._finished.keys() - scheduler.skipped.keys()
                )
                scheduler.skipped |= dict.fromkeys(waiting, "the night ended before its turn")
                break
        return survey.plan(), survey.obsolete

    def _verify_seconds(self, survey: Survey, merged: int) -> float:
        """Two processes build the model. Each winner, one more to come, and all together are timed.

        Merged kernels add a glance at each, the original and eager.
        """
        winners = sum(bool(item.kernel) for item in self._finished.values())
        comparisons = winners + 2 + (merged / 2 + 2 if merged else 0)
        compiling = 60 * compiles(self.project.config.workloads[self.name].run)
        return 15 + 2 * survey.load_seconds + comparisons * (compiling + self._timing_seconds(survey))

    def _comparing_seconds(self, survey: Survey, box: float) -> float:
        """For the other ways of running. Those that compile share one compilation."""
        config = self.project.config
        ways = worth_timing(config.workloads[self.name].run, survey.profile.idle, config.compare_compile)
        compiling = min(COMPILE_SECONDS, box / 10) if any(map(compiles, ways)) else 0
        return compiling + len(ways) * self._timing_seconds(survey)

    def _timing_seconds(self, survey: Survey) -> float:
        """Of one comparison on the whole model."""
        step = survey.profile.step_us / 1e6
        sample = step + max(step, SETTLE_SECONDS) * (self.device.type == "cuda")
        return 2 + 2 * MIN_PAIRS * sample
