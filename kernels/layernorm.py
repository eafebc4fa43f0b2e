"""y = (x - mean) / sqrt(variance + eps) * weight + bias, over the last dimension.

The maths is in fp32 and rounds once. The variance is taken about the mean, since E[x²] - E[x]² cancels
when the mean is large. A row that fits in a block is read once, and a wider one three times.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _affine(
    normal: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    y = normal * tl.load(weight_ptr + column, column < width).to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + column, column < width).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["rows"])
def layernorm_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    x_ptr += row * stride
    out_ptr += row * width
    eps = tl.cast(eps, tl.float32)  # Inductor passes fp64
    if WIDE:
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, width, BLOCK):
            at = start + column
            total += tl.load(x_ptr + at, (row < rows) & (at < width), 0.0).to(tl.float32)
        mean = tl.sum(total, 1, keep_dims=True) / width
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, width, BLOCK):
            at = start + column
            mask = (row < rows) & (at < width)
            centred = tl.where(mask, tl.load(x_ptr + at, mask).to(tl.float32) - mean, 0.0)
            squares += centred * centred
        inverse = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
        for start in range(0, width, BLOCK):
            at = start + column
            mask = (row < rows) & (at < width)
            centred = tl.load(x_ptr + at, mask).to(tl.float32) - mean
            tl.store(out_ptr + at, _affine(centred * inverse, weight_ptr, bias_ptr, at, width), mask)
    else:
        mask = (row < rows) & (column < width)
        x = tl.load(x_ptr + column, mask, 0.0).to(tl.float32)
        centred = tl.where(column < width, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
        inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / width + eps)
        tl.store(out_ptr + column, _affine(centred * inverse, weight_ptr, bias_ptr, column, width), mask)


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


def supports(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float = 1e-5) -> bool:
    return (
        x.dtype in DTYPES
        and x.ndim > 0
        and x.shape[-1] < 2**30
        and (weight.shape, weight.dtype, weight.device) == (x.shape[-1:], x.dtype, x.device)
        and (bias is None or (bias.shape, bias.dtype, bias.device) == (weight.shape, x.dtype, x.device))
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # autocast returns fp32
    )


def kernel_fn(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float = 1e-5
) -> torch.Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.numel() == 0:
        return out
    width = x.shape[-1]
    rows, stride = x.numel() // width, width
    if not x.is_contiguous():
        x = x.reshape(rows, width)
        x = x if x.stride(1) == 1 else x.contiguous()
        stride = x.stride(0)
    bias = None if bias is None else bias.contiguous()
    block = _power_of_two(width, MAX_BLOCK)
    group = max(TILE // block, 1)
    warps = min(max(group * block // (32 * PER_THREAD), 1), 32)
    with torch.cuda.device(x.get_device()):
        layernorm_kernel[((rows + group - 1) // group,)](
            out,
            x,
            weight.contiguous(),
            bias,
            rows,
            width,
            stride,
            eps,
            ROWS=group,
            BLOCK=block,
            WIDE=bool(width > block),
            num_warps=warps,
        )
    return out
