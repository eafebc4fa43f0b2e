"""softmax(Q Kᵀ * scale) V for [batch, heads, length, dim], without storing the scores.

A program holds a block of queries and streams the keys and values past it, with a running maximum and
sum. Scores and sums are fp32, and fp32 inputs never use TF32. With `causal`, query i sees keys 0 to i.
Consecutive query heads share a key head when there are fewer of those.
"""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["queries", "keys"])
def attention_kernel(
    out_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    heads: tl.tensor, sharing: tl.tensor, queries: tl.tensor, keys: tl.tensor, scale: tl.tensor,
    out_b: tl.tensor, out_h: tl.tensor, out_t: tl.tensor, out_d: tl.tensor,
    q_b: tl.tensor, q_h: tl.tensor, q_t: tl.tensor, q_d: tl.tensor,
    k_b: tl.tensor, k_h: tl.tensor, k_t: tl.tensor, k_d: tl.tensor,
    v_b: tl.tensor, v_h: tl.tensor, v_t: tl.tensor, v_d: tl.tensor,
    DIM: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    # The suffixes b, h, t and d mark strides: batch, head, position and the last dimension.
    blocks = tl.cdiv(queries, BLOCK_M)
    first = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M  # the longest causal rows start first
    batch = (tl.program_id(0) // blocks // heads).to(tl.int64)
    head = (tl.program_id(0) // blocks % heads).to(tl.int64)
    m = first + tl.arange(0, BLOCK_M)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
    mask = (m < queries) & (d < DIM)
    q = tl.load(q_ptr + batch * q_b + head * q_h + m.to(tl.int64) * q_t + d * q_d, mask, 0.0)
    k_ptr += batch * k_b + head // sharing * k_h + d * k_d
    v_ptr += batch * v_b + head // sharing * v_h + d * v_d
    scale = tl.cast(scale, tl.float32) * 1.4426950408889634  # scores are in base 2

    # The maximum starts finite, so that a block of -inf adds 0 and not NaN.
    peak = tl.full((BLOCK_M,), -3.4028234663852886e38, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    end = tl.minimum(keys, first + BLOCK_M) if CAUSAL else keys
    whole = (tl.minimum(keys, first) if CAUSAL else keys) // BLOCK_N * BLOCK_N
    for masked in tl.static_range(2):  # first the blocks that every query sees whole
        for start in range(whole if masked else 0, end if masked else whole, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            present = (n[:, None] < keys) & (d < DIM)
            k = tl.load(k_ptr + n[:, None].to(tl.int64) * k_t, present, 0.0)
            v = tl.load(v_ptr + n[:, None].to(tl.int64) * v_t, present, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if masked:
                last = tl.minimum(m, keys - 1) if CAUSAL else keys - 1
                scores = tl.where(n[None, :] <= last, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            total = total * decay + tl.sum(weights, 1)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
            peak = higher
    out /= tl.where(total == 0, 1.0, total)[:, None]  # a row of -inf gives zeros, as in PyTorch
    tl.store(out_ptr + batch * out_b + head * out_h + m.to(tl.int64) * out_t + d * out_d, out, mask)


BLOCK_M = 64
BLOCK_N = 64
WARPS = 4
STAGES = 2
TUNABLES = {"BLOCK_M": [64, 128], "BLOCK_N": [32, 64, 128], "WARPS": [4, 8], "STAGES": [2, 3, 4]}

ROW_BYTES = 256  # the blocks are sized for heads of up to this many bytes, and shrink for wider ones
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fits(shared_memory: int, itemsize: int) -> bool:
    return shared_memory >= (BLOCK_M + 2 * STAGES * BLOCK_N) * ROW_BYTES


def supports(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None
) -> bool:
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
        and not torch.is_autocast_enabled(Q.device.type)
    )


def kernel_fn(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None
) -> torch.Tensor:
    out = torch.empty_like(Q)
    if Q.numel() == 0 or K.numel() == 0:
        return out.zero_()
    batch, heads, queries, dim = Q.shape
    block_d = 16
    while block_d < dim:
        block_d *= 2
    # fp32 products run on the ordinary cores, which hold their operands in registers.
    shrink = 4 if Q.dtype == torch.float32 else max(2 * block_d // ROW_BYTES, 1)
    block_m, block_n = max(BLOCK_M // shrink, 16), max(BLOCK_N // shrink, 16)
    scale = dim**-0.5 if sm_scale is None else sm_scale
    with torch.cuda.device(Q.get_device()):
        attention_kernel[(batch * heads * ((queries + block_m - 1) // block_m),)](
            out, Q, K, V, heads, heads // K.shape[1], queries, K.shape[2], scale,
            *out.stride(), *Q.stride(), *K.stride(), *V.stride(),
            DIM=dim, CAUSAL=causal, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_D=block_d,
            num_warps=WARPS, num_stages=STAGES,
        )  # fmt: skip
    return out
