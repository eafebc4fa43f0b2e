"""Makes a case's tensors from a seed. Two processes on one device get the same values."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from autokernel_ci.profiling.cases import Case, TensorSpec
from autokernel_ci.profiling.snapshots import Snapshot
from autokernel_ci.runtime.cache_calls import on_stand_ins
from autokernel_ci.runtime.layout import writable
from autokernel_ci.runtime.tensors import map_leaves

Fill = Literal["real", "normal", "large", "tiny", "shifted", "negative", "outliers", "zeros", "nan", "masked"]
Allocate = Callable[[int, torch.dtype], torch.Tensor]


def random_values(spec: TensorSpec, count: int, generator: torch.Generator) -> torch.Tensor:
    """Integers and booleans are drawn from the real ones, so that indices stay in range."""
    device = generator.device
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        dtype = torch.complex64 if spec.dtype.is_complex else torch.float32
        return torch.randn(count, generator=generator, device=device, dtype=dtype).mul_(spec.scale)
    if spec.sample is None or not spec.sample.numel():
        return torch.zeros(count, dtype=spec.dtype, device=device)
    if spec.dtype == torch.bool and len(spec.shape) > 1 and spec.sample.all():  # a mask may yet hide keys
        return torch.rand(count, generator=generator, device=device) < 0.9
    picks = torch.randint(spec.sample.numel(), (count,), generator=generator, device=device)
    return spec.sample.to(device)[picks]


def _distort(values: torch.Tensor, fill: Fill, first: bool, generator: torch.Generator) -> torch.Tensor:
    """Extreme values go into the first tensor alone; the others would only multiply them."""
    if not first or not values.numel():
        return values
    if fill in ("outliers", "nan"):
        count = 1 if fill == "nan" else 1 + values.numel() // 500
        places = torch.randint(values.numel(), (count,), generator=generator, device=values.device)
        values[places] = math.nan if fill == "nan" else values[places] * 40
    scale, shift = {
        "large": (60, 0),  # past where exp overflows in fp32, and a sum of squares in fp16
        "tiny": (1e-3, 0),  # where eps matters
        "shifted": (1, 100),
        "negative": (1, -200),  # where exp underflows, and a maximum that starts at 0 is wrong
        "zeros": (0, 0),
    }.get(fill, (1, 0))
    return values * scale + shift if (scale, shift) != (1, 0) else values


def fill_tensors(case: Case, tensors: list[torch.Tensor], fill: Fill, seed: int) -> None:
    generator = torch.Generator(tensors[0].device).manual_seed(seed)
    for index, (spec, tensor) in enumerate(zip(case.tensors, tensors, strict=True)):
        target = writable(tensor)
        count = target.numel()
        if fill == "real" and spec.sample is not None and spec.sample.numel():
            values = spec.sample.to(tensor.device).repeat(math.ceil(count / spec.sample.numel()))[:count]
        else:
            values = random_values(spec, count, generator)
            if spec.dtype.is_floating_point:
                values = _distort(values, fill, index == 0, generator)
        target.copy_(values.view(target.shape))
        if spec.dtype == torch.bool and target.dim() > 1 and count and fill != "real":
            # PyTorch's kernels disagree on a row that is all false, so only one fill has such a row.
            is_column = target.shape[-1] == 1 < target.shape[-2]
            target[..., seed % target.shape[-1]] |= not is_column
            target[..., :1, :] &= fill != "masked"


def empty_tensors(case: Case, device: torch.device, allocate: Allocate | None = None) -> list[torch.Tensor]:
    tensors = []
    for spec in case.tensors:
        count = spec.offset + spec.span
        flat = (
            allocate(count, spec.dtype) if allocate else torch.zeros(count, dtype=spec.dtype, device=device)
        )
        tensors.append(flat.as_strided(spec.shape, spec.stride, spec.offset).detach())
        tensors[-1].requires_grad_(spec.requires_grad)
    return tensors


def make_tensors(case: Case, device: torch.device, fill: Fill, seed: int) -> list[torch.Tensor]:
    tensors = empty_tensors(case, device)
    fill_tensors(case, tensors, fill, seed)
    return tensors


def call(function: Callable[..., Any], case: Case, tensors: list[torch.Tensor], packed: bool = False) -> Any:
    """Unless it takes them `packed`, the function gets new stand-ins for caches, as in `on_stand_ins`."""
    filled = case.with_tensors(tensors)
    args, kwargs = map_leaves(Snapshot, Snapshot.restored, (filled.args, filled.kwargs))
    autocast = (
        torch.autocast(tensors[0].device.type, case.autocast) if case.autocast else contextlib.nullcontext()
    )
    with autocast:
        return function(*args, **kwargs) if packed else on_stand_ins(function, args, kwargs)


@torch.no_grad()
def randomise_weights(module: nn.Module, seed: int) -> None:
    """No weight stays at one or zero, where a kernel that ignores it would pass.

    Version counters stay as they are, as after `weight.data.add_` or a fused optimiser's step.
    """
    generator = None
    for weight in module.parameters():
        if weight.is_floating_point():
            generator = generator or torch.Generator(weight.device).manual_seed(seed)
            values = torch.randn(weight.shape, generator=generator, device=weight.device)
            weight.data.copy_(values.mul_(max(weight.numel(), 1) ** -0.25 if weight.dim() > 1 else 1.0))
    # Statistics and scales, with their signs kept. Tables and masks are structure, and stay.
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    for buffer in module.buffers():
        if buffer.is_floating_point() and buffer.squeeze().dim() <= 1 and id(buffer) in saved:
            generator = generator or torch.Generator(buffer.device).manual_seed(seed)
            noise = torch.randn(buffer.shape, generator=generator, device=buffer.device)
            buffer.data.copy_(buffer * noise.mul(0.5).exp() if buffer.any() else noise)
