"""`apply`, `remove`, `hits` and `explain`: the one mechanism that swaps kernels in."""

import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from torch import nn

from autokernel_ci.runtime import rebind, swap
from autokernel_ci.runtime.binding import Binding, read_binding
from autokernel_ci.runtime.bound import BoundKernel, MissingKernel, ModuleKernel
from autokernel_ci.runtime.declines import Reason
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import BindingWarning, describe
from autokernel_ci.runtime.explain import explanation, unused_bindings
from autokernel_ci.runtime.fingerprint import fingerprint, has_fingerprint
from autokernel_ci.runtime.holders import as_module
from autokernel_ci.runtime.module_index import ModuleIndex
from autokernel_ci.runtime.pyproject import parse_pyproject
from autokernel_ci.runtime.recipe import Part, Recipe, read_recipe
from autokernel_ci.runtime.recipes.running import RunningRecipe, generation_methods, parameter_count
from autokernel_ci.runtime.region_kernel import RegionKernel
from autokernel_ci.runtime.store import RECIPE_FILE, merged_files

Model = TypeVar("Model")


def apply(
    model: Model,
    *,
    root: str | os.PathLike[str] | None = None,
    outputs: Sequence[str] | None = None,
    unread_padding: bool = False,
) -> Model:
    """Swap the merged recipes and kernels into `model`, in place, and return it.

    `model` is a module, or an object or dict that holds modules, such as a pipeline.

    Call it once the model is on its device. A kernel takes a call only where the model's code
    computes what the kernel was judged on, and the original runs elsewhere. Bindings for this model that
    cannot be used give one `BindingWarning` between them.

    `root` is the `kernels` folder or the folder that holds it. By default it is looked for above
    the working directory, then above the calling file. `outputs` names the outputs that the caller
    reads, as in the workload's config. A binding that needs the others dropped is used only with
    the same names, and the model then returns no others under `torch.compile`.

    `unread_padding` declares that no output is read where the attention mask is 0. A recipe that
    needs this may then give zeros there.
    """
    modules = _module_of(model, "apply")
    if isinstance(outputs, str):
        outputs = [outputs]
    if root is None:
        caller = Path(sys._getframe(1).f_code.co_filename).absolute().parent
        kernels = find_kernels(Path.cwd()) or find_kernels(caller) or Path.cwd() / "kernels"
    else:
        kernels = kernels_folder(Path(root).expanduser())
    files = merged_files(kernels.absolute())
    plan = match(modules, files, outputs, unread_padding)
    plan.engage()
    if not files:
        warnings.warn(f"no bindings under {kernels}, so the model is unchanged", BindingWarning, stacklevel=2)
    elif own := [name for name in plan.unused if name not in plan.foreign]:
        reasons = "".join(f"\n  {name}: {plan.unused[name]}" for name in own)
        warnings.warn(f"the original code runs in place of:{reasons}", BindingWarning, stacklevel=2)
    return model


def remove(model: Model) -> Model:
    """Undo `apply`, in place, and return the model."""
    for module in _module_of(model, "remove").modules():
        swap.detach(module)
        unused_bindings.pop(module, None)
    in_use = _kernels(swap.swapped_modules)
    rebind.uninstall_except({location for kernel in in_use for location in kernel.locations})
    return model


def hits(model: object) -> dict[str, int]:
    """For each bound site and each recipe, the calls that it has taken since `apply`.

    A call in a compiled graph or a CUDA graph counts when it is recorded, and may not when it is replayed.
    """
    modules = list(_module_of(model, "hits").modules())
    return _hits(_recipes(modules), _kernels(modules))


def _hits(recipes: Iterable[RunningRecipe], kernels: Iterable[BoundKernel]) -> dict[str, int]:
    return {each.site: each.hits for each in recipes} | {each.site: each.hits for each in kernels}


def _recipes(modules: Iterable[nn.Module]) -> list[RunningRecipe]:
    return list(dict.fromkeys(step.running for module in modules for _, step in swap.attached(module).steps))


def _module_of(model: object, function: str) -> nn.Module:
    if (module := as_module(model)) is None:
        raise TypeError(
            f"{function} takes a torch.nn.Module, or an object or dict that holds one, "
            f"and this {type(model).__name__} holds none"
        )
    return module


def explain(model: object) -> str:
    """For each binding, the calls taken and declined since `apply`, with each reason and its remedy."""
    modules = list(_module_of(model, "explain").modules())
    return explanation(modules, _recipes(modules), _attached_kernels(modules))


def _kernels(modules: Iterable[nn.Module]) -> list[BoundKernel]:
    return [kernel for kernel in _attached_kernels(modules) if isinstance(kernel, BoundKernel)]


def _attached_kernels(modules: Iterable[nn.Module]) -> list[BoundKernel | MissingKernel]:
    found = []
    for bound in map(swap.attached, modules):
        found += [*(forward.kernel for forward in bound.forwards), *bound.functions]
    return found


def kernels_folder(root: Path) -> Path:
    return root / "kernels" if merged_files(root / "kernels") else root


def find_kernels(start: Path) -> Path | None:
    for folder in [start, *start.parents]:
        try:
            config = parse_pyproject((folder / "pyproject.toml").read_bytes())
            kernels = folder / config["tool"]["autokernel"]["root"] / "kernels"
        except (OSError, ValueError, KeyError, TypeError):
            kernels = folder / "kernels"
        if merged_files(kernels):
            return kernels
        if (folder / ".git").exists():
            break
    return None


@dataclass
class Plan:
    """Loaded recipes and kernels, and the modules of one model that they belong on."""

    model: nn.Module
    modules: dict[nn.Module, swap.Attached] = field(default_factory=dict)
    kernels: list[BoundKernel] = field(default_factory=list)
    recipes: list[RunningRecipe] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)  # those of the unused that do match the model
    foreign: set[str] = field(default_factory=set)  # those of the unused that are for other models
    remedies: dict[str, str] = field(default_factory=dict)  # for those of the unused that did not match

    def add(self, kernel: BoundKernel, modules: Iterable[nn.Module]) -> None:
        self.kernels.append(kernel)
        kind = kernel.binding.target.kind
        for module in modules:
            bound = self.modules.get(module, swap.Attached())
            if kind == "function":
                self.modules[module] = replace(bound, functions=(*bound.functions, kernel))
            elif kind == "region":
                self.modules[module] = replace(bound, forwards=(*bound.forwards, RegionKernel(kernel)))
            else:
                forwards = (*bound.forwards, ModuleKernel(kernel))
                self.modules[module] = replace(bound, forwards=forwards)
        self._return_only(kernel.binding.outputs)

    def _return_only(self, outputs: tuple[str, ...] | None) -> None:
        if outputs:
            root = getattr(self.model, "_orig_mod", self.model)  # inside what torch.compile returns
            self.modules[root] = replace(self.modules.get(root, swap.Attached()), outputs=outputs)

    def add_recipe(self, running: RunningRecipe, owners: Mapping[Part, Sequence[nn.Module]]) -> None:
        self.recipes.append(running)
        self._return_only(running.recipe.outputs)
        for part, modules in owners.items():
            for module in modules:
                bound = self.modules.get(module, swap.Attached())
                self.modules[module] = replace(bound, steps=(*bound.steps, *running.steps_for(part)))

    def hits(self) -> dict[str, int]:
        return _hits(self.recipes, self.kernels)

    def unused_so_far(self) -> dict[str, str]:
        """With the kernels whose code has turned out, at its first call, to be no longer theirs."""
        reasons = {kernel.binding.site: kernel.admission.mismatch for kernel in self.kernels}
        return self.unused | {site: reason for site, reason in reasons.items() if reason}

    def faults(self) -> dict[str, str]:
        """Of the kernels that did not load, or have since raised or been wrong."""
        return self.broken | {kernel.binding.site: kernel.fault for kernel in self.kernels if kernel.fault}

    def engage(self) -> None:
        """Make these kernels, and no others, the model's."""
        remove(self.model)
        for kernel in self.kernels:
            rebind.install(kernel.locations)
        for module, bound in self.modules.items():
            swap.attach(module, bound)
        unused = {
            name: (why, self.remedies.get(name, Reason.RAISED.remedy)) for name, why in self.unused.items()
        }
        unused_bindings.update(dict.fromkeys(self.model.modules() if unused else (), unused))


def match(
    model: nn.Module,
    files: Sequence[Path],
    outputs: Sequence[str] | None = None,
    unread_padding: bool = False,
) -> Plan:
    plan = Plan(model)
    bindings: dict[Path, Binding] = {}
    recipes: dict[Path, Recipe] = {}
    for path in files:
        try:
            if path.name == RECIPE_FILE:
                recipes[path] = read_recipe(path)
            else:
                bindings[path] = read_binding(path)
        except (OSError, ValueError) as error:
            plan.unused[str(path)] = f"unreadable: {error}"
    tensors = itertools.chain(model.parameters(), model.buffers())
    devices = sorted(map(device_slug, {tensor.device for tensor in tensors}))
    # A recipe for `generate` is asked first, since one for plain calls would take its steps too.
    in_order = sorted(recipes.items(), key=lambda item: not item[1].static_cache)
    merged: dict[Path, Binding | Recipe] = {**dict(in_order), **bindings}
    bound_here = {binding.site for binding in merged.values() if binding.device in devices}
    modules = _Modules(model)
    for path, binding in merged.items():
        is_elsewhere = bool(devices) and binding.device not in devices
        if is_elsewhere and binding.site in bound_here:
            continue
        places = _places(binding)
        try:
            if not any(found := [modules.at(*place) for place in places]):
                plan.foreign.add(binding.site)
                raise _NoMatch(
                    f"it matches nothing: the model has no {places[0][0]} at {', '.join(places[0][1])}",
                    "nothing, if it is for another model; else delete it",
                )
            if is_elsewhere:
                raise _NoMatch(
                    f"it is for {binding.device}, and the model is on {devices[0]}",
                    "move the model before apply, or run a night on this device",
                )
            if binding.outputs and set(binding.outputs) != set(outputs or ()):
                raise _NoMatch(
                    f"it drops outputs, so it needs apply(model, outputs={list(binding.outputs)})",
                    "pass that, if you read no other output",
                )
            if isinstance(binding, Recipe) and binding.unread_padding and not unread_padding:
                raise _NoMatch(
                    "it skips padding, so it needs apply(model, unread_padding=True)",
                    "pass that, if you read no output where the attention mask is 0",
                )
            if isinstance(binding, Recipe):
                plan.add_recipe(RunningRecipe(binding, path), _of_its_size(binding, found))
            else:
                _add_kernel(plan, path, binding, modules.replaceable(found[0], binding))
        except _NoMatch as error:
            plan.unused[binding.site], plan.remedies[binding.site] = str(error), error.remedy
        except Exception as error:
            plan.unused[binding.site] = plan.broken[binding.site] = f"it did not load: {describe(error)}"
    # Models may share classes. If some workloads have kernels in this one, the others' are of other models.
    if served := set(map(_workload, plan.hits())):
        sites = {binding.site for binding in merged.values()} - plan.broken.keys()
        plan.foreign |= {site for site in sites & plan.unused.keys() if _workload(site) not in served}
    return plan


def _places(binding: Binding | Recipe) -> list[tuple[str, Sequence[str]]]:
    """Each class that it names, with the paths of its instances."""
    if isinstance(binding, Recipe):
        return [(part.owner, [part.path]) for part in binding.parts]
    return [(binding.target.owner, binding.target.paths)]


def _of_its_size(recipe: Recipe, found: Sequence[list[nn.Module]]) -> dict[Part, list[nn.Module]]:
    owners = dict(zip(recipe.parts, found, strict=True))
    for part, modules in owners.items():
        needed = [part.method, *generation_methods(recipe)]
        for module in modules:
            if (count := parameter_count(module)) not in part.parameters:
                raise _NoMatch(f"it is for another size of {part.owner}: this one has {count:,} parameters")
            if missing := [name for name in needed if not hasattr(type(module), name)]:
                raise _NoMatch(f"{part.owner} no longer has {missing[0]}")
    return owners


def _add_kernel(plan: Plan, path: Path, binding: Binding, owners: list[nn.Module]) -> None:
    under = [running for running in plan.recipes if running.digest == binding.recipe]
    if binding.recipe and not under:
        raise _NoMatch("it was judged under a recipe that is not in use", Reason.RECIPE.remedy)
    plan.add(BoundKernel(path, swap.original_class(owners[0])), owners)
    for running in under:
        running.has_kernels = True


def _workload(site: str) -> str:
    return site.partition(".")[0]


class _NoMatch(Exception):
    def __init__(self, cause: str, remedy: str = Reason.CHANGED.remedy) -> None:
        super().__init__(cause)
        self.remedy = remedy


class _Modules(ModuleIndex):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._fingerprint: Callable[..., str] = functools.cache(fingerprint)

    def replaceable(self, owners: list[nn.Module], binding: Binding) -> list[nn.Module]:
        target = binding.target
        if not (owners := [module for module in owners if "forward" not in vars(module)]):
            raise _NoMatch(
                f"another library has replaced the forward of each {target.owner}",
                "call apply before that library",
            )
        if binding.traces is None and target.kind == "module":
            owners = [module for module in owners if self._fingerprint(module) in target.fingerprints]
        elif target.kind == "module":  # the rest shows in a trace, on the first call
            weights = binding.guard.parameters.keys()
            owners = [m for m in owners if dict(m.named_parameters(remove_duplicate=False)).keys() == weights]
        elif binding.traces is None:
            locations = [rebind.locate(ref, swap.original_class(owners[0])) for ref in target.references]
            if not all(has_fingerprint(location.function, binding) for location in locations):
                owners = []
        if not owners:
            name = target.function or target.owner
            raise _NoMatch(f"the code, settings or sizes of {name} differ from those that it was judged on")
        return owners
