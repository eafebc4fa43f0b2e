"""A side's model with its recipes and kernels applied, and what has become of each of them."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autokernel_ci.project.runs import Run
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime import modes
from autokernel_ci.runtime.declines import Reason
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.recipe import recipe_path
from autokernel_ci.runtime.store import binding_files


class Applied:
    """It uses the side's own copy of this package if there is one, which may be from before recipes."""

    def __init__(self, workload: LoadedWorkload, kernels: Path | None) -> None:
        """With no `kernels` folder, the model stays as it is."""
        own = importlib.import_module("autokernel_ci.runtime.apply")
        if own_modes := sys.modules.get(modes.__name__):  # which must know the gate's observer for one
            vars(own_modes)["Observer"] = modes.Observer
        files = getattr(own, "merged_files", binding_files)(kernels) if kernels else []
        plan = self._plan = own.match(workload.model, files, **workload.config.declared)
        plan.engage()
        self.kernels: list[Any] = plan.kernels
        self.recipes: list[Any] = getattr(plan, "recipes", [])
        # The user's compile line is gone once a recipe is merged, even if the recipe no longer fits.
        has_own = kernels and recipe_path(kernels, device_slug(workload.device), workload.name) in files
        self.run: Run = "eager" if has_own else workload.config.run

    def findings(self) -> dict[str, Any]:
        """The fields of `Built` that say what has run, and why the rest has not."""
        idle = {each.digest for each in self.recipes if not each.hits}  # a failed trace counts kernels' calls
        ran = {each.binding.site: each.path for each in self.kernels if each.hits and under(each) not in idle}
        declining = {each.binding.site for each in self.kernels} - ran.keys()
        ran |= {each.site: each.path for each in self.recipes if each.hits}
        remedies = getattr(self._plan, "remedies", {})
        return {
            "ran": {site: str(path.parent) for site, path in ran.items()},
            "unused": dict.fromkeys(declining, "its guard declines every call") | self._plan.unused_so_far(),
            "broken": self._plan.faults(),
            "lack_recipe": [site for site, remedy in remedies.items() if remedy == Reason.RECIPE.remedy],
        }

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For a probe. A recipe would compile what the probe puts into the model, or decline the call."""
        with contextlib.ExitStack() as stack:
            for running in self.recipes:
                stack.enter_context(running.uncompiled())
            yield


def under(kernel: Any) -> str | None:
    """The digest of the recipe that it runs under."""
    return getattr(kernel, "recipe", None)
