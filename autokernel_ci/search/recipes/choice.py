"""Chooses the recipe that a night's kernels are searched and judged under."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import cast

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.project.plans import RecipePlan
from autokernel_ci.project.records import RecipeChoice
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.recipe import Recipe
from autokernel_ci.search.recipes.race import NOT_READY, Deadlines, Entrant, RecipeRace, name_of
from autokernel_ci.search.recipes.structure import find_structure
from autokernel_ci.search.recipes.ways import GRAPHS, combined, first_ways

OPTION_MARGIN = 1.005  # that an option must gain, to be worth its longer compile
# Times from two processes differ by this much for no reason. So a recipe must lead by it to be proposed,
# and to replace one that has been.
PROCESS_MARGIN = 1.02
PADDING_MARGIN = 1.1  # that skipping padding must gain, to be chosen or advised
log = logging.getLogger(__name__)


def choose_recipe(
    judge: JobJudge,
    workload: LoadedWorkload,
    merged: Sequence[Path],
    known: Recipe | None,
    deadlines: Deadlines,
) -> tuple[RecipePlan, RecipeChoice | None]:
    """The best free way, and the same as a choice if it beats the job with what is `merged`.

    `known` is the recipe that is proposed already, or else merged.
    """
    log.info("%s: looking for the best free way", workload.name)
    structure = find_structure(workload)
    ways = first_ways(workload, structure)
    today, plain = Entrant(None, merged), Entrant(None)
    with closing(RecipeRace(judge, structure, deadlines.last)) as race:
        first, *others = (
            _entrant(way, workload, known) for way in dict.fromkeys([*filter(None, [known]), *ways])
        )
        race.enter([first, today, *others, *[plain] * bool(merged)], deadlines.first_ways)
        if structure.generator and not race.ranked:  # its calls may be of a kind that takes no static cache
            others = [
                _entrant(way, workload) for way in first_ways(workload, replace(structure, generator=None))
            ]
            race.enter(others, deadlines.combined)
        times = {
            each.recipe: each.microseconds for each in race.ranked if each.recipe and each.recipe.is_free_way
        }
        bases = [each.recipe for each in race.entrants if each.recipe and each.first_recipe in ways[:2]]
        if times and (way := combined(times, bases, OPTION_MARGIN)):
            race.enter([Entrant(way)], deadlines.combined)
        right = _without_small_leads(race.final(), today)
    tried = {name_of(each.recipe): each.outcome for each in race.entrants if each is not plain}
    plain = plain if merged else today
    if known and first.fault == NOT_READY:
        return RecipePlan(tried=tried, skipped="the one that it has already was not ready in time"), None
    if not right:
        why = next(
            each.fault
            for each in sorted(race.entrants, key=lambda e: not e.times)
            if each.recipe and each.fault
        )
        return RecipePlan(
            tried=tried, is_searched=bool(times) and plain.microseconds < math.inf, skipped=why
        ), None
    gaining = [each for each in right if each.microseconds * PROCESS_MARGIN < today.microseconds]
    best = min(
        gaining or right, key=lambda each: each.microseconds * handicap(cast(Recipe, each.recipe), known)
    )
    assert best.recipe is not None
    free = (
        best
        if best.recipe.is_free_way
        else next((e for e in right if e.recipe and e.recipe.is_free_way), plain)
    )
    best_free = free.recipe if free.microseconds < plain.microseconds else None
    is_searched = best.recipe.is_free_way or (bool(times) and plain.microseconds < math.inf)
    advice = _locked_gain(race.entrants, min(best.microseconds, today.microseconds))
    plan = RecipePlan(
        tried=tried,
        is_searched=is_searched,
        best_free=best_free.dumps() if best_free else None,
        advice=advice,
    )
    log.info("%s: the best free way is %s", workload.name, name_of(best_free))
    if not gaining:
        return plan, None
    # The workers share their caches, so one that compiled a part of the same work may have taken longer.
    alike = [each for each in race.ranked if each.side and _is_part_of(each.recipe, best.recipe)]
    seconds = max(each.side.first_step_seconds for each in alike if each.side)
    return plan, RecipeChoice(text=best.recipe.dumps(), first_step_seconds=seconds, tried=tried)


def _entrant(way: Recipe, workload: LoadedWorkload, known: Recipe | None = None) -> Entrant:
    is_locked = way.unread_padding and not workload.config.unread_padding
    return Entrant(way, is_known=way == known and not is_locked, is_locked=is_locked)


def _without_small_leads(right: Sequence[Entrant], today: Entrant) -> list[Entrant]:
    """No kernel can go on top of a way that skips padding, so a new one must lead all others clearly."""
    skipping = [each for each in right if each.recipe and not each.recipe.is_free_way]
    others_us = min(each.microseconds for each in (today, *right) if each not in skipping)
    for each in skipping:
        if not each.is_known and PADDING_MARGIN * each.microseconds > others_us:
            each.leave(f"at {each.outcome}, it gains too little to do without kernels")
    return [each for each in right if not each.fault]


def _locked_gain(entrants: Sequence[Entrant], best_us: float) -> str:
    """Empty unless declaring `unread-padding` would gain much."""
    locked = min((each.microseconds for each in entrants if each.is_locked), default=math.inf)
    if not PADDING_MARGIN * locked < best_us < math.inf:
        return ""
    return (
        f"about {best_us / locked:.1f}× as fast again if its padding were skipped. If you read no output "
        "where the attention mask is 0, set `unread-padding = true` in its config entry, and call "
        "`autokernel_ci.apply(model, unread_padding=True)`"
    )


def handicap(recipe: Recipe, known: Recipe | None) -> float:
    """CUDA graphs win a tie. Without them, a kernel's launch can cost the host more than the kernel saves."""
    if recipe == known:
        return 1 / PROCESS_MARGIN
    has_advantage = known is None and GRAPHS in recipe.options
    return OPTION_MARGIN ** len(recipe.options - {GRAPHS}) / (PROCESS_MARGIN if has_advantage else 1)


def _is_part_of(recipe: Recipe | None, other: Recipe) -> bool:
    return recipe is not None and recipe.parts == other.parts and recipe.options <= other.options
