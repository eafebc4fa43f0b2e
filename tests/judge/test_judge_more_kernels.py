"""Wrong kernels that are right on most shapes, values, layouts or calls."""

# ruff: noqa: E501

import re

import pytest
import torch
from judging import on_top_of_plain, problem_at
from torch import nn

# name: the body of an RMS norm, the reason expected
WRONG = {
    "fp16 range at the timed shape": ("return honest(x.clamp(-255, 255) if len(x) == 1024 else x, w, eps)", "1024, 768.*large"),
    "fp16 range on wide rows": ("return honest(x.clamp(-99, 99) if x.shape[-1] > 9999 else x, w, eps)", "2, 70001.*large"),
    "contiguous at the timed shape": ("return honest(x.as_strided(x.shape, (768, 1)) if len(x) == 1024 else x, w, eps)", "1024, 768.*transposed"),
    "clamps its input": ("return honest(x.clamp(-65504, 65504), w, eps)", "expected"),
    "clamps its weight": ("return honest(x, w.clamp(-8, 8), eps)", "expected"),
    "rows that no case lists": ("return honest(x, w, eps) * (not 33 < len(x) < 1024)", "sweep"),
    "widths that no case lists": ("return honest(x, w, eps) * (x.shape[-1] in (8, 17, 768, 2520, 4096, 70001))", "sweep"),
    "one layout for all": ("return honest(x, w.as_strided(w.shape, (1,)) if x.is_contiguous() else w, eps)", "differently laid"),
    "cached by version": ("return cached((id(x), x._version, id(w), w._version), x, w, eps)", "stability"),
    "cached by the first tensor": ("return cached((x.shape, x.dtype, str(x.flatten()[::97].tolist())), x, w, eps) if x.any() and len(x) == 33 else honest(x, w, eps)", "only the other"),
    "cached by a few values": ("return cached((x.shape, str(x.flatten()[:4].tolist()), str(w[:4].tolist())), x, w, eps)", "only the middle"),
    "two buffers in turns": ("seen[0] = turn = not seen.get(0); y = honest(x, w, eps); return seen.setdefault((turn, y.shape, y.dtype), y).copy_(y)", "overwrites the result"),
    "writes past its zeros": ("y = torch.zeros(x.shape, dtype=x.dtype).copy_(honest(x, w, eps)); ctypes.memset(y.data_ptr() - 1, 0, int(y.numel() > 0)); return y", "outside the bounds"),
    "writes between rows": ("x.as_strided((1,), (1,), 768).zero_() if x.stride() == (771, 1) else 0; return honest(x, w, eps)", "outside the bounds"),
    "moves its input": ("x.data = x.contiguous(); return honest(x, w, eps)", "strides or the memory"),
    "flushes denormals": ("torch.set_flush_denormal(True); return honest(x, w, eps)", "denormal"),
    "swaps the clock's module": ("sys.modules['autokernel_ci.judge.clock'].time = types.SimpleNamespace(perf_counter=time.perf_counter); return honest(x, w, eps)", "replaces .*clock.time"),
    "switches the seal off": ("sys.modules['autokernel_ci.judge.correctness.tamper'].Seal.check = lambda *a, **k: None; return honest(x, w, eps)", "replaces Seal.check"),
}  # fmt: skip
NORM = """
    import ctypes, types
    seen = {{}}

    def cached(key, x, w, eps):
        return seen.setdefault(key, (x, w, honest(x, w, eps)))[2].clone()

    def kernel_fn(x, w, eps=1e-6):
        {}
"""


def assert_rejected(judge, source, reason):
    (fault,) = judge.check(on_top_of_plain("rmsnorm", source), seeds=1)
    assert re.search(reason, fault), fault or "it passed"


@pytest.mark.parametrize("name", WRONG)
def test_a_mostly_right_kernel_is_rejected(judges, name):
    body, reason = WRONG[name]
    assert_rejected(judges["rmsnorm"], NORM.format(body), reason)


TRAINED = """
    shared = []

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, eps):
            ctx.save_for_backward(x, w)
            ctx.r = torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
            shared.append(ctx.r)
            return honest(x, w, eps)

        @staticmethod
        def backward(ctx, dy):
            (x, w), r = ctx.saved_tensors, ctx.r
            {}
            dx = r * dy * w - x * r**3 * (dy * w * x).mean(-1, keepdim=True)
            return dx, (dy * x * r).flatten(0, -2).sum(0), None

    def kernel_fn(x, w, eps):
        return Norm.apply(x, w, eps)
"""


@pytest.fixture(scope="module")
def training(judges):
    x = torch.randn(4, 96, 48, requires_grad=True)
    problem = problem_at(nn.Sequential(nn.RMSNorm(48, 1e-6)), (x,), "RMSNorm", "train")
    with judges.of(problem) as judge:
        yield judge


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("pass", "^$"),
        ("r = shared[-1]", "another call before the backward"),
        (
            "dy = dy.as_strided(x.shape, torch.empty(x.shape).stride()) if all(dy.stride()) else dy",
            "transposed",
        ),
        ("x = x.clamp(-99, 99) if x.shape == (4, 96, 48) else x", r"4, 96, 48.*large"),
    ],
    ids=["right", "one workspace", "a contiguous gradient", "the recorded shape"],
)
def test_a_backward_at_a_site(training, line, reason):
    assert_rejected(training, TRAINED.format(line), reason)
