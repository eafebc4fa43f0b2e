"""The workloads of gate_quality.py, with a dial for extra work in one site."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EXTRA = 0  # elements that each Norm works on to no purpose


class Norm(nn.Module):
    def __init__(self, width: int, spare: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.spare = spare  # held at any setting of the dial, so that peak memory gives nothing away
        self.most_rows = math.inf  # for which the dial counts

    def forward(self, x: Tensor) -> Tensor:
        if EXTRA and len(x) <= self.most_rows:
            self.spare[:EXTRA].cos_()
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * self.weight


class Feed(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.up(x)))


def light(device: torch.device) -> tuple[nn.Module, tuple[Tensor]]:
    on_gpu = device.type == "cuda"
    rows, width, dtype = (8192, 1024, torch.bfloat16) if on_gpu else (512, 128, torch.float32)
    with device:
        spare = torch.ones(1 << 27 if on_gpu else 1 << 22)
        model = nn.Sequential(*(part for _ in range(4) for part in (Norm(width, spare), Feed(width))))
        return model.to(dtype), (torch.randn(rows, width, dtype=dtype),)


def sized(device: torch.device) -> tuple[nn.Module, list[tuple[Tensor]]]:
    """The same model at six sizes. The dial slows only the smallest, which is a small part of the step."""
    model, (x,) = light(device)
    for module in model.modules():
        if isinstance(module, Norm):
            module.most_rows = 1
    return model, [(x[:rows],) for rows in (1, 4, 16, 64, len(x))] + [(x.repeat(4, 1),)]
