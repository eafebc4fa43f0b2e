"""Seeded calls of sizes that only a GPU runs quickly: many tiles, ragged edges, few rows and wide ones."""

import math
import os
import random

import torch

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
SHAPES = 8  # for each dtype. SEED=n gives others.


def random_calls(family, dtype):
    rng = random.Random(f"{family} {dtype} {os.environ.get('SEED', 0)}")
    generator = torch.Generator("cuda").manual_seed(rng.getrandbits(32))

    def r(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator, device="cuda") * scale).to(dtype)

    def size(low, high, multiple=1):
        """Even on a log scale, and nearly always of that multiple."""
        n = round(math.exp(rng.uniform(math.log(low), math.log(high))))
        return n if rng.random() < 0.15 else -(-n // multiple) * multiple

    def maybe(value):
        return rng.choice([None, value])

    def weight(outputs, inputs):
        """As `nn.Linear` stores it, or as GPT-2 does."""
        scale = inputs**-0.5
        return r(outputs, inputs, scale=scale) if rng.random() < 0.7 else r(inputs, outputs, scale=scale).T

    for number in range(SHAPES):
        width = size(32 * 3**number, 96 * 3**number, rng.choice([1, 8, 8]))  # from 32 to 200,000
        rows = size(1, min(2**24 // width, 30000))
        few = size(1, 64) if number % 2 else size(65, 3000)
        match family:
            case "rmsnorm" | "layernorm":
                affine = [r(width), maybe(r(width))] if family == "layernorm" else [r(width)]
                residual = maybe(r(rows, width))
                yield r(rows, width) + 1, *affine, 1e-5, number % 2, residual, residual is not None
            case "softmax":
                yield (r(rows, width, scale=2),)
            case "cross_entropy":
                targets = torch.randint(width, (rows,), generator=generator, device="cuda")
                targets[1::3] = -100
                yield r(rows, width, scale=2), targets
            case "reduce":
                x = r(rows, width) / 16 + 0.1
                yield x, -1, rng.choice(["sum", "max"])
                yield x, 0, rng.choice(["sum", "max"])
            case "rotary_embedding":
                batch, heads, length = size(1, 4), size(1, 40), size(1, 700)
                dim, full = rng.choice([64, 80, 128, 256]), rng.random() < 0.5
                x = r(batch, length, heads, dim).transpose(1, 2)
                table = (rng.choice([1, batch]), 1, length, rng.choice([dim, dim, 32]) // (2 - full))
                yield x.contiguous() if number % 2 else x, r(*table), r(*table), rng.random() < 0.5, full
            case "matmul":
                n, k = size(64, 9000, rng.choice([1, 8, 8])), size(64, 9000, 8)
                yield r(few, k), weight(n, k).T, maybe(r(n)), maybe(rng.choice(ACTIVATIONS))
            case "fused_mlp":
                hidden, k = size(128, 6000, 8), size(64, 2100, 8)
                gate, down = weight(hidden, k), weight(k, hidden)
                up = torch.empty_like(gate).copy_(weight(hidden, k)) if number % 4 < 3 else None
                biases = [r(hidden), None if up is None else r(hidden), r(k)] if rng.random() < 0.3 else []
                yield r(few, k), gate, up, down, rng.choice(ACTIVATIONS[:3]), *biases
            case "flash_attention":
                batch, groups, sharing = size(1, 3), size(1, 4), rng.choice([1, 1, 4, 7])
                dim, decodes = (64, 128, 128, 64, 80, 256, 32, 96)[number], number % 3 == 2
                queries, keys = (size(1, 3), size(500, 20000)) if decodes else (size(100, 1300),) * 2
                q = r(batch, queries, groups * sharing, dim).transpose(1, 2)
                k, v = (r(batch, groups, keys, dim) for _ in range(2))
                yield q, k, v, not decodes and number != 3
                mask = r(batch, 1, rng.choice([1, queries]), keys)
                yield q, k, v, False, None, mask if number % 2 else mask > -0.5
