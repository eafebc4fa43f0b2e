"""softmax(score(Q Kᵀ) * scale) V for [batch, heads, length, head size], without storing the scores.

    hold(data, b, m)                 # returns what `score` needs of each query, if anything
    score(data, held, b, m, n, s)    # returns a tile of scores; b counts the heads of the whole batch
    store(data, b, m, d, x)          # takes a tile of the result

They mask their own loads and stores, but b is always in range. A program holds a block of queries, and
streams the keys and values past it, with a running maximum and sum. Scores and sums are fp32. fp32 factors
are split into two TF32 parts each, which keeps their accuracy. With `causal`, query i sees keys 0 to i. A
head such as 72 or 96 is taken as two blocks, 64 and the rest, and not as 128.

Consecutive query heads share a key head when there are fewer of those. With few queries, as in decoding, a
block holds those of all such heads, and the keys are split among programs until the GPU is full.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autokernel_ci.fusion.templates.pointwise import (
    LOG2_E,
    LOWEST,
    MIN_SHARED_MEMORY,
    card,
    ceil_div,
    power_of_2,
    tma_reads,
)


@triton.jit
def _rows(
    x: tl.tensor, strides: tl.tensor, batch: tl.tensor, head: tl.tensor, position: tl.tensor, live: tl.tensor,
    FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Strides come in UNITs of elements. Triton would see by itself only that one is a multiple of 16.
    d = FIRST + tl.arange(0, WIDTH)[None, :]
    row = (
        batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1] + position.to(tl.int64) * strides[2]
    )
    return tl.load(x + row * UNIT + d, live & (d < DIM), 0.0)


@triton.jit
def _block(
    x: tl.tensor, strides: tl.tensor, batch: tl.tensor, head: tl.tensor, start: tl.tensor, keys: tl.tensor,
    FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr, TMA: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if TMA:  # x is a descriptor, which gives zeros past an edge
        block = x.load([batch, head, start, FIRST]).reshape(BLOCK_N, WIDTH)
    else:
        n = start + tl.arange(0, BLOCK_N)[:, None]
        block = _rows(x, strides, batch, head, n, n < keys, FIRST, WIDTH, DIM, UNIT)
    return block


@triton.jit
def _divisor(total: tl.tensor, ZERO_IF_MASKED: tl.constexpr) -> tl.tensor:
    return tl.where(total == 0, 1.0, total) if ZERO_IF_MASKED else total


@triton.jit(do_not_specialize=["queries", "keys", "span"])
def attention_kernel(
    parts_ptr: tl.tensor, q_ptr: tl.tensor, k: tl.tensor, v: tl.tensor, k_rest: tl.tensor, v_rest: tl.tensor,
    data: tl.tensor, q_strides: tl.tensor, k_strides: tl.tensor, v_strides: tl.tensor,
    heads: tl.tensor, sharing: tl.tensor, queries: tl.tensor, keys: tl.tensor, span: tl.tensor,
    scale: tl.tensor, HOLD: tl.constexpr, SCORE: tl.constexpr, STORE: tl.constexpr, CAUSAL: tl.constexpr,
    ZERO_IF_MASKED: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    UNIT: tl.constexpr, TMA: tl.constexpr, FEW: tl.constexpr, SHORT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    together = sharing if FEW else 1
    blocks = tl.cdiv(together * queries, BLOCK_M)
    first = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M  # the longest causal rows start first
    b = tl.program_id(0) // blocks * together
    batch, head = b // heads, b % heads
    key_head = head // sharing
    m = first + tl.arange(0, BLOCK_M)[:, None]
    live = m < together * queries
    if FEW:
        further, m = tl.where(live, m // queries, 0), tl.where(live, m % queries, queries)
        b, head = b + further, head + further
        begin = tl.program_id(1) * span
        whole, end = begin, tl.minimum(begin + span, tl.minimum(keys, queries) if CAUSAL else keys)
    elif SHORT:  # one block holds all keys, so there is no loop
        begin, whole, end = 0, 0, BLOCK_N
    else:
        begin, end = 0, tl.minimum(keys, first + BLOCK_M) if CAUSAL else keys
        whole = (tl.minimum(keys, first) if CAUSAL else keys) // BLOCK_N * BLOCK_N
    q = _rows(q_ptr, q_strides, batch, head, m, live, 0, MAIN, DIM, UNIT)
    out = tl.zeros((BLOCK_M, MAIN), tl.float32)
    if REST:
        q_rest = _rows(q_ptr, q_strides, batch, head, m, live, MAIN, REST, DIM, UNIT)
        out_rest = tl.zeros((BLOCK_M, REST), tl.float32)
    held = 0
    if HOLD is not None:
        held = HOLD(data, b, m)
    rate = tl.cast(scale, tl.float32) * LOG2_E  # applied to differences, since a mask's value would overflow
    peak = tl.full((BLOCK_M,), LOWEST, tl.float32)  # finite, so that a block of -inf adds 0 and not NaN
    total = tl.zeros((BLOCK_M,), tl.float32)
    for edge in tl.static_range(1 if FEW or SHORT else 0, 2):  # first the blocks that every query sees whole
        for start in range(whole if edge else begin, end if edge else whole, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)[None, :]
            x = _block(k, k_strides, batch, key_head, start, keys, 0, MAIN, DIM, UNIT, TMA, BLOCK_N)
            scores = tl.dot(q, x.T, input_precision="tf32x3")
            if REST:
                y = _block(
                    k_rest, k_strides, batch, key_head, start, keys, MAIN, REST, DIM, UNIT, TMA, BLOCK_N
                )
                scores = tl.dot(q_rest, y.T, scores, input_precision="tf32x3")
            if SCORE is not None:
                scores = SCORE(data, held, b, m, n, scores)
            if edge:
                scores = tl.where(
                    n <= (tl.minimum(m, keys - 1) if CAUSAL else keys - 1), scores, -float("inf")
                )
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2((scores - higher[:, None]) * rate), tl.exp2((peak - higher) * rate)
            total, peak = total * decay + tl.sum(weights, 1), higher
            x = _block(v, v_strides, batch, key_head, start, keys, 0, MAIN, DIM, UNIT, TMA, BLOCK_N)
            out = tl.dot(weights.to(x.dtype), x, out * decay[:, None], input_precision="tf32x3")
            if REST:
                y = _block(
                    v_rest, v_strides, batch, key_head, start, keys, MAIN, REST, DIM, UNIT, TMA, BLOCK_N
                )
                out_rest = tl.dot(weights.to(y.dtype), y, out_rest * decay[:, None], input_precision="tf32x3")

    d = tl.arange(0, MAIN)[None, :]
    if parts_ptr is None:
        share = 1 / _divisor(total, ZERO_IF_MASKED)[:, None]
        STORE(data, b, m, d, out * share)
        if REST:
            STORE(data, b, m, MAIN + tl.arange(0, REST)[None, :], out_rest * share)
    else:  # a part is a row of the result, its peak and its total
        parts_ptr += ((b.to(tl.int64) * queries + m) * tl.num_programs(1) + tl.program_id(1)) * (DIM + 2)
        tl.store(parts_ptr + d, out, live & (d < DIM))
        tl.store(parts_ptr + DIM, peak[:, None], live)
        tl.store(parts_ptr + DIM + 1, total[:, None], live)


@triton.jit(do_not_specialize=["queries", "splits"])
def merge_kernel(
    parts_ptr: tl.tensor, data: tl.tensor, queries: tl.tensor, splits: tl.tensor, scale: tl.tensor,
    STORE: tl.constexpr, ZERO_IF_MASKED: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    split, d = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, MAIN)[None, :]
    parts_ptr += (row.to(tl.int64) * splits + split) * (DIM + 2)
    peaks = tl.load(parts_ptr + DIM, split < splits, LOWEST)
    weights = tl.exp2((peaks - tl.max(peaks)) * (tl.cast(scale, tl.float32) * LOG2_E))
    total = tl.sum(weights * tl.load(parts_ptr + DIM + 1, split < splits, 0.0))
    out = tl.sum(weights * tl.load(parts_ptr + d, (split < splits) & (d < DIM), 0.0), 0, keep_dims=True)
    STORE(data, row // queries, row % queries, d, out / _divisor(total, ZERO_IF_MASKED))


BLOCK_M = 64
BLOCK_N = 64
WARPS = 4
STAGES = 3  # fewer where shared memory is short
TUNABLES = {"BLOCK_M": [64, 128], "BLOCK_N": [32, 64, 128], "WARPS": [4, 8], "STAGES": [2, 3, 4]}

FEW_QUERIES = 16
MAX_SPLITS = 64
ROW_BYTES = 256  # the blocks are sized for heads of up to this many bytes, and shrink for wider ones


def fits(shared_memory: int, itemsize: int) -> bool:
    return shared_memory >= max((BLOCK_M + 4 * BLOCK_N) * ROW_BYTES, MIN_SHARED_MEMORY)


def _head_blocks(dim: int) -> tuple[int, int]:
    whole = max(power_of_2(dim), 16)
    rest = max(power_of_2(dim - whole // 2), 16)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def stride_unit(*tensors: torch.Tensor) -> int:
    """Rows that start at multiples of 16 bytes can be moved 16 bytes at a time."""
    return 1 if any(step % 8 for x in tensors for step in x.stride()[:3]) else 8


def attend(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, data: tuple[Any, ...], score: Any, store: Any,
    scale: float, causal: bool, zero_if_masked: bool, score_bytes: int = 0, hold: Any = None,
) -> None:  # fmt: skip
    """`scale` must be positive. `score_bytes` is how much `score` loads for each score."""
    Q, K, V = (x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (Q, K, V))
    (batch, heads, queries, dim), (_, key_heads, keys, _) = Q.shape, K.shape
    sharing, few = heads // key_heads, queries <= FEW_QUERIES
    processors, shared_memory, has_tma = card(Q)
    # With no loop over the keys, ptxas 12.8 loses the address of the second block of values.
    main, rest = (max(power_of_2(dim), 16), 0) if few or keys <= BLOCK_N else _head_blocks(dim)
    is_split = Q.dtype == torch.float32
    row_bytes = (main + rest) * Q.element_size()
    shrink = power_of_2(ceil_div(row_bytes * (1 + is_split), ROW_BYTES))
    m = max(min(BLOCK_M // (max(shrink // 2, 1) if is_split else shrink), power_of_2(queries)), 16)
    n = max(min(BLOCK_N // shrink, power_of_2(keys)), 16)
    parts_kept = 2 if is_split and m >= 64 else 1  # of the queries; a smaller block splits them in registers
    spare = shared_memory - 1024 - m * (row_bytes * parts_kept + n * score_bytes)
    key_bytes = 2 * row_bytes + m * score_bytes
    while n > 16 and 2 * n * key_bytes > spare:
        n //= 2
    stages = max(min(STAGES, spare // (n * key_bytes)), 1)
    programs, span, warps = batch * heads * ceil_div(queries, m), keys, min(WARPS, max(m // 16, 4))
    if few:
        programs = batch * key_heads * ceil_div(sharing * queries, m)
        wanted = 1 if causal or keys <= 256 else min(max(2 * processors // programs, 1), MAX_SPLITS)
        span = ceil_div(keys, wanted * n) * n
    splits, short = ceil_div(keys, span), keys <= n
    parts = (
        Q.new_empty((batch * heads * queries, splits, dim + 2), dtype=torch.float32) if splits > 1 else None
    )
    streams: list[Any] = [K, V, K, V] if rest else [K, V, None, None]
    if tma := has_tma and not (few or short) and Q.element_size() == 2 and tma_reads(K) and tma_reads(V):
        pairs = zip(streams, (main, main, rest, rest), strict=True)
        streams = [TensorDescriptor.from_tensor(x, [1, 1, n, width]) if width else None for x, width in pairs]
    strides, unit = [x.stride()[:3] for x in (Q, K, V)], stride_unit(Q, K, V)
    shared = {"STORE": store, "ZERO_IF_MASKED": zero_if_masked, "DIM": dim, "MAIN": main}
    with torch.cuda.device(Q.get_device()):
        attention_kernel[(programs, splits)](
            parts, Q, *streams, data, *(tuple(step // unit for step in each) for each in strides),
            heads, sharing, queries, keys, span, scale,
            HOLD=hold, SCORE=score, CAUSAL=causal, REST=rest, UNIT=unit, TMA=tma, FEW=few,
            SHORT=short, BLOCK_M=m, BLOCK_N=n, num_warps=warps, num_stages=stages, **shared,
        )  # fmt: skip
        if parts is not None:
            merge_kernel[(len(parts),)](parts, data, queries, splits, scale, MAX_SPLITS=MAX_SPLITS, **shared)
