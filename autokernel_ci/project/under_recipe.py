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
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.module_index import ModuleIndex
from autokernel_ci.runtime.recipe import Recipe, recipe_path
from autokernel_ci.runtime.recipes.running import RunningRecipe
from autokernel_ci.runtime.tensors import named_tensors


def merged_recipe(project: Project, workload: LoadedWorkload) -> Recipe | None:
    """The workload's own, if it still fits the model."""
    path = recipe_path(project.root / "kernels", device_slug(workload.device), workload.name)
    found = [
        running.recipe
        for running in match(workload.model, [path] * path.exists(), workload.config.outputs).recipes
    ]
    return next((recipe for recipe in found if recipe.step == workload.config.step), None)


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
    workload = replace(workload, config=config, recipe=recipe, blocks=CompiledBlocks())
    if recipe.static_cache:
        return _one_token(workload, recipe, modules[0])
    if workload.call is None and modules == [workload.model]:
        return workload
    own = [(vars(module), "forward", torch.compile(module.forward)) for module in modules]
    return replace(workload, call=workload.call or workload.model, blocks=CompiledBlocks(modules, own))


class _Decoding(Exception):
    """Ends `generate` at its first step after the prompt."""


def _one_token(workload: LoadedWorkload, recipe: Recipe, decoder: nn.Module) -> LoadedWorkload:
    """That of the input with the largest cache."""
    running, plan, calls = RunningRecipe(recipe, Path()), Plan(workload.model), list[dict[str, Any]]()
    plan.add_recipe(running, {recipe.parts[0]: [decoder]})

    def stop(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if running.caches and running.caches.is_decoding(kwargs):
            calls.append(kwargs)
            raise _Decoding
        return forward(*args, **kwargs)

    plan.engage()
    try:
        for inputs in workload.inputs:
            with forward_through(decoder, stop), contextlib.suppress(_Decoding):
                replace(workload, inputs=[inputs]).step()
            calls[:] = sorted(calls, key=lambda call: sum(map(torch.numel, named_tensors(call).values())))[
                -1:
            ]
    finally:
        remove(workload.model)
    if not calls:
        raise CannotRun(f"workload {workload.name}: its recipe is for generate, and serves none of its calls")
    lengths = {x: x.clone() for x in named_tensors(calls[0]).values() if not x.dim()}

    def rewind() -> None:
        for length, start in lengths.items():
            length.copy_(start)

    config = workload.config.model_copy(update={"outputs": None})
    return LoadedWorkload(
        workload.name, config, workload.device, decoder, [((), calls[0])], rewind, recipe=recipe
    )
