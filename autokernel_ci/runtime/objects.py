"""Arguments that are neither tensors nor plain values: a config, a function or a cache.

A guard knows only the kind of the first two. What the code does with one shows in its trace, as with a
module's attributes.
"""

from dataclasses import dataclass
from typing import Any

import torch

from autokernel_ci.runtime.unrolled import Unrolled

FUNCTION = "function"
_NO_OBJECTS = (torch.Tensor, torch.nn.Module, torch.SymInt, torch.SymFloat, torch.SymBool)
_DATA = (tuple, list, dict, int, float, str)


@dataclass(frozen=True)
class ObjectSlot:
    kind: str  # FUNCTION, or the name of a class

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    def condition(self, code: Unrolled, value: str) -> str:
        if self.kind == FUNCTION:
            return f"callable({value}) and not isinstance({value}, {code.value(torch.nn.Module)})"
        return f"type({value}).__name__ == {code.value(self.kind)}"


@dataclass(frozen=True)
class CacheSlot:
    """It stands first in a tuple, before the slots of a packed cache's tensors. See `cache_layout`."""

    structure: str
    selector: str | None
    written: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<{self.structure}>"

    def condition(self, code: Unrolled, value: str) -> str:
        return f"getattr({value}, 'structure', None) == {code.value(self.structure)}"


def slot_for(value: Any) -> ObjectSlot | None:
    """None for any other argument."""
    if isinstance(value, (*_NO_OBJECTS, *_DATA)):
        return None
    if callable(value):
        return ObjectSlot(FUNCTION)
    return ObjectSlot(type(value).__name__) if hasattr(value, "__dict__") else None
