"""Finds a model's modules by class and path."""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from autokernel_ci.runtime import swap
from autokernel_ci.runtime.binding import path_parts


class ModuleIndex:
    """With it, a binding finds its own modules without a walk of the model."""

    def __init__(self, model: nn.Module) -> None:
        self._at: dict[tuple[str, ...], list[nn.Module]] = defaultdict(list)
        self._ending_with: dict[tuple[str, ...], list[nn.Module]] = defaultdict(list)
        for path, module in model.named_modules():
            name, parts = swap.original_class(module).__name__, path_parts(path)
            self._at[name, *parts].append(module)
            for start in range(len(parts) + 1):
                self._ending_with[name, *parts[start:]].append(module)

    def at(self, owner: str, paths: Sequence[str]) -> list[nn.Module]:
        """Those of this class whose path ends as one of these does, or is the end of one."""
        found = []
        for parts in map(path_parts, paths):
            found += self._ending_with.get((owner, *parts), [])
            for start in range(1, len(parts) + 1):
                found += self._at.get((owner, *parts[start:]), [])
        return list(dict.fromkeys(found))
