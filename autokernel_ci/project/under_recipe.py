"""A workload as its recipe runs it, for profiling and for judging kernels at their sites."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autokernel_ci.project.compiled_blocks import CompiledBlocks
from autokernel_ci.project.config import Project
from autokernel_ci.project.module_calls import forward_through
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.apply import Plan, match, remove
from autokernel_ci.runtime.module_index import ModuleIndex
from autokernel_ci.runtime.recipe import Recipe
from autokernel_ci.runtime.recipes.running import RunningRecipe
from autokernel_ci.runtime.store import RECIPE_FILE, merged_files
from autokernel_ci.runtime.tensors import count_bytes, named_tensors


def merged_recipes(project: Project, workload: LoadedWorkload) -> list[Recipe]:
    """Those that fit its model and its kind of step, in the order in which `apply` asks them."""
    files = [path for path in merged_files(project.root / "kernels") if path.name == RECIPE_FILE]
    found = match(workload.model, files, **workload.config.declared).recipes
    return [running.recipe for running in found if running.recipe.step == workload.config.step]


def merged_recipe(project: Project, workload: LoadedWorkload) -> Recipe | None:
    """The one that takes its calls, under its name. It may have come from another workload on that model."""
    for recipe in merged_recipes(project, workload):
        is_heard = recipe.workload == workload.name or workload.config.run == "eager"
        if is_heard and (not recipe.static_cache or _one_token(workload, recipe)):
            return replace(recipe, workload=workload.name)
    return None


def as_merged(project: Project, workload: LoadedWorkload) -> LoadedWorkload:
    return under_recipe(workload, merged_recipe(project, workload))


def under_recipe(workload: LoadedWorkload, recipe: Recipe | None) -> LoadedWorkload:
    """The same model, as if its user had compiled what the recipe does. For `generate`, one token's step."""
    if recipe is None:
        return workload
    run = "compile+cuda-graph" if "cuda-graphs" in recipe.options else "compile"
    config, index = workload.config.model_copy(update={"run": run}), ModuleIndex(workload.model)
    parts = [part for part in recipe.parts if part.method == "forward"]
    modules = [module for part in parts for module in index.at(part.owner, [part.path])]
    token = _one_token(workload, recipe) if recipe.static_cache else None
    workload = replace(workload, config=config, recipe=recipe, blocks=CompiledBlocks())
    if token:
        return _decoding(workload, *token)
    if workload.call is None and modules == [workload.model]:
        return workload
    own = [(vars(module), "forward", torch.compile(module.forward)) for module in modules]
    return replace(workload, call=workload.call or workload.model, blocks=CompiledBlocks(modules, own))


class _Decoding(Exception):
    """Ends `generate` at its first step after the prompt."""


def _one_token(workload: LoadedWorkload, recipe: Recipe) -> tuple[nn.Module, dict[str, Any]] | None:
    """The decoder, and its first such call for the input with the largest cache. None if there is none."""
    (part,), calls = recipe.parts, list[dict[str, Any]]()
    decoder = ModuleIndex(workload.model).at(part.owner, [part.path])[0]
    running, plan = RunningRecipe(recipe, Path()), Plan(workload.model)
    plan.add_recipe(running, {part: [decoder]})

    def stop(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if running.caches and running.caches.is_decoding(kwargs):
            calls[:] = [max([*calls, kwargs], key=count_bytes)]
            raise _Decoding
        return forward(*args, **kwargs)

    plan.engage()
    try:
        workload.reset()
        for inputs in workload.inputs:
            with forward_through(decoder, stop), contextlib.suppress(_Decoding):
                replace(workload, inputs=[inputs]).step()
    finally:
        remove(workload.model)
        workload.reset()
    return (decoder, calls[0]) if calls else None


def _decoding(workload: LoadedWorkload, decoder: nn.Module, call: dict[str, Any]) -> LoadedWorkload:
    lengths = {x: x.clone() for x in named_tensors(call).values() if not x.dim()}

    def rewind() -> None:
        for length, start in lengths.items():
            length.copy_(start)

    config = workload.config.model_copy(update={"outputs": None})
    return replace(workload, config=config, model=decoder, inputs=[((), call)], user_reset=rewind, call=None)
