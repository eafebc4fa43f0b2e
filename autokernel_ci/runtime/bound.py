"""A loaded binding: offers each call to its kernel, and counts the calls that the kernel took."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import _StopRecomputationError

from autokernel_ci.runtime import rebind
from autokernel_ci.runtime.admission import Admission
from autokernel_ci.runtime.answers import Runner, no_answer
from autokernel_ci.runtime.binding import read_binding
from autokernel_ci.runtime.errors import BindingWarning, describe
from autokernel_ci.runtime.invocation import Invocation
from autokernel_ci.runtime.kernel_file import KERNEL_FILE, load_kernel
from autokernel_ci.runtime.layout import Order, laid_out
from autokernel_ci.runtime.store import source_files
from autokernel_ci.runtime.swap import DECLINED, replaced_forward, scope, set_scope

_live: "weakref.WeakValueDictionary[str, BoundKernel]" = weakref.WeakValueDictionary()


def _count_traced_call(key: str) -> None:
    """Runs once, while Dynamo traces. A counter in the graph would force a recompilation on every call."""
    _live[key].hits += 1


def _warn_of_traced_error(key: str) -> None:
    kernel = _live[key]
    if not kernel.warned:
        kernel.warned = True
        kernel.warn(f"the kernel for {kernel.binding.site} raised under torch.compile, so the original runs")


def _has_known_sizes() -> bool:
    from autokernel_ci.runtime import compiled  # it imports Dynamo

    return compiled.has_known_sizes()


def _begin_traced_call(key: str) -> bool:
    from autokernel_ci.runtime import compiled

    return compiled.begin(_live[key])


def _finish_traced_call() -> tuple[Order, ...] | None:
    from autokernel_ci.runtime import compiled

    return compiled.finish()


def _enlist(key: str) -> None:
    from autokernel_ci.runtime import region_pass  # it imports Dynamo

    region_pass.enlist(_live[key])


# What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
for _function in (
    _count_traced_call,
    _warn_of_traced_error,
    _has_known_sizes,
    _begin_traced_call,
    _finish_traced_call,
    _enlist,
):
    vars(_function)["_dynamo_marked_constant"] = True


class BoundKernel:
    def __init__(self, path: Path, owner: type[nn.Module], is_checked: bool = True) -> None:
        """Unless it `is_checked`, it takes each call that its guard accepts, as the judge needs."""
        self.path, self.owner, self.is_checked = path, owner, is_checked
        self.binding = read_binding(path)
        files = source_files(path)
        self.launcher, native = files.pop(KERNEL_FILE), next(iter(files.values()), None)
        self.source = load_kernel(self.launcher, self.binding.values, native)
        self.kernel_fn: Callable[..., Any] = self.source.kernel_fn
        self.supports: Callable[..., Any] | None = getattr(self.source, "supports", None)
        self.locations = [rebind.locate(reference, owner) for reference in self.binding.target.references]
        self.original = self.locations[0].function if self.locations else None
        if pattern := self.binding.target.pattern:
            self.original = pattern.function()
        adapter = self.binding.adapter
        # With no guard, no count and no fallback.
        self.run: Runner = (
            adapter.caller(self.kernel_fn, self.supports, DECLINED) if adapter else self._run_unadapted
        )
        self._accepts = self.binding.guard.check()
        self.admission = Admission(self)
        self.known_runner: Callable[..., Any] = no_answer  # of a function's calls; each module has its own
        self.hits = 0
        self.warned = False
        self.key = str(id(self))
        _live[self.key] = self
        self.error: str | None = None  # once the kernel has raised or been wrong, the original runs
        self.fault: str | None = None  # the same as a sentence, even if the kernel still takes other calls

    def offer(
        self,
        module: nn.Module | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        place: "ModuleKernel | None" = None,
    ) -> Any:
        """The kernel's result, or DECLINED."""
        if self.error is not None:
            return DECLINED
        if is_dynamo_compiling():
            return self._trace(module, args, kwargs)
        if scope.originals_only:
            return DECLINED
        run = (place or self).known_runner(module, args, kwargs)
        if not run:
            if not self._accepts(args, kwargs, False):
                return DECLINED
            run = self._admit(self.invocation(module, args, kwargs), place or self)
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
        has_original = module is not None or self.original is not None
        result = self.invocation(module, args, kwargs).run() if has_original else DECLINED
        self.retire(failure)
        return result

    def _admit(self, call: Invocation, place: "BoundKernel | ModuleKernel") -> Runner:
        if not self.is_checked:
            return self.run
        runner, answers = self.admission.runner(call)
        if answers is not None:
            place.known_runner = answers.runner
        return runner

    def invocation(
        self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Invocation:
        site: Any = self.original if module is None else module
        return Invocation(site, args, kwargs, is_module=module is not None)

    def retire(self, failure: str) -> None:
        self.error, self.fault = failure, f"it raises {failure}"
        self.warn(f"the kernel for {self.binding.site} raised, so the original runs: {failure}")

    def report_difference(self, difference: str, retire: bool) -> None:
        is_first, self.fault = self.fault is None, f"it differs from the original: {difference}"
        self.error = difference if retire else self.error
        if is_first:
            self.warn(f"the kernel for {self.binding.site} differs, so the original runs: {difference}")

    def warn(self, message: str) -> None:
        warnings.warn(message, BindingWarning, stacklevel=2)

    def _trace(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Dynamo runs this, and `compiled` reads its variables by name."""
        if not (_has_known_sizes() and self._accepts(args, kwargs, True)):
            return DECLINED
        orders: tuple[Order, ...] | None = ()
        if self.is_checked:
            if not _begin_traced_call(self.key):
                return DECLINED
            original: Any = self.original
            expected = (
                original(*args, **kwargs)
                if module is None
                else replaced_forward(module)(module, *args, **kwargs)
            )
            if (orders := _finish_traced_call()) is None:
                return expected
        try:
            result = self.run(module, args, kwargs)
        except Exception:
            _warn_of_traced_error(self.key)
            return DECLINED
        if result is DECLINED:
            return result
        _count_traced_call(self.key)
        return laid_out(result, orders)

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
class RegionKernel:
    """It takes no call. A graph that is traced through its module gets the pass that looks for its region."""

    kernel: BoundKernel | _Missing

    def offer(self, *call: Any) -> Any:
        if is_dynamo_compiling() and isinstance(self.kernel, BoundKernel):
            _enlist(self.kernel.key)
        return DECLINED


class ModuleKernel:
    """A kernel at one module, which remembers where that module's calls found their answer."""

    def __init__(self, kernel: BoundKernel | _Missing) -> None:
        self.kernel = kernel
        self.known_runner: Callable[..., Any] = no_answer

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleKernel, (self.kernel,)

    def offer(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.kernel.offer(module, args, kwargs, self)
