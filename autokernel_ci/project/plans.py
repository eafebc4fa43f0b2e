"""What one step of a night hands to the next."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from autokernel_ci.project.records import (
    Bound,
    Cost,
    Night,
    RecipeChoice,
    Record,
    Roofline,
    SiteOutcome,
    Slug,
    Winner,
    WorkloadOutcome,
)
from autokernel_ci.runtime.recipe import Recipe, parse_recipe


class SiteFacts(Record):
    """What the profile says of a site."""

    id: Slug
    target: str
    family: str | None
    share: float
    calls: int
    time_us: float
    bound: Bound
    cases: list[str]
    roofline: Roofline
    overlaps: list[str]

    def outcome(self, words: str, turn: "Turn | None" = None) -> SiteOutcome:
        speedup = turn.winner.site_speedup if turn and turn.winner else None
        return SiteOutcome(
            id=self.id,
            family=self.family,
            share=self.share,
            outcome=words,
            roofline=self.roofline,
            original_us=speedup.before_us if speedup else self.time_us,
            best_us=speedup.after_us if speedup else None,
            experiments=turn.experiments if turn else 0,
            cost=turn.cost if turn else None,
        )


class RecipePlan(Record):
    """What the search for the best free way found."""

    is_searched: bool = False  # whether it is known which way is best
    best_free: str | None = None  # that way's recipe; None if it is the job as its user wrote it
    in_force: RecipeChoice | None = None  # under which the night's kernels are judged
    tried: dict[str, str] = Field(default_factory=dict)  # as in a RecipeChoice
    skipped: str = ""  # why none was searched for, or the best is not proposed
    advice: str = ""  # how fast the job would be with a declaration that it lacks

    @property
    def new(self) -> list[Recipe]:
        return [parse_recipe(self.in_force.text)] if self.in_force and self.is_new else []

    @property
    def is_new(self) -> bool:
        return self.in_force is not None and not self.in_force.is_merged


class WorkloadPlan(Record):
    name: Slug
    sites: list[SiteFacts]  # by share
    recipes: RecipePlan = RecipePlan()
    carrying: list[str] = Field(default_factory=list)  # the sites whose open pull requests add that recipe
    skipped: dict[str, str] = Field(default_factory=dict)  # why a site gets no turn
    proposed: dict[str, str] = Field(default_factory=dict)  # by site, the digest in its open pull request


class Assignment(Record):
    site: Slug
    workload: Slug
    seconds: float = Field(gt=0, allow_inf_nan=False)  # of search
    job: int


class NightPlan(Record):
    """Stored as `plan.json`."""

    version: Literal[1] = 1
    night: Night  # as far as it is known before any search
    agent: str
    workloads: list[WorkloadPlan]
    assignments: list[Assignment]
    setup_seconds: float = Field(ge=0, allow_inf_nan=False)  # the longest that a workload took to profile

    def unverified(self, turns: dict[str, "Turn"]) -> Night:
        """The night, if it ends with these turns."""
        workloads = [
            WorkloadOutcome(
                name=plan.name,
                sites=[
                    site.outcome(words_for(site.id, plan, turns), turns.get(site.id)) for site in plan.sites
                ],
            )
            for plan in self.workloads
        ]
        return self.night.model_copy(update={"workloads": workloads})


class Turn(Record):
    """The agent's time at one site. Stored as `turn.json`."""

    version: Literal[1] = 1
    site: Slug
    outcome: str  # in words
    winner: Winner | None = None
    experiments: int = 0
    cost: Cost | None = None
    merged_fault: str | None = None  # of the site's merged kernel: empty if it passed, None with no verdict
    overturned: dict[str, str] = Field(
        default_factory=dict
    )  # by digest, why a kept kernel is wrong after all
    failure: str = ""
    cut_short: bool = False  # it ended before its search could show anything
    tried: bool = False  # a kernel got a verdict on its merits
    hindrance: str = ""  # why none could; empty too if there was none left to try
    refusal: str = ""  # the model's, if it came before the model had written any kernel
    tampered: bool = False


LOST = "its job was lost"
NO_TIME = "time ran out before its turn"


def words_for(site: str, plan: WorkloadPlan, turns: Mapping[str, Turn]) -> str:
    return turns[site].outcome if site in turns else plan.skipped.get(site, LOST)
