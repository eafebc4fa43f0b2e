"""A @ B + bias, for any strides. Products accumulate in fp32, and the result rounds once.

fp32 operands are left to PyTorch, which follows the user's TF32 setting.
"""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["M"])
def matmul_kernel(
    out_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, bias_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    a_m: tl.tensor, a_k: tl.tensor, b_k: tl.tensor, b_n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    # Programs sweep bands of GROUP row tiles, so those that run together share operands in L2.
    band_tiles = GROUP * tl.cdiv(N, BLOCK_N)
    band, within = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band * GROUP, GROUP)
    m = (band * GROUP + within % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = (within // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    a_ptr += m * a_m + k[None, :].to(tl.int64) * a_k
    b_ptr += n * b_n + k[:, None].to(tl.int64) * b_k

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(a_ptr, (m < M) & (k[None, :] < K - start), 0.0)
        b = tl.load(b_ptr, (n < N) & (k[:, None] < K - start), 0.0)
        total = tl.dot(a, b, total)
        a_ptr += tl.cast(a_k, tl.int64) * BLOCK_K
        b_ptr += tl.cast(b_k, tl.int64) * BLOCK_K
    if bias_ptr is not None:
        total += tl.load(bias_ptr + n, n < N).to(tl.float32)
    tl.store(out_ptr + m * N + n, total, (m < M) & (n < N))


BLOCK_M = 128
BLOCK_N = 128
BLOCK_K = 64
GROUP = 8
WARPS = 8
STAGES = 3
TUNABLES = {
    "BLOCK_M": [16, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256],
    "BLOCK_K": [32, 64, 128],
    "GROUP": [4, 8, 16],
    "WARPS": [4, 8],
    "STAGES": [2, 3, 4, 5],
}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fits(shared_memory: int, itemsize: int) -> bool:
    in_registers = BLOCK_M * BLOCK_N <= 128 * 32 * WARPS  # at most 128 sums for each thread
    return in_registers and shared_memory >= STAGES * (BLOCK_M + BLOCK_N) * BLOCK_K * 2


def supports(A: torch.Tensor, B: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    return (
        A.dtype in DTYPES
        and (B.dtype, B.device) == (A.dtype, A.device)
        and A.ndim == B.ndim == 2
        and A.shape[1] == B.shape[0]
        and max(A.shape[0], B.shape[0], B.shape[1]) < 2**30
        and (bias is None or (bias.shape, bias.dtype, bias.device) == (B.shape[1:], A.dtype, A.device))
        and not torch.is_autocast_enabled(A.device.type)
    )


def kernel_fn(A: torch.Tensor, B: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if A.dtype == torch.float32 or A.numel() == 0 or B.numel() == 0:
        return A @ B if bias is None else torch.addmm(bias, A, B)
    (M, K), N = A.shape, B.shape[1]
    out = A.new_empty(M, N)
    bias = None if bias is None else bias.contiguous()
    tiles = ((M + BLOCK_M - 1) // BLOCK_M) * ((N + BLOCK_N - 1) // BLOCK_N)
    with torch.cuda.device(A.get_device()):
        matmul_kernel[(tiles,)](
            out, A, B, bias, M, N, K, *A.stride(), *B.stride(),
            BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, GROUP=GROUP,
            num_warps=WARPS, num_stages=STAGES,
        )  # fmt: skip
    return out
