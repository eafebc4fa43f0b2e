"""The first step of a workload's night: which recipe, if any, its kernels go on top of."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.nightly.review import Review
from autokernel_ci.project.config import Project
from autokernel_ci.project.plans import RecipePlan
from autokernel_ci.project.records import RecipeChoice
from autokernel_ci.project.under_recipe import merged_recipe, merged_recipes
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.apply import match
from autokernel_ci.runtime.recipe import Recipe, parse_recipe, recipe_site
from autokernel_ci.runtime.store import merged_files
from autokernel_ci.search.recipes.choice import choose_recipe
from autokernel_ci.search.recipes.race import Deadlines

LEAST_SECONDS = 100  # of a workload's time. With less, compiling one recipe would leave none to prove it
SHARES = Deadlines(first_ways=0.28, combined=0.4, last=0.65)  # of that time


@dataclass(frozen=True)
class RecipeStep:
    project: Project
    started: float
    deadline: float
    earlier: Sequence[Recipe] = ()  # that this night has found for other workloads

    @property
    def searches(self) -> bool:
        return self.project.config.compare_compile and self.deadline - self.started >= LEAST_SECONDS

    def is_short_of_time(self, plan: RecipePlan) -> bool:
        """Whether compiling the job again, for its profile, could leave too little to prove its recipe."""
        seconds = plan.in_force.first_step_seconds if plan.in_force and plan.is_new else None
        return seconds is not None and self.deadline - time.monotonic() < 2 * seconds + LEAST_SECONDS

    def plan(self, judge: JobJudge | None, workload: LoadedWorkload, review: Review) -> RecipePlan:
        """With no `judge`, or no answer from the search, what is merged or proposed stands."""
        site, merged = recipe_site(workload.name), merged_recipe(self.project, workload)
        standing = RecipeChoice(text=merged.dumps(), is_merged=True) if merged else None
        proposed = review.recipes.get(site) if site not in review.blocked else None
        if judge is None:
            why = "" if not self.project.config.compare_compile else f"it needs {LEAST_SECONDS} s or more"
            return RecipePlan(in_force=standing, skipped=why)
        seconds = self.deadline - self.started
        deadlines = Deadlines(*(self.started + share * seconds for share in SHARES))
        files = merged_files(self.project.root / "kernels")
        plan, choice = choose_recipe(judge, workload, files, proposed or merged, deadlines)
        if choice is None or (standing and choice.text == standing.text):
            return plan.model_copy(update={"in_force": standing})
        rival = self._rival(judge, workload, parse_recipe(choice.text), review)
        why = review.blocked.get(site) or rival or review.why_no_room(site, self.project)
        return plan.model_copy(update={"in_force": standing if why else choice, "skipped": why})

    def _rival(self, judge: JobJudge, workload: LoadedWorkload, own: Recipe, review: Review) -> str:
        """`apply` could not tell whose calls are whose, so a model has one recipe for each kind of call."""
        unmerged = [judge.staged(recipe) for recipe in (*self.earlier, *review.recipes.values())]
        fitting = [
            each.recipe for each in match(workload.model, unmerged, **workload.config.declared).recipes
        ]
        for other in (*merged_recipes(self.project, workload), *fitting):
            is_same_kind = other.step == own.step and bool(other.static_cache) == bool(own.static_cache)
            if is_same_kind and other.workload != own.workload:
                return f"the recipe of {other.workload} takes the same calls of the same model"
        return ""
