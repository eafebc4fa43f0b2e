"""Holds a starter to fp64 formulas."""

import inspect
from pathlib import Path

import torch
import torch.nn.functional as F
from starter_calls import INF, NAN, calls, declined
from starter_random_calls import random_calls

ROOT = Path(__file__).parents[2]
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


def rmsnorm(x, w, eps=1e-6, offset=0, residual=None, keep_sum=False):
    x = x if residual is None else x + residual
    y = x * (x.square().mean(-1, True) + eps).rsqrt() * (offset + w)
    return (y, x) if keep_sum else y


def layernorm(x, w, b, eps=1e-5, offset=0, residual=None, keep_sum=False):
    x = x if residual is None else x + residual
    y = F.layer_norm(x, w.shape, offset + w, b, eps)
    return (y, x) if keep_sum else y


def matmul(a, b, bias=None, activation=None):
    product = F.linear(a, b.T, bias)
    return ACTIVATIONS[activation](product) if activation else product


def attention(q, k, v, causal=True, sm_scale=None, mask=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -INF)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -INF)
    return scores.softmax(-1).masked_fill((scores == -INF).all(-1, True), 0) @ v


FORMULAS = {
    "rmsnorm": rmsnorm,
    "layernorm": layernorm,
    "softmax": lambda x: x.softmax(-1),
    "reduce": lambda x, dim=-1, op="sum": x.sum(dim) if op == "sum" else x.amax(dim),
    "matmul": matmul,
    "cross_entropy": lambda logits, targets, upcast=False: F.cross_entropy(logits, targets),
    "flash_attention": attention,
    "fused_mlp": mlp,
    "rotary_embedding": rotary,
}
TENSOR_CORE_FAMILIES = ("matmul", "fused_mlp", "flash_attention")


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def widened(args):
    return [a.detach().double().requires_grad_(a.requires_grad) if is_float(a) else a for a in args]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_near(value, expected, dtype, roundings):
    """Within so many roundings of the largest element, with NaN and infinity in the same places."""
    assert value.dtype == dtype
    finite = expected[expected.isfinite()].abs()
    size = max(finite.max().item() if finite.numel() else 0, torch.finfo(dtype).tiny)
    atol = size * torch.finfo(dtype).eps * roundings * (8 if dtype == torch.float32 else 1)
    torch.testing.assert_close(value.double(), expected, rtol=0, atol=atol, equal_nan=True)


def assert_right(family, out, args):
    dtype = torch.float32 if family == "cross_entropy" and args[2:] else args[0].dtype
    for value, expected in zip(as_tuple(out), as_tuple(FORMULAS[family](*widened(args))), strict=True):
        assert_near(value, expected, dtype, 2)


def trained(family, args):
    """The same call, with gradients asked of every tensor that can have one."""
    count = 1 if family == "rotary_embedding" else len(args)
    return [a.detach().requires_grad_() if is_float(a) and i < count else a for i, a in enumerate(args)]


def assert_gradients_right(family, function, args, passes=2):
    """A second pass shows that the first left what was saved, and the incoming gradient, as they were."""
    wide = widened(args)
    outputs, expected = as_tuple(function(*args)), as_tuple(FORMULAS[family](*wide))
    incoming = [torch.randn_like(output) for output in outputs]
    sources, wide_sources = ([a for a in side if is_float(a) and a.requires_grad] for side in (args, wide))
    exact = torch.autograd.grad(expected, wide_sources, [gradient.double() for gradient in incoming])
    for left in reversed(range(passes)):
        gradients = torch.autograd.grad(outputs, sources, incoming, retain_graph=bool(left))
        for gradient, source, right in zip(gradients, sources, exact, strict=True):
            assert_near(gradient, right, source.dtype, 4)


def check_call(kernel, family, args, backward=False):
    tensors = [a for a in args if isinstance(a, torch.Tensor)]
    before = [t.clone() for t in tensors]
    args = trained(family, args) if backward else args
    assert kernel.supports(*args)
    if backward:
        assert_gradients_right(family, kernel.kernel_fn, args)
    else:
        assert_right(family, kernel.kernel_fn(*args), args)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


def calls_for(kernel, family, dtype, device, backward=False):
    """A C++ starter takes fewer variants. A gradient needs finite values, and rows that do not cancel."""
    arity = len(inspect.signature(kernel.kernel_fn).parameters)
    for args in [*calls(family, dtype, device), *(random_calls(family, dtype) if device == "cuda" else ())]:
        x = args[0]
        if len(args) <= arity and not (backward and (x.shape[-1] == 1 or not (x.abs() < 100).all())):
            yield args


def check_starter(kernel, family, dtype, device, backward=False):
    for index, args in enumerate(calls_for(kernel, family, dtype, device, backward)):
        try:
            check_call(kernel, family, args, backward)
        except Exception as error:
            error.add_note(f"{family}, {dtype}, call {index}: {[getattr(a, 'shape', a) for a in args]}")
            raise
    arity = len(inspect.signature(kernel.kernel_fn).parameters)
    assert not any(kernel.supports(*args) for args in declined(family, dtype, device) if len(args) <= arity)


def check_activation(kernel, name, device):
    """In fp32, each activation is within a few ulps of its input's size, out to the infinities."""
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.logspace(-30, 18, 99), -torch.logspace(-30, 38, 99)])
    x = torch.cat([x, torch.tensor([INF, -INF, NAN])]).to(device)[:, None]
    out = kernel.kernel_fn(x, torch.ones(1, 1, device=device), None, None, name).double()
    expected = ACTIVATIONS[name](x.double())
    size = torch.maximum(x.abs(), expected.abs()).nan_to_num(1, 1).clamp(min=1e-20)
    torch.testing.assert_close(out / size, expected / size, rtol=0, atol=3 * 2.0**-23, equal_nan=True)
