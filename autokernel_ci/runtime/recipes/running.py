"""The steps that a recipe puts in place of its modules' methods."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from autokernel_ci.runtime.declines import Refusal
from autokernel_ci.runtime.recipe import RUN_AHEAD, Part, Recipe
from autokernel_ci.runtime.recipes.compiled_part import CompiledPart
from autokernel_ci.runtime.recipes.decoding import SAMPLE
from autokernel_ci.runtime.recipes.state import RecipeState
from autokernel_ci.runtime.recipes.static_cache import PREPARE, StaticCaches
from autokernel_ci.runtime.swap import DECLINED, scope

_GENERATION = {"generate": StaticCaches.generate, PREPARE: StaticCaches.prepare, SAMPLE: StaticCaches.sample}


def generation_methods(recipe: Recipe) -> list[str]:
    """Those of `transformers` that it stands in for."""
    return ["generate", PREPARE, *[SAMPLE] * (RUN_AHEAD in recipe.options)] * bool(recipe.static_cache)


class RunningRecipe(RecipeState):
    def __init__(self, recipe: Recipe, path: Path) -> None:
        super().__init__(recipe)
        self.path = path
        self.caches = StaticCaches(self) if recipe.static_cache else None
        self.parts = {part: CompiledPart(self, part) for part in recipe.parts}
        self.compiles = True

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For a profile: its parts run eagerly, with their kernels, and no compiled code is touched."""
        self.compiles = False
        try:
            yield
        finally:
            self.compiles = True

    def steps_for(self, part: Part) -> list[tuple[str, Any]]:
        """For one module of a part, each with the name of its method."""
        generation = [(name, _GenerationStep(self, name)) for name in generation_methods(self.recipe)]
        return [(part.method, _CompiledStep(self, part)), *generation]

    def __deepcopy__(self, memo: Any) -> "RunningRecipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return RunningRecipe, (self.recipe, self.path), {"has_kernels": self.has_kernels}


class _CompiledStep:
    def __init__(self, running: RunningRecipe, part: Part) -> None:
        self.running, self.part = running, part

    def offer(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`function` is the module, or its loss function. Inside any compiled code, this does nothing."""
        if is_dynamo_compiling() or scope.originals_only or scope.recipe is not None:
            return DECLINED
        running = self.running
        if running.caches and not running.caches.is_decoding(kwargs):
            return DECLINED
        if not running.compiles:
            return running.parts[self.part].run_uncompiled(function, args, kwargs)
        result = running.refusal() or running.parts[self.part].run(self, function, args, kwargs)
        if type(result) is Refusal:
            running.decline(result, args, kwargs)
            return DECLINED
        running.hits += 1
        return result


class _GenerationStep:
    def __init__(self, running: RunningRecipe, method: str) -> None:
        self.running, self.method = running, method

    def offer(self, stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_dynamo_compiling() or scope.originals_only or (caches := self.running.caches) is None:
            return DECLINED
        return _GENERATION[self.method](caches, stock, args, kwargs)


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
