"""What a generated launcher asks of its tensors."""

import torch

MAX_ELEMENTS = 2**31  # generated addresses are 32-bit


def is_served(*tensors: torch.Tensor) -> bool:
    return all(
        x.device == tensors[0].device
        and 0 < x.numel() < MAX_ELEMENTS
        and x.untyped_storage().nbytes() < MAX_ELEMENTS * x.element_size()
        for x in tensors
    )


def repeats(x: torch.Tensor, dim: int) -> bool:
    return x.stride(dim) == 0 or x.shape[dim] == 1


def multiply_as_given(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right
