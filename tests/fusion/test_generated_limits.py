"""What no template computes is refused with its cause. A kernel declines calls that it was not made for."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusing import EXAMPLES, converted, generated, heads, loaded, r, weight
from torch.testing import assert_close

from autokernel_ci.fusion.axes import Unsupported
from autokernel_ci.fusion.provenance import was_generated
from autokernel_ci.runtime.includes import split_template


def rows(b, t):
    return [r(b, t, 12)]


def layer(b, t):
    return [r(b, t, 12), weight(12, 12)]


def qkv(b, t):
    return [heads(b, 2, t, 16) for _ in "qkv"]


def written_through_a_view(x):
    y = x + 1
    y[..., :6].mul_(2)
    return y.softmax(-1)


REFUSED = {
    "no template has its operator cumsum": (lambda x: x.cumsum(-1).softmax(-1), rows),
    "uneven slice": (lambda x: x[..., 1:].softmax(-1), rows),
    "different sizes": (lambda x, y: torch.cat([x, y], -1).softmax(-1), lambda b, t: [r(b, 4), r(b, 6)]),
    "mixes two of its dimensions": (lambda x: x.reshape(-1, 4, 6).softmax(-1), lambda b, t: [r(b, 6, 4)]),
    "pairs a dimension with another": (lambda x: (x + x.mT).softmax(-1), lambda b, t: [r(b, t, t)]),
    "more than one statistic": (lambda x: x.softmax(0).softmax(1).softmax(2).softmax(0).softmax(1), rows),
    "rounds to integers": (lambda x: x.long().float().softmax(-1), rows),
    "computes in torch.float64": (lambda x: x.double().softmax(-1), rows),
    "not of floating point": (lambda x: x.sum(-1) > 0, rows),
    "none of its inputs": (lambda x: (x * torch.tensor([2.0] * 12)).softmax(-1), rows),
    "writes to an input": (lambda x: x.mul_(2).softmax(-1), rows),
    "returns a view": (lambda x: (x.softmax(-1), x.mT), rows),
    "or was changed through a view": (written_through_a_view, rows),
    "returns a dict": (lambda x: {"p": x.softmax(-1)}, rows),
    "more than 200 operators": (lambda x: sum([x] * 300), rows),
    "different inputs or sizes": (
        lambda x, y, w: F.linear(x, w) * F.linear(y, w),
        lambda b, t: rows(b, t) + layer(b, t),
    ),
    "has a batch": (lambda x, y: (x @ y).relu(), lambda b, t: [r(b, t, 8), r(b, 8, 4)]),
    "random numbers": (lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.1), qkv),
    "no softmax over the keys": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, qkv),
    "wider than 256": (F.scaled_dot_product_attention, lambda b, t: [r(b, 1, t, 320) for _ in "qkv"]),
    "pairs a dimension with another of the same": (lambda x: x.sum(1) + x.sum(2), lambda b, t: [r(b, t, t)]),
    "reaches past the end": (lambda x: x[:, -64:].mean(1), rows),
    "would cut a longer input": (lambda x: x.split(64, 1)[0].mean(1), rows),
    "squeezes a dimension only": (lambda x: x.softmax(-1).squeeze(), rows),
    "only when its size is 1": (lambda x: x.softmax(-1).squeeze(0), rows),
    "with a rounded number": (lambda x: torch.where(x.half() * 3 > 0.1, x, 0).softmax(-1), rows),
    "changes with its sizes": (lambda x: (x / math.sqrt(x.shape[1])).softmax(-1), rows),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(Unsupported, match=cause):
        generated(REFUSED[cause], "triton")


@pytest.mark.parametrize("name", EXAMPLES)
def test_what_is_particular_to_a_kernel_fits_on_a_screen_or_two(name):
    files = generated(EXAMPLES[name], "triton")
    template, own = split_template(files["kernel.py"])
    assert len(own.splitlines()) < 90 < len(template.splitlines())
    assert b"autokernel_ci" not in template + own  # so an upgrade cannot change a merged kernel
    assert files == generated(EXAMPLES[name], "triton")
    assert not was_generated({"kernel.py": files["kernel.py"] + b"\n"})


@pytest.fixture(scope="module")
def attention():
    example = F.scaled_dot_product_attention, lambda b, t: [*qkv(b, t), r(b, 1, 1, t).expand(b, 2, t, t)]
    return loaded(generated(example, "cpu")), example[1]


def test_other_calls_are_declined(attention):
    kernel, inputs = attention
    q, k, v, mask = inputs(2, 6)
    assert kernel.supports(q, k, v, mask)
    assert not kernel.supports(q, k, v, r(2, 2, 6, 6))  # it reads one row of a mask that repeats
    assert not kernel.supports(q, k[:, :, :5], v, mask)
    assert not kernel.supports(q[:, :1], k, v, mask)
    assert not kernel.supports(q[..., :8], k[..., :8], v[..., :8], mask)
    assert not kernel.supports(q[0], k[0], v[0], mask[0])
    assert not kernel.supports(q[0, 0], k, v, mask)
    assert not kernel.supports(q, k, v.to("meta"), mask)
    assert not kernel.supports(*converted([q, k, v, mask], torch.float16))
    assert not kernel.supports(*inputs(0, 6))


def test_other_strides_give_the_same_result(attention):
    kernel, inputs = attention
    q, k, v, mask = inputs(2, 6)
    others = q.contiguous(), k.mT.contiguous().mT, v[:1].expand(2, -1, -1, -1), mask
    assert_close(kernel.kernel_fn(*others), F.scaled_dot_product_attention(*others))


def test_a_row_with_no_key_gives_zeros_as_in_torch(attention):
    kernel, inputs = attention
    q, k, v, mask = inputs(2, 6)
    mask[0, 0, 0] = -math.inf
    assert_close(result := kernel.kernel_fn(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask))
    assert not result[0].any()


def test_a_product_keeps_its_dtype_under_autocast():
    kernel, (x, w) = loaded(generated((lambda x, w: F.linear(x, w).relu(), layer), "cpu")), layer(2, 6)
    with torch.autocast("cpu", torch.bfloat16):
        result = kernel.kernel_fn(x, w)
    assert_close(result, F.linear(x, w).relu())


def hidden(x, mask):
    return ((x + mask) * 0.3).softmax(1)


def sum_and_softmax(x, skip):
    y = x.float() + skip.float()
    return y.to(x.dtype), y.softmax(1)


def under(x, mask):
    return x.masked_fill(mask <= -1e4, 0) * 2


@pytest.mark.parametrize(
    ("function", "dtype", "second"),
    [(hidden, torch.float32, -1e9), (sum_and_softmax, torch.bfloat16, 40), (under, torch.bfloat16, -1e4)],
    ids=["a row that is all masked", "a result that is stored rounded", "a number that rounds"],
)
def test_values_at_which_one_rounding_decides(function, dtype, second):
    kernel = loaded(generated((function, lambda b, t: rows(b, t) + rows(b, t)), "cpu", dtype))
    x, other = converted([r(2, 10, 12), torch.full((2, 10, 12), float(second))], dtype)
    assert_close(kernel.kernel_fn(x, other), function(x, other))
