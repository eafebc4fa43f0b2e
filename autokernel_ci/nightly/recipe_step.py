"""The first step of a workload's night: which recipe, if any, its kernels go on top of."""

from dataclasses import dataclass

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.nightly.review import Review
from autokernel_ci.project.config import Project
from autokernel_ci.project.plans import RecipePlan
from autokernel_ci.project.records import RecipeChoice
from autokernel_ci.project.under_recipe import merged_recipe
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.recipe import recipe_site
from autokernel_ci.runtime.store import merged_files
from autokernel_ci.search.recipes.choice import choose_recipe

LEAST_SECONDS = 100  # of a workload's time. With less, compiling one recipe would leave none to prove it
READY_SHARE, LAST_SHARE = 0.4, 0.65  # of that time: see `RecipeRace`


@dataclass(frozen=True)
class RecipeStep:
    project: Project
    started: float
    deadline: float

    @property
    def searches(self) -> bool:
        return self.project.config.compare_compile and self.deadline - self.started >= LEAST_SECONDS

    def plan(self, judge: JobJudge | None, workload: LoadedWorkload, review: Review) -> RecipePlan:
        """With no `judge`, or no answer from the search, what is merged or proposed stands."""
        site, merged = recipe_site(workload.name), merged_recipe(self.project, workload)
        standing = RecipeChoice(text=merged.dumps(), is_merged=True) if merged else None
        proposed = review.recipes.get(site) if site not in review.blocked else None
        if judge is None:
            why = "" if not self.project.config.compare_compile else f"it needs {LEAST_SECONDS} s or more"
            return RecipePlan(in_force=standing, skipped=why)
        seconds = self.deadline - self.started
        deadlines = self.started + READY_SHARE * seconds, self.started + LAST_SHARE * seconds
        files = merged_files(self.project.root / "kernels")
        plan, choice = choose_recipe(judge, workload, files, proposed or merged, deadlines)
        if choice is None or (standing and choice.text == standing.text):
            return plan.model_copy(update={"in_force": standing})
        why = review.blocked.get(site) or review.why_no_room(site, self.project)
        return plan.model_copy(update={"in_force": standing if why else choice, "skipped": why})
