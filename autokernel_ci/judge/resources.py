"""What the compiler says of a candidate's kernels."""

from types import ModuleType

import torch


def compiled_resources(source: ModuleType, device: torch.device) -> list[str]:
    return []
