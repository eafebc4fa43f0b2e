"""A small encoder whose parts a test can swap, and a count of the rows that its products get."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS = 16, 2


def key_mask(mask):
    return mask.bool()[:, None, None]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return F.layer_norm(x + self.out(mixed.transpose(1, 2).flatten(2)), (WIDTH,))


class Encoder(nn.Module):
    """`between` runs after the first layer, and `head` after the second."""

    def __init__(self, between=lambda x, mask: x, head=lambda x, mask: x, attention_mask=key_mask):
        super().__init__()
        self.first, self.second = Layer(), Layer()
        self.between, self.head, self.attention_mask = between, head, attention_mask

    def forward(self, x, mask):
        shown = self.attention_mask(mask)
        return self.head(self.second(self.between(self.first(x, shown), mask), shown), mask)


def masks(rows, length, device="cpu"):
    """By name."""
    draw = torch.Generator().manual_seed(0)
    right = torch.arange(length) < torch.randint(1, length, (rows, 1), generator=draw)
    found = {
        "right": right,
        "left": right.flip(1),
        "holes": (torch.rand(rows, length, generator=draw) < 0.5).index_fill(1, torch.tensor(0), True),
        "an empty row": right.index_fill(0, torch.tensor(0), False),
        "one token": (torch.arange(rows * length) == 0).view(rows, length),
        "all padding": torch.zeros_like(right),
        "no padding": torch.ones_like(right),
    }
    return {name: mask.long().to(device) for name, mask in found.items()}
