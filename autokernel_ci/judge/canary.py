"""Memory that gives a kernel away: poisoned before the call, with a margin on each side."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MARGIN = 1 << 12  # bytes; keeps the allocator's alignment
_POISON = 0xFF  # NaN in every float type
_EMPTY = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)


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
        if func not in _EMPTY or result.device != self._device or not result.numel() or result.requires_grad:
            return result
        flat = self.allocate(result.untyped_storage().nbytes() // result.element_size(), result.dtype)
        return result.set_(flat.untyped_storage(), 0, result.shape, result.stride())

    def intact(self) -> bool:
        margins = [part for buffer in self._buffers for part in (buffer[:_MARGIN], buffer[-_MARGIN:])]
        return not margins or bool((torch.cat(margins) == _POISON).all())
