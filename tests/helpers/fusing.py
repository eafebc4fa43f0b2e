"""Functions to generate kernels from, written and random, and the check of a kernel against its function."""

import math
import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from autokernel_ci.fusion.generate import generalised, kernel_files
from autokernel_ci.fusion.lowering import lower
from autokernel_ci.fusion.passes import MAX_PASSES
from autokernel_ci.judge.candidate import write_folder
from autokernel_ci.runtime.kernel_file import load_kernel

CPU = torch.device("cpu")


def r(*shape):
    return torch.randn(shape)


def weight(rows, columns):
    return torch.randn(rows, columns) / math.sqrt(columns)


def heads(b, count, length, dim):
    """As a projection leaves them."""
    return r(b, length, count, dim).transpose(1, 2)


def image(b, channels, height, width):
    return r(b, channels, height, width).contiguous(memory_format=torch.channels_last)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotated_in_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


def geglu(x, w, bias):
    value, gate = F.linear(x, w, bias).chunk(2, -1)
    return value * F.gelu(gate)


def kept_for_later(x, w):
    before = F.linear(x, w)
    return before, F.relu(before).square()


def into_windows(x, w, skip):
    rows = F.linear(x, w).view(-1, 2, 3, 2, 2, 40).transpose(2, 3)
    return skip + rows.reshape(-1, 24, 40)


def residual_norm(x, skip, gain):
    total = x + skip
    wide = total.float()
    return total, gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def spelt_layer_norm(x, gain):
    centred = x - x.mean(1, keepdim=True)
    return gain[:, None, None] * centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)


def resnet_norm(x, bias, skip, gain, shift):
    total = (skip + (x + bias[:, None, None])) / 1.0
    return total, F.silu(F.group_norm(total, 4, gain, shift, 1e-6))


def response_norm(x, gain, shift):
    lengths = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return gain * (x * (lengths / (lengths.mean(-1, keepdim=True) + 1e-6))) + shift + x


def capped(q, k, v, mask):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = torch.tanh(q @ k.transpose(2, 3) * 0.25 / 5) * 5 + mask
    return (F.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).contiguous()


def shifted_windows(q, k, v, bias, mask):
    return F.scaled_dot_product_attention(q, k, v, bias + mask.reshape(-1, 1, 49, 49))


def alibi(q, k, v, slopes):
    return torch.bmm(torch.baddbmm(slopes, q, k.transpose(1, 2), alpha=0.2).softmax(-1), v)


def keys_that_count(b, t):
    return (torch.arange(t) < torch.randint(1, t + 1, (b, 1)))[:, None, None]


# Each has a function, and its inputs for a batch and a length.
PRODUCTS = {
    "bias and GELU": (
        lambda x, w, c: F.gelu(F.linear(x, w, c)),
        lambda b, t: [r(b, t, 72), weight(136, 72), r(136)],
    ),
    "gating": (
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        lambda b, t: [r(b, t, 64), weight(88, 64), weight(88, 64)],
    ),
    "gating in one weight": (geglu, lambda b, t: [r(b, t, 48), weight(160, 48), r(160)]),
    "a scale for each sample, and a residual": (
        lambda x, w, gate, skip: gate * F.linear(x, w) + skip,
        lambda b, t: [r(b, t, 40), weight(56, 40), r(b, 6, 56)[:, 2:3], r(b, t, 56)],
    ),
    "rotation": (
        lambda x, w, cos, sin: rotated(F.linear(x, w).unflatten(-1, (3, 32)).transpose(1, 2), cos, sin),
        lambda b, t: [r(b, t, 32), weight(96, 32), r(1, 1, t, 32), r(1, 1, t, 32)],
    ),
    "rotation in pairs": (
        lambda x, w, cos, sin: rotated_in_pairs(F.linear(x, w).unflatten(-1, (2, 24)), cos, sin),
        lambda b, t: [r(b, t, 32), weight(48, 32), r(t, 1, 12), r(t, 1, 12)],
    ),
    "two results": (kept_for_later, lambda b, t: [r(b * t, 33), weight(21, 33)]),
    "a weight by columns": (
        lambda x, w, c: torch.tanh(torch.addmm(c, x, w)),
        lambda b, t: [r(b * t, 24), weight(80, 24).T.contiguous(), r(80)],
    ),
    "another layout": (into_windows, lambda b, t: [r(b * t * 6, 4, 16), weight(40, 16), r(b * t, 24, 40)]),
}
ATTENTIONS = {
    "relative bias": (
        lambda q, k, v, bias, mask: F.scaled_dot_product_attention(
            q, k, v, torch.where(mask, bias, -6e4), scale=0.3
        ),
        lambda b, t: [
            *(heads(b, 2, t, 16) for _ in "qkv"),
            r(t, t, 2).permute(2, 0, 1)[None],
            keys_that_count(b, t).expand(b, 1, t, t),
        ],
    ),
    "capped, with shared heads": (
        capped,
        lambda b, t: [heads(b, 4, t, 32), heads(b, 2, t, 32), heads(b, 2, t, 32), r(b, 1, t, t)],
    ),
    "shifted windows": (
        shifted_windows,
        lambda b, t: [
            *(heads(2 * b, 2, 49, 32) for _ in "qkv"),
            r(1, 2, 49, 49),
            r(1, 2, 1, 49, 49).expand(b, -1, -1, -1, -1),
        ],
    ),
    "ALiBi": (alibi, lambda b, t: [r(b, t, 40), r(b, t, 40), r(b, t, 40), r(b, 1, t)]),
    "causal, with a gate": (
        lambda q, k, v, gate: (
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) * gate.sigmoid()
        ),
        lambda b, t: [heads(b, 2, t, 96), heads(b, 1, t, 96), heads(b, 1, t, 96), heads(b, 2, t, 96)],
    ),
    "across, with a key mask": (
        F.scaled_dot_product_attention,
        lambda b, t: [
            heads(b, 2, t, 72),
            *(heads(b, 2, 300 - t, 72) for _ in "kv"),
            keys_that_count(b, 300 - t),
        ],
    ),
}
REDUCTIONS = {
    "a residual with a norm": (residual_norm, lambda b, t: [r(b, t, 100), r(b, t, 100), r(100)]),
    "adaptive LayerNorm": (
        lambda x, scale, shift: F.layer_norm(x, (48,)) * (1 + scale) + shift,
        lambda b, t: [r(b, t, 48) + 5, *r(b, 2, 48).chunk(2, 1)],
    ),
    "GroupNorm, channels last": (
        resnet_norm,
        lambda b, t: [image(b, 20, t, b + 2) + 5, r(20), image(b, 20, t, b + 2), r(20), r(20)],
    ),
    "GroupNorm, channels first": (
        resnet_norm,
        lambda b, t: [r(b, 16, t, 70) + 5, r(16), r(b, 16, t, 70), r(16), r(16)],
    ),
    "across channels": (spelt_layer_norm, lambda b, t: [r(b, 12, t, 5), r(12)]),
    "pooling of rows": (lambda x: F.adaptive_avg_pool2d(F.hardswish(x), 1), lambda b, t: [r(b, 6, t, 9)]),
    "pooling of columns": (
        lambda x, mask: (x * mask[..., None]).amax(1),
        lambda b, t: [r(b, t, 24), r(b, t) > 0],
    ),
    "a long softmax": (lambda x: F.log_softmax(x / 0.7, -1), lambda b, t: [r(b, 300 * t)]),
    "a norm with a rotation": (
        lambda x, gain, cos, sin: rotated(F.rms_norm(x, (16,), gain, 1e-6), cos, sin),
        lambda b, t: [r(b, t, 3, 16), r(16), r(t, 1, 16), r(t, 1, 16)],
    ),
}
REDUCTIONS["pointwise work alone"] = (
    lambda x, gate: F.silu(x + 1, inplace=True) * gate,
    lambda b, t: [heads(b, 3, t, 20), r(b, 3, 1, 20)],
)
REDUCTIONS["a statistic of statistics"] = (
    response_norm,
    lambda b, t: [r(b, t, 6, 20), r(1, 1, 1, 20), r(1, 1, 1, 20)],
)
REDUCTIONS["two norms, and one over everything"] = (
    lambda x: F.layer_norm(x, (24,)).softmax(1) / x.abs().amax(),
    lambda b, t: [r(b, t + 1, 24)],
)
EXAMPLES = PRODUCTS | ATTENTIONS | REDUCTIONS

_UNARY = [
    *(
        F.silu,
        F.gelu,
        F.relu,
        F.mish,
        F.elu,
        F.softplus,
        F.hardswish,
        F.leaky_relu,
        torch.sigmoid,
        torch.tanh,
    ),
    *(torch.sin, torch.erf, torch.neg, lambda x: F.gelu(x, approximate="tanh"), lambda x: x.clamp(-1, 0.5)),
    *(
        lambda x: 2 - x / 3,
        lambda x: (x.abs() + 1).rsqrt(),
        lambda x: x.tanh() ** 3,
        lambda x: (1 + x * x).log(),
    ),
]
_BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: x / (1 + y.abs())]
_BINARY += [lambda x, y: torch.where(y > 0, x, 0.25), lambda x, y: x.masked_fill(y < -1, -2.0)]


def _random_chain(rng, shape_of):
    """Pointwise work on a tensor, with further inputs that are broadcast and laid out at random."""
    steps = [rng.choice(rng.choice([_UNARY, _BINARY])) for _ in range(rng.randint(1, 4))]
    rank = len(shape_of(2, 2))
    forms = [
        ([rng.random() < 0.6 for _ in range(rank)], rng.sample(range(rank), rank), rng.random() < 0.3)
        for step in steps
        if step in _BINARY
    ]

    def apply(x, others):
        for step in steps:
            x = step(x, others.pop(0)) if step in _BINARY else step(x)
        return x

    def inputs(b, t):
        for kept, order, has_gaps in forms:
            shape = [size if keep else 1 for size, keep in zip(shape_of(b, t), kept, strict=True)]
            tensor = torch.empty_permuted([size + has_gaps for size in shape], order).normal_()
            yield tensor[tuple(map(slice, shape))]

    return apply, inputs


def random_example(kind, seed):
    rng = random.Random(seed)
    width, depth = rng.choice([17, 32, 40, 72]), rng.choice([16, 24, 80])
    if kind == "product":
        chain, more = _random_chain(rng, lambda b, t: (b, t, width))
        is_gated = rng.random() < 0.5

        def product(x, w, up, *others):
            return chain(F.linear(x, w), list(others)) * (F.linear(x, up) if is_gated else 1)

        return product, lambda b, t: [r(b, t, depth), weight(width, depth), weight(width, depth), *more(b, t)]
    if kind == "attention":
        chain, more = _random_chain(rng, lambda b, t: (b, 2, t, t + 3))

        def attention(q, k, v, *others):
            return chain(q @ k.mT / math.sqrt(depth), list(others)).softmax(-1) @ v

        return attention, lambda b, t: [
            heads(b, 2, t, depth),
            *(r(b, 2, t + 3, depth) for _ in "kv"),
            *more(b, t),
        ]
    (before, early), (after, late) = (_random_chain(rng, lambda b, t: (b, t + 1, width)) for _ in range(2))
    dim, order = rng.choice([1, 2]), rng.sample(range(3), 3)
    reduce = rng.choice(
        [
            lambda x: x.softmax(dim),
            lambda x: x - x.amax(dim, keepdim=True),
            lambda x: x * x.sum(dim, keepdim=True).tanh(),
            lambda x: (x - x.mean(dim, keepdim=True)) * (x.var(dim, keepdim=True) + 0.1).rsqrt(),
        ]
    )

    then = rng.choice(
        [lambda x: x, lambda x: x.mean(0), lambda x: x / (1 + x.abs().sum(3 - dim, keepdim=True))]
    )

    def reduction(x, *others):
        others = list(others)
        return then(after(reduce(before(x, others)), others))

    return reduction, lambda b, t: [
        torch.empty_permuted((b, t + 1, width), order).normal_(),
        *early(b, t),
        *late(b, t),
    ]


def converted(tensors, dtype, device=CPU):
    """With the same strides."""
    copies = []
    for x in tensors:
        flat = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
        flat = flat.to(device, dtype if x.is_floating_point() else x.dtype)
        copies.append(flat.as_strided(x.shape, x.stride(), x.storage_offset()))
    return copies


def generated(example, backend, dtype=torch.float32, device=CPU):
    function, inputs = example
    calls = [converted(inputs(*sizes), dtype) for sizes in ((3, 5), (2, 7))]
    return kernel_files(
        generalised([lower(function, call, device) for call in calls], calls[0]), backend, MAX_PASSES
    )


def loaded(files, values=None):
    return load_kernel(write_folder(Path(tempfile.mkdtemp()), files) / "kernel.py", values)


def check(example, kernel, dtype, sizes, device=CPU):
    """It may be off by a little more than the function itself is, against fp64."""
    function, inputs = example
    for size in sizes:
        tensors = converted(inputs(*size), dtype, device)
        assert kernel.supports(*tensors), size
        results = [each(*tensors) for each in (kernel.kernel_fn, function)]
        results.append(function(*converted(tensors, torch.float64, device)))
        for got, own, exact in zip(*(x if type(x) is tuple else (x,) for x in results), strict=True):
            assert (got.shape, got.dtype) == (own.shape, own.dtype), size
            allowed = 2.5 * (own - exact).norm() + (torch.finfo(dtype).eps + 1e-6) * exact.norm()
            assert (got - exact).norm() <= allowed, (size, (got - exact).norm(), allowed)
