"""Theoretical occupancy: how many of an SM's warp slots a kernel can fill, and what limits that."""

from dataclasses import dataclass
from typing import Any, Self

import torch

WARP = 32
_PARTITIONS, _PARTITION_REGISTERS = 4, 16384  # a warp's registers all lie in one partition of the SM
_MAX_BLOCKS = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24, (11, 0): 24, (12, 0): 24, (12, 1): 24}


@dataclass(frozen=True)
class Multiprocessor:
    capability: tuple[int, int]
    warps: int
    shared_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        card: Any = torch.cuda.get_device_properties(device)
        warps = card.max_threads_per_multi_processor // WARP
        return cls((card.major, card.minor), warps, card.shared_memory_per_multiprocessor)

    def warps_that_fit(self, registers: int) -> int:
        """A warp gets its registers in units of 256."""
        return _PARTITIONS * (_PARTITION_REGISTERS // _round_up(max(registers, 1) * WARP, 256))

    def occupancy(self, registers: int, shared_bytes: int, warps: int) -> tuple[float, str]:
        """The share of warp slots that blocks of `warps` warps fill, and the limit if it is not all."""
        reserved, unit = (1024, 128) if self.capability >= (8, 0) else (0, 256)
        blocks = {
            "registers": self.warps_that_fit(registers) // warps,
            "shared memory": self.shared_bytes // _round_up(max(shared_bytes + reserved, 1), unit),
            "the block size": min(self.warps // warps, _MAX_BLOCKS.get(self.capability, 32)),
        }
        least = min(blocks.values())
        share = least * warps / self.warps
        return share, " and ".join(name for name, count in blocks.items() if count == least and share < 1)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
