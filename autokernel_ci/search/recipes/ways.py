"""The recipes that are worth a try for a job."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.recipe import LOSS, RUN_AHEAD, SKIP_PADDING, Part, Recipe
from autokernel_ci.search.recipes.structure import Structure

CACHE_HEADROOM = 4  # a static cache serves calls up to so many times as long as the workload's longest
LEAST_CACHE = 2048  # tokens
GRAPHS = "cuda-graphs"


def first_ways(workload: LoadedWorkload, found: Structure) -> list[Recipe]:
    """The plain ones first, which are quickest to compile. Each other one changes a single option."""
    on_gpu = workload.device.type == "cuda"
    graphs = {GRAPHS} if on_gpu and not workload.trains else set()
    blank = Recipe(workload.name, device_slug(workload.device), workload.config.step, ())
    by_blocks = replace(blank, parts=found.blocks, options=frozenset({"drop-masks"}))
    outputs = (
        tuple(workload.config.outputs or ()) if workload.call is None else ()
    )  # else they are the step's
    whole = replace(blank, parts=found.whole, options=by_blocks.options | graphs, outputs=outputs or None)
    if found.generator:
        room = max(CACHE_HEADROOM * found.longest, LEAST_CACHE)
        static = replace(blank, parts=(found.generator,), options=frozenset(graphs), static_cache=room)
        ahead = toggled(static, [RUN_AHEAD])
        return [ahead, toggled(ahead, ["coordinate-descent"]), static] if on_gpu else [static]
    # With its blocks and its loss compiled, a training step gains nothing from minutes more of compiling.
    is_covered = any(part.method == LOSS for part in found.blocks)
    plain = [by_blocks] * bool(found.blocks) + [whole] * (not is_covered)
    options = [
        *graphs,
        *["channels-last"] * found.has_convolutions,
        *["no-efficient-attention"] * found.has_masked_attention,
        "coordinate-descent",
        "max-autotune",
    ]
    tuned = [toggled(way, [option]) for option in options if on_gpu for way in reversed(plain)]
    if workload.trains or not found.has_padding:
        return plain + tuned
    skipping = replace(whole, options=whole.options - {GRAPHS} | {SKIP_PADDING})
    declared = replace(skipping, unread_padding=True)
    if workload.config.unread_padding:
        return [*plain, declared, *tuned]
    return [*plain, skipping, *tuned, declared]  # the last only says what the declaration would gain


def toggled(recipe: Recipe, options: Collection[str]) -> Recipe:
    return replace(recipe, options=recipe.options ^ frozenset(options))


def combined(times: Mapping[Recipe, float], plain: Collection[Recipe], margin: float) -> Recipe | None:
    """The fastest way's plain recipe, with each option that gained by itself. None if that has been tried."""
    best = min(times, key=times.__getitem__)
    base = next((way for way in plain if way.parts == best.parts and way in times), None)
    if base is None:
        return None
    helping = [way for way in times if way.parts == base.parts and times[way] * margin < times[base]]
    recipe = toggled(base, {option for way in helping for option in way.options ^ base.options})
    return None if recipe in times else recipe


def without(recipe: Recipe, failed: Collection[Part], found: Structure) -> Recipe:
    """With the modules inside them in place of the parts that are not one graph."""
    parts = [
        new for part in recipe.parts for new in (found.inner.get(part, ()) if part in failed else [part])
    ]
    return replace(recipe, parts=tuple(dict.fromkeys(parts)), outputs=None)
