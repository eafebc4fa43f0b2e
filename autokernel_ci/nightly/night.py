"""A night on one machine: for each workload, find a recipe and kernels, verify them, and make branches."""

import logging
import time
from dataclasses import dataclass, field

import torch

from autokernel_ci.github.delivery import Delivery
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.nightly.conclusion import Conclusion, begin_night, conclude
from autokernel_ci.nightly.recipe_step import RecipeStep
from autokernel_ci.nightly.review import Reviews
from autokernel_ci.nightly.survey import Survey
from autokernel_ci.nightly.timetable import search_deadlines, shared_out
from autokernel_ci.nightly.turns import Turns
from autokernel_ci.nightly.whole_job import WholeJob
from autokernel_ci.project.config import Project
from autokernel_ci.project.nothing_tried import failed_if_nothing_tried
from autokernel_ci.project.records import Night
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.agents import Agent

NO_MAINTENANCE = "With uncommitted changes, a night closes nothing and proposes no unbinding or baseline."
DIRTY = "Measured with uncommitted changes, which this branch does not hold."
log = logging.getLogger(__name__)


@dataclass
class LocalNight:
    """The steps that `fleet` gives to separate jobs, one after another."""

    project: Project
    agent: Agent
    delivery: Delivery
    conclusions: list[Conclusion] = field(default_factory=list)  # of the workloads so far

    def run(self, names: list[str], device: torch.device, deadline: float) -> Night:
        repository = self.delivery.repository
        night = begin_night(device, repository.head())
        reviews = Reviews(repository, self.project, night.device)
        self.delivery.data_branch.restore(deadline)
        for name, end in shared_out(names, deadline):
            try:
                conclusion = self._workload(name, device, night, reviews, end)
            except CannotRun as error:  # the other workloads still get their night
                night = night.extended(failures=[str(error)])
                continue
            night, self.conclusions = conclusion.added_to(night), [*self.conclusions, conclusion]
            if any(turn.tampered for turn in conclusion.turns.values()):
                break
        turns = {site: turn for done in self.conclusions for site, turn in done.turns.items()}
        night = night.extended(notes=reviews.notes, obsolete=reviews.orphans)
        night = failed_if_nothing_tried(night, [done.plan for done in self.conclusions], turns)
        if repository.has_uncommitted_changes():
            return night.extended(notes=[NO_MAINTENANCE])
        self.delivery.commit_maintenance(night)
        return night

    def _workload(
        self, name: str, device: torch.device, night: Night, reviews: Reviews, deadline: float
    ) -> Conclusion:
        project, card, started = self.project, CardWatch(device), time.monotonic()
        earlier = [recipe for done in self.conclusions if done.recipes for recipe in done.plan.recipes.new]
        recipes = RecipeStep(project, started, deadline, earlier)
        with Survey(project, name, device, self.agent.obstacle, reviews.read, recipes) as survey:
            job = WholeJob(project, survey.judge, survey.recipes, deadline)
            sites = survey.scheduler.worth_a_turn(survey.profile.sites)
            turns = Turns(survey, self.agent, card, *search_deadlines(survey, len(sites), started, deadline))
            if not self.agent.writes_kernels:  # which must not run beside the whole job's worker
                job.work_ahead()
            for turn in turns.take(sites):
                if turn.winner:
                    job.expect(turn.winner)
            plan = survey.plan()
            del sites
            survey.forget_model()
            conclusion = conclude(job, night, card, plan, turns.finished)
        conclusion.obsolete |= survey.obsolete
        dirty = [DIRTY] * self.delivery.repository.has_uncommitted_changes()
        gains = [*conclusion.recipes, *conclusion.improvements]
        noted = [gain.model_copy(update={"notes": [*gain.notes, *dirty]}) for gain in gains]
        self.delivery.commit(noted, night.commit)
        turns.end()
        return conclusion
