"""Memory that gives a kernel away: poisoned before the call, with a margin on each side."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autokernel_ci.profiling.cases import TensorSpec
from autokernel_ci.runtime.guard import is_plain
from autokernel_ci.runtime.layout import writable

_MARGIN = 1 << 12  # bytes; keeps the allocator's alignment
_POISON = 0xFF  # NaN in every float type
_EMPTY = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)
_FILLED = (torch.zeros, torch.zeros_like, torch.Tensor.new_zeros, torch.full, torch.full_like)


class Canaries(TorchFunctionMode):
    """While active, stands in for `torch.empty` and its kin. What a kernel fails to write stays NaN."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._buffers: list[torch.Tensor] = []

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = count * dtype.itemsize
        buffer = torch.full((size + 2 * _MARGIN,), _POISON, dtype=torch.uint8, device=self._device)
        self._buffers.append(buffer)
        storage = buffer.untyped_storage()[_MARGIN : _MARGIN + size]
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, (count,), (1,))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        filled = func in _FILLED and (kwargs or {}).get("out") is None and _is_ordinary(result)
        if not (filled or func in _EMPTY):
            return result
        if result.device != self._device or not result.numel() or result.requires_grad:
            return result
        flat = self.allocate(result.untyped_storage().nbytes() // result.element_size(), result.dtype)
        if filled:
            flat.as_strided(result.shape, result.stride()).copy_(result)
        return result.set_(flat.untyped_storage(), 0, result.shape, result.stride())

    def intact(self) -> bool:
        margins = [part for buffer in self._buffers for part in (buffer[:_MARGIN], buffer[-_MARGIN:])]
        return not margins or bool((torch.cat(margins) == _POISON).all())


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not torch._C._are_functorch_transforms_active()


class Placement:
    """Where a call's inputs lie, and what is in the gaps of a sliced one, which belong to another tensor."""

    def __init__(self, specs: list[TensorSpec], tensors: list[torch.Tensor]) -> None:
        self._tensors, self._places = tensors, _places(tensors)
        spans = [
            (spec, tensor, tensor.detach().as_strided((spec.offset + spec.span,), (1,), 0))
            for spec, tensor in zip(specs, tensors, strict=True)
            if spec.offset + spec.span > spec.numel > 0
        ]
        # As bytes, since a copy of booleans would turn the poison into 1.
        self._spans = [
            (spec, tensor, span, span.view(torch.uint8).clone().view(span.dtype))
            for spec, tensor, span in spans
        ]

    def moved(self) -> bool:
        return _places(self._tensors) != self._places

    def gaps_intact(self) -> bool:
        for spec, tensor, span, before in self._spans:
            writable(before.as_strided(spec.shape, spec.stride, spec.offset)).copy_(writable(tensor))
            if not torch.equal(span.view(torch.uint8), before.view(torch.uint8)):
                return False
        return True


def _places(tensors: list[torch.Tensor]) -> list[Any]:
    return [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
