"""softmax(Q Kᵀ * scale + mask) V for [batch, heads, length, dim], as an instance of the attention template.

With `causal`, query i sees keys 0 to i. A boolean mask says which keys count; a row with none gives zeros.
"""

import torch
import triton
import triton.language as tl

from autokernel_ci.fusion.templates.attention import attend, stride_unit
from autokernel_ci.fusion.templates.pointwise import MIN_SHARED_MEMORY, card


@triton.jit
def _row(
    b: tl.tensor, m: tl.tensor, heads: tl.tensor, x_b: tl.tensor, x_h: tl.tensor, x_m: tl.tensor
) -> tl.tensor:
    return (b // heads).to(tl.int64) * x_b + (b % heads).to(tl.int64) * x_h + m.to(tl.int64) * x_m


@triton.jit
def scaled(
    data: tl.tensor, held: tl.tensor, b: tl.tensor, m: tl.tensor, n: tl.tensor, s: tl.tensor
) -> tl.tensor:
    return s * tl.cast(data[0], tl.float32)


@triton.jit
def masked(
    data: tl.tensor, held: tl.tensor, b: tl.tensor, m: tl.tensor, n: tl.tensor, s: tl.tensor
) -> tl.tensor:
    scale, heads, queries, _, _, _, _, _, _, keys, mask_ptr, mask_b, mask_h, mask_m, mask_n = data
    at = _row(b, m, heads, mask_b, mask_h, mask_m) + n.to(tl.int64) * mask_n
    mask = tl.load(mask_ptr + at, (m < queries) & (n < keys), 0)
    added = mask.to(tl.float32) if mask.dtype.is_floating() else tl.where(mask, 0, -float("inf"))
    return s * tl.cast(scale, tl.float32) + added


@triton.jit
def store(data: tl.tensor, b: tl.tensor, m: tl.tensor, d: tl.tensor, x: tl.tensor) -> None:
    heads, queries, dim, out_ptr = data[1], data[2], data[3], data[4]
    at = _row(b, m, heads, data[6], data[7], data[8]) * data[5] + d
    tl.store(out_ptr + at, x, (m < queries) & (d < dim))


DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _empty_result(Q: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(Q) if Q.stride(3) == 1 else Q.new_empty(Q.shape)


def _attend(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool, scale: float, mask: torch.Tensor | None
) -> torch.Tensor:
    out = _empty_result(Q)
    if Q.numel() == 0 or K.numel() == 0:
        return out.zero_()
    (batch, heads, queries, dim), keys = Q.shape, K.shape[2]
    unit = stride_unit(out)
    data = (
        scale,
        heads,
        queries,
        tl.constexpr(dim),
        out,
        tl.constexpr(unit),
        *(n // unit for n in out.stride()[:3]),
    )
    if mask is not None:
        strides = mask.expand(batch, heads, queries, keys).stride()
        attend(Q, K, V, (*data, keys, mask, *strides), masked, store, 1.0, causal, True, mask.element_size())
    elif scale > 0:
        attend(Q, K, V, data, None, store, scale, causal, True)
    else:
        attend(Q, K, V, data, scaled, store, 1.0, causal, True)
    return out


# TMA needs aligned addresses, which torch.compile cannot see. So a graph calls _attend as one operator.
_attend_op = torch.library.custom_op(f"{__name__.replace('.', '_')}::attend", _attend, mutates_args=())
_attend_op.register_fake(lambda Q, *rest: _empty_result(Q))


def _broadcasts(mask: torch.Tensor, Q: torch.Tensor, K: torch.Tensor) -> bool:
    scores = (*Q.shape[:3], K.shape[2])
    return (
        mask.device == Q.device
        and mask.dtype in (torch.bool, Q.dtype)
        and 2 <= mask.ndim <= 4
        and all(mask.shape[-i] == 1 or mask.shape[-i] == scores[-i] for i in range(1, mask.ndim + 1))
    )


def supports(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None,
    mask: torch.Tensor | None = None,
) -> bool:  # fmt: skip
    return (
        Q.dtype in DTYPES
        and Q.dtype == K.dtype == V.dtype
        and Q.device == K.device == V.device
        and Q.ndim == K.ndim == 4
        and K.shape == V.shape
        and Q.shape[0] == K.shape[0]
        and K.shape[1] > 0
        and Q.shape[1] % K.shape[1] == 0
        and max(Q.shape[2], K.shape[2]) < 2**30
        and 0 < Q.shape[3] == K.shape[3] <= 256
        and (mask is None or _broadcasts(mask, Q, K))
        and not torch.is_autocast_enabled(Q.device.type)
        and card(Q)[1] >= MIN_SHARED_MEMORY
    )


def kernel_fn(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    attend = _attend_op if torch.compiler.is_compiling() else _attend
    return attend(Q, K, V, causal, Q.shape[3] ** -0.5 if sm_scale is None else sm_scale, mask)
