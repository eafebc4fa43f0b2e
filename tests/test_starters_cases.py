"""Calls and fp64 formulas shared by the starter tests, and the contract that every starter file keeps."""

import ast
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from autokernel_ci.runtime.kernel_file import constants

ROOT = Path(__file__).parent.parent
INF, NAN = math.inf, math.nan
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}


def mlp(x, w_gate, w_up, w_down, activation="silu", b_gate=None, b_up=None, b_down=None):
    hidden = ACTIVATIONS[activation](F.linear(x, w_gate, b_gate))
    hidden = hidden if w_up is None else hidden * F.linear(x, w_up, b_up)
    return hidden if w_down is None else F.linear(hidden, w_down, b_down)


def rotary(x, cos, sin, interleaved=True, full_tables=False):
    if not full_tables:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-part.chunk(2, -1)[1], part.chunk(2, -1)[0]], -1)
    return torch.cat([part * cos + turned * sin, rest], -1)


FORMULAS = {
    "rmsnorm": lambda x, w, eps=1e-6, offset=0: x * (x.square().mean(-1, True) + eps).rsqrt() * (offset + w),
    "layernorm": lambda x, w, b, eps=1e-5: F.layer_norm(x, w.shape, w, b, eps),
    "softmax": lambda x: x.softmax(-1),
    "reduce": lambda x, dim=-1: x.sum(dim),
    "matmul": lambda a, b, bias=None: F.linear(a, b.T, bias),
    "cross_entropy": lambda logits, targets, upcast=False: F.cross_entropy(logits, targets),
    "flash_attention": lambda q, k, v, causal=True, sm_scale=None: F.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=sm_scale, enable_gqa=True
    ),
    "fused_mlp": mlp,
    "rotary_embedding": rotary,
}


def calls(family, dtype, device):
    """Positional arguments that the family's starters accept. The first call is an ordinary one."""
    generator = torch.Generator().manual_seed(0)

    def r(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    def poisoned(x):
        x[0, 1], x[1, -1], x[2, 0], x[3], x[4, :-1] = NAN, INF, -INF, -INF, -INF
        return x

    def labels(*values):
        return torch.tensor(values, dtype=torch.int64, device=device)

    rows = [r(2, 9, 768) + 3, r(5, 17), r(3, 1), r(40, 6).T, r(7, 80)[:, 1:65], r(257)[1:], r(3, 0, 24)]
    rows += [r(2, 33000) + 1, r(4, 64, scale=1e-3), poisoned(r(6, 48))]
    match family:
        case "rmsnorm":
            extra = [(r(4, 64), r(128).float()[::2], 1e-2, 1.0), (r(4, 64), r(64).half(), 0, 1)]
            return [(x, r(x.shape[-1])) for x in rows] + extra
        case "layernorm":
            return [(x, r(x.shape[-1]), r(x.shape[-1])) for x in rows] + [(r(4, 64), r(64), None, 1e-2)]
        case "softmax":
            return [(x,) for x in [*rows, r(3, 50, scale=1e3), poisoned(r(5, 33000))]]
        case "reduce":
            return [(x,) for x in rows] + [(r(3, 70, 5), 1), (r(9, 130), 0), (r(3, 0, 2), -2)]
        case "matmul":
            return [
                (r(130, 80), r(144, 80).T, r(144)),
                (r(33, 5).T, r(33, 18)[:, 1:]),
                (r(3, 0), r(0, 4), r(4)),
            ]
        case "cross_entropy":
            odd, bad = labels(0, 20010, -100, 7, 20003, 9, 1, 2, 3), poisoned(r(6, 48))
            return [
                (r(9, 20011, scale=4), odd),
                (r(9, 20015)[:, 3:-1], odd, True),
                (r(3, 4).T, labels(0, 1, 2, 1)),
                (r(3, 3, scale=1e3), labels(2, 0, 1)),
                (r(2, 1), labels(0, 0)),
                (r(2, 16), labels(-100, -100)),
                (r(0, 16), labels()),
                (bad, labels(-100, -100, 1, -100, 47, 0)),
                *[(bad[i : i + 1], labels(0)) for i in range(4)],
            ]
        case "flash_attention":
            return [
                (r(2, 150, 4, 64).transpose(1, 2), r(2, 2, 150, 64), r(2, 2, 150, 64)),
                (r(1, 1, 2, 24), r(1, 1, 5, 24), r(1, 1, 5, 24)),
                (r(1, 1, 70, 24), r(1, 1, 5, 24), r(1, 1, 5, 24)),
                (r(1, 1, 3, 256), r(1, 1, 70, 256), r(1, 1, 70, 256), False, 0.1),
                (r(1, 1, 0, 16), r(1, 1, 5, 16), r(1, 1, 5, 16)),
            ]
        case "fused_mlp":
            x, down, both = r(2, 140, 72), r(24, 264, scale=0.1), r(528, 72, scale=0.2)
            gate, up, conv = *both.chunk(2), r(72, 264, scale=0.2).T
            return [
                (x, gate, up, down),
                (x, up, gate, None, "relu2", r(264), r(528)[::2]),
                (x, conv, None, down, "gelu_tanh", r(264), None, r(24)),
                (x, conv, r(72, 264).T, None, "relu"),
                (x, gate, None, None, "gelu", r(264)),
                (x, gate, conv, None),
                (r(280, 80)[:, 1:73], gate, up, down),
                (r(17), r(5, 17), None, r(3, 5), "gelu"),
                (r(3, 0, 72), gate, up, down),
                (poisoned(r(280, 72)), gate, None, None, "relu"),
            ]
        case "rotary_embedding":
            return [
                (r(2, 37, 6, 64).transpose(1, 2), r(1, 1, 37, 64), r(1, 1, 37, 64), False, True),
                (r(2, 3, 37, 64), r(37, 32), r(37, 32)),
                (r(2, 9, 3, 128), r(2, 9, 1, 16).float(), r(2, 9, 1, 16).float(), False),
                (r(2, 3, 5, 23), r(2, 3, 5, 12), r(2, 3, 12, 5).mT, True, True),
                (r(3, 20, 6).mT[..., 1:], r(7), r(7)),
                (poisoned(r(6, 48)), r(6, 24), r(6, 24), False),
                (r(2, 0, 8), r(0, 4), r(0, 4)),
            ]


def declined(family, device):
    """Calls that PyTorch would reject, or that the starters do not cover."""
    x, v, q = (torch.ones(shape, device=device) for shape in [(4, 8), (8,), (1, 3, 4, 16)])
    targets = torch.zeros(4, dtype=torch.int64, device=device)
    return {
        "rmsnorm": [(x, v[:7]), (x.double(), v), (x, v.to("meta"))],
        "layernorm": [(x, v[:7], None), (x, v, v[:7]), (x, v.half(), None), (x, v, v.to("meta"))],
        "softmax": [(x.long(),), (x.double(),)],
        "reduce": [(x, 2), (x.int(),), (x, (0, 1))],
        "matmul": [(x, x), (x, x.T.half()), (x, x.T, v)],
        "cross_entropy": [(x, targets[:3]), (x, targets.int()), (x, x), (x, targets.to("meta"))],
        "flash_attention": [(q, q[:, :2], q[:, :2]), (q, q.half(), q), (q, q, q[:, :, :3])],
        "fused_mlp": [(x, x.T, None, None), (x, x, x[:3], None), (x, x, x, x), (x, x, x, None, "tanh")],
        "rotary_embedding": [(x, x, x), (x, x[:3, :4], x[:3, :4]), (x, v[:3], v[:3], True, True)],
    }[family]


def assert_right(family, out, args):
    """Within a few roundings of the fp64 formula, with NaN and infinity in the same places."""
    wide = [a.double() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]
    expected = FORMULAS[family](*wide)
    dtype = torch.float32 if family == "cross_entropy" and args[2:] else args[0].dtype
    assert out.dtype == dtype
    finite = expected[expected.isfinite()].abs()
    rounding = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 2)
    atol = rounding * max(finite.max().item() if finite.numel() else 0, torch.finfo(dtype).tiny)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=atol, equal_nan=True)


def check_starter(kernel, family, dtype, device):
    for index, args in enumerate(calls(family, dtype, device)):
        tensors = [a for a in args if isinstance(a, torch.Tensor)]
        before = [t.clone() for t in tensors]
        try:
            assert kernel.supports(*args)
            assert_right(family, kernel.kernel_fn(*args), args)
            torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
        except Exception as error:
            error.add_note(f"{family}, {dtype}, call {index}")
            raise
    assert not any(kernel.supports(*args) for args in declined(family, device))


def check_activation(kernel, name, device):
    """In fp32, each activation is within a few ulps of its input's size, out to the infinities."""
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.logspace(-30, 18, 99), -torch.logspace(-30, 38, 99)])
    x = torch.cat([x, torch.tensor([INF, -INF, NAN])]).to(device)[:, None]
    out = kernel.kernel_fn(x, torch.ones(1, 1, device=device), None, None, name).double()
    expected = ACTIVATIONS[name](x.double())
    size = torch.maximum(x.abs(), expected.abs()).nan_to_num(1, 1).clamp(min=1e-20)
    torch.testing.assert_close(out / size, expected / size, rtol=0, atol=3 * 2.0**-23, equal_nan=True)


@pytest.mark.parametrize(
    "path",
    [f"{folder}/{p.name}" for folder in ("kernels", "cpu", "cuda") for p in (ROOT / folder).glob("*.py")],
)
def test_tunables_are_literals_that_include_the_defaults(path):
    found = constants(ast.parse((ROOT / path).read_text(encoding="utf-8")))
    tunables = ast.literal_eval(found["TUNABLES"].value)
    for name, choices in tunables.items():
        assert choices == sorted(choices)
        assert ast.literal_eval(found[name].value) in choices
    if "VARIANTS" in found:
        variants = ast.literal_eval(found["VARIANTS"].value)
        assert ast.literal_eval(found["VARIANT"].value) in variants
        assert all(name in tunables for names in variants.values() for name in names)
