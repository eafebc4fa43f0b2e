"""A workload before any search: its sites, and which of them may have a turn."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

import torch

from autokernel_ci.judge.problem import Problem, site_problem
from autokernel_ci.judge.whole_job.job_judge import JobJudge, open_pool
from autokernel_ci.nightly.recipe_step import RecipeStep
from autokernel_ci.nightly.review import Review
from autokernel_ci.profiling.sites import Site, obstacle_at, profile_workload
from autokernel_ci.project.config import Project
from autokernel_ci.project.formatting import duration
from autokernel_ci.project.plans import RecipePlan, SiteFacts, WorkloadPlan
from autokernel_ci.project.under_recipe import under_recipe
from autokernel_ci.project.workload import load_workload
from autokernel_ci.runtime.recipe import parse_recipe, recipe_site
from autokernel_ci.search.agents.search import own_starter
from autokernel_ci.search.merged import engages, merged_folder, merged_kernel
from autokernel_ci.search.scheduler import LEAST_SECONDS, Scheduler

Obstacle = Callable[[str | None, str, bool, bool], str]  # as `Agent.obstacle`
log = logging.getLogger(__name__)


class Survey:
    """Inside a `with`, it has a pool of workers too, which warms up while the model is profiled."""

    def __init__(
        self,
        project: Project,
        name: str,
        device: torch.device,
        obstacle: Obstacle,
        read_review: Callable[[list[str]], Review] = lambda sites: Review(),
        recipes: RecipePlan | RecipeStep | None = None,
    ) -> None:
        """`recipes` is what an earlier job found, or the step that finds it. By default, none is sought."""
        started = time.monotonic()
        log.info("%s: loading", name)
        self.name, self._recipes = name, recipes or RecipeStep(project, started, started)
        self.project, self._agent_obstacle, self._read_review = project, obstacle, read_review
        self._workload = load_workload(project, name, device)
        self.load_seconds = time.monotonic() - started

    def __enter__(self) -> Self:
        """On a CPU the fork server starts afterwards, as its imports would disturb the profile."""
        searches = isinstance(self._recipes, RecipeStep) and self._recipes.searches
        is_beside = self._workload.device.type == "cuda" or searches
        if not is_beside:
            self.take_profile()
        with ExitStack() as cleanup:
            self.pool = cleanup.enter_context(open_pool(self.project, self._workload, (), searches))
            self.judge = JobJudge(self.project, self.name, self.pool)
            if is_beside:
                self.take_profile(self.judge if searches else None)
            cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.close()

    def forget_model(self) -> None:
        """The next step builds it again, and two may not fit."""
        del self._workload, self._sites, self.profile, self.scheduler

    def take_profile(self, judge: JobJudge | None = None) -> None:
        """Of the job as its recipe runs it. With a `judge`, the best free way is sought first."""
        project, name, device = self.project, self._workload.name, self._workload.device
        step, own, started = self._recipes, [recipe_site(name)], time.monotonic()
        if isinstance(step, RecipeStep):
            self.recipes = step.plan(judge, self._workload, self._read_review(own) if judge else Review())
            is_hurried = step.is_short_of_time(self.recipes)
        else:
            self.recipes, is_hurried = step, False
        self.recipe_seconds = time.monotonic() - started
        self._recipe = parse_recipe(self.recipes.in_force.text) if self.recipes.in_force else None
        self._workload = under_recipe(self._workload, self._recipe)
        log.info("%s: profiling", name)
        self.profile = profile_workload(self._workload, quick=is_hurried)
        log.info("%s: %s a step, %d sites", name, duration(self.profile.step_us), len(self.profile.sites))
        self._sites = {site.id: site for site in self.profile.sites}
        self._review = self._read_review([*self._sites, *own])
        merged = {
            id: merged_kernel(project, self.problem(site))
            for id, site in self._sites.items()
            if merged_folder(project, device, id).is_dir() and not obstacle_at(site, self._workload)
        }
        self._merged = {
            site: kernel.candidate for site, kernel in merged.items() if kernel and kernel.engages
        }
        ours = (site for site in self._review.open if site.startswith(f"{name}."))
        self.obsolete = {site: reason for site in ours if (reason := self._why_obsolete(site))}
        self.scheduler = Scheduler(
            self.profile,
            self._obstacle,
            project.config.min_speedup,
            set(self._merged),
            LEAST_SECONDS[device.type],
        )

    def problem(self, site: Site) -> Problem:
        return site_problem(site, self.profile, self._workload)

    def plan(self) -> WorkloadPlan:
        """With the sites that the scheduler has skipped so far."""
        return WorkloadPlan(
            name=self.profile.workload,
            sites=[self._facts(site) for site in self.profile.sites],
            recipes=self.recipes,
            carrying=[site for site, each in self._review.recipes.items() if each == self._recipe],
            skipped=self.scheduler.skipped,
            proposed={
                site: kernel[0].digest
                for site, kernel in self._review.open.items()
                if kernel and site in self._sites
            },
        )

    def _facts(self, site: Site) -> SiteFacts:
        return SiteFacts(
            id=site.id,
            target=site.name,
            family=site.family,
            share=site.total_share,
            calls=site.calls,
            time_us=site.time_us,
            bound=site.bound,
            cases=[f"{case.count} × ({case})" for case in site.cases],
            roofline=site.roofline,
            overlaps=self.profile.overlaps(site.id),
        )

    def obstacle_for(self, obstacle: Obstacle, site: Site) -> str:
        """Why an agent can do nothing at the site; empty if it can."""
        return obstacle(
            site.family, self._workload.device.type, self._workload.trains, bool(own_starter(site))
        )

    def _obstacle(self, site: Site) -> str:
        return (
            site.obstacle
            or self._review.blocked.get(site.id)
            or self.obstacle_for(self._agent_obstacle, site)
            or self._awaits_review(site.id)
        )

    def _awaits_review(self, site: str) -> str:
        review = self._review.without(self.obsolete)
        if site in review.open:
            return ""
        if rivals := review.open.keys() & self.profile.overlaps(site):
            return f"it overlaps {min(rivals)}, whose pull request is open"
        is_first = self.recipes.is_new and recipe_site(self.name) not in review.open
        return replace(review, room=review.room - is_first).why_no_room(site, self.project)

    def _why_obsolete(self, site: str) -> str:
        carried, is_recipe = self._review.recipes.get(site), site == recipe_site(self.name)
        if is_recipe:
            is_beaten = self.recipes.is_searched and not self.recipes.is_new
            return "it no longer makes the job faster" if is_beaten else ""
        if carried and carried != self._recipe and self.recipes.is_searched:
            return "it carries a recipe that is no longer proposed"
        if carried and carried != self._recipe:  # tonight's sites are not those under its recipe
            return ""
        if site not in self._sites:
            return "the model no longer has this site"
        if obstacle := obstacle_at(self._sites[site], self._workload):
            return f"no kernel can be judged there any more: {obstacle}"
        if (kernel := self._review.open[site]) is None:
            return ""
        if not engages(kernel[1], self.problem(self._sites[site])):
            return "the model has changed, so that its binding no longer engages"
        if site in self._merged and self._merged[site].digest == kernel[0].digest:
            return "its kernel is on the default branch already"
        if self.profile.cost_of(site) and not self.profile.cost_of(site, outside=self._merged):
            return "it runs only inside a site that now has a kernel"
        return ""
