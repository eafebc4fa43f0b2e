"""Checks the recipe in a record, which may come from a job that ran candidates' code."""

from autokernel_ci.project.records import JobGain, RecipeImprovement
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.recipe import MAX_BYTES, SUFFIX, Recipe, parse_recipe


def checked_recipe(gain: JobGain) -> Recipe | None:
    """The recipe that `gain` was measured under. Raises CannotRun unless it is for that job and device."""
    is_recipe = isinstance(gain, RecipeImprovement)
    if not is_recipe and gain.site.endswith(SUFFIX):
        raise CannotRun(f"a kernel cannot be stored as {gain.site}, which is the name of a recipe")
    if gain.recipe is None:
        return None
    try:
        if len(gain.recipe.text.encode()) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        recipe = parse_recipe(gain.recipe.text)
        if (recipe.workload, recipe.device) != (gain.workload, gain.device):
            raise ValueError(f"it is for {recipe.workload[:60]!r} on {recipe.device[:60]!r}")
        if is_recipe and gain.site != recipe.site:
            raise ValueError(f"its site must be {recipe.site[:60]!r}")
    except ValueError as error:
        raise CannotRun(f"the recipe of {gain.device}/{gain.site} cannot be used: {error}") from error
    return recipe
