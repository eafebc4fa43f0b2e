"""A loaded binding: offers each call to its kernel, and counts the calls that the kernel took."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as all_modules
from torch.utils.checkpoint import _StopRecomputationError

from autokernel_ci.runtime import rebind
from autokernel_ci.runtime.adapter import read_member
from autokernel_ci.runtime.binding import read_binding
from autokernel_ci.runtime.errors import BindingWarning, describe
from autokernel_ci.runtime.fingerprint import (
    class_fingerprint,
    config_values,
    function_fingerprint,
    names_read,
    settings,
)
from autokernel_ci.runtime.guard import Guard, TensorSlot, dense, start_check
from autokernel_ci.runtime.kernel_file import KERNEL_FILE, load_kernel
from autokernel_ci.runtime.swap import DECLINED, original_class, scope, set_scope
from autokernel_ci.runtime.unrolled import Unrolled

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_live: "weakref.WeakValueDictionary[str, BoundKernel]" = weakref.WeakValueDictionary()


def _count_traced_call(key: str) -> None:
    """Runs once, while Dynamo traces. A counter in the graph would force a recompilation on every call."""
    _live[key].hits += 1


def _warn_of_traced_error(key: str) -> None:
    kernel = _live[key]
    if not kernel.warned:
        kernel.warned = True
        message = f"the kernel for {kernel.binding.site} raised under torch.compile, so the original runs"
        warnings.warn(message, BindingWarning, stacklevel=2)


def _enlist(key: str) -> None:
    from autokernel_ci.runtime import region_pass  # it imports Dynamo

    region_pass.enlist(_live[key])


# What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
for _function in (_count_traced_call, _warn_of_traced_error, _enlist):
    vars(_function)["_dynamo_marked_constant"] = True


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
        if pattern := self.binding.target.pattern:
            self.original = pattern.function()
        adapter = self.binding.adapter
        self._adapted = adapter.caller(self.kernel_fn, self.supports, DECLINED) if adapter else None
        self._check = self.binding.guard.finish_check(start_check())
        self.hits = 0
        self.warned = False
        self.key = str(id(self))
        _live[self.key] = self
        self.error: str | None = None  # once the kernel has raised, the original runs

    def offer(
        self,
        module: nn.Module | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        check: Callable[..., bool] | None = None,
    ) -> Any:
        """The kernel's result, or DECLINED. `check` stands in for the guard, and includes it."""
        compiling = is_compiling()
        if self.error is not None or not (self._check if check is None else check)(
            module, args, kwargs, compiling
        ):
            return DECLINED
        run = self._run_unadapted if self._adapted is None else self._adapted
        if compiling:
            return self._trace(run, module, args, kwargs)
        try:
            result = run(module, args, kwargs)
        except (torch.OutOfMemoryError, _StopRecomputationError):  # the second ends a checkpoint's replay
            raise
        except Exception as error:
            failure = describe(error, 2000)
        else:
            self.hits += result is not DECLINED
            return result
        # If the original raises too, the call was at fault, and the kernel stays for the next one.
        if module is not None:
            result = original_class(module).forward(module, *args, **kwargs)
        else:
            result = DECLINED if self.original is None else self.original(*args, **kwargs)
        self.retire(failure)
        return result

    def run(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """As `offer`, with no guard, no count and no fallback."""
        return (self._adapted or self._run_unadapted)(module, args, kwargs)

    def retire(self, failure: str) -> None:
        self.error = failure
        message = f"the kernel for {self.binding.site} raised, so the original runs: {failure}"
        warnings.warn(message, BindingWarning, stacklevel=2)

    def _trace(self, run: Callable[..., Any], *call: Any) -> Any:
        try:
            result = run(*call)
        except Exception:
            _warn_of_traced_error(self.key)
            return DECLINED
        if result is not DECLINED:
            _count_traced_call(self.key)
        return result

    def _run_unadapted(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Such a kernel may call the code that it replaces, and must then reach the original."""
        site = self if module is None else module
        if scope.inside is site:
            return DECLINED
        positional = args if module is None else (module, *args)
        outer = scope.inside
        set_scope("inside", site)
        try:
            if self.supports is not None and not self.supports(*positional, **kwargs):
                return DECLINED
            return self.kernel_fn(*positional, **kwargs)
        finally:
            set_scope("inside", outer)

    def __deepcopy__(self, memo: Any) -> "BoundKernel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload, (str(self.path), self.owner, self.identity())

    def identity(self) -> tuple[str, ...]:
        """What was judged, and the code that is there now. A pickle is good while both stay the same."""
        code = class_fingerprint(self.owner) if self.original is None else function_fingerprint(self.original)
        return code, *self.binding.target.fingerprints


class _Missing:
    """Stands in for a binding that a pickled model names and this machine cannot load."""

    original = None

    def offer(self, *call: Any) -> Any:
        return DECLINED


def _reload(path: str, owner: type[nn.Module], identity: tuple[str, ...]) -> BoundKernel | _Missing:
    try:
        kernel = BoundKernel(Path(path), owner)
        if kernel.identity() != identity:
            raise ValueError("it or the model's code has changed since the model was saved")
        rebind.install(kernel.locations)
    except Exception as error:
        message = f"{path} did not load, so the original runs: {describe(error)}"
        warnings.warn(message, BindingWarning, stacklevel=2)
        return _Missing()
    return kernel


@dataclass(frozen=True)
class RegionKernel:
    """It takes no call. A graph that is traced through its module gets the pass that looks for its region."""

    kernel: BoundKernel | _Missing

    def offer(self, *call: Any) -> Any:
        if is_dynamo_compiling() and isinstance(self.kernel, BoundKernel):
            _enlist(self.kernel.key)
        return DECLINED


@dataclass(frozen=True)
class Part:
    """A module at or under a site, as it was when the kernel was attached."""

    path: tuple[str, ...]
    kind: type[nn.Module]
    settings: tuple[tuple[tuple[str, ...], Any], ...]  # each by its path of attributes
    weights: tuple[tuple[str, torch.dtype | None, tuple[int, ...]], ...]  # no dtype: absent, as a bias may be
    training: bool | None  # None: the mode makes no difference to it

    @classmethod
    def of(cls, module: nn.Module, path: str, guard: Guard) -> "Part":
        kind, prefix = original_class(module), f"{path}." if path else ""
        values: dict[str, Any] = {}
        for name, value in (settings(module) | config_values(module)).items():
            if isinstance(value, functools.partial):  # a copy of one is not equal to it
                values |= {f"{name}.{key}": getattr(value, key) for key in ("func", "args", "keywords")}
            else:
                values[name] = value
        if isinstance(module, nn.Dropout):  # no site with active dropout is ever judged
            training = False if module.p else None
        else:
            training = guard.training if "training" in names_read(kind) else None
        return cls(
            tuple(path.split(".")) if path else (),
            kind,
            tuple((tuple(name.split(".")), value) for name, value in values.items()),
            tuple(
                (name, guard.parameters.get(prefix + name), () if weight is None else tuple(weight.shape))
                for name, weight in module._parameters.items()
            ),
            training,
        )

    def require(self, code: Unrolled) -> dict[str, TensorSlot]:
        """Adds the checks that it is as it was, but for its weights' slots, which it returns by name."""
        found = "module"
        for name in self.path:
            found = code.let(f"{found}._modules.get({code.value(name)})")
            code.require(f"{found} is not None")
        if self.path:
            kind = code.value(self.kind)
            code.require(f"type({found}) is {kind} or getattr({found}, '_autokernel_base', None) is {kind}")
            # `__dict__` is the quicker way, but torch 2.13's Dynamo guards hooks only as attributes.
            state = code.let(f"{found}.__dict__")
            attributes = " or ".join(f"{found}.{name}" for name in _HOOKS)
            entries = " or ".join(f"{state}[{name!r}]" for name in _HOOKS)
            code.require(f"not (({attributes}) if compiling else ({entries}))")
            code.require(f"'forward' not in {state}")
        if self.training is not None:
            code.require(f"{found}.training == {code.value(self.training)}")
        for names, value in self.settings:
            current = found
            for name in names:
                current = code.let(f"getattr({current}, {code.value(name)}, None)")
            same_type = f"type({current}) is {code.value(type(value))}"
            if names[1:] == ("args",) and type(value) is tuple:  # torch 2.11's Dynamo sees a list
                same_type = f"isinstance({current}, (tuple, list))"
            code.require(f"{same_type} and {current} == {code.value(value)}")
        weights = {}
        for name, dtype, shape in self.weights:
            if dtype is None:
                key = code.value(name)  # a replica of DataParallel keeps it outside the table
                code.require(
                    f"{found}._parameters.get({key}, 0) is None or getattr({found}, {key}, 0) is None"
                )
                continue
            weight = read_member(code, found, name, "_parameters")
            code.require(dense(weight))
            weights[weight] = TensorSlot(dtype, shape)
        return weights


class ModuleKernel:
    """A kernel at one module. It skips the module's children, so it checks that they are as they were."""

    def __init__(self, kernel: BoundKernel | _Missing, parts: tuple[Part, ...]) -> None:
        self.kernel, self.parts, self._check = kernel, parts, None
        if isinstance(kernel, BoundKernel):
            code = start_check()
            if len(parts) > 1:
                everyone = code.value(all_modules)
                code.require(
                    f"not ({everyone}._global_forward_hooks or {everyone}._global_forward_pre_hooks)"
                )
            weights = {name: slot for part in parts for name, slot in part.require(code).items()}
            self._check = kernel.binding.guard.finish_check(code, weights)

    @classmethod
    def at(cls, module: nn.Module, kernel: BoundKernel) -> "ModuleKernel":
        guard = kernel.binding.guard
        return cls(kernel, tuple(Part.of(part, path, guard) for path, part in module.named_modules()))

    def __deepcopy__(self, memo: Any) -> "ModuleKernel":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "parts": self.parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ModuleKernel.__init__(self, **state)

    def offer(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.kernel.offer(module, args, kwargs, self._check)
