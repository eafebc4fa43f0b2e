"""Offers each call to a loaded kernel, and counts the calls that the kernel took and declined."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import _StopRecomputationError

from autokernel_ci.runtime import rebind
from autokernel_ci.runtime.admission import Admission
from autokernel_ci.runtime.answers import Runner, no_answer
from autokernel_ci.runtime.cache_runner import CacheRunner
from autokernel_ci.runtime.declines import REFUSALS, Reason, Refusal
from autokernel_ci.runtime.errors import BindingWarning, describe
from autokernel_ci.runtime.invocation import Invocation
from autokernel_ci.runtime.layout import Order, laid_out
from autokernel_ci.runtime.loaded import LoadedKernel
from autokernel_ci.runtime.swap import DECLINED, replaced_forward, scope, trace_time_constant

live_kernels: "weakref.WeakValueDictionary[str, BoundKernel]" = weakref.WeakValueDictionary()


@trace_time_constant
def _count_traced_call(key: str) -> None:
    """Runs once, while Dynamo traces. A counter in the graph would force a recompilation on every call."""
    live_kernels[key].hits += 1
    live_kernels[key].traced_hits += 1


@trace_time_constant
def _count_traced_decline(reason: int) -> None:
    from autokernel_ci.runtime import compiled  # it imports Dynamo

    compiled.count_decline(REFUSALS[reason])


@trace_time_constant
def _warn_of_traced_error(key: str) -> None:
    kernel = live_kernels[key]
    if not kernel.warned:
        kernel.warned = True
        kernel.warn(f"the kernel for {kernel.binding.site} raised under torch.compile, so the original runs")


@trace_time_constant
def _has_known_sizes() -> bool:
    from autokernel_ci.runtime import compiled

    return compiled.has_known_sizes()


@trace_time_constant
def _begin_traced_call(key: str) -> bool:
    from autokernel_ci.runtime import compiled

    return compiled.begin(live_kernels[key], live_kernels[key].admission)


@trace_time_constant
def _finish_traced_call() -> tuple[Order, ...] | None:
    from autokernel_ci.runtime import compiled

    return compiled.finish()


class BoundKernel(LoadedKernel):
    def __init__(self, path: Path, owner: type[nn.Module], is_checked: bool = True) -> None:
        """Unless it `is_checked`, it takes each call that its guard accepts, as the judge needs."""
        super().__init__(path, owner)
        self.is_checked = is_checked
        self.recipe = self.binding.recipe if is_checked else None
        self._refusal = self.binding.guard.refusal()
        self.admission = Admission(self)
        guard = self.binding.guard
        self._cache_runner = CacheRunner(guard, self._packed_runner) if guard.takes_cache else None
        self.known_runner: Callable[..., Any] = no_answer  # of a function's calls; each module has its own
        self.hits = self.traced_hits = 0
        self.is_enlisted = False  # a region's, once the pass has looked for it in a graph
        self.warned = False
        self.key = str(id(self))
        live_kernels[self.key] = self

    def offer(
        self,
        module: nn.Module | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        place: "ModuleKernel | None" = None,
    ) -> Any:
        """The kernel's result, or DECLINED."""
        if is_dynamo_compiling():
            return DECLINED if self.error is not None else self._trace(module, args, kwargs)
        if scope.originals_only:
            return DECLINED
        if self.error is not None:
            return self._decline(self.retirement, module, args, kwargs)
        if scope.recipe != self.recipe:
            return self._decline(REFUSALS[Reason.RECIPE], module, args, kwargs)
        run = (place or self).known_runner(module, args, kwargs)
        if not run:
            if self._cache_runner is not None:
                if scope.inside is (self if module is None else module):
                    return DECLINED
                run = self._cache_runner.runner(module, args, kwargs)
            elif reason := self._refusal(args, kwargs, False):
                return self._decline(REFUSALS[reason], module, args, kwargs)
            else:
                run = self._admit(self.invocation(module, args, kwargs), place or self)
        try:
            result = run(module, args, kwargs)
        except (torch.OutOfMemoryError, _StopRecomputationError):  # the second ends a checkpoint's replay
            raise
        except Exception as error:
            failure = describe(error, 2000)
        else:
            if result is DECLINED:
                return self._decline(REFUSALS[Reason.SUPPORTS], module, args, kwargs)
            if type(result) is Refusal:
                return self._decline(result, module, args, kwargs)
            self.hits += 1
            return result
        # If the original raises too, the call was at fault, and the kernel stays for the next one.
        has_original = module is not None or self.original is not None
        result = self.invocation(module, args, kwargs).run() if has_original else DECLINED
        self.retire(failure)
        self._decline(self.retirement, module, args, kwargs)
        return result

    def _decline(
        self,
        refusal: Refusal | None,
        module: nn.Module | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Counts the call, unless the kernel itself made it to reach the original."""
        if refusal is not None and scope.inside is not (self if module is None else module):
            self.declines.add(refusal, args, kwargs, False)
            if not (self.hits or self.has_warned) and (words := self.declines.warning()):
                self.warn(f"the kernel for {self.binding.site} {words}")
        return DECLINED

    def _packed_runner(
        self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any], place: "ModuleKernel"
    ) -> Runner:
        """For a call whose caches are packed. The guard comes first, as an answer spans many sizes."""
        if reason := self._refusal(args, kwargs, False):
            return REFUSALS[reason]
        return place.known_runner(module, args, kwargs) or self._admit(
            self.invocation(module, args, kwargs), place
        )

    def _admit(self, call: Invocation, place: "BoundKernel | ModuleKernel") -> Runner:
        if not self.is_checked:
            return self.run
        runner, answers = self.admission.runner(call)
        if answers is not None:
            place.known_runner = answers.runner
        return runner

    def _trace(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Dynamo runs this, and `compiled` reads its variables by name."""
        if scope.recipe != self.recipe:
            return self._decline_traced(Reason.RECIPE, module, args, kwargs)
        if self._cache_runner is not None:
            return self._decline_traced(Reason.COMPILED_CACHE, module, args, kwargs)
        if not _has_known_sizes():
            return self._decline_traced(Reason.DATA_DEPENDENT, module, args, kwargs)
        if reason := self._refusal(args, kwargs, True):
            return self._decline_traced(reason, module, args, kwargs)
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
            if (orders := _finish_traced_call() if is_dynamo_compiling() else None) is None:
                self._decline_traced(Reason.OTHER_GRAPH, module, args, kwargs)
                return expected
        try:
            result = self.run(module, args, kwargs)
        except Exception:
            _warn_of_traced_error(self.key)
            return self._decline_traced(Reason.RAISED, module, args, kwargs)
        if result is DECLINED:
            return self._decline_traced(Reason.SUPPORTS, module, args, kwargs)
        _count_traced_call(self.key)
        return laid_out(result, orders)

    def _decline_traced(
        self, reason: int, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not is_dynamo_compiling():  # what follows a graph break may run eagerly
            return self._decline(REFUSALS[reason], module, args, kwargs)
        _count_traced_decline(reason)
        return DECLINED

    def __deepcopy__(self, memo: Any) -> "BoundKernel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload, (str(self.path), self.owner)


# A frame that Dynamo has given up on runs eagerly, and Dynamo would compile what that frame calls, once for
# each count. `torch.compiler.disable` would import Dynamo, and cost more than the rest of a declined call.
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
eval_frame.set_code_exec_strategy(BoundKernel._decline.__code__, _SKIP)


class MissingKernel:
    """Stands in for a binding that a pickled model names and this machine cannot load."""

    original = None

    def __init__(self, path: str, failure: str) -> None:
        self.path, self.failure = path, failure

    def offer(self, *call: Any) -> Any:
        return DECLINED


def _reload(path: str, owner: type[nn.Module]) -> BoundKernel | MissingKernel:
    try:
        kernel = BoundKernel(Path(path), owner)
        rebind.install(kernel.locations)
    except Exception as error:
        message = f"{path} did not load, so the original runs: {describe(error)}"
        warnings.warn(message, BindingWarning, stacklevel=2)
        return MissingKernel(path, describe(error))
    return kernel


class ModuleKernel:
    """A kernel at one module, which remembers where that module's calls found their answer."""

    def __init__(self, kernel: BoundKernel | MissingKernel) -> None:
        self.kernel = kernel
        self.known_runner: Callable[..., Any] = no_answer

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleKernel, (self.kernel,)

    def offer(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.kernel.offer(module, args, kwargs, self)
