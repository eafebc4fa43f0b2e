"""The calls that the kernel table times, in bf16."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Row:
    family: str
    sizes: tuple[int, ...]
    backward: bool = False

    def __str__(self) -> str:
        return "×".join(map(str, self.sizes))

    def arguments(self, device: str = "cuda") -> list[Any]:
        def r(*shape: int, scale: float = 1.0, constant: bool = False) -> torch.Tensor:
            values = torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(scale)
            return values.requires_grad_(self.backward and not constant)

        match self.family, self.sizes:
            case "matmul", (m, n, k):
                return [r(m, k), r(n, k, scale=k**-0.5).T]
            case "rmsnorm", (rows, width):
                return [r(rows, width), r(width), 1e-6]
            case "layernorm", (rows, width):
                return [r(rows, width), r(width), r(width), 1e-5]
            case "flash_attention", sizes:
                return [r(*sizes), r(*sizes), r(*sizes), True]
            case "fused_mlp", (rows, width, hidden):
                gate, up = (r(hidden, width, scale=width**-0.5) for _ in range(2))
                return [r(rows, width), gate, up, r(width, hidden, scale=hidden**-0.5), "silu"]
            case "cross_entropy", (rows, classes):
                return [r(rows, classes), torch.randint(classes, (rows,), device=device)]
            case "rotary_embedding", (*_, length, dim):
                return [r(*self.sizes), *(r(length, dim // 2, scale=0.7, constant=True) for _ in range(2))]
        return [r(*self.sizes)]


def _rows(table: dict[str, list[tuple[int, ...]]], backward: bool = False) -> list[Row]:
    return [Row(family, sizes, backward) for family, shapes in table.items() for sizes in shapes]


# matmul is M×N×K, attention and rotary batch×heads×length×dim, and the MLP rows×width×hidden.
_MAIN: dict[str, list[tuple[int, ...]]] = {
    "matmul": [(4096, 4096, 4096), (8192, 3072, 2048), (16, 8192, 2048)],
    "softmax": [(16384, 4096), (4096, 50257)],
    "layernorm": [(16384, 4096), (32768, 768)],
    "rmsnorm": [(16384, 4096), (32768, 768)],
    "flash_attention": [(4, 32, 2048, 64), (2, 32, 4096, 128)],
    "fused_mlp": [(8192, 2048, 8192), (1, 2048, 8192)],
    "cross_entropy": [(4096, 50257), (4096, 128256)],
    "rotary_embedding": [(4, 32, 4096, 128)],
    "reduce": [(16384, 8192)],
}
# A neighbour of each main row. No default was chosen by timing these.
_UNTUNED: dict[str, list[tuple[int, ...]]] = {
    "matmul": [(6000, 5120, 3584), (12288, 2304, 1536), (5, 9216, 2560)],
    "softmax": [(20000, 3200), (3000, 65025)],
    "layernorm": [(12000, 6144), (40000, 1152)],
    "rmsnorm": [(14000, 3584), (45000, 896)],
    "flash_attention": [(6, 20, 2560, 64), (3, 28, 3000, 128)],
    "fused_mlp": [(6000, 2560, 6912), (2, 2304, 9216)],
    "cross_entropy": [(5000, 49153), (2500, 151936)],
    "rotary_embedding": [(6, 28, 3000, 96)],
    "reduce": [(10000, 11008)],
}
_TRAINED = ("rmsnorm", "layernorm", "softmax", "rotary_embedding", "cross_entropy", "fused_mlp")

TABLES = {
    "forward": _rows(_MAIN),
    "untuned": _rows(_UNTUNED),
    "backward": [
        row for row in _rows({name: _MAIN[name] for name in _TRAINED}, backward=True) if row.sizes[0] > 1
    ],
}
