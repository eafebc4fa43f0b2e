"""Runs the original beside a kernel, on one call in the user's process.

The judge has held the kernel to a tighter rule, in higher precision. This one looks for a kernel that
computes something else here, and allows what a rounding of the inputs would do to the original.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from autokernel_ci.runtime.cache_calls import Updated
from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.invocation import Invocation, Tensors, allocate_like
from autokernel_ci.runtime.layout import Order, memory_order, writable
from autokernel_ci.runtime.swap import DECLINED
from autokernel_ci.runtime.tensors import named_tensors, sample

_MULTIPLE = 4  # of the change that rounding the inputs makes
_WORST_ELEMENT = 8  # times the least allowance by norm
_SUMS = 1e-5  # what another order of summing may change in fp32
_TF32_EPS = 2**-10
_SAMPLE_ELEMENTS = 1 << 23  # of a larger tensor, at least half as many are compared


class KernelRaised(Exception):
    """Its cause is what the kernel raised."""


@dataclass(frozen=True)
class Agreement:
    fault: str = ""
    orders: tuple[Order, ...] | None = None  # of the original's outputs, if the kernel's differ
    imitable: bool = True  # whether the kernel can be given the original's strides and second derivative


@dataclass(frozen=True)
class _Outcome:
    values: Tensors  # samples of the outputs, the gradients, and what a call may write to
    forms: dict[str, tuple[object, ...]]
    strides: list[tuple[int, ...]]
    is_dense: bool
    writes_arguments: bool
    cache: dict[str, object]  # what its caches then hold, other than tensors


def compare(call: Invocation, kernel: Callable[[Invocation], object]) -> Agreement | None:
    """None if the kernel declines the call. Raises KernelRaised, or what the original raises."""
    try:
        got = _outcome(call, kernel)  # first, so that no memory that it gets holds the original's result
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _outcome(call, Invocation.run)
        raise KernelRaised from error
    if got is None:
        return None
    expected = _outcome(call, Invocation.run)
    assert expected is not None
    ours, theirs = {**got.forms, **got.cache}, {**expected.forms, **expected.cache}
    for name in theirs | ours:
        if ours.get(name) != theirs.get(name):
            return Agreement(f"{name} is {ours.get(name)}, and the original's is {theirs.get(name)}")
    eps = _working_eps(call)
    if _fault(got.values, expected.values, expected.values, eps):
        nudged = _outcome(_nudged(call, eps), Invocation.run)
        assert nudged is not None
        if fault := _fault(got.values, expected.values, nudged.values, eps):
            return Agreement(fault)
    differs = got.strides != expected.strides
    orders = tuple(map(memory_order, expected.strides)) if differs else None
    can_be_laid_out = expected.is_dense and not expected.cache
    return Agreement("", orders, (can_be_laid_out or not differs) and not expected.writes_arguments)


def heeds(call: Invocation, run: Callable[[Invocation], object], path: str) -> bool:
    """Whether the outputs move when the module's buffer gets other values. The module is left alone."""
    state, call = call.state(), with_random_values(call)
    if (buffer := state[path]).is_floating_point():
        other = buffer * 1.5 + 0.25
    else:  # indices must stay in range
        other = ~buffer if buffer.dtype == torch.bool else buffer.flatten().roll(1).view_as(buffer)

    def outputs(values: torch.Tensor) -> list[torch.Tensor]:
        twin = copy.deepcopy(call.site, {id(x): x for x in state.values()} | {id(buffer): values})
        outcome = _outcome(replace(call, site=twin), run)
        return [outcome.values[name].nan_to_num() for name in outcome.forms] if outcome else []

    return not all(map(torch.equal, outputs(buffer), outputs(other)))


def with_random_values(call: Invocation) -> Invocation:
    """Only floating-point tensors get them."""
    generator = torch.Generator(call.device).manual_seed(0)

    def make(index: int, old: torch.Tensor) -> torch.Tensor:
        if not old.is_floating_point():
            return old
        writable(new := allocate_like(old, old.shape, old.stride())).normal_(generator=generator)
        return new

    return call.with_stand_ins(make)


def _outcome(call: Invocation, run: Callable[[Invocation], object]) -> _Outcome | None:
    with call.rehearsal() as rehearsal:
        arguments = {f"input {index}": tensor for index, tensor in enumerate(rehearsal.tensors)}
        sources = {name: x for name, x in arguments.items() if x.requires_grad and torch.is_grad_enabled()}
        edges = list(map(torch.autograd.graph.get_gradient_edge, sources.values()))
        if (result := run(rehearsal)) is DECLINED:
            return None
        outputs = named_tensors(result)
        buffers = {f"self.{path}": x for path, x in call.buffers().items()}
        values = {name: sample(x, _SAMPLE_ELEMENTS) for name, x in (outputs | arguments | buffers).items()}
        differentiable = [output for output in outputs.values() if output.requires_grad]
        if sources and differentiable:
            generator = torch.Generator(call.device).manual_seed(1)
            cotangents = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in differentiable]
            cotangents = [cotangent.normal_(generator=generator) for cotangent in cotangents]
            gradients = torch.autograd.grad(differentiable, edges, cotangents, allow_unused=True)
            for (name, source), gradient in zip(sources.items(), gradients, strict=True):
                values[f"the gradient of {name}"] = sample(
                    torch.zeros_like(source) if gradient is None else gradient, _SAMPLE_ELEMENTS
                )
    return _Outcome(
        values,
        {
            name: (x.dtype, tuple(x.shape), x.requires_grad and torch.is_grad_enabled())
            for name, x in outputs.items()
        },
        [
            tuple(step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True))
            for x in outputs.values()
        ],
        all(x.permute(memory_order(x.stride())).is_contiguous() for x in outputs.values()),
        call.needs_gradient and any(x._version for x in arguments.values()),
        dict(result.rest) if isinstance(result, Updated) else {},
    )


def _working_eps(call: Invocation) -> float:
    dtypes = [x.dtype for x in [*call.tensors, *call.state().values()] if x.is_floating_point()]
    dtypes += filter(None, [autocast_dtype(call.device.type)])
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    has_filters = any(weight.dim() > 2 for weight in call.state().values())
    tf32 = call.device.type == "cuda" and any(b.fp32_precision == "tf32" for b in backends[: 1 + has_filters])
    return max([_TF32_EPS * tf32, *(torch.finfo(dtype).eps for dtype in dtypes)])


def _nudged(call: Invocation, eps: float) -> Invocation:
    nudged = with_random_values(call)
    for old, new in {id(x): (x, y) for x, y in zip(call.tensors, nudged.tensors, strict=True)}.values():
        if old.is_floating_point():
            writable(new).sign_().mul_(eps).add_(1).mul_(writable(old))
    return nudged


def _fault(got: Tensors, expected: Tensors, nudged: Tensors, eps: float) -> str:
    for name, own in expected.items():
        if torch.equal(got[name], own):
            continue
        if not (own.is_floating_point() or own.is_complex()):
            if (wrong := int((got[name] != own).sum())) > _MULTIPLE * int((nudged[name] != own).sum()):
                return f"{wrong} elements of {name} differ"
            continue
        wide = torch.complex128 if own.is_complex() else torch.float64
        finite, floor = own.isfinite(), max(eps, torch.finfo(own.dtype).eps) + _SUMS
        size, error, own_error = (
            (x.to(wide) - y).abs().masked_fill_(~finite, 0)
            for x, y in ((own, 0), (got[name], own.to(wide)), (nudged[name], own.to(wide)))
        )
        underflow = torch.finfo(own.dtype).tiny * torch.finfo(own.dtype).eps
        error, own_error = (error - underflow).clamp_(min=0), own_error.nan_to_num_(0, 0)
        floor *= 1 + 2 / math.sqrt(own.numel())  # few elements give the original little chance to move
        by_norm = error.norm() <= floor * size.norm() + _MULTIPLE * own_error.norm()
        if not (by_norm and error.max() <= _WORST_ELEMENT * floor * size.max() + _MULTIPLE * own_error.max()):
            return f"{name} is off by {float(error.norm() / size.norm()):.2g} by norm"
    return ""
