"""A loaded binding: offers each call to its kernel, and counts the calls that the kernel took."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autokernel_ci.runtime import rebind
from autokernel_ci.runtime.binding import KERNEL_FILE, read_binding
from autokernel_ci.runtime.errors import BindingWarning, describe
from autokernel_ci.runtime.fingerprint import names_read, settings
from autokernel_ci.runtime.guard import is_plain
from autokernel_ci.runtime.kernel_file import load_kernel
from autokernel_ci.runtime.swap import DECLINED, original_class, scope

_live: "weakref.WeakValueDictionary[str, BoundKernel]" = weakref.WeakValueDictionary()


def _count_traced_call(key: str) -> None:
    """Runs once, while Dynamo traces. A counter in the graph would force a recompilation on every call."""
    _live[key].hits += 1


# What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
vars(_count_traced_call)["_dynamo_marked_constant"] = True


class BoundKernel:
    def __init__(self, path: Path, owner: type[nn.Module]) -> None:
        self.path = path
        self.owner = owner
        self.binding = read_binding(path)
        self.source = load_kernel(path.with_name(KERNEL_FILE), self.binding.values)
        self.kernel_fn: Callable[..., Any] = self.source.kernel_fn
        self.supports: Callable[..., Any] | None = getattr(self.source, "supports", None)
        self.locations = [rebind.locate(reference, owner) for reference in self.binding.target.references]
        self.original = self.locations[0].function if self.locations else None
        self.hits = 0
        self.key = str(id(self))
        _live[self.key] = self
        self.error: str | None = None  # once the kernel has raised, the original runs

    def offer(
        self,
        module: nn.Module | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weights: list[torch.Tensor] | None = None,
    ) -> Any:
        """The kernel's result, or DECLINED."""
        if self.error is not None or not self.binding.guard.accepts(args, kwargs, weights or []):
            return DECLINED
        if torch.compiler.is_compiling():
            result = self._run(module, args, kwargs)
            if result is not DECLINED:
                _count_traced_call(self.key)
            return result
        try:
            result = self._run(module, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.error = describe(error, 2000)
            message = f"the kernel for {self.binding.site} raised, so the original runs: {self.error}"
            warnings.warn(message, BindingWarning, stacklevel=2)
            return DECLINED
        self.hits += result is not DECLINED
        return result

    def _run(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        adapter = self.binding.adapter
        if adapter is None:
            return self._run_unadapted(module, args, kwargs)
        calls = adapter.arguments(module, args, kwargs)
        if self.supports is not None:
            for positional, keywords in calls:
                if not self.supports(*positional, **keywords):
                    return DECLINED
        outputs = [self.kernel_fn(*positional, **keywords) for positional, keywords in calls]
        return adapter.result(outputs, module, args, kwargs)

    def _run_unadapted(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Such a kernel may call the code that it replaces, and must then reach the original."""
        site = self if module is None else module
        if scope.inside is site:
            return DECLINED
        positional = args if module is None else (module, *args)
        outer, scope.inside = scope.inside, site
        try:
            if self.supports is not None and not self.supports(*positional, **kwargs):
                return DECLINED
            return self.kernel_fn(*positional, **kwargs)
        finally:
            scope.inside = outer

    def __deepcopy__(self, memo: Any) -> "BoundKernel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload, (str(self.path), self.owner)


class _Missing:
    """Stands in for a binding that a pickled model names and this machine cannot load."""

    original = None

    def offer(self, *call: Any) -> Any:
        return DECLINED


def _reload(path: str, owner: type[nn.Module]) -> BoundKernel | _Missing:
    try:
        kernel = BoundKernel(Path(path), owner)
        rebind.install(kernel.locations)
    except Exception as error:
        message = f"{path} did not load, so the original runs: {describe(error)}"
        warnings.warn(message, BindingWarning, stacklevel=2)
        return _Missing()
    return kernel


@dataclass(frozen=True)
class Part:
    """A module at or under a site, as it was when the kernel was attached."""

    path: tuple[str, ...]
    kind: type[nn.Module]
    settings: tuple[tuple[str, Any], ...]
    weights: tuple[tuple[str, torch.dtype | None], ...]  # None: an absent weight, such as a bias
    training: bool | None  # None: the mode makes no difference to it


@dataclass(frozen=True)
class ModuleKernel:
    """A kernel at one module. It skips the module's children, so it checks that they are as they were."""

    kernel: BoundKernel
    parts: tuple[Part, ...]

    @classmethod
    def at(cls, module: nn.Module, kernel: BoundKernel) -> "ModuleKernel":
        guard = kernel.binding.guard
        parts = []
        for path, part in module.named_modules():
            kind = original_class(part)
            prefix = f"{path}." if path else ""
            idle_dropout = isinstance(part, nn.Dropout) and part.p == 0
            parts.append(
                Part(
                    tuple(path.split(".")) if path else (),
                    kind,
                    tuple(settings(part).items()),
                    tuple((name, guard.parameters.get(prefix + name)) for name in part._parameters),
                    guard.training if "training" in names_read(kind) and not idle_dropout else None,
                )
            )
        return cls(kernel, tuple(parts))

    def __deepcopy__(self, memo: Any) -> "ModuleKernel":
        return self

    def offer(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        weights: list[torch.Tensor] = []
        for part in self.parts:
            found: Any = module
            for name in part.path:
                found = found._modules.get(name)
                if found is None:
                    return DECLINED
            if part.path and not _is_unhooked(found, part.kind):
                return DECLINED
            if part.training is not None and found.training != part.training:
                return DECLINED
            for name, value in part.settings:
                if getattr(found, name) != value:
                    return DECLINED
            for name, dtype in part.weights:
                weight = getattr(found, name)
                if weight is None and dtype is None:
                    continue
                if not is_plain(weight) or weight.dtype != dtype:
                    return DECLINED
                weights.append(weight)
        return self.kernel.offer(module, args, kwargs, weights)


def _is_unhooked(child: nn.Module, kind: type[nn.Module]) -> bool:
    if type(child) is not kind and getattr(child, "_autokernel_base", None) is not kind:
        return False
    hooks = child._forward_hooks or child._forward_pre_hooks or child._backward_hooks
    return not (hooks or child._backward_pre_hooks or "forward" in child.__dict__)
