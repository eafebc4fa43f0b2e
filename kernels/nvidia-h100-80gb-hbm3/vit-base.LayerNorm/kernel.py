"""y = (s - mean) / sqrt(variance + eps) * (offset + weight) + bias, over the last dimension.

s is x, plus any residual, rounded to x's dtype. The rest of the maths is in fp32 and rounds once. The
variance is taken about the mean, since E[s²] - E[s]² cancels when the mean is large. A row that fits in a
block is read once in each direction. A wider one is read three times forward, and twice backward.

With n = (s - mean) * inverse and g = dy * (offset + weight), the gradients are
    dx = dresidual = (g - mean(g) - n * mean(g * n)) * inverse + ds
    dweight = the sum over rows of dy * n        dbias = the sum over rows of dy
"""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _load_sum(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, at: tl.tensor, mask: tl.tensor, EVICT: tl.constexpr
) -> tl.tensor:
    x = tl.load(x_ptr, mask, 0.0, eviction_policy=EVICT)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + at, mask, 0.0, eviction_policy=EVICT)
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
    return x.to(tl.float32)


@triton.jit
def _affine(
    normal: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    column: tl.tensor, width: tl.tensor, offset: tl.tensor,
) -> tl.tensor:  # fmt: skip
    y = normal * (offset + tl.load(weight_ptr + column, column < width).to(tl.float32))
    if bias_ptr is not None:
        y += tl.load(bias_ptr + column, column < width).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["rows"])
def layernorm_kernel(
    out_ptr: tl.tensor, sum_ptr: tl.tensor, stats_ptr: tl.tensor,
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    rows: tl.tensor, width: tl.tensor, stride: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    width, stride = width // ALIGN * ALIGN, stride // ALIGN * ALIGN  # Triton only sees multiples of 16
    eps, offset = tl.cast(eps, tl.float32), tl.cast(offset, tl.float32)  # Inductor passes fp64
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    x_ptr += row * stride
    out_ptr += row * width
    if WIDE:
        total = tl.full((ROWS, BLOCK), 0.0, tl.float32)
        for start in range(0, width, BLOCK):
            at = start + column
            total += _load_sum(x_ptr + at, residual_ptr, row * width + at, (row < rows) & (at < width), "")
        mean = tl.sum(total, 1, keep_dims=True) / width
        squares = tl.full((ROWS, BLOCK), 0.0, tl.float32)
        for start in range(0, width, BLOCK):
            at = start + column
            mask = (row < rows) & (at < width)
            s = _load_sum(x_ptr + at, residual_ptr, row * width + at, mask, "")
            centred = tl.where(mask, s - mean, 0.0)
            squares += centred * centred
        inverse = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
        for start in range(0, width, BLOCK):
            at = start + column
            mask = (row < rows) & (at < width)
            s = _load_sum(x_ptr + at, residual_ptr, row * width + at, mask, "evict_first")
            if sum_ptr is not None:
                tl.store(sum_ptr + row * width + at, s, mask)
            y = _affine((s - mean) * inverse, weight_ptr, bias_ptr, at, width, offset)
            tl.store(out_ptr + at, y, mask)
    else:
        mask = (row < rows) & (column < width)
        s = _load_sum(x_ptr + column, residual_ptr, row * width + column, mask, "")
        if sum_ptr is not None:
            tl.store(sum_ptr + row * width + column, s, mask)
        mean = tl.sum(s, 1, keep_dims=True) / width
        centred = tl.where(column < width, s - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / width + eps)
        tl.store(
            out_ptr + column, _affine(centred * inverse, weight_ptr, bias_ptr, column, width, offset), mask
        )
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, mean, row < rows)
        tl.store(stats_ptr + 2 * row + 1, inverse, row < rows)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    dx_ptr: tl.tensor, partial_ptr: tl.tensor, dy_ptr: tl.tensor, ds_ptr: tl.tensor,
    s_ptr: tl.tensor, weight_ptr: tl.tensor, stats_ptr: tl.tensor, sums_ptr: tl.tensor,
    rows: tl.tensor, width: tl.tensor, offset: tl.tensor,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # A program keeps to one block of columns, and leaves its rows' share of dweight and dbias in `partial`.
    width = width // ALIGN * ALIGN
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    share, shares = tl.program_id(1), tl.num_programs(1)
    scale = tl.cast(offset, tl.float32) + tl.load(weight_ptr + column, column < width, 0.0).to(tl.float32)
    dweight = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    dbias = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for group in tl.range(share, (rows + ROWS - 1) // ROWS, shares, num_stages=STAGES):
        row = tl.cast(group, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, mask = row * width + column, (row < rows) & (column < width)
        mean = tl.load(stats_ptr + 2 * row, row < rows, 0.0)
        inverse = tl.load(stats_ptr + 2 * row + 1, row < rows, 0.0)
        s = tl.load(s_ptr + at, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        dy = tl.load(dy_ptr + at, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        normal, g = (s - mean) * inverse, dy * scale
        dweight += dy * normal
        dbias += dy
        if dx_ptr is not None:
            if ds_ptr is not None:
                ds = tl.load(ds_ptr + at, mask, 0.0, eviction_policy="evict_first")
            if sums_ptr is None:
                total, dot = tl.sum(g, 1, keep_dims=True), tl.sum(g * normal, 1, keep_dims=True)
            else:
                total = tl.load(sums_ptr + 2 * row, row < rows, 0.0)
                dot = tl.load(sums_ptr + 2 * row + 1, row < rows, 0.0)
            dx = (g - total / width - normal * (dot / width)) * inverse
            if ds_ptr is not None:
                dx += ds.to(tl.float32)
            tl.store(dx_ptr + at, dx, mask)
    if partial_ptr is not None:
        partial_ptr += share.to(tl.int64) * 2 * width + column
        tl.store(partial_ptr, tl.sum(dweight, 0, keep_dims=True), column < width)
        tl.store(partial_ptr + width, tl.sum(dbias, 0, keep_dims=True), column < width)


@triton.jit
def wide_sums_kernel(
    sums_ptr: tl.tensor, dy_ptr: tl.tensor, s_ptr: tl.tensor, weight_ptr: tl.tensor, stats_ptr: tl.tensor,
    width: tl.tensor, offset: tl.tensor, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    width = width // ALIGN * ALIGN
    row = tl.program_id(0).to(tl.int64)
    mean, inverse = tl.load(stats_ptr + 2 * row), tl.load(stats_ptr + 2 * row + 1)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    dot = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        scale = tl.cast(offset, tl.float32) + tl.load(weight_ptr + at, at < width, 0.0).to(tl.float32)
        g = tl.load(dy_ptr + row * width + at, at < width, 0.0).to(tl.float32) * scale
        total += g
        dot += g * ((tl.load(s_ptr + row * width + at, at < width, 0.0).to(tl.float32) - mean) * inverse)
    tl.store(sums_ptr + 2 * row, tl.sum(total))
    tl.store(sums_ptr + 2 * row + 1, tl.sum(dot))


@triton.jit(do_not_specialize=["shares"])
def add_shares_kernel(
    dweight_ptr: tl.tensor, dbias_ptr: tl.tensor, partial_ptr: tl.tensor, shares: tl.tensor, width: tl.tensor,
    SHARES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column, which = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    total = tl.full((SHARES, BLOCK), 0.0, tl.float32)
    for first in range(0, shares, SHARES):
        share = first + tl.arange(0, SHARES)[:, None].to(tl.int64)
        mask = (share < shares) & (column < width)
        total += tl.load(partial_ptr + (2 * share + which) * width + column, mask, 0.0)
    gradient = tl.sum(total, 0)
    if which == 0:
        tl.store(dweight_ptr + column, gradient, column < width)
    else:
        tl.store(dbias_ptr + column, gradient, column < width)


TILE = 2048  # narrow rows share a program until it holds this many elements
PER_THREAD = 16  # elements that a thread holds, which sets the number of warps
MAX_BLOCK = 16384  # a wider row is read in blocks
TUNABLES = {
    "TILE": [512, 1024, 2048, 4096, 8192],
    "PER_THREAD": [8, 16, 32, 64],
    "MAX_BLOCK": [4096, 8192, 16384, 32768],
}

BACKWARD = True
BACKWARD_TILE = 4096
BACKWARD_PER_THREAD = 32
BACKWARD_MAX_BLOCK = 8192
BACKWARD_LOAD = 8192  # elements in the tiles of the programs that share a multiprocessor
STAGES = 3
PREFETCH_BYTES = 96 * 1024  # of shared memory, which every GPU since Ampere has
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _power_of_two(n: int, limit: int) -> int:
    """The first power of two to reach n or the limit."""
    power = 1
    while power < n and power < limit:
        power *= 2
    return power


def _warps(tile: int) -> int:
    """In a large tile a thread holds twice its share, or too few programs would fit a multiprocessor."""
    warps = tile // (32 * PER_THREAD)
    return min(warps // 2, 32) if warps > 8 else max(warps, 1)


def _contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _forward(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None,
    eps: float, offset: float, keep_sum: bool, stats: torch.Tensor | None = None,
) -> tuple[torch.Tensor, Any]:  # fmt: skip
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    s = torch.empty_like(out) if keep_sum else None
    if x.numel() == 0:
        return out, s
    width = x.shape[-1]
    rows, stride = x.numel() // width, width
    if not x.is_contiguous():
        x = x.reshape(rows, width)
        x = x if x.stride(1) == 1 else x.contiguous()
        stride = x.stride(0)
    block = _power_of_two(width, MAX_BLOCK)
    group = max(TILE // block, 1)
    with torch.cuda.device(x.get_device()):
        layernorm_kernel[((rows + group - 1) // group,)](
            out, s, stats, x, _contiguous(residual), weight.contiguous(), _contiguous(bias),
            rows, width, stride, eps, offset,
            ALIGN=8 if width % 8 == 0 and stride % 8 == 0 else 1, ROWS=group, BLOCK=block,
            WIDE=bool(width > block), num_warps=_warps(group * block),
        )  # fmt: skip
    return out, s


def _backward(
    dy: torch.Tensor, ds: torch.Tensor | None, s: torch.Tensor, weight: torch.Tensor, stats: torch.Tensor,
    offset: float, needs_dx: bool, needs_affine: bool,
) -> tuple[torch.Tensor | None, ...]:  # fmt: skip
    """dx, dweight and dbias. Every tensor is contiguous."""
    dx = torch.empty_like(s) if needs_dx else None
    if s.numel() == 0:
        return dx, torch.zeros_like(weight), torch.zeros_like(weight)
    rows, width = stats.numel() // 2, s.shape[-1]
    align = 8 if width % 8 == 0 else 1
    block = _power_of_two(width, BACKWARD_MAX_BLOCK) if width <= BACKWARD_MAX_BLOCK else BACKWARD_TILE
    blocks, group = (width + block - 1) // block, max(BACKWARD_TILE // block, 1)
    tile = group * block
    processors = torch.cuda.get_device_properties(s.device).multi_processor_count if s.is_cuda else 2
    programs = processors * max(BACKWARD_LOAD // tile, 1)
    shares = min(max(programs // blocks, 1), (rows + group - 1) // group)
    stage_bytes = tile * s.element_size() * (2 if ds is None else 3)
    partial = stats.new_empty(shares, 2, width) if needs_affine else None
    sums = torch.empty_like(stats) if needs_dx and blocks > 1 else None
    with torch.cuda.device(s.get_device()):
        if sums is not None:
            wide_sums_kernel[(rows,)](
                sums, dy, s, weight, stats, width, offset, ALIGN=align, BLOCK=4096, num_warps=8
            )
        backward_kernel[(blocks, shares)](
            dx, partial, dy, ds, s, weight, stats, sums, rows, width, offset,
            ALIGN=align, ROWS=group, BLOCK=block, STAGES=min(STAGES, 1 + PREFETCH_BYTES // stage_bytes),
            num_warps=min(max(tile // (32 * BACKWARD_PER_THREAD), 1), 16),
        )  # fmt: skip
        if partial is None:
            return dx, None, None
        dweight, dbias = torch.empty_like(weight), torch.empty_like(weight)
        depth, columns = (512, 32) if s.is_cuda else (4, 4096)
        add_shares_kernel[((width + columns - 1) // columns, 2)](
            dweight, dbias, partial, shares, width, SHARES=depth, BLOCK=columns, num_warps=16
        )
    return dx, dweight, dbias


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None,
        residual: torch.Tensor | None, eps: float, offset: float, keep_sum: bool,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        stats = x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)  # each row's mean and inverse
        out, s = _forward(x, weight, bias, residual, eps, offset, residual is not None, stats)
        ctx.save_for_backward(x if s is None else s, weight, stats)
        ctx.offset = offset
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return (out, s) if keep_sum else out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this layernorm kernel has no second derivative")
        dy, ds = (*gradients, None)[:2]
        for_x, for_weight, for_bias, for_residual = ctx.needs_input_grad[:4]
        dx, dweight, dbias = ds, None, None
        if dy is not None:
            s, weight, stats = ctx.saved_tensors
            dx, dweight, dbias = _backward(
                dy.contiguous(), _contiguous(ds), s.contiguous(), weight.contiguous(), stats,
                ctx.offset, for_x or for_residual, for_weight or for_bias,
            )  # fmt: skip
        found = (dx, dweight, dbias, dx, None, None, None)
        return tuple(value if ctx.needs_input_grad[i] else None for i, value in enumerate(found))


def supports(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float = 1e-5, offset: float = 0.0,
    residual: torch.Tensor | None = None, keep_sum: bool = False,
) -> bool:  # fmt: skip
    return (
        x.dtype in DTYPES
        and x.ndim > 0
        and x.shape[-1] < 2**30
        and (weight.shape, weight.dtype, weight.device) == (x.shape[-1:], x.dtype, x.device)
        and (bias is None or (bias.shape, bias.dtype, bias.device) == (weight.shape, x.dtype, x.device))
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # autocast returns fp32
        and (
            not keep_sum
            if residual is None
            else (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
        )
    )


def kernel_fn(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float = 1e-5, offset: float = 0.0,
    residual: torch.Tensor | None = None, keep_sum: bool = False,
) -> Any:  # fmt: skip
    tensors = (x, weight, bias, residual)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return LayerNorm.apply(*tensors, eps, offset, keep_sum)
    out, s = _forward(*tensors, eps, offset, keep_sum)
    return (out, s) if keep_sum else out
