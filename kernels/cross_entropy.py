"""The mean of logsumexp(row) - row[target], over the rows whose target is not -100.

The logits are read once, in their own dtype, and the maths is in fp32. Rows too few to fill the GPU are cut
into parts. A target out of range gives NaN, since raising would need the host to wait for the device.

The backward reads them once more, for (softmax(row) - onehot(target)) * dloss / count. It gets the logsumexp
as a maximum and a sum, since one number would round away what matters when the logits are large.

An ignored row is read only if a gradient is needed: as in PyTorch, that is NaN where its softmax is, else 0.
"""

from typing import Any

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # unlike exp, exp2 spends nothing on subnormal results
LOWEST = tl.constexpr(-3.4028234663852886e38)
IGNORED = tl.constexpr(-100)


@triton.jit
def _peel(
    first: tl.tensor, count: tl.tensor, ALIGN: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """With an odd width, most rows start off a vector's boundary. This cuts `count` elements into a body of
    aligned vectors, and edges on either side. Returns the body's start and size, and the edges' columns."""
    start = (first + ALIGN - 1) // ALIGN * ALIGN
    head = tl.minimum(start - first, count).to(tl.int32)
    body = (count - head) // ALIGN * ALIGN
    edge = tl.arange(0, LANES)
    return start, body, tl.where(edge < head, edge, edge + body)


@triton.jit(do_not_specialize=["rows"])
def row_loss_kernel(
    stats_ptr: tl.tensor, chosen_ptr: tl.tensor, logits_ptr: tl.tensor, targets_ptr: tl.tensor,
    rows: tl.tensor, width: tl.tensor, stride: tl.tensor, span: tl.tensor,
    READ_IGNORED: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    VECTOR: tl.constexpr = min(ALIGN, 8)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    part, parts = tl.program_id(1), tl.num_programs(1)
    target = tl.load(targets_ptr + row, row < rows, IGNORED)
    chosen = tl.load(logits_ptr + row * stride + target, (target >= 0) & (target < width), float("nan"))
    read = row < rows if READ_IGNORED else target != IGNORED
    first, count = row * stride + part * span, tl.where(read, tl.minimum(span, width - part * span), 0)
    start, body, edge = _peel(first, count, ALIGN, BLOCK // VECTOR)
    edges = tl.load(logits_ptr + first + edge, edge < count, -float("inf")).to(tl.float32)

    # Each vector keeps its own maximum and sum, so threads do not talk inside the loop.
    # The maximum starts finite, so that a vector of -inf adds 0 and not NaN.
    peaks = tl.maximum(edges, LOWEST)
    totals = tl.exp2((edges - peaks) * LOG2_E)
    column = tl.arange(0, BLOCK // VECTOR)[None, :, None] * VECTOR + tl.arange(0, VECTOR)[None, None, :]
    body_ptr, left = logits_ptr + start[:, :, None] + column, body[:, :, None]
    for step in tl.range((tl.max(body) + BLOCK - 1) // BLOCK, num_stages=STAGES):
        x = tl.load(body_ptr + step * BLOCK, step * BLOCK + column < left, -float("inf")).to(tl.float32)
        higher = tl.maximum(peaks, tl.max(x, 2))
        totals *= tl.exp2((peaks - higher) * LOG2_E)
        totals += tl.sum(tl.exp2((x - higher[:, :, None]) * LOG2_E), 2)
        peaks = higher

    peak = tl.max(peaks, 1, keep_dims=True)
    total = tl.sum(totals * tl.exp2((peaks - peak) * LOG2_E), 1, keep_dims=True)
    tl.store(stats_ptr + row * parts + part, peak, row < rows)
    tl.store(stats_ptr + (rows + row) * parts + part, total, row < rows)
    tl.store(chosen_ptr + row, chosen, row < tl.where(part == 0, rows, 0))


@triton.jit
def _join_parts(
    stats_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row's maximum, and its sum of exp(x - maximum)."""
    part = tl.arange(0, PARTS)[None, :]
    peak = tl.load(stats_ptr + row * PARTS + part, row < rows, 0.0)
    total = tl.load(stats_ptr + (rows + row) * PARTS + part, row < rows, 1.0)
    if PARTS > 1:
        highest = tl.max(peak, 1, keep_dims=True)
        peak, total = highest, tl.sum(total * tl.exp2((peak - highest) * LOG2_E), 1, keep_dims=True)
    return peak, total


@triton.jit(do_not_specialize=["rows"])
def mean_kernel(
    out_ptr: tl.tensor, count_ptr: tl.tensor, stats_ptr: tl.tensor, chosen_ptr: tl.tensor,
    targets_ptr: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    losses = tl.full((ROWS, 1), 0.0, tl.float32)
    counts = tl.full((ROWS, 1), 0, tl.int32)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        counted = tl.load(targets_ptr + row, row < rows, IGNORED) != IGNORED
        chosen = tl.load(chosen_ptr + row, row < rows, 0.0).to(tl.float32)
        peak, total = _join_parts(stats_ptr, row, rows, PARTS)
        losses += tl.where(counted, (peak - chosen) + tl.log(total), 0.0)
        counts += counted.to(tl.int32)
    count = tl.sum(counts)
    tl.store(out_ptr, tl.sum(losses) / count)
    if count_ptr is not None:
        tl.store(count_ptr, count)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    out_ptr: tl.tensor, dloss_ptr: tl.tensor, logits_ptr: tl.tensor, targets_ptr: tl.tensor,
    stats_ptr: tl.tensor, count_ptr: tl.tensor, rows: tl.tensor, width: tl.tensor, gap: tl.tensor,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = (width + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % blocks
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    logits_ptr += row * gap
    start, body, edge = _peel(row * width, width, ALIGN, 2 * ALIGN)
    target = tl.load(targets_ptr + row, row < rows, IGNORED)
    counted = target != IGNORED
    peak, total = _join_parts(stats_ptr, row, rows, PARTS)
    scale = tl.load(dloss_ptr).to(tl.float32) / tl.load(count_ptr)
    scale = tl.where(counted, tl.where((target >= 0) & (target < width), scale, float("nan")), 0.0)
    inverse = 1 / total

    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < body)
    x = tl.load(logits_ptr + start + column, mask & counted, -float("inf"))
    p = tl.exp2((x.to(tl.float32) - peak) * LOG2_E) * inverse
    is_target = column == (row * width + target - start).to(tl.int32)
    tl.store(out_ptr + start + column, tl.where(is_target, p - 1, p) * scale, mask)
    if block == 0:
        edge_mask = (row < rows) & (edge < width)
        edges = tl.load(logits_ptr + row * width + edge, edge_mask).to(tl.float32)
        edges = tl.exp2((edges - peak) * LOG2_E) * inverse
        tl.store(out_ptr + row * width + edge, tl.where(edge == target, edges - 1, edges) * scale, edge_mask)


BLOCK = 8192  # elements that a program reads at once, of one row or of several narrow ones
WARPS = 16
TUNABLES = {"BLOCK": [1024, 2048, 4096, 8192, 16384], "WARPS": [2, 4, 8, 16]}

BACKWARD = True
BACKWARD_BLOCK = 4096
CACHE_LINE = 64  # elements
FILL = 4  # programs for each multiprocessor, when rows are cut
MAX_PARTS = 32
PREFETCH_BYTES = 64 * 1024  # of shared memory
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _power_of_two(n: int, limit: int) -> int:
    """The first power of two to reach n or the limit."""
    power = 1
    while power < n and power < limit:
        power *= 2
    return power


def _tiling(width: int, tile: int) -> tuple[int, int, int]:
    """The alignment, and a tile's rows and columns. A wide row's body is aligned to whole cache lines."""
    block = _power_of_two(width, tile)
    return CACHE_LINE if width > tile else 8 if block >= 128 else 1, tile // block, block


def _parts(logits: torch.Tensor) -> int:
    rows, width = logits.shape
    if width <= 2 * BLOCK or not logits.is_cuda:
        return 1
    programs = FILL * torch.cuda.get_device_properties(logits.device).multi_processor_count
    return _power_of_two(min(programs // rows, width // BLOCK), MAX_PARTS)


def _forward(
    logits: torch.Tensor, targets: torch.Tensor, upcast: bool, count: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the maximum and the sum of each part of each row."""
    rows, width = logits.shape
    dtype = torch.float32 if upcast or torch.is_autocast_enabled(logits.device.type) else logits.dtype
    if rows == 0:
        return logits.new_full((), float("nan"), dtype=dtype), logits.new_empty(0)
    parts = _parts(logits)
    span = (width + 64 * parts - 1) // (64 * parts) * 64
    align, group, block = _tiling(width, BLOCK)
    stages = min(1 + PREFETCH_BYTES // (BLOCK * logits.element_size()), 4) if width > 2 * BLOCK else 1
    stats, chosen = logits.new_empty((2, rows, parts), dtype=torch.float32), logits.new_empty(rows)
    out = logits.new_empty((), dtype=dtype)
    with torch.cuda.device(logits.get_device()):
        row_loss_kernel[((rows + group - 1) // group, parts)](
            stats, chosen, logits, targets, rows, width, logits.stride(0), span,
            READ_IGNORED=count is not None, ALIGN=align, ROWS=group, BLOCK=block, STAGES=stages,
            num_warps=WARPS,
        )  # fmt: skip
        mean_kernel[(1,)](
            out, count, stats, chosen, targets, rows, ROWS=4096 // parts, PARTS=parts, num_warps=32
        )
    return out, stats


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, upcast: bool) -> torch.Tensor:
        count = targets.new_empty((), dtype=torch.int32)
        loss, stats = _forward(logits, targets, upcast, count)
        ctx.save_for_backward(logits, targets, stats, count)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("this cross-entropy kernel has no second derivative")
        logits, targets, stats, count = ctx.saved_tensors
        rows, width = logits.shape
        out = logits.new_empty((rows, width))
        if rows == 0:
            return out, None, None
        align, group, block = _tiling(width, BACKWARD_BLOCK)
        with torch.cuda.device(logits.get_device()):
            backward_kernel[((rows + group - 1) // group * ((width + block - 1) // block),)](
                out, dloss, logits, targets, stats, count, rows, width, logits.stride(0) - width,
                ALIGN=align, ROWS=group, BLOCK=block, PARTS=_parts(logits), num_warps=8,
            )  # fmt: skip
        return out, None, None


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


def kernel_fn(logits: torch.Tensor, targets: torch.Tensor, upcast: bool = False) -> Any:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    if logits.requires_grad and torch.is_grad_enabled():
        return CrossEntropy.apply(logits, targets.contiguous(), upcast)
    return _forward(logits, targets.contiguous(), upcast)[0]
