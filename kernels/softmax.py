"""y = exp(x - max(x)) / sum(exp(x - max(x))), over the last dimension.

The maths is in fp32 and rounds once. A row that fits in a block is read once, and a wider one twice.
"""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def softmax_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    x_ptr += row * stride
    out_ptr += row * width
    if WIDE:
        # The running maximum starts finite, so that a block of -inf adds 0 and not NaN.
        peak = tl.full((ROWS, 1), -3.4028234663852886e38, tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, BLOCK):
            at = start + column
            x = tl.load(x_ptr + at, (row < rows) & (at < width), -float("inf")).to(tl.float32)
            higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
            total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 1, keep_dims=True)
            peak = higher
        for start in range(0, width, BLOCK):
            at = start + column
            mask = (row < rows) & (at < width)
            tl.store(out_ptr + at, tl.exp(tl.load(x_ptr + at, mask).to(tl.float32) - peak) / total, mask)
    else:
        mask = (row < rows) & (column < width)
        x = tl.load(x_ptr + column, mask, -float("inf")).to(tl.float32)
        weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
        tl.store(out_ptr + column, weights / tl.sum(weights, 1, keep_dims=True), mask)


TILE = 2048  # narrow rows share a program until it holds this many elements
PER_THREAD = 16  # elements that a thread holds, which sets the number of warps
MAX_BLOCK = 16384  # a wider row is read in blocks
TUNABLES = {
    "TILE": [512, 1024, 2048, 4096, 8192],
    "PER_THREAD": [8, 16, 32, 64],
    "MAX_BLOCK": [4096, 8192, 16384, 32768],
}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _power_of_two(n: int, limit: int) -> int:
    """The first power of two to reach n or the limit."""
    power = 1
    while power < n and power < limit:
        power *= 2
    return power


def supports(x: torch.Tensor) -> bool:
    return (
        x.dtype in DTYPES
        and x.ndim > 0
        and x.shape[-1] < 2**30
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # autocast returns fp32
    )


def kernel_fn(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.numel() == 0:
        return out
    width = x.shape[-1]
    rows, stride = x.numel() // width, width
    if not x.is_contiguous():
        x = x.reshape(rows, width)
        x = x if x.stride(1) == 1 else x.contiguous()
        stride = x.stride(0)
    block = _power_of_two(width, MAX_BLOCK)
    group = max(TILE // block, 1)
    warps = min(max(group * block // (32 * PER_THREAD), 1), 32)
    with torch.cuda.device(x.get_device()):
        softmax_kernel[((rows + group - 1) // group,)](
            out, x, rows, width, stride, ROWS=group, BLOCK=block, WIDE=bool(width > block), num_warps=warps
        )
    return out
