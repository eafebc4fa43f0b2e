"""Remembers what runs each exact kind of call, so that a steady call costs a few microseconds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.guard import is_dense
from autokernel_ci.runtime.invocation import Invocation, first_places
from autokernel_ci.runtime.layout import rough_layout
from autokernel_ci.runtime.modes import has_function_mode, is_transformed
from autokernel_ci.runtime.python_state import same_values
from autokernel_ci.runtime.reads import Reads
from autokernel_ci.runtime.sizes import Sizes, bucket_of, evaluate, sizes_of

Runner = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]  # of `(module, args, kwargs)`
_Answer = tuple[Callable[..., Any], Runner | None]  # the native check, and the runner
_MAX_KINDS = 1024
# While this holds, as it does beneath a dispatch mode, a negated view would match a plain tensor.
_ignores_signs = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch._C.DispatchKey.Negative
)


def no_answer(*call: Any) -> Any:
    return None


def answers_for(reads: Reads, call: Invocation) -> "Answers":
    return (RangedAnswers if call.layers else Answers)(reads, call)


class Answers:
    """For the calls that find the Python values and the modes that `call` finds.

    Python takes about 0.1 µs for each attribute of a tensor that it reads. Dynamo's `TensorGuards` compares
    the types, dispatch keys, dtypes, devices, sizes and strides of all of a call's tensors in one native
    call, so it is tried first, for the last two kinds of call. Autocast, a tracer and vmap show in the keys.
    """

    def __init__(self, reads: Reads, call: Invocation) -> None:
        self.last: _Answer = no_answer, None
        self._before_last: _Answer = self.last
        self._known: dict[Any, _Answer] = {}
        code, names = same_values(reads, call)
        tensors, device = ", ".join(names), code.value(call.device.type)
        code.require(f"{code.value(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}")
        code.require(f"{code.value(forward_ad)}._current_level < 0")
        code.require(f"not {code.value(torch._C._len_torch_dispatch_stack)}()")
        modes = map(code.value, (torch._C._len_torch_function_stack, has_function_mode))
        code.require("not ({}() and {}())".format(*modes))
        if dtype := autocast_dtype(call.device.type):
            code.require(f"{code.value(torch.get_autocast_dtype)}({device}) is {code.value(dtype)}")
        same_autocast = f"{code.value(torch.is_autocast_enabled)}({device}) is {dtype is not None}"
        (listing := code.copy()).add(f"return {same_autocast} and [{tensors}]")
        self._tensors = listing.function(lenient=True)
        in_mode = f"{code.value(_python_dispatch)}._is_in_torch_dispatch_mode"  # quicker than the question
        code.add(f"matches, runner = {code.value(self)}.last")
        code.add(
            f"if matches({tensors}) and not ({in_mode} and {code.value(_ignores_signs)}()): return runner"
        )
        code.add(f"return {same_autocast} and {code.value(self._find)}({tensors})")
        # Of `(module, args, kwargs)`. It gives the runner for a known kind of call, and else something false.
        self.runner: Callable[..., Runner | None] = code.function(lenient=True)

    def applies_to(self, call: Invocation) -> bool:
        return bool(self._tensors(call.module, call.args, call.kwargs))

    def add(self, call: Invocation, runner: Runner) -> None:
        tensors = self._tensors(call.module, call.args, call.kwargs)
        if not (tensors and all(map(is_dense, tensors))) or _ignores_signs():
            return
        if len(self._known) >= _MAX_KINDS:
            self._known.clear()
        matches: Callable[..., Any] = no_answer  # the native check refuses a tensor that is passed twice
        if len(set(map(id, tensors))) == len(tensors):
            sizes: Any = [list(x.shape) for x in tensors]
            strides: Any = [list(x.stride()) for x in tensors]
            matches = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        self.last, self._before_last = (matches, runner), self.last
        self._known[_kind(tensors)] = self.last

    def approve(self, call: Invocation, runner: Runner, conditions: tuple[str, ...]) -> None:
        """As `add`, for a kernel that may take each call in the bucket whose sizes meet `conditions`."""
        self.add(call, runner)

    def _find(self, *tensors: torch.Tensor) -> Runner | None:
        found: _Answer | None = self._before_last
        if _ignores_signs() or not (found and found[0](*tensors)):
            found = None if is_transformed() else self._known.get(_kind(tensors))
        if found is None:
            return None
        self.last, self._before_last = found, self.last
        return found[1]


class RangedAnswers(Answers):
    """For calls with a cache, whose sizes seldom repeat. An approval stands for a whole bucket of sizes.

    It must be asked only about calls that the guard accepts.
    """

    def __init__(self, reads: Reads, call: Invocation) -> None:
        super().__init__(reads, call)
        self._ranges: dict[Any, dict[tuple[str, ...], Runner]] = {}  # by bucket and conditions
        self._exact_runner, self.runner = self.runner, self._runner

    def approve(self, call: Invocation, runner: Runner, conditions: tuple[str, ...]) -> None:
        if found := self._bucket(call.module, call.args, call.kwargs):
            if len(self._ranges) >= _MAX_KINDS:
                self._ranges.clear()
            self._ranges.setdefault(found[0], {})[conditions] = runner

    def _runner(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner | None:
        if not (found := self._bucket(module, args, kwargs)):
            return None
        bucket, sizes = found
        for conditions, runner in self._ranges.get(bucket, {}).copy().items():
            if all(evaluate(condition, sizes) for condition in conditions):
                return runner
        return self._exact_runner(module, args, kwargs)

    def _bucket(
        self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Sizes] | None:
        if not (tensors := self._tensors(module, args, kwargs)):
            return None
        given = Invocation(module, args, kwargs, is_module=False).tensors
        ids, sizes = set(map(id, given)), sizes_of(given)
        rest = _kind([x for x in tensors if id(x) not in ids])
        return (
            rest,
            first_places(tensors),
            *map(rough_layout, given),
            bucket_of(sizes),
            given[0].device,
        ), sizes


def _kind(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    facts = [
        (type(x), x.layout, x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg())
        for x in tensors
    ]
    return first_places(tensors), *facts
