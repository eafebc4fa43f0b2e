"""A small model with a region of each kind, and twists that only look like one."""

import torch
import torch.nn.functional as F
from binding_helpers import MARK
from torch import nn
from torch.utils.checkpoint import checkpoint

import autokernel_ci
from autokernel_ci.search.extract import plain_kernel

ATTENTION, LOSS, QKV = "Block.attention_region", "Model.loss_region", "Block.projections_region"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 8), nn.Linear(16, 8)
        self.twist, self.scale = None, 0.4

    def forward(self, x, padding):
        batch, length, _ = x.shape
        q = self.q(x)
        if self.twist == "writes between":
            x.mul_(2)
        q, k, v = (t.view(batch, length, -1, 4).transpose(1, 2) for t in (q, self.k(x), self.v(x)))
        if self.twist == "writes afterwards":
            q *= 0.5
        k, v = (t[:, :, None].expand(batch, 2, 2, length, 4).reshape(batch, 4, length, 4) for t in (k, v))
        places = torch.arange(length)
        mask = (places[:, None] >= places) & (places * 0 == 0)
        if self.twist == "window":
            mask = mask & (places[:, None] < places + 3)
        if self.twist == "random mask":
            mask = mask | (torch.rand(length, length) < 1e-12)
        if self.twist == "mask written through a view":
            mask[1:][:, :1] = padding
        out = F.scaled_dot_product_attention(
            q, k, v, mask, scale=0.3 if self.twist == "other scale" else self.scale
        )
        return out.transpose(1, 2).view(batch, length, 16)  # a view needs the original's strides


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.checkpoints = False

    def forward(self, ids, padding):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, padding, use_reentrant=False) if self.checkpoints else block(x, padding)
        logits = self.head(x)
        return {"loss": F.cross_entropy(logits.view(-1, 50), ids.view(ids.numel())), "logits": logits}


def inputs(length=9, batch=3):
    return torch.randint(50, (batch, length)), torch.tensor(False)


def marked(family):
    """The family's reference. Its results are contiguous, which attention's are not."""
    source = plain_kernel(family).decode().replace("def kernel_fn(", "def compute(")
    return f"""{source}
def kernel_fn(*args, **kwargs):
    found = compute(*args, **kwargs)
    marked = lambda x: x.{MARK}().contiguous()
    return tuple(map(marked, found)) if isinstance(found, tuple) else marked(found)
"""


def counts(model):
    return [autokernel_ci.hits(model).get(f"w.{name}", 0) for name in (ATTENTION, LOSS, QKV)]
