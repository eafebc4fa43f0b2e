"""y = s / sqrt(mean(s²) + eps) * (offset + weight), over the last dimension. s is x, plus any residual.

s is rounded to x's dtype. The rest of the maths is in fp32 and rounds once. In each direction, a row that
fits in a block is read once, and a wider one twice.

With n = s * inverse and g = dy * (offset + weight), the gradients are
    dx = dresidual = (g - n * mean(g * n)) * inverse + ds        dweight = the sum over rows of dy * n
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


@triton.jit(do_not_specialize=["rows"])
def rmsnorm_kernel(
    out_ptr: tl.tensor, sum_ptr: tl.tensor, inverse_ptr: tl.tensor,
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor,
    rows: tl.tensor, width: tl.tensor, stride: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    width, stride = width // ALIGN * ALIGN, stride // ALIGN * ALIGN  # Triton only sees multiples of 16
    eps, offset = tl.cast(eps, tl.float32), tl.cast(offset, tl.float32)  # Inductor passes fp64
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    x_ptr += row * stride
    if WIDE:
        squares = tl.full((ROWS, BLOCK), 0.0, tl.float32)
        for start in range(0, width, BLOCK):
            mask = (row < rows) & (start + column < width)
            s = _load_sum(x_ptr + start + column, residual_ptr, row * width + start + column, mask, "")
            squares += s * s
        inverse = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
        for start in range(0, width, BLOCK):
            at = start + column
            mask = (row < rows) & (at < width)
            s = _load_sum(x_ptr + at, residual_ptr, row * width + at, mask, "evict_first")
            scale = offset + tl.load(weight_ptr + at, at < width).to(tl.float32)
            if sum_ptr is not None:
                tl.store(sum_ptr + row * width + at, s, mask)
            tl.store(out_ptr + row * width + at, s * inverse * scale, mask)
    else:
        mask = (row < rows) & (column < width)
        s = _load_sum(x_ptr + column, residual_ptr, row * width + column, mask, "")
        weight = tl.load(weight_ptr + column, column < width)
        if sum_ptr is not None:
            tl.store(sum_ptr + row * width + column, s, mask)
        inverse = tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) / width + eps)
        tl.store(out_ptr + row * width + column, s * inverse * (offset + weight.to(tl.float32)), mask)
    if inverse_ptr is not None:
        tl.store(inverse_ptr + row, inverse, row < rows)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    dx_ptr: tl.tensor, partial_ptr: tl.tensor, dy_ptr: tl.tensor, ds_ptr: tl.tensor,
    s_ptr: tl.tensor, weight_ptr: tl.tensor, inverse_ptr: tl.tensor, dot_ptr: tl.tensor,
    rows: tl.tensor, width: tl.tensor, offset: tl.tensor,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # A program keeps to one block of columns, and leaves its rows' share of dweight in a row of `partial`.
    width = width // ALIGN * ALIGN
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    share, shares = tl.program_id(1), tl.num_programs(1)
    scale = tl.cast(offset, tl.float32) + tl.load(weight_ptr + column, column < width, 0.0).to(tl.float32)
    dweight = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for group in tl.range(share, (rows + ROWS - 1) // ROWS, shares, num_stages=STAGES):
        row = tl.cast(group, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, mask = row * width + column, (row < rows) & (column < width)
        inverse = tl.load(inverse_ptr + row, row < rows, 0.0)
        normal = tl.load(s_ptr + at, mask, 0.0, eviction_policy="evict_first").to(tl.float32) * inverse
        dy = tl.load(dy_ptr + at, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        dweight += dy * normal
        if dx_ptr is not None:
            if ds_ptr is not None:
                ds = tl.load(ds_ptr + at, mask, 0.0, eviction_policy="evict_first")
            if dot_ptr is None:
                dot = tl.sum(dy * scale * normal, 1, keep_dims=True)
            else:
                dot = tl.load(dot_ptr + row, row < rows, 0.0)
            dx = (dy * scale - normal * (dot / width)) * inverse
            if ds_ptr is not None:
                dx += ds.to(tl.float32)
            tl.store(dx_ptr + at, dx, mask)
    if partial_ptr is not None:
        partial_ptr += share.to(tl.int64) * width
        tl.store(partial_ptr + column, tl.sum(dweight, 0, keep_dims=True), column < width)


@triton.jit
def wide_dot_kernel(
    dot_ptr: tl.tensor, dy_ptr: tl.tensor, s_ptr: tl.tensor, weight_ptr: tl.tensor, inverse_ptr: tl.tensor,
    width: tl.tensor, offset: tl.tensor, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    width = width // ALIGN * ALIGN
    row = tl.program_id(0).to(tl.int64)
    inverse = tl.load(inverse_ptr + row)
    dot = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        scale = tl.cast(offset, tl.float32) + tl.load(weight_ptr + at, at < width, 0.0).to(tl.float32)
        normal = tl.load(s_ptr + row * width + at, at < width, 0.0).to(tl.float32) * inverse
        dot += tl.load(dy_ptr + row * width + at, at < width, 0.0).to(tl.float32) * scale * normal
    tl.store(dot_ptr + row, tl.sum(dot))


@triton.jit(do_not_specialize=["shares"])
def add_shares_kernel(
    out_ptr: tl.tensor, partial_ptr: tl.tensor, shares: tl.tensor, width: tl.tensor,
    SHARES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((SHARES, BLOCK), 0.0, tl.float32)
    for first in range(0, shares, SHARES):
        share = first + tl.arange(0, SHARES)[:, None].to(tl.int64)
        total += tl.load(partial_ptr + share * width + column, (share < shares) & (column < width), 0.0)
    tl.store(out_ptr + column, tl.sum(total, 0), column < width)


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
BACKWARD_MAX_BLOCK = 16384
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


def _forward(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float, offset: float,
    keep_sum: bool, inverse: torch.Tensor | None = None,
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
        rmsnorm_kernel[((rows + group - 1) // group,)](
            out, s, inverse, x, None if residual is None else residual.contiguous(), weight.contiguous(),
            rows, width, stride, eps, offset,
            ALIGN=8 if width % 8 == 0 and stride % 8 == 0 else 1, ROWS=group, BLOCK=block,
            WIDE=bool(width > block), num_warps=_warps(group * block),
        )  # fmt: skip
    return out, s


def _backward(
    dy: torch.Tensor, ds: torch.Tensor | None, s: torch.Tensor, weight: torch.Tensor, inverse: torch.Tensor,
    offset: float, needs_dx: bool, needs_dweight: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:  # fmt: skip
    """Every tensor is contiguous."""
    dx = torch.empty_like(s) if needs_dx else None
    if s.numel() == 0:
        return dx, torch.zeros_like(weight) if needs_dweight else None
    rows, width = inverse.numel(), s.shape[-1]
    align = 8 if width % 8 == 0 else 1
    block = _power_of_two(width, BACKWARD_MAX_BLOCK) if width <= BACKWARD_MAX_BLOCK else BACKWARD_TILE
    blocks, group = (width + block - 1) // block, max(BACKWARD_TILE // block, 1)
    tile = group * block
    processors = torch.cuda.get_device_properties(s.device).multi_processor_count if s.is_cuda else 2
    programs = processors * max(BACKWARD_LOAD // tile, 1)
    shares = min(max(programs // blocks, 1), (rows + group - 1) // group)
    stage_bytes = tile * s.element_size() * (2 if ds is None else 3)
    dweight = torch.empty_like(weight) if needs_dweight else None
    partial = inverse.new_empty(shares, width) if needs_dweight else None
    dot = torch.empty_like(inverse) if needs_dx and blocks > 1 else None
    with torch.cuda.device(s.get_device()):
        if dot is not None:
            wide_dot_kernel[(rows,)](
                dot, dy, s, weight, inverse, width, offset, ALIGN=align, BLOCK=4096, num_warps=8
            )
        backward_kernel[(blocks, shares)](
            dx, partial, dy, ds, s, weight, inverse, dot, rows, width, offset,
            ALIGN=align, ROWS=group, BLOCK=block, STAGES=min(STAGES, 1 + PREFETCH_BYTES // stage_bytes),
            num_warps=min(max(tile // (32 * BACKWARD_PER_THREAD), 1), 16),
        )  # fmt: skip
        if dweight is not None:
            depth, columns = (512, 32) if s.is_cuda else (4, 4096)
            add_shares_kernel[((width + columns - 1) // columns,)](
                dweight, partial, shares, width, SHARES=depth, BLOCK=columns, num_warps=16
            )
    return dx, dweight


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None,
        eps: float, offset: float, keep_sum: bool,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        inverse = x.new_empty(x.shape[:-1], dtype=torch.float32)
        out, s = _forward(x, weight, residual, eps, offset, residual is not None, inverse)
        ctx.save_for_backward(x if s is None else s, weight, inverse)
        ctx.offset = offset
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return (out, s) if keep_sum else out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this rmsnorm kernel has no second derivative")
        dy, ds = (*gradients, None)[:2]
        for_x, for_weight, for_residual = ctx.needs_input_grad[:3]
        dx, dweight = ds, None
        if dy is not None:
            s, weight, inverse = ctx.saved_tensors
            dx, dweight = _backward(
                dy.contiguous(), None if ds is None else ds.contiguous(), s.contiguous(), weight.contiguous(),
                inverse, ctx.offset, for_x or for_residual, for_weight,
            )  # fmt: skip
        return dx if for_x else None, dweight, dx if for_residual else None, None, None, None


def supports(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, offset: float = 0.0,
    residual: torch.Tensor | None = None, keep_sum: bool = False,
) -> bool:  # fmt: skip
    return (
        x.dtype in DTYPES
        and weight.dtype in DTYPES
        and weight.device == x.device
        and x.ndim > 0
        and weight.shape == x.shape[-1:]
        and x.shape[-1] < 2**30
        and (
            not keep_sum
            if residual is None
            else (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
        )
    )


def kernel_fn(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, offset: float = 0.0,
    residual: torch.Tensor | None = None, keep_sum: bool = False,
) -> Any:  # fmt: skip
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, residual)):
        return RMSNorm.apply(x, weight, residual, eps, offset, keep_sum)
    out, s = _forward(x, weight, residual, eps, offset, keep_sum)
    return (out, s) if keep_sum else out
