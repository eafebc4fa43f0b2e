"""The mean of logsumexp(row) - row[target], over the rows whose target is not -100.

The logits are read once, in their own dtype, and an ignored row is not read. The maths is in fp32.
A target out of range gives NaN, since raising would need the host to wait for the device.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def row_loss_kernel(
    loss_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets_ptr + row)
    loss = 0.0
    if target != -100:
        # With an odd width most rows start off a 16-byte boundary. So a row is a body of whole, aligned
        # vectors of 8, and up to 7 elements on either side of it.
        first = row * stride
        aligned = (first + 7) // 8 * 8
        head = tl.minimum(aligned - first, width).to(tl.int32)
        body = (width - head) // 8 * 8
        in_range = (target >= 0) & (target < width)
        chosen = tl.load(logits_ptr + first + target, in_range, float("nan")).to(tl.float32)
        edge = tl.arange(0, 16)
        edge = tl.where(edge < head, edge, edge + body)
        edges = tl.load(logits_ptr + first + edge, edge < width, -float("inf")).to(tl.float32)

        # Each vector lane keeps its own maximum and sum, so threads do not talk inside the loop.
        # The maximum starts finite, so that a vector of -inf adds 0 and not NaN.
        column = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        peaks = tl.full((BLOCK // 8,), -3.4028234663852886e38, tl.float32)
        totals = tl.zeros((BLOCK // 8,), tl.float32)
        for step in range(tl.cdiv(body, BLOCK)):
            at = step * BLOCK + column
            x = tl.load(logits_ptr + aligned + at, at < body, -float("inf")).to(tl.float32)
            higher = tl.maximum(peaks, tl.max(x, 1))
            totals = totals * _exp(peaks - higher) + tl.sum(_exp(x - higher[:, None]), 1)
            peaks = higher

        peak = tl.maximum(tl.max(peaks), tl.max(edges))
        total = tl.sum(totals * _exp(peaks - peak)) + tl.sum(_exp(edges - peak))
        loss = (peak - chosen) + tl.log(total)
    tl.store(loss_ptr + row, loss)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # unlike tl.exp, this spends nothing on subnormal results


@triton.jit(do_not_specialize=["rows"])
def mean_kernel(
    out_ptr: tl.tensor, loss_ptr: tl.tensor, targets_ptr: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> None:
    total = tl.zeros((BLOCK,), tl.float32)
    count = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        total += tl.load(loss_ptr + row, row < rows, 0.0)
        count += (tl.load(targets_ptr + row, row < rows, -100) != -100).to(tl.int32)
    tl.store(out_ptr, tl.sum(total) / tl.sum(count))


BLOCK = 4096
WARPS = 8
TUNABLES = {"BLOCK": [1024, 2048, 4096, 8192, 16384], "WARPS": [2, 4, 8, 16]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def supports(logits: torch.Tensor, targets: torch.Tensor, upcast: bool = False) -> bool:
    return (
        logits.dtype in DTYPES
        and targets.dtype == torch.int64
        and targets.device == logits.device
        and logits.ndim == 2
        and targets.shape == logits.shape[:1]
        and logits.shape[0] < 2**30
        and 0 < logits.shape[1] < 2**30
    )


def kernel_fn(logits: torch.Tensor, targets: torch.Tensor, upcast: bool = False) -> torch.Tensor:
    rows, width = logits.shape
    dtype = torch.float32 if upcast or torch.is_autocast_enabled(logits.device.type) else logits.dtype
    if rows == 0:
        return logits.new_full((), float("nan"), dtype=dtype)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    targets = targets.contiguous()
    losses = logits.new_empty(rows, dtype=torch.float32)
    out = logits.new_empty((), dtype=dtype)
    with torch.cuda.device(logits.get_device()):
        row_loss_kernel[(rows,)](
            losses, logits, targets, width, logits.stride(0), BLOCK=BLOCK, num_warps=WARPS
        )
        mean_kernel[(1,)](out, losses, targets, rows, BLOCK=4096, num_warps=16)
    return out
