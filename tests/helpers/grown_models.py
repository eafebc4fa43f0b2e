"""Models with regions to grow, written and random, and a way to run them with their generated kernels."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from binding_helpers import profiled, unsettle
from torch import nn

import autokernel_ci
from autokernel_ci.judge.candidate import write_folder

WIDTH = 16


class Resnet(nn.Module):
    """A block of an image decoder."""

    def __init__(self, channels=WIDTH):
        super().__init__()
        self.first, self.second = (nn.Conv2d(size, channels, 3, padding=1) for size in (3, channels))
        self.norm, self.last = nn.GroupNorm(4, channels), nn.Conv2d(channels, 3, 1)
        self.again = nn.GroupNorm(4, channels)

    def forward(self, image):
        x = self.first(image)
        y = self.second(F.silu(self.norm(x), inplace=True))
        y += x
        return self.last(F.silu(self.again(y))), y.flatten(2).mean(-1)


class Conditioned(nn.Module):
    """A block of a diffusion transformer, with its attention spelt out."""

    def __init__(self):
        super().__init__()
        self.qkv, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down, self.dropout = nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, x, condition, bias):
        scale, shift, gate = condition.chunk(3, 1)
        normed = F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift
        q, k, v = self.qkv(normed).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        scores += bias
        x = x + (self.dropout(scores.softmax(-1)) @ v).transpose(1, 2).flatten(2)
        return x + gate * self.down(F.gelu(self.up(x)))


def images(batch, length):
    return (torch.randn(batch, 3, length, length + 2),)


def conditions(batch, length):
    return torch.randn(batch, length, WIDTH), torch.randn(batch, 3, WIDTH), torch.randn(1, 2, length, length)


def _heads(x):
    return x.reshape(*x.shape[:2], 2, -1).transpose(1, 2)


def _attend(x, y):
    scores = _heads(x) @ _heads(y).transpose(2, 3) * 0.2
    return (scores.tanh().softmax(-1) @ _heads(y)).transpose(1, 2).reshape(x.shape)


def _rotate(x, y):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1) * y


def _add_in_place(x, y):
    x += y.clone()
    return x


def _write_a_part(x, y):
    x[..., :4] = 0.5
    return y


_STEPS = [
    lambda x, y: F.silu(x), lambda x, y: F.gelu(x), lambda x, y: x.tanh() * 2, torch.add, torch.maximum,
    lambda x, y: x * y.sigmoid(), lambda x, y: x.masked_fill(y > 0.3, 0.0), lambda x, y: x - y[:, :1],
    lambda x, y: F.layer_norm(x, (WIDTH,)), lambda x, y: x.softmax(1), lambda x, y: y + x.mean(1, True),
    lambda x, y: x * (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(), lambda x, y: x / x.shape[1],
    lambda x, y: F.group_norm(x.transpose(1, 2), 2).transpose(1, 2), _attend, _rotate,
    # These return a view, or write to a tensor that may have one.
    lambda x, y: x.contiguous(), lambda x, y: x.float(), lambda x, y: x.reshape(-1, WIDTH).view(x.shape),
    lambda x, y: x.transpose(0, 1).contiguous().transpose(0, 1), lambda x, y: F.dropout(x, 0.5, False),
    lambda x, y: x.mul_(0.5), lambda x, y: F.relu(x, inplace=True), _add_in_place, _write_a_part,
]  # fmt: skip


class Random(nn.Module):
    """Each step reads the latest tensor, or an earlier one. It returns its input too, which it may write."""

    def __init__(self, seed):
        super().__init__()
        rng, count = random.Random(seed), 12
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))
        self.steps = [
            (
                rng.randrange(-5, len(_STEPS)),
                n if rng.random() < 0.75 else rng.randint(0, n),
                rng.randint(0, n),
            )
            for n in range(count)
        ]
        self.returned = [0, rng.randrange(count), count]

    def forward(self, x):
        values = [x]
        for layer, (step, first, second) in zip(self.layers, self.steps, strict=True):
            values.append(layer(values[first]) if step < 0 else _STEPS[step](values[first], values[second]))
        return [values[index] for index in self.returned]


def tokens(batch, length):
    return (torch.randn(batch, length, WIDTH),)


def with_generated_kernels(model, call, root):
    """A copy of the model that has each generated kernel, with no judge. Then the sites of those."""
    found = profiled(unsettle(model).eval(), copy.deepcopy(call), run="compile")
    sites = [site for site in found.profile.sites if site.generated]
    for site in sites:
        kernel = write_folder(root / "generated" / site.id, site.generated) / "kernel.py"
        found.bind(root, site.id.removeprefix("w."), starter=kernel)
    return (autokernel_ci.apply(copy.deepcopy(model), root=root) if sites else model), sites


@torch.no_grad()
def check_results(model, applied, calls, **options):
    torch._dynamo.reset()
    run = torch.compile(applied, **{"backend": "aot_eager", "fullgraph": True} | options)
    for call in calls:
        torch.testing.assert_close(run(*copy.deepcopy(call)), model(*call), atol=1e-4, rtol=1e-4)
