"""The pass that puts kernels in place of regions, between Dynamo and whichever backend the user chose.

Where no gradient is needed, the graph calls the kernel through one opaque operator, just as it was judged.
Elsewhere the backend traces it, since autograd must see what it saves.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from autokernel_ci.runtime.adapter import Adapter
from autokernel_ci.runtime.bound import BoundKernel
from autokernel_ci.runtime.checkpoints import are_written_after, forget_blocks, graph_modules
from autokernel_ci.runtime.compiled import STATIC_ONLY
from autokernel_ci.runtime.declines import REFUSALS, Reason, Refusal
from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.graph import has_tangents, op_of, takes_any_layout, value_of
from autokernel_ci.runtime.layout import CHANNELS_LAST, in_order
from autokernel_ci.runtime.matching import Match, matches
from autokernel_ci.runtime.native_library import implement
from autokernel_ci.runtime.normal_form import normalise, rejoin_biases
from autokernel_ci.runtime.pattern import ATTENTION, Pattern
from autokernel_ci.runtime.relaid import relaid
from autokernel_ci.runtime.swap import DECLINED

Tensors = Sequence[torch.Tensor]
_called: dict[str, BoundKernel] = {}  # for good, since compiled code may outlive `remove`


class _Backend:
    """The backend of the one graph that is being traced."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        self.inner, self.__name__ = inner, getattr(inner, "__name__", "backend")
        self.kernels: dict[BoundKernel, None] = {}

    def __call__(self, module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        modules = graph_modules(module)
        for each in modules:
            normalise(each.graph)
        kernels = sorted(
            self.kernels, key=lambda kernel: -len(_pattern(kernel).steps)
        )  # a short pattern may be part of a long one
        for kernel in () if any(has_tangents(each.graph) for each in modules) else kernels:
            try:
                for match in (match for each in modules for match in matches(each.graph, _pattern(kernel))):
                    given = list(map(value_of, match.inputs))
                    if refusal := _replace(match, kernel):
                        kernel.declines.add(kernel.retirement or refusal, given, {}, True)
                    kernel.traced_hits += not refusal
            except Exception as error:
                kernel.retire(describe(error, 2000))
        forget_blocks(modules)
        for each in modules:
            rejoin_biases(each.graph)
            each.recompile()
        return self.inner(module, inputs, **options)


def _pattern(kernel: BoundKernel) -> Pattern:
    assert kernel.binding.target.pattern is not None
    return kernel.binding.target.pattern


def enlist(kernel: BoundKernel) -> None:
    """To be called while Dynamo traces. An exported graph must run without us, so it is left alone."""
    output: Any = InstructionTranslator.current_tx().output
    if not output.export:
        if not isinstance(output.compiler_fn, _Backend):
            output.compiler_fn = _Backend(output.compiler_fn)
        output.compiler_fn.kernels[kernel] = None


def _as_judged(kernel: BoundKernel) -> AbstractContextManager[Any]:
    """Autocast as it was when the kernel was judged.

    A graph may switch it midway, and a backend turns it off. A match's dtypes show that the work is the same.
    """
    device, dtype = kernel.binding.guard.device_type, kernel.binding.guard.forms[0].autocast
    if autocast_dtype(device) == dtype:
        return nullcontext()
    return torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)


def _replace(match: Match, kernel: BoundKernel) -> Refusal | None:
    """None, or why it leaves the match alone."""
    given = list(map(value_of, match.inputs))
    if free_unbacked_symbols(given):  # no guard can hold for a size that depends on the data
        return REFUSALS[Reason.DATA_DEPENDENT]
    if kernel.binding.guard.static_only and free_symbols(given):
        return STATIC_ONLY
    # Autograd may save for a kernel what it did not for the original.
    if match.needs_gradients and are_written_after(match.place, [*match.inputs, *match.outputs]):
        return REFUSALS[Reason.WRITTEN]
    with given[0].fake_mode, torch.set_grad_enabled(match.needs_gradients), _as_judged(kernel):
        fakes = [fake.detach().requires_grad_(fake.requires_grad) for fake in given]
        refusal = kernel.binding.guard.refusal(FakeTensor)
        if reason := refusal(fakes, {}, True) if kernel.error is None else Reason.RAISED:
            return REFUSALS[reason]
        if not (_trains if match.needs_gradients else _may_support)(kernel, fakes):
            return REFUSALS[Reason.SUPPORTS]
    orders = [dim for node in match.outputs for dim in _order(node)]
    if match.needs_gradients:
        match.replace(_traced(kernel, orders), tuple(match.inputs))
        kernel.hits += 1
    elif _pattern(kernel).channels_last:
        match.replace(_with_channels_last(kernel, match), tuple(match.inputs))
    else:
        match.replace(torch.ops.autokernel_ci.region.default, (_key(kernel), list(match.inputs), orders))
    return None


def _with_channels_last(kernel: BoundKernel, match: Match) -> Callable[..., list[torch.Tensor]]:
    """The rest of the graph still sees the strides that it was traced with."""
    key, images = _key(kernel), _pattern(kernel).channels_last
    orders = [CHANNELS_LAST if takes_any_layout(node) else _order(node) for node in match.outputs]

    def region_with_channels_last(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = [_in(CHANNELS_LAST, x) if index in images else x for index, x in enumerate(tensors)]
        results = torch.ops.autokernel_ci.region.default(key, given, CHANNELS_LAST * len(orders))
        return list(map(_in, orders, results))

    return region_with_channels_last


def _in(order: tuple[int, ...], tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim_order() == order else relaid(tensor, order)


def _key(kernel: BoundKernel) -> str:
    """The same in each run of a program, for Inductor's cache on disk, which depends on the pattern alone."""
    known = next((key for key, other in _called.items() if other is kernel), None)
    pattern = hashlib.sha256(repr(kernel.binding.target.pattern).encode()).hexdigest()[:16]
    _called[key := known or f"{pattern}-{sum(name.startswith(pattern) for name in _called)}"] = kernel
    return key


def _order(node: fx.Node) -> tuple[int, ...]:
    """Of a result's dimensions in memory. Attention kernels follow Q's, which spares the model a copy."""
    return value_of(node.args[0] if op_of(node) == ATTENTION and takes_any_layout(node) else node).dim_order()


def _may_support(kernel: BoundKernel, fakes: Tensors) -> bool:
    """A `supports` that needs real tensors is asked on each call alone."""
    supports, adapter = kernel.supports, kernel.binding.adapter
    if supports is None:
        return True
    try:
        answers = Adapter(adapter.calls).caller(supports)(None, fakes, {}) if adapter else supports(*fakes)
        return all(_listed(answers))
    except Exception:
        return True


def _trains(kernel: BoundKernel, fakes: Tensors) -> bool:
    """A trial of both passes, since an error in the backend would end the user's program."""
    try:
        result = kernel.run(None, fakes, {})
        if result is DECLINED:
            return False
        outputs = [output for output in _listed(result) if output.requires_grad]
        sources = [fake for fake in fakes if fake.requires_grad]
        torch.autograd.grad(outputs, sources, list(map(torch.empty_like, outputs)), allow_unused=True)
    except Exception as error:
        kernel.retire(f"it cannot be traced without Dynamo: {describe(error, 2000)}")
        return False
    return True


def _traced(kernel: BoundKernel, orders: Sequence[int]) -> Callable[..., list[torch.Tensor]]:
    def region_kernel(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with _as_judged(kernel):
            return _laid_out(kernel.run(None, tensors, {}), orders)

    return region_kernel


def _listed(result: Any) -> list[torch.Tensor]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _laid_out(result: Any, orders: Sequence[int]) -> list[torch.Tensor]:
    """Dense, with each tensor's dimensions in its order in memory: later ops may view them so."""
    remaining = iter(orders)
    return [in_order(output, tuple(next(remaining) for _ in output.shape)) for output in _listed(result)]


def _call_original(key: str, tensors: Tensors, orders: Sequence[int]) -> list[torch.Tensor]:
    kernel = _called[key]
    assert kernel.original is not None
    with _as_judged(kernel):
        return _laid_out(kernel.original(*tensors), orders)


def _call(key: str, tensors: Tensors, orders: Sequence[int]) -> list[torch.Tensor]:
    with _as_judged(_called[key]):
        result = _called[key].offer(None, tensors, {})
    if result is DECLINED:
        return _call_original(key, tensors, orders)
    outputs: list[torch.Tensor] = []
    for output in _laid_out(result, orders):
        outputs.append(_on_its_own(output, tensors, outputs))
    return outputs


def _on_its_own(output: torch.Tensor, inputs: Tensors, earlier: Tensors) -> torch.Tensor:
    """An operator's results must be aligned, and share no storage. Blocks of one buffer need no copy."""
    storage, start = output.untyped_storage(), output.data_ptr()
    overlaps = any(x.data_ptr() < start + output.nbytes and start < x.data_ptr() + x.nbytes for x in earlier)
    if start % 16 or overlaps or any(x.untyped_storage() is storage for x in inputs):
        return output.clone()
    if not any(x.untyped_storage() is storage for x in earlier):
        return output
    offset = start - storage.data_ptr()
    return output.new_empty(0).set_(
        storage[offset : offset + output.nbytes], 0, output.shape, output.stride()
    )


_operators = torch.library.Library("autokernel_ci", "FRAGMENT")
_operators.define(
    "region(str key, Tensor[] tensors, int[] orders) -> Tensor[]", tags=[torch.Tag.needs_exact_strides]
)
implement(_operators, "region", _call, _call_original)
