"""The sum or the maximum over one dimension. x is read once, and summed in fp32 in a fixed order.

x is taken as [outer, length, inner], and the result as [outer, inner]. If there are too few results to fill
the GPU, the length is cut into parts, and a second launch reduces the parts' results.
"""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    return tl.maximum(a, b.to(tl.float32), tl.PropagateNan.ALL) if MAX else a + b.to(tl.float32)


@triton.jit
def _along(x: tl.tensor, AXIS: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    # tl.max drops a NaN, so the sum brings it back.
    return tl.max(x, AXIS) + tl.sum(tl.where(x == x, 0.0, x), AXIS) if MAX else tl.sum(x, AXIS)


@triton.jit(do_not_specialize=["outer"])
def reduce_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, outer: tl.tensor, length: tl.tensor, inner: tl.tensor,
    span: tl.tensor, MAX: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
    OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    NOTHING: tl.constexpr = -float("inf") if MAX else 0.0
    inner = inner // ALIGN * ALIGN  # Triton only sees multiples of 16
    index = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    part, parts = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    slab, column = index // inner, index % inner
    first = ((slab * length + part * span) * inner + column)[:, None]
    count, live = tl.minimum(span, length - part * span), (slab < outer)[:, None]
    start, body = first, count
    if PEEL:
        # With an odd length, most rows start off a vector's boundary. So a row is a body of aligned vectors,
        # and edges on either side of it.
        start = (first + 7) // 8 * 8
        head = tl.minimum(start - first, count)
        body = (count - head) // 8 * 8
        edge = tl.arange(0, BLOCK // 8)[None, :]
        edge = tl.where(edge < head, edge, edge + body)
        edges = tl.load(x_ptr + first + edge, live & (edge < count), NOTHING)
    total = tl.full((OUTPUTS, BLOCK), NOTHING, tl.float32)
    for step in range((count + BLOCK - 1) // BLOCK):
        at = tl.cast(step, tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
        x = tl.load(x_ptr + start + at * inner, live & (at < body), NOTHING, eviction_policy="evict_first")
        total = _combine(total, x, MAX)
    if PEEL:
        total = _combine(_along(tl.reshape(total, (OUTPUTS, BLOCK // 8, 8)), 2, MAX), edges, MAX)
    tl.store(out_ptr + (slab * parts + part) * inner + column, _along(total, 1, MAX), slab < outer)


TILE = 4096  # elements that a program reads at once
WARPS = 8
TUNABLES = {"TILE": [1024, 2048, 4096, 8192, 16384], "WARPS": [2, 4, 8, 16]}

COLUMNS = 64  # the most neighbouring results that a tile spans
FILL = 4  # programs for each multiprocessor, when the length is cut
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


def _reduce(out: torch.Tensor, x: torch.Tensor, length: int, inner: int, op: str, may_split: bool) -> None:
    outputs = out.numel()
    # A tile spans neighbours in memory before it runs along the reduced dimension.
    block = _power_of_two(length, TILE // _power_of_two(inner, COLUMNS))
    group = TILE // block
    programs, steps = (outputs + group - 1) // group, (length + block - 1) // block
    span, parts = steps * block, 1
    if may_split and steps > 8:
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
        most = max(FILL * processors // programs, 1)
        span = (steps + most - 1) // most * block
        parts = (length + span - 1) // span
    target = x.new_empty(outputs * parts, dtype=torch.float32) if parts > 1 else out
    reduce_kernel[(programs, parts)](
        target, x, outputs // inner, length, inner, span, MAX=op == "max", ALIGN=8 if inner % 8 == 0 else 1,
        PEEL=bool(inner == 1 and not _is_multiple(length, 16) and block >= 128), OUTPUTS=group, BLOCK=block,
        num_warps=WARPS,
    )  # fmt: skip
    if parts > 1:
        _reduce(out, target, parts, inner, op, may_split=False)


def supports(x: torch.Tensor, dim: int = -1, op: str = "sum") -> bool:
    return (
        x.dtype in DTYPES
        and isinstance(dim, int)
        and -x.ndim <= dim < x.ndim
        and (op == "sum" or (op == "max" and x.shape[dim] > 0))
        # Autocast sums into fp32.
        and (op == "max" or x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))
    )


def kernel_fn(x: torch.Tensor, dim: int = -1, op: str = "sum") -> torch.Tensor:
    dim %= x.ndim
    out = x.new_empty(x.shape[:dim] + x.shape[dim + 1 :])
    if x.numel() == 0:
        return out.zero_()
    with torch.cuda.device(x.get_device()):
        _reduce(out, x.contiguous(), x.shape[dim], math.prod(x.shape[dim + 1 :]), op, may_split=True)
    return out
