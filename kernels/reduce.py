"""The sum over one dimension. x is read once, and summed in fp32 in a fixed order."""

import math

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["outputs"])
def sum_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    outputs: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # x is [outer, length, inner], and the result is [outer, inner].
    index = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    x_ptr += (index // inner * length * inner + index % inner)[:, None]
    total = tl.zeros((OUTPUTS, BLOCK), tl.float32)
    for step in range(tl.cdiv(tl.cast(length, tl.int64), BLOCK)):
        at = tl.cast(step, tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
        total += tl.load(x_ptr + at * inner, (index < outputs)[:, None] & (at < length), 0.0).to(tl.float32)
    tl.store(out_ptr + index, tl.sum(total, 1), index < outputs)


TILE = 4096  # elements that a program reads at once
WARPS = 8
TUNABLES = {"TILE": [1024, 2048, 4096, 8192, 16384], "WARPS": [2, 4, 8, 16]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _power_of_two(n: int, limit: int) -> int:
    """The first power of two to reach n or the limit."""
    power = 1
    while power < n and power < limit:
        power *= 2
    return power


def supports(x: torch.Tensor, dim: int = -1) -> bool:
    return (
        x.dtype in DTYPES
        and isinstance(dim, int)
        and -x.ndim <= dim < x.ndim
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # autocast returns fp32
    )


def kernel_fn(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    dim %= x.ndim
    out = x.new_empty(x.shape[:dim] + x.shape[dim + 1 :])
    if x.numel() == 0:
        return out.zero_()
    outputs, length, inner = out.numel(), x.shape[dim], math.prod(x.shape[dim + 1 :])
    # A tile spans up to 64 neighbours in memory before it runs along the summed dimension.
    block = _power_of_two(length, TILE // _power_of_two(inner, 64))
    group = TILE // block
    with torch.cuda.device(x.get_device()):
        sum_kernel[((outputs + group - 1) // group,)](
            out, x.contiguous(), outputs, length, inner, OUTPUTS=group, BLOCK=block, num_warps=WARPS
        )
    return out
