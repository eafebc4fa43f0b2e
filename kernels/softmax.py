"""y = exp(x - max(x)) / sum(exp(x - max(x))), over the last dimension, and dx = y * (dy - sum(dy * y)).

The maths is in fp32 and rounds once. A row that fits in a block is read once. A wider one is read a second
time, from its end, while the caches still hold it. Wide rows too few to fill the GPU are cut into parts.
"""

from typing import Any

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # unlike exp, exp2 spends nothing on subnormal results
LOWEST = tl.constexpr(-3.4028234663852886e38)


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
def softmax_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, rows: tl.tensor, width: tl.tensor, gap: tl.tensor,
    ALIGN: tl.constexpr, EDGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x_ptr += row * gap
    if EDGES:
        start, body, edge = _peel(row * width, width, ALIGN, BLOCK // 8)
        edge_at, edge_mask = row * width + edge, (row < rows) & (edge < width)
        edges = tl.load(x_ptr + edge_at, edge_mask, -float("inf")).to(tl.float32)
    else:
        body = width // ALIGN * ALIGN  # Triton only sees multiples of 16
        start = row * body
    column = tl.arange(0, BLOCK)[None, :]
    at, mask = start + column, (row < rows) & (column < body)
    x = tl.load(x_ptr + at, mask, -float("inf")).to(tl.float32)
    if EDGES:  # each vector takes in an element of the edges
        peaks = tl.maximum(tl.max(tl.reshape(x, (ROWS, BLOCK // 8, 8)), 2), edges)
        peak = tl.max(peaks, 1, keep_dims=True)
        weights, edges = tl.exp2((x - peak) * LOG2_E), tl.exp2((edges - peak) * LOG2_E)
        total = tl.sum(tl.sum(tl.reshape(weights, (ROWS, BLOCK // 8, 8)), 2) + edges, 1, keep_dims=True)
        tl.store(out_ptr + edge_at, edges * (1 / total), edge_mask)
    else:
        weights = tl.exp2((x - tl.max(x, 1, keep_dims=True)) * LOG2_E)
        total = tl.sum(weights, 1, keep_dims=True)
    tl.store(out_ptr + at, weights * (1 / total), mask)


@triton.jit
def wide_kernel(
    out_ptr: tl.tensor, new_stats_ptr: tl.tensor, stats_ptr: tl.tensor, x_ptr: tl.tensor,
    width: tl.tensor, gap: tl.tensor, span: tl.tensor,
    ALIGN: tl.constexpr, BLOCK: tl.constexpr, MAX_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    # Rows in parts take two launches: one leaves each part's maximum and sum, and one writes the result.
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    x_ptr += row * gap
    first, count = row * width + part * span, tl.minimum(span, width - part * span)
    start, body, edge = _peel(first, count, ALIGN, BLOCK // 8)
    edges = tl.load(x_ptr + first + edge, edge < count, -float("inf")).to(tl.float32)
    column = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    steps = (body + BLOCK - 1) // BLOCK
    if stats_ptr is None:
        # Each vector keeps its own maximum and sum, so threads do not talk inside the loop.
        # The maximum starts finite, so that a vector of -inf adds 0 and not NaN.
        peaks = tl.maximum(edges, LOWEST)
        totals = tl.exp2((edges - peaks) * LOG2_E)
        for step in range(steps):
            at = step * BLOCK + column
            x = tl.load(x_ptr + start + at, at < body, -float("inf"), eviction_policy="evict_last")
            x = x.to(tl.float32)
            higher = tl.maximum(peaks, tl.max(x, 1))
            totals *= tl.exp2((peaks - higher) * LOG2_E)
            totals += tl.sum(tl.exp2((x - higher[:, None]) * LOG2_E), 1)
            peaks = higher
    else:
        other = tl.arange(0, MAX_PARTS)
        peaks = tl.load(stats_ptr + 2 * (row * parts + other), other < parts, LOWEST)
        totals = tl.load(stats_ptr + 2 * (row * parts + other) + 1, other < parts, 0.0)
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp2((peaks - peak) * LOG2_E))
    if out_ptr is None:
        tl.store(new_stats_ptr + 2 * (row * parts + part), peak)
        tl.store(new_stats_ptr + 2 * (row * parts + part) + 1, total)
    else:
        inverse = 1 / total
        tl.store(out_ptr + first + edge, tl.exp2((edges - peak) * LOG2_E) * inverse, edge < count)
        for step in range(steps):
            at = (steps - 1 - step) * BLOCK + column
            x = tl.load(x_ptr + start + at, at < body, eviction_policy="evict_first").to(tl.float32)
            tl.store(out_ptr + start + at, tl.exp2((x - peak) * LOG2_E) * inverse, at < body)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    dx_ptr: tl.tensor, dy_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.tensor, width: tl.tensor,
    ALIGN: tl.constexpr, EDGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if EDGES:
        start, body, edge = _peel(row * width, width, ALIGN, BLOCK // 8)
        edge_at, edge_mask = row * width + edge, (row < rows) & (edge < width)
        edge_y = tl.load(y_ptr + edge_at, edge_mask, 0.0).to(tl.float32)
        edge_dy = tl.load(dy_ptr + edge_at, edge_mask, 0.0).to(tl.float32)
    else:
        body = width // ALIGN * ALIGN
        start = row * body
    column = tl.arange(0, BLOCK)[None, :]

    # The first block stays in registers.
    mask = (row < rows) & (column < body)
    y = tl.load(y_ptr + start + column, mask, 0.0, eviction_policy="evict_first")
    dy = tl.load(dy_ptr + start + column, mask, 0.0, eviction_policy="evict_first")
    products = y.to(tl.float32) * dy.to(tl.float32)
    if EDGES or WIDE:
        products = tl.sum(tl.reshape(products, (ROWS, BLOCK // 8, 8)), 2)
    if EDGES:
        products += edge_y * edge_dy
    if WIDE:
        steps = (width + BLOCK - 1) // BLOCK
        for step in range(1, steps):
            at = step * BLOCK + column
            more = (row < rows) & (at < body)
            more_y = tl.load(y_ptr + start + at, more, 0.0, eviction_policy="evict_last")
            more_dy = tl.load(dy_ptr + start + at, more, 0.0, eviction_policy="evict_last")
            products += tl.sum(
                tl.reshape(more_y.to(tl.float32) * more_dy.to(tl.float32), (ROWS, BLOCK // 8, 8)), 2
            )
    dot = tl.sum(products, 1, keep_dims=True)
    if EDGES:
        tl.store(dx_ptr + edge_at, edge_y * (edge_dy - dot), edge_mask)
    tl.store(dx_ptr + start + column, y.to(tl.float32) * (dy.to(tl.float32) - dot), mask)
    if WIDE:
        for step in range(1, steps):
            at = (steps - step) * BLOCK + column
            more = (row < rows) & (at < body)
            more_y = tl.load(y_ptr + start + at, more, eviction_policy="evict_first").to(tl.float32)
            more_dy = tl.load(dy_ptr + start + at, more, eviction_policy="evict_first").to(tl.float32)
            tl.store(dx_ptr + start + at, more_y * (more_dy - dot), more)


TILE = 2048  # narrow rows share a program until it holds this many elements
PER_THREAD = 16  # elements that a thread holds, which sets the number of warps
MAX_BLOCK = 16384  # a wider row is read in blocks
WIDE_BLOCK = 8192
WIDE_WARPS = 32
TUNABLES = {
    "TILE": [512, 1024, 2048, 4096, 8192],
    "PER_THREAD": [8, 16, 32, 64],
    "MAX_BLOCK": [4096, 8192, 16384, 32768],
    "WIDE_BLOCK": [8192, 16384],
    "WIDE_WARPS": [8, 16, 32],
}

BACKWARD = True
CACHE_LINE = 64  # elements
PART_BLOCK = 4096
MAX_PARTS = 64
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _power_of_two(n: int, limit: int) -> int:
    """The first power of two to reach n or the limit."""
    power = 1
    while power < n and power < limit:
        power *= 2
    return power


def _is_multiple(n: int, of: int) -> bool:
    """False for a size that torch.compile leaves open, since asking would cost a compilation."""
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(n % of == 0)
    return n % of == 0


def _tiling(width: int) -> dict[str, Any]:
    edges = bool(not _is_multiple(width, 8) and width >= 128)
    align = 8 if edges or _is_multiple(width, 8) else 1
    block = _power_of_two(width // align * align, MAX_BLOCK)
    group = max(TILE // block, 1)
    warps = min(max(group * block // (32 * PER_THREAD), 1), 32)
    return {"ALIGN": align, "EDGES": edges, "ROWS": group, "BLOCK": block, "num_warps": warps}


def _launch_wide(out: torch.Tensor, x: torch.Tensor, rows: int, width: int, gap: int) -> None:
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 4
    if 2 * rows > processors:
        wide_kernel[(rows, 1)](
            out, None, None, x, width, gap, width,
            ALIGN=CACHE_LINE, BLOCK=WIDE_BLOCK, MAX_PARTS=1, num_warps=WIDE_WARPS,
        )  # fmt: skip
        return
    blocks, most = (width + PART_BLOCK - 1) // PART_BLOCK, min(4 * processors // rows, MAX_PARTS)
    span = (blocks + most - 1) // most * PART_BLOCK
    parts = (width + span - 1) // span
    stats = x.new_empty((rows, parts, 2), dtype=torch.float32)
    for tensors in ((None, stats, None), (out, None, stats)):
        wide_kernel[(rows, parts)](
            *tensors, x, width, gap, span, ALIGN=8, BLOCK=PART_BLOCK, MAX_PARTS=MAX_PARTS, num_warps=8
        )


def _forward(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.numel() == 0:
        return out
    width = x.shape[-1]
    rows, gap = x.numel() // width, 0  # from the end of one row of x to the start of the next
    if not x.is_contiguous():
        x = x.reshape(rows, width)
        x = x if x.stride(1) == 1 else x.contiguous()
        gap = x.stride(0) - width
    with torch.cuda.device(x.get_device()):
        if width > MAX_BLOCK:
            _launch_wide(out, x, rows, width, gap)
        else:
            tiling = _tiling(width)
            softmax_kernel[((rows + tiling["ROWS"] - 1) // tiling["ROWS"],)](
                out, x, rows, width, gap, **tiling
            )
    return out


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        y = _forward(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError("this softmax kernel has no second derivative")
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        if y.numel() == 0:
            return dx
        width = y.shape[-1]
        rows, tiling = y.numel() // width, _tiling(width)
        with torch.cuda.device(y.get_device()):
            backward_kernel[((rows + tiling["ROWS"] - 1) // tiling["ROWS"],)](
                dx, dy.contiguous(), y, rows, width, WIDE=bool(width > MAX_BLOCK), **tiling
            )
        return dx


def supports(x: torch.Tensor) -> bool:
    return (
        x.dtype in DTYPES
        and x.ndim > 0
        and x.shape[-1] < 2**30
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # autocast returns fp32
    )


def kernel_fn(x: torch.Tensor) -> Any:
    return Softmax.apply(x) if x.requires_grad and torch.is_grad_enabled() else _forward(x)
