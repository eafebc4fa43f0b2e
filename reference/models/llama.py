"""Llama with random weights. Copy this file and name a factory, as in `llama.py:compact`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int  # fewer than `heads` gives grouped-query attention
    vocabulary: int = 32000
    rotary_base: float = 10000.0

    @property
    def head_width(self) -> int:
        return self.width // self.heads


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the interleaved pairs of x [batch, heads, length, dim]; cos and sin are [length, dim / 2]."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2)


class GatedMLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.grouped = config.kv_heads != config.heads
        self.q = nn.Linear(config.width, config.width, bias=False)
        self.k = nn.Linear(config.width, config.kv_heads * config.head_width, bias=False)
        self.v = nn.Linear(config.width, config.kv_heads * config.head_width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (
            projected.unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projected in (self.q(x), self.k(x), self.v(x))
        )
        q, k = rotary(q, cos, sin), rotary(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.width)
        self.attention = Attention(config)
        self.mlp_norm = RMSNorm(config.width)
        self.mlp = GatedMLP(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits or, given targets, the loss."""
        x = self.tokens(ids)
        exponents = torch.arange(0, self.config.head_width, 2, device=ids.device) / self.config.head_width
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] / self.config.rotary_base**exponents
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def build(config: Config, device: torch.device, batch: int, length: int) -> tuple[nn.Module, tuple[Tensor]]:
    # Laid out on the meta device first, so that a GPU never holds an fp32 copy of the weights.
    with torch.device("meta"):
        model = Llama(config).to(torch.float32 if device.type == "cpu" else torch.bfloat16)
    for parameter in model.to_empty(device=device).parameters():
        if parameter.dim() == 1:
            nn.init.ones_(parameter)
        else:
            nn.init.normal_(parameter, std=0.02)
    return model.eval(), (torch.randint(config.vocabulary, (batch, length), device=device),)


def compact(device: torch.device) -> tuple[nn.Module, tuple[Tensor]]:
    """99M parameters, with grouped-query attention."""
    config = Config(layers=8, width=768, mlp_width=2048, heads=12, kv_heads=4)
    batch, length = (1, 128) if device.type == "cpu" else (8, 2048)
    return build(config, device, batch, length)


def llama_7b(device: torch.device) -> tuple[nn.Module, tuple[Tensor]]:
    """Llama 7B: its weights take 13.5 GB on a GPU and 27 GB on a CPU."""
    config = Config(layers=32, width=4096, mlp_width=11008, heads=32, kv_heads=32)
    batch, length = (1, 32) if device.type == "cpu" else (1, 2048)
    return build(config, device, batch, length)
