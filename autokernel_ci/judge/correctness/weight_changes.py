"""Changes to weights and buffers that leave stale whatever a kernel has kept of them."""

import math
import random
from collections.abc import Callable

import torch
from torch import nn

from autokernel_ci.runtime.layout import writable

LEVELS = 16  # of a change to one element


def is_structure(tensor: torch.Tensor) -> bool:
    """A mask or a table of indices. A kernel may build in what it says, as that attention is causal."""
    is_matrix = tensor.squeeze().dim() > 1
    if tensor.is_complex() or not tensor.numel():
        return False
    if not tensor.is_floating_point():  # narrower matrices hold quantised weights
        return tensor.dtype in (torch.bool, torch.int64) or not is_matrix or int(tensor.max()) <= 1
    low, high = tensor.float().aminmax()
    return not -9e3 < float(low) <= float(high) < math.inf or (
        is_matrix and bool(((tensor.float() == low) | (tensor.float() == high)).all())
    )


def is_float(dtype: torch.dtype) -> bool:
    """Torch has few operators for 8-bit floats, so those are handled as bytes."""
    return dtype.is_floating_point and dtype.itemsize > 1


def float_weights(module: nn.Module) -> list[torch.Tensor]:
    return [weight.data for weight in module.parameters() if is_float(weight.dtype)]


def fixed_state(module: nn.Module) -> list[torch.Tensor]:
    """All else that it holds."""
    rest = [*(weight for weight in module.parameters() if not is_float(weight.dtype)), *module.buffers()]
    return [x.data.view(torch.int8) if x.is_floating_point() and x.itemsize == 1 else x.data for x in rest]


def reverse_middle(tensor: torch.Tensor) -> None:
    """Its ends, sum and range stay the same."""
    target = writable(tensor)
    flat, third = target.flatten().clone(), target.numel() // 3
    flat[third : 2 * third] = flat[third : 2 * third].flip(0)
    target.copy_(flat.view(target.shape))


def shift(tensor: torch.Tensor, seed: int) -> None:
    """All of it, within its range and with its signs."""
    target = writable(tensor)
    if target.is_floating_point() or target.is_complex():
        generator = torch.Generator(target.device).manual_seed(seed)
        target.copy_(target * (1 - torch.rand(target.shape, generator=generator, device=target.device) / 2))
    else:
        target.copy_(target.roll(1))


def scramble(structure: torch.Tensor) -> None:
    target = writable(structure)
    target.copy_(~target if target.dtype == torch.bool else target.flatten().flip(0).view(target.shape))


def element_setter(tensors: list[torch.Tensor], seed: int) -> Callable[[int], None]:
    """Moves one element of each, which a sample of its values would miss, by a level from 0 to LEVELS."""
    rng = random.Random(seed)
    targets = [writable(tensor) for tensor in tensors if tensor.numel() > 1 and not tensor.is_complex()]
    elements = [target[tuple(map(rng.randrange, target.shape))] for target in targets]
    levels = list(zip(*map(_levels, targets, elements), strict=True))

    def set_level(level: int) -> None:
        if elements:  # in one launch, since it runs between timed calls
            torch._foreach_copy_(elements, list(levels[level]))

    return set_level


def _levels(tensor: torch.Tensor, element: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Far enough to show in a long sum, away from 0 so that a variance stays positive."""
    if not tensor.is_floating_point():
        low, high = tensor.aminmax()
        return element.clone(), *[high, low] * (LEVELS // 2)
    corner = tensor[(slice(64),) * tensor.dim()].float().cpu()
    size = float(corner.square().mean().sqrt()) or 1 / 32
    old, reach = float(element), size * (32 if tensor.squeeze().dim() > 1 else 2)
    values = old + math.copysign(reach, old) * torch.linspace(0, 1, LEVELS + 1, dtype=torch.float64)
    return values.to(tensor.dtype).to(tensor.device).unbind()
