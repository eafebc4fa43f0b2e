"""Compiles one part of a model, as a single graph, and bounds how often.

A call first tries the code that has been compiled, with the compiler off. Only if none fits is it compiled.
With no graph break, any failure comes before the call has had an effect, so the original can still run.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling

from autokernel_ci.runtime.declines import REFUSALS, Reason, Refusal
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.modes import observer, unobserved
from autokernel_ci.runtime.recipe import SKIP_PADDING, Part
from autokernel_ci.runtime.recipes import threads
from autokernel_ci.runtime.recipes.state import RecipeState
from autokernel_ci.runtime.swap import DECLINED, scope

MOST_COMPILATIONS = 8  # for one module, which is Dynamo's own default for one function
MOST_FAILURES = 3  # for one part. A call with bad arguments is one too
_ANY_NUMBER = 1 << 20
_numbers = itertools.count()


def _call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not is_dynamo_compiling():  # no compiled code fits this call
        return DECLINED
    return _call_anyhow(function, args, kwargs)


def _call_anyhow(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A module's own hooks, and any wrapper of its forward, are running around this already."""
    forward: Any = function._autokernel_forward if isinstance(function, nn.Module) else function
    return forward(*args, **kwargs)


def _copy(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Dynamo keeps compiled code by code object, and remembers by name which sizes have varied."""
    return FunctionType(function.__code__.replace(co_name=name), function.__globals__)


class CompiledPart:
    """The first sizes that a module meets keep code of their own. Later code takes any that have varied."""

    def __init__(self, state: RecipeState, part: Part) -> None:
        self._state, self._part = state, part
        name = f"recipe_{part.owner}_{next(_numbers)}"
        self._functions = [_copy(_call, name) for _ in ("first sizes", "later sizes")]
        self._observed = _copy(_call_anyhow, f"{name}_observed")
        self._compiled: list[Callable[..., Any]] = []  # those of the functions that have compiled code
        self._compilations: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # by step
        self._backends: list[Any] = []  # the second has no CUDA graphs, for the judge
        self._forwards: dict[Any, Any] = {}  # of the classes that have been compiled
        self._failures, self._failure = 0, REFUSALS[Reason.NOT_ONE_GRAPH]
        self._codes = [function.__code__ for function in (*self._functions, self._observed)]
        weakref.finalize(self, _discard, self._codes).atexit = False

    def run(self, step: object, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result, or a Refusal. `step` stands for the module."""
        if watcher := observer():
            if self._backends and watcher.watches_any(self._backends[0].operations):
                return self._run_observed(function, args, kwargs)
            with unobserved():
                return self.run(step, function, args, kwargs)
        threads.enter()
        scope.recipe = self._state.digest
        try:
            if (graphs := self._state.graphs) is None:
                return self._run(step, function, args, kwargs)
            with threads.exclusive, graphs.call(step, args, kwargs):
                return self._run(step, function, args, kwargs)
        finally:
            scope.recipe = None

    def run_uncompiled(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        scope.recipe = self._state.digest
        try:
            return _call_anyhow(function, args, kwargs)
        finally:
            scope.recipe = None

    def _run(self, step: object, *call: Any) -> Any:
        if any(kind.forward is not forward for kind, forward in self._forwards.items()):
            self._forwards = {}  # Dynamo takes torch's own layers to be constant
            _discard(self._codes)
        if (result := self._run_compiled(*call)) is not DECLINED:
            return result
        if refusal := self._why_not_compile(step, call[0]):
            return refusal
        with threads.compiling():
            result = self._run_compiled(*call)  # another thread may have compiled it meanwhile
            return self._compile(step, *call) if result is DECLINED else result

    def _run_compiled(self, *call: Any) -> Any:
        for compiled in self._compiled:
            if (result := compiled(*call)) is not DECLINED:
                return result
        return DECLINED

    def _why_not_compile(self, step: object, function: Any) -> Refusal | None:
        if self._failures >= MOST_FAILURES:
            return self._failure
        if self._compilations.get(step, 0) >= MOST_COMPILATIONS:
            return REFUSALS[Reason.RECOMPILES]
        # A compiled backward has no place for the gradient of an activation that a hook has kept.
        if self._state.recipe.step == "train" and any(map(_has_hook, _modules_in(function)[1:])):
            self._state.failures[self._part] = Reason.TRAINING_HOOK.cause
            return REFUSALS[Reason.TRAINING_HOOK]
        return None

    def _compile(self, step: object, *call: Any) -> Any:
        from autokernel_ci.runtime.recipes.backend import Backend  # it imports the compiler

        state = self._state
        self._backends = self._backends or [
            Backend(state.recipe, x, state.has_kernels)
            for x in (state.graphs and weakref.proxy(state.graphs), None)
        ]
        self._forwards = self._forwards | {type(m): type(m).forward for m in _modules_in(call[0])}
        backend, index = self._backends[0], min(self._compilations.get(step, 0), 1)
        options: Any = {"backend": backend, "fullgraph": True, "dynamic": None if index else False}
        started = backend.started()
        try:
            with _guarding_all():
                result = torch.compile(self._functions[index], **options)(*call)
        except Exception as error:
            if backend.started() > started:  # the call itself raised, and may have had effects
                self._keep(step, index)
                raise
            if "out of memory" in str(error):  # a later call may have room
                return Refusal(Reason.NOT_ONE_GRAPH, _cause(error))
            return self._fail(_cause(error))
        if result is DECLINED:
            return self._fail("torch.compile is turned off")
        self._keep(step, index)
        return result

    def _keep(self, step: object, index: int) -> None:
        self._compilations[step] = self._compilations.get(step, 0) + 1
        self._compiled = list(map(torch._dynamo.run, self._functions[: max(index + 1, len(self._compiled))]))

    def _fail(self, cause: str) -> Refusal:
        self._failures += 1
        self._failure = Refusal(Reason.NOT_ONE_GRAPH, cause)
        self._state.failures[self._part] = cause
        return self._failure

    def _run_observed(self, *call: Any) -> Any:
        """For the judge, which breaks the graph at each choice that it watches."""
        if SKIP_PADDING in self._state.recipe.options:  # a piece of the graph does not show what is read
            raise RuntimeError("code that skips padding cannot be fed the original's choices")
        scope.recipe, self._state.was_observed = self._state.digest, True
        try:
            return torch.compile(self._observed, backend=self._backends[1])(*call)
        finally:
            scope.recipe = None


def _modules_in(function: Any) -> list[nn.Module]:
    return list(function.modules()) if isinstance(function, nn.Module) else []


def _has_hook(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _discard(codes: Sequence[CodeType]) -> None:
    """Frees the compiled code, and with it the CUDA graphs."""
    for code in codes:
        eval_frame.reset_code(code)


@contextlib.contextmanager
def _guarding_all() -> Iterator[None]:
    """By default, compiled code ignores a hook that is added later. The limit on compilations is our own."""
    settings: dict[str, Any] = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _ANY_NUMBER)
    with torch._dynamo.config.patch(
        settings | {"skip_nnmodule_hook_guards": False, "suppress_errors": False}
    ):
        yield


def _cause(error: Exception) -> str:
    """With the line of the user's code, if Dynamo knows it."""
    frames = getattr(error, "real_stack", None)
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return describe(getattr(error, "inner_exception", error)).partition("\n")[0] + place
