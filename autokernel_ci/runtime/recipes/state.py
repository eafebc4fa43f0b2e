"""A recipe in one applied model: which calls it may serve, and the count of those that it did and did not."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.module import _has_any_global_hook

from autokernel_ci.runtime.declines import REFUSALS, Declines, Reason, Refusal
from autokernel_ci.runtime.errors import BindingWarning
from autokernel_ci.runtime.modes import has_function_mode, is_transformed
from autokernel_ci.runtime.recipe import Part, Recipe
from autokernel_ci.runtime.recipes.cuda_graphs import Graphs


class RecipeState:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.site, self.digest = recipe, recipe.site, recipe.digest
        self.hits, self.declines, self.has_warned = 0, Declines(), False
        self.has_kernels = False  # that were judged under it
        self.was_observed = False  # by the judge, through code that is compiled anew for that
        self.failures: dict[Part, str] = {}  # why a part could not be compiled
        self.graphs = Graphs() if "cuda-graphs" in recipe.options else None
        self._trains = recipe.step == "train"

    def refusal(self) -> Refusal | None:
        """Why a call that is made now must run as it would with no recipe."""
        if is_transformed() or has_function_mode():
            return REFUSALS[Reason.TRANSFORMED]
        if _has_any_global_hook():  # Dynamo does not guard these
            return REFUSALS[Reason.GLOBAL_HOOK]
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return REFUSALS[Reason.OWN_CAPTURE]
        if torch.is_grad_enabled() != self._trains:
            return REFUSALS[Reason.NO_GRADIENT if self._trains else Reason.GRADIENT]
        return None

    def decline(self, refusal: Refusal, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.declines.add(refusal, args, kwargs, False)
        if not (self.hits or self.has_warned) and (words := self.declines.warning()):
            self.has_warned = True
            warnings.warn(f"the recipe for {self.recipe.workload} {words}", BindingWarning, stacklevel=2)
