"""What a call did, in a form that can cross from a worker to the judge."""

from dataclasses import dataclass, field
from typing import Any

import torch

from autokernel_ci.runtime.device import dtype_name
from autokernel_ci.runtime.tensors import sample

MAX_ELEMENTS = 1 << 25  # compared for one call; more are sampled
TIMED_ELEMENTS = 1 << 16  # the same for a timed call, since any of them may be asked for
CHANGED = " (changed in place)"


@dataclass
class Outcome:
    values: dict[str, torch.Tensor] = field(default_factory=dict)  # flat, and sampled if large
    types: dict[str, str] = field(default_factory=dict)  # dtype and shape, and "" for the container
    shapes: dict[str, list[int]] = field(default_factory=dict)
    dense: list[str] = field(default_factory=list)  # the contiguous outputs
    aliases: list[str] = field(default_factory=list)  # outputs that share memory with an input
    error: str | None = None

    @classmethod
    def of(
        cls, tensors: dict[str, torch.Tensor], seed: int, container: str = "", elements: int = MAX_ELEMENTS
    ) -> "Outcome":
        limit = max(elements // max(len(tensors), 1), 1 << 14)
        outcome = cls(types={"": container})
        for name, tensor in tensors.items():
            outcome.values[name] = sample(tensor, limit, seed)
            outcome.types[name] = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
            outcome.shapes[name] = list(tensor.shape)
            outcome.dense += [name] * tensor.is_contiguous()
        return outcome


def is_discrete(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def container_of(result: Any) -> str:
    """Its nesting and its values other than tensors, such as "tuple(Tensor, None)"."""
    if isinstance(result, torch.Tensor):
        return "Tensor" if type(result) in (torch.Tensor, torch.nn.Parameter) else type(result).__name__
    if isinstance(result, (tuple, list, dict)):
        items = result.values() if isinstance(result, dict) else result
        return f"{type(result).__name__}({', '.join(map(container_of, items))})"
    return repr(result) if isinstance(result, (bool, int, str, type(None))) else type(result).__name__
