"""Why a kernel leaves a call to the original, and the count of such calls for each reason."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from autokernel_ci.runtime.device import dtype_name

_MAX_ITEMS = 8  # that are described, of an argument that is a list
WARNS_AFTER = 100  # declined calls, if none has been taken
_NEW_NIGHT = "let a night judge the site again"


class Reason(IntEnum):
    """With what would mend it. The guard's come first, in the order of how nearly the call fits."""

    cause: str
    remedy: str

    def __new__(cls, cause: str, remedy: str) -> "Reason":
        member = int.__new__(cls, number := len(cls.__members__) + 1)
        member._value_, member.cause, member.remedy = number, cause, remedy
        return member

    ARGUMENTS = (
        "the arguments are not the judged ones",
        f"add such a call to the workload's inputs, and {_NEW_NIGHT}",
    )
    AUTOCAST = "autocast is not as it was judged", "use the workload's autocast, or give the workload yours"
    LAYOUT = (
        "a tensor has another layout than a plain dense one, or is a subclass",
        "pass ordinary tensors: a kernel reads no sparse, nested, sharded or quantised one",
    )
    DTYPE = "a dtype is not the judged one", f"run in the workload's dtype, or change that and {_NEW_NIGHT}"
    DEVICE = "a tensor is on another device", "move the model and its inputs to the binding's device"
    SIZE = (
        "a size is outside the judged range",
        f"add an input of this size to the workload, and {_NEW_NIGHT}",
    )
    TOO_SMALL = (
        "the size is below the judged range, where the kernel was not shown to be as fast",
        f"use larger batches, or add an input of this size to the workload and {_NEW_NIGHT}",
    )
    GRADIENT = (
        "a gradient is needed, and it was judged without gradients",
        'call the model under torch.no_grad(), or give the workload step = "train"',
    )
    TRANSFORMED = (
        "the call is under a tracer, vmap, forward-mode AD, or a dispatch or function mode",
        "nothing: these must see the original",
    )
    NOT_COMPILABLE = (
        "the kernel was not shown to work under torch.compile",
        f'run in eager, or give the workload run = "compile" and {_NEW_NIGHT}',
    )
    MODE = (
        "the module is not in the training mode that was judged",
        "call train() or eval() as the workload does",
    )
    HOOK = (
        "a module inside the site has a hook or a replaced forward, which the kernel would skip",
        "remove it, or move it to the site's own module",
    )
    CHANGED = (
        "the code computes something else now, or takes another branch for this call",
        f"undo the change, or put such a call in the workload and {_NEW_NIGHT}",
    )
    RANDOM = "the code draws random numbers, as active dropout does", "call eval(), or set the dropout to 0"
    UNTRACEABLE = "the code could not be checked", "see 'Code that no kernel replaces' in docs/apply.md"
    UNSETTLED = (
        "the code's Python values or branches keep changing",
        "keep values that change on each call, such as a step count, out of the site",
    )
    BUFFER = (
        "the kernel ignores a buffer, which has changed or cannot be checked in a graph",
        f"run in eager with the buffer's first values, or {_NEW_NIGHT}",
    )
    STRIDES = (
        "the original writes to an argument, or returns strides that the kernel cannot match",
        "pass contiguous tensors, and keep writes in place out of the site",
    )
    CAPTURE = (
        "a CUDA graph was being captured before this size had been checked",
        "run each size once before the capture",
    )
    SUPPORTS = (
        "the kernel's `supports` said no",
        "see `supports` in its kernel.py for the calls that it takes",
    )
    RAISED = "the kernel raised", "mend the cause, and call apply again"
    DIFFERS = "the kernel's result differed from the original's", f"delete the binding, and {_NEW_NIGHT}"
    DATA_DEPENDENT = "a size depends on a tensor's values", "pad the tensor to a size that the compiler knows"
    OTHER_GRAPH = (
        "what Dynamo traced at the site is not the judged computation, or its graph breaks there",
        "run with TORCH_LOGS=graph_breaks, and look for code that asks whether it is being compiled",
    )
    NESTED = "it is inside another kernel's site", "nothing: that kernel does its work"
    WRITTEN = (
        "a gradient is needed, and an input or a result of the region is written to later",
        "replace the write in place with an operator that returns a new tensor",
    )
    RECIPE = (
        "the call does not run under the recipe that the kernel was judged with",
        "see why that recipe declined it. A kernel from before a recipe waits for a night to judge it again",
    )
    NO_GRADIENT = "gradients are off, and the recipe is for training", "add a workload for such calls"
    OWN_CAPTURE = (
        "the caller is capturing a CUDA graph",
        "remove that capture, since the recipe does its work",
    )
    GLOBAL_HOOK = "a hook is registered for all modules, which compiled code could skip", "remove it"
    TRAINING_HOOK = "a module inside it has a forward hook, and gradients are on", "remove the hook"
    NOT_ONE_GRAPH = "it could not be compiled as one graph", f"mend the cause, or {_NEW_NIGHT}"
    RECOMPILES = (
        "the code has been compiled as often as it may be",
        "keep values that change on each call, such as a step count, out of the compiled modules",
    )
    GENERATION = "generate cannot use a static cache for this call", "nothing: the stock code runs it"
    STOCK_LOOP = "generate keeps its stock loop for this call", "nothing: its steps are still compiled"
    CACHE = "the cache cannot be copied for the checks", "see 'Sites that take a cache' in docs/apply.md"
    COMPILED_CACHE = (
        "the site takes a cache, and such a kernel runs only in eager",
        "run in eager, or delete the binding: the sites inside it can have kernels under torch.compile",
    )


@dataclass(frozen=True)
class Refusal:
    reason: Reason
    detail: str = ""

    def __call__(self, *call: Any) -> "Refusal":
        """It stands where a runner would, and gives itself in place of a result."""
        return self

    def __str__(self) -> str:
        return f"{self.reason.cause}: {self.detail}" if self.detail else self.reason.cause


REFUSALS = {int(reason): Refusal(reason) for reason in Reason}  # with no detail, by the reason or its number


@dataclass
class Declined:
    """The calls that were declined for one reason. Only the first is described, so memory stays bounded."""

    refusal: Refusal
    is_traced: bool  # decided once, as torch.compile traced the call
    example: str
    calls: int = 0


class Declines:
    def __init__(self) -> None:
        self.calls = 0
        self._found: dict[tuple[int, bool], Declined] = {}

    def add(self, refusal: Refusal, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: bool) -> None:
        if (declined := self._found.get(key := (refusal.reason, is_traced))) is None:
            # A tracer would record each look at a tensor.
            example = "" if refusal.reason is Reason.TRANSFORMED else _describe_call(args, kwargs)
            declined = self._found.setdefault(key, Declined(refusal, is_traced, example))
        declined.calls += 1
        self.calls += 1

    def warning(self) -> str:
        """For a binding that has taken no call: the end of a sentence, or nothing yet."""
        if self.calls < WARNS_AFTER:
            return ""
        commonest = self.commonest_first()[0].refusal
        return (
            f"has declined its first {WARNS_AFTER} calls: {commonest}. "
            f"To mend: {commonest.reason.remedy}. See autokernel_ci.explain(model)."
        )

    def commonest_first(self) -> list[Declined]:
        return sorted(self._found.copy().values(), key=lambda declined: -declined.calls)


def _describe_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return ", ".join([*map(_describe, args), *(f"{name}={_describe(x)}" for name, x in kwargs.items())])


def _describe(value: Any) -> str:
    """It reads no tensor's values, and runs none of the user's code."""
    if type(value) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and not value.is_nested:
        sizes = [size.node.hint if isinstance(size, torch.SymInt) else int(size) for size in value.shape]
        return f"{dtype_name(value.dtype)}{sizes}"
    if isinstance(value, (tuple, list)):
        return f"({_describe_call(value[:_MAX_ITEMS], {})})"
    is_constant = value is None or type(value) in (bool, int, float, str, torch.dtype)
    return reprlib.repr(value) if is_constant else type(value).__name__
