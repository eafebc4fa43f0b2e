"""A model with the families and variants that stock `transformers` models have no site for."""

import torch
import torch.nn.functional as F
from torch import nn


class AddRMSNorm(nn.Module):
    """As inference servers write it: the sum goes on to the next layer."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width) / 4)

    def forward(self, x, residual):
        total = x + residual
        return F.rms_norm(total, total.shape[-1:], 1 + self.weight, 1e-5), total


class AddLayerNorm(nn.LayerNorm):
    def forward(self, x, residual):
        return super().forward(x + residual)


class SumPool(nn.Module):
    def forward(self, x):
        return x.sum(1)


class MaxPool(nn.Module):
    def forward(self, x):
        return x.max(1).values


class Pooling(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.before, self.after = AddRMSNorm(width), AddLayerNorm(width, bias=False)
        self.route, self.sum, self.max = nn.Softmax(-1), SumPool(), MaxPool()

    def forward(self, x):
        x = self.after(*self.before(x, x.roll(1, 1)))
        return self.sum(self.route(x) * x) + self.max(x)


def pooling(device):
    return Pooling().to(device).eval(), (torch.randn(3, 24, 64, device=device),)
