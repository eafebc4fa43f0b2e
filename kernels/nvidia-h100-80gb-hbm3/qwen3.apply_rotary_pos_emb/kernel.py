"""Rotates pairs (a, b) of the last dimension: a' = a cos - b sin, b' = b cos + a sin.

A pair is two neighbours if `interleaved`, and otherwise i and i + width / 2. The tables hold a value for
each pair, or with `full_tables` for each element. Elements past the rotated width are copied.

The maths is in fp32 and rounds once. x is read once where it lies, whatever its strides. The backward is
the transposed rotation, and is for x alone.
"""

import operator
from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _load_pairs(
    ptr: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        i = tl.arange(0, 2 * BLOCK)[None, None, :].to(tl.int64)
        both = tl.load(ptr + i * stride, mask & (i < 2 * PAIRS)).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], BLOCK, 2)))
    else:
        i = tl.arange(0, BLOCK)[None, None, :].to(tl.int64)
        a = tl.load(ptr + i * stride, mask & (i < PAIRS)).to(tl.float32)
        b = tl.load(ptr + (PAIRS + i) * stride, mask & (i < PAIRS)).to(tl.float32)
    return a, b


@triton.jit(do_not_specialize=["heads", "length"])
def rotary_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    heads: tl.tensor, length: tl.tensor,
    out_b: tl.tensor, out_h: tl.tensor, out_t: tl.tensor, out_d: tl.tensor,
    x_b: tl.tensor, x_h: tl.tensor, x_t: tl.tensor, x_d: tl.tensor,
    cos_b: tl.tensor, cos_h: tl.tensor, cos_t: tl.tensor, cos_d: tl.tensor,
    sin_b: tl.tensor, sin_h: tl.tensor, sin_t: tl.tensor, sin_d: tl.tensor,
    DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, FULL_TABLES: tl.constexpr,
    TRANSPOSED: tl.constexpr, HEADS_FIRST: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # The suffixes b, h, t and d mark strides: batch, head, position and the last dimension.
    program = tl.program_id(0)
    head_blocks, position_blocks = tl.cdiv(heads, BLOCK_H), tl.cdiv(length, BLOCK_T)
    if HEADS_FIRST:  # programs follow the order of x in memory
        head_block, position_block = program % head_blocks, program // head_blocks % position_blocks
    else:
        position_block, head_block = program % position_blocks, program // position_blocks % head_blocks
    first_head, first_position = head_block.to(tl.int64) * BLOCK_H, position_block.to(tl.int64) * BLOCK_T
    batch = (program // head_blocks // position_blocks).to(tl.int64)
    head = first_head + tl.arange(0, BLOCK_H)[:, None, None]
    position = first_position + tl.arange(0, BLOCK_T)[None, :, None]
    mask = (head < heads) & (position < length)
    x_ptr += batch * x_b + head * x_h + position * x_t
    out_ptr += batch * out_b + head * out_h + position * out_t
    cos_ptr += batch * cos_b + first_head * cos_h + position * cos_t
    sin_ptr += batch * sin_b + first_head * sin_h + position * sin_t
    i = tl.arange(0, BLOCK)[None, None, :].to(tl.int64)

    a, b = _load_pairs(x_ptr, x_d, mask, PAIRS, BLOCK, INTERLEAVED)
    if FULL_TABLES:
        cos_of_a, cos_of_b = _load_pairs(cos_ptr, cos_d, position < length, PAIRS, BLOCK, INTERLEAVED)
        sin_of_a, sin_of_b = _load_pairs(sin_ptr, sin_d, position < length, PAIRS, BLOCK, INTERLEAVED)
    else:
        pair = i
        if INTERLEAVED:  # a thread takes the angles of the pairs that it holds, so no data changes hands
            HELD: tl.constexpr = 64 // x_ptr.dtype.element_ty.primitive_bitwidth
            pair = tl.max_contiguous(tl.arange(0, BLOCK), min(HELD, BLOCK))[None, None, :].to(tl.int64)
        cos_of_a = tl.load(cos_ptr + pair * cos_d, (position < length) & (i < PAIRS)).to(tl.float32)
        sin_of_a = tl.load(sin_ptr + pair * sin_d, (position < length) & (i < PAIRS)).to(tl.float32)
        cos_of_b, sin_of_b = cos_of_a, sin_of_a
    if TRANSPOSED:
        sin_of_a, sin_of_b = -sin_of_b, -sin_of_a
    a, b = a * cos_of_a - b * sin_of_a, b * cos_of_b + a * sin_of_b

    if INTERLEAVED:
        both = tl.arange(0, 2 * BLOCK)[None, None, :].to(tl.int64)
        tl.store(out_ptr + both * out_d, tl.interleave(a, b), mask & (both < 2 * PAIRS))
    else:
        tl.store(out_ptr + i * out_d, a, mask & (i < PAIRS))
        tl.store(out_ptr + (PAIRS + i) * out_d, b, mask & (i < PAIRS))
    if DIM > 2 * PAIRS:
        for start in range(2 * PAIRS, DIM, BLOCK):
            rest = mask & (start + i < DIM)
            tl.store(out_ptr + (start + i) * out_d, tl.load(x_ptr + (start + i) * x_d, rest), rest)


TILE = 512  # pairs for each program
HEADS = 1  # the most heads that share a read of the tables
WARPS = 4
TUNABLES = {"TILE": [512, 1024, 2048, 4096], "HEADS": [1, 2, 4, 8, 16, 32], "WARPS": [2, 4, 8]}

BACKWARD = True
MAX_PAIRS = 16384  # a row's pairs are held in registers
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _power_of_two(n: int, limit: int) -> int:
    """The first power of two to reach n or the limit."""
    power = 1
    while power < n and power < limit:
        power *= 2
    return power


def _strides(tensor: torch.Tensor) -> list[int]:
    """Strides at rank 4, with 0 where the tensor broadcasts."""
    own = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (4 - tensor.ndim) + own


def _rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor,
    interleaved: bool, full_tables: bool, transposed: bool,
) -> torch.Tensor:  # fmt: skip
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    batch, heads, length, dim = (1, 1, *x.shape)[-4:]
    _, table_heads, table_length, _ = (1, 1, 1, *cos.shape)[-4:]
    strides = [_strides(out), _strides(x), _strides(cos), _strides(sin)]
    if table_heads > 1 and table_length == 1:  # x is [batch, position, head, dim]
        heads, length, table_heads = length, heads, 1
        strides = [[b, h, t, d] for b, t, h, d in strides]
    pairs = cos.shape[-1] // 2 if full_tables else cos.shape[-1]
    block = _power_of_two(pairs, MAX_PAIRS)
    block_h = 1 if table_heads > 1 else _power_of_two(heads, min(HEADS, TILE // block))
    block_t = max(TILE // (block * block_h), 1)
    programs = batch * ((heads + block_h - 1) // block_h) * ((length + block_t - 1) // block_t)
    with torch.cuda.device(x.get_device()):
        rotary_kernel[(programs,)](
            out, x, cos, sin, heads, length, *strides[0], *strides[1], *strides[2], *strides[3],
            DIM=dim, PAIRS=pairs, INTERLEAVED=interleaved, FULL_TABLES=full_tables, TRANSPOSED=transposed,
            HEADS_FIRST=bool(strides[1][1] < strides[1][2]),
            BLOCK_H=block_h, BLOCK_T=block_t, BLOCK=block, num_warps=WARPS,
        )  # fmt: skip
    return out


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool, full_tables: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.full_tables = interleaved, full_tables
        return _rotate(x, cos, sin, interleaved, full_tables, transposed=False)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this rotary kernel has no second derivative")
        cos, sin = ctx.saved_tensors
        dx = _rotate(dy, cos, sin, ctx.interleaved, ctx.full_tables, transposed=True)
        return dx, None, None, None, None


def supports(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = True, full_tables: bool = False
) -> bool:
    if not (2 <= x.ndim <= 4 and 1 <= cos.ndim <= x.ndim and cos.shape == sin.shape):
        return False
    width = cos.shape[-1] if full_tables else 2 * cos.shape[-1]
    return (
        x.dtype in DTYPES
        and cos.dtype in DTYPES
        and sin.dtype in DTYPES
        and cos.device == x.device == sin.device
        and not (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
        and width % 2 == 0
        and 0 < width <= min(x.shape[-1], 2 * MAX_PAIRS)
        and x.numel() // x.shape[-1] < 2**30
        and all(cos.shape[i] == 1 or cos.shape[i] == x.shape[i] for i in range(-cos.ndim, -1))
    )


def kernel_fn(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = True, full_tables: bool = False
) -> Any:
    if x.requires_grad and torch.is_grad_enabled():
        # The kernel needs these widths as constants. Dynamo fails if it learns that inside a Function.
        operator.index(x.shape[-1]), operator.index(cos.shape[-1])
        return Rotary.apply(x, cos, sin, interleaved, full_tables)
    return _rotate(x, cos, sin, interleaved, full_tables, transposed=False)
