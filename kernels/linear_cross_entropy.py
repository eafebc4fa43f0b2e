"""Mean cross-entropy of x @ weight.T + bias over the targets other than -100, without storing the logits.

The product's epilogue reduces each tile of fp32 logits z to a shift and a sum of e = exp(z - shift) for each
row. A target out of range gives NaN, since raising would need the host to wait for the device.

Gradients are made with the loss, for a chunk of rows at a time, and the backward only scales them. The tiles
store e, and cuBLAS multiplies it by the weight and by x. In bf16 the shift is the target's logit, which all
of a row's tiles know beforehand. So e needs no second pass: one element is patched, and 1 / sum goes into x
and dx. A tile far above that logit takes its own maximum, and only such rows are rescaled. All rows are in
fp16, which lacks the range, and where the bias needs a gradient. fp32 products are left to PyTorch.
"""

from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from autokernel_ci.fusion.templates.pointwise import LOG2_E, LOWEST, MIN_SHARED_MEMORY, card
from autokernel_ci.fusion.templates.tiles import tile_at, tile_sums

IGNORED = tl.constexpr(-100)
HEADROOM = tl.constexpr(40.0)  # of a logit over its shift: e stays below 2^58, which leaves room for products
LINE = tl.constexpr(64)  # the rows of e are padded to whole cache lines of this many elements
GAIN = tl.constexpr(16384.0)  # lifts probabilities clear of fp16's subnormals


@triton.jit(do_not_specialize=["rows", "classes"])
def chosen_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, targets_ptr: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """Each target's logit, or class 0's. As the diagonal of a product, it rounds as the tiles' own does."""
    BLOCK: tl.constexpr = 64
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * BLOCK + i
    target = tl.load(targets_ptr + row, row < rows, 0)
    target = tl.where((target >= 0) & (target < classes), target, 0)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        k = start + i[None, :]
        x = tl.load(x_ptr + row[:, None] * width + k, (row[:, None] < rows) & (k < width), 0.0)
        total = tl.dot(x, tl.load(weight_ptr + target[:, None] * width + k, k < width, 0.0).T, total)
    chosen = tl.sum(tl.where(i[:, None] == i[None, :], total, 0.0), 1)
    if bias_ptr is not None:
        chosen += tl.load(bias_ptr + target).to(tl.float32)
    tl.store(out_ptr + row, chosen, row < rows)


@triton.jit
def _tile(
    e: tl.tensor, shifts_ptr: tl.tensor, sums_ptr: tl.tensor, x: tl.tensor, weight: tl.tensor,
    bias_ptr: tl.tensor, chosen_ptr: tl.tensor, rows: tl.tensor, classes: tl.tensor, width: tl.tensor,
    m: tl.tensor, n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    # With TMA, e, x and weight are descriptors, which drop writes past an edge. Otherwise they are pointers.
    width = width if TMA else width // 8 * 8  # it is such a multiple, but Triton only sees those of 16
    z = tile_sums(
        x, weight, m, n, rows, classes, width, (width, 1, 1, width, 0), "tma" if TMA else "pointers",
        "transposed", BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    row, column = m + tl.arange(0, BLOCK_M), n + tl.arange(0, BLOCK_N)
    if bias_ptr is not None:
        z += tl.load(bias_ptr + column, column < classes if RAGGED else None).to(tl.float32)[None, :]
    if RAGGED:
        z = tl.where(column[None, :] < classes, z, -float("inf"))
    shift = tl.max(z, 1)
    if chosen_ptr is not None:
        chosen = tl.load(chosen_ptr + row, row < rows, 0.0)
        shift = tl.where(shift - chosen < HEADROOM, chosen, shift)
    shift = tl.maximum(shift, LOWEST)  # so that a tile of -inf adds 0 and not NaN
    z = tl.exp2((z - shift[:, None]) * LOG2_E)
    place = row.to(tl.int64) * tl.cdiv(classes, BLOCK_N) + n // BLOCK_N
    tl.store(shifts_ptr + place, shift, row < rows)
    tl.store(sums_ptr + place, tl.sum(z, 1), row < rows)
    if e is not None:
        if TMA:  # in halves, which frees room for another stage
            first, second = z.to(e.dtype).reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            e.store([m, n], first)
            e.store([m, n + BLOCK_N // 2], second)
        else:
            pitch, row, column = tl.cdiv(classes, LINE) * LINE, row[:, None], column[None, :]
            tl.store(e + row.to(tl.int64) * pitch + column, z, (row < rows) & (column < pitch))


@triton.jit(do_not_specialize=["rows", "classes", "width"])
def tiles_kernel(
    e: tl.tensor, shifts_ptr: tl.tensor, sums_ptr: tl.tensor, x: tl.tensor, weight: tl.tensor,
    bias_ptr: tl.tensor, chosen_ptr: tl.tensor, rows: tl.tensor, classes: tl.tensor, width: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    down, whole = tl.cdiv(rows, BLOCK_M), classes // BLOCK_N
    # Flattening lets the next tile's loads run during the epilogue.
    for tile in tl.range(program, down * whole, programs, flatten=True):
        row, column = tile_at(tile, down, tl.maximum(whole, 1), GROUP)
        m, n = row * BLOCK_M, column * BLOCK_N
        _tile(
            e, shifts_ptr, sums_ptr, x, weight, bias_ptr, chosen_ptr, rows, classes, width, m, n,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, RAGGED=False,
        )  # fmt: skip
    # The ragged tiles go to the programs that had fewest. They cannot be a branch in the epilogue above:
    # Triton would wait for the product on one side of it only.
    for tile in range(programs - 1 - program, tl.where(classes % BLOCK_N > 0, down, 0), programs):
        m, n = tile * BLOCK_M, whole * BLOCK_N
        _tile(
            e, shifts_ptr, sums_ptr, x, weight, bias_ptr, chosen_ptr, rows, classes, width, m, n,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, RAGGED=True,
        )  # fmt: skip


@triton.jit(do_not_specialize=["classes", "tiles"])
def rows_kernel(
    out_ptr: tl.tensor, e_ptr: tl.tensor, shifts_ptr: tl.tensor, sums_ptr: tl.tensor, chosen_ptr: tl.tensor,
    targets_ptr: tl.tensor, classes: tl.tensor, pitch: tl.tensor, tiles: tl.tensor,
    NORMALISE: tl.constexpr, SPAN: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Gives a row's loss, whether it counts, and the scale that turns its e into softmax - onehot.

    With NORMALISE, e itself becomes GAIN times that. A tile is SPAN columns wide.
    """
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    shifts_ptr += row * tiles
    tile = tl.arange(0, TILES)
    shifts = tl.load(shifts_ptr + tile, tile < tiles, LOWEST)
    shift = tl.max(shifts)
    sums = tl.load(sums_ptr + row * tiles + tile, tile < tiles, 0.0)
    total = tl.sum(sums * tl.exp2((shifts - shift) * LOG2_E))
    target, chosen = tl.load(targets_ptr + row), tl.load(chosen_ptr + row)
    counted, valid = target != IGNORED, (target >= 0) & (target < classes)
    share = tl.where(counted, tl.where(valid, 1.0, float("nan")), 0.0)
    tl.store(out_ptr + row, tl.where(counted, ((shift - chosen) + tl.log(total)) * share, 0.0))
    tl.store(out_ptr + rows + row, counted.to(tl.float32))
    if e_ptr is not None:
        e_ptr += row * pitch
        scale = share / total  # as in PyTorch, an ignored row's gradient is NaN where its softmax is
        factor = scale * GAIN if NORMALISE else 1.0
        if (tl.max(((shifts != shift) & (tile < tiles)).to(tl.int32)) > 0) | NORMALISE:
            for start in range(0, pitch, BLOCK):
                column = start + tl.arange(0, BLOCK)
                own = tl.load(shifts_ptr + tl.minimum(column // SPAN, tiles - 1))
                e = tl.load(e_ptr + column, column < pitch).to(tl.float32)
                tl.store(e_ptr + column, e * (tl.exp2((own - shift) * LOG2_E) * factor), column < pitch)
            tl.debug_barrier()  # another thread may have written the target's element
        patch = (tl.exp2((chosen - shift) * LOG2_E) - total) * factor
        rounded = patch.to(e_ptr.dtype.element_ty)
        tl.store(e_ptr + target, rounded, valid)
        # The target's element is the row's largest, so the scale makes up for its rounding.
        scale *= tl.where(patch == 0, 1.0, patch / rounded.to(tl.float32))
        tl.store(out_ptr + rows + rows + row, scale)


BLOCK_M = 128
BLOCK_N = 256
BLOCK_K = 64
GROUP = 16
WARPS = 8
STAGES = 4  # fewer where shared memory is short
RESIDENT = 1  # programs on a multiprocessor: with two, one's epilogue hides behind the other's products
CHUNK = 2048  # rows whose e is held at once
TUNABLES = {
    "BLOCK_M": [64, 128, 256],
    "BLOCK_N": [128, 256],
    "BLOCK_K": [32, 64, 128],
    "GROUP": [4, 8, 16, 32],
    "WARPS": [4, 8],
    "STAGES": [2, 3, 4, 5],
    "RESIDENT": [1, 2],
    "CHUNK": [1024, 2048, 4096],
}

BACKWARD = True
ROUNDED_CHUNKS = 4  # a bf16 weight's gradient is summed in bf16 over at most so many chunks, else in fp32
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _tile_size(shared_memory: int) -> tuple[int, int]:
    """Its columns and depth. They are halved on the smallest cards, which would hold just one stage."""
    return (BLOCK_N, BLOCK_K) if shared_memory > MIN_SHARED_MEMORY else (BLOCK_N // 2, BLOCK_K // 2)


def _stages(shared_memory: int, stores: bool) -> int:
    n, k = _tile_size(shared_memory)
    room = (shared_memory + 1024) // RESIDENT - 2048 - BLOCK_M * n * stores  # CUDA keeps 1 KiB of each
    return min(STAGES, room // (2 * (BLOCK_M + n) * k))


def fits(shared_memory: int, itemsize: int) -> bool:
    sums = BLOCK_M * _tile_size(shared_memory)[0]
    in_registers = 128 * min(32 * WARPS, 256 // RESIDENT) >= sums  # they take at most half
    in_memory = shared_memory >= MIN_SHARED_MEMORY and _stages(shared_memory, False) >= 2
    return in_registers and BLOCK_M >= 16 * WARPS and in_memory


def _card(x: Tensor) -> tuple[int, int]:
    """Its multiprocessors, and the shared memory that a program has for its stages and its result."""
    processors, shared_memory, _ = card(x)
    # Where the sums are in tensor memory, as on a B200, Triton takes this much more to rearrange them.
    if x.is_cuda and torch.cuda.get_device_properties(x.device).major in (10, 11):
        shared_memory -= BLOCK_M * BLOCK_N // 2
    return processors, shared_memory


def _aligned(matrix: Tensor, multiple: int = 1) -> Tensor:
    """Dense, with every row on 16 bytes as TMA needs, and a multiple of so many rows. Padding is zeros."""
    rows, width = matrix.shape
    if rows % multiple or width % 8:
        return F.pad(matrix, (0, -width % 8, 0, -rows % multiple)).contiguous()
    if matrix.stride() == (width, 1) and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def _tiles(
    e: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The shift and the sum of each row in each tile. `chosen` is the shift to prefer."""
    (rows, width), classes = x.shape, len(weight)
    processors, shared_memory = _card(x)
    (n, k), tma = _tile_size(shared_memory), card(x)[2]
    across = triton.cdiv(classes, n)

    def operand(matrix: Tensor, block: list[int]) -> Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, block) if tma else matrix

    shifts, sums = (x.new_empty((rows, across), dtype=torch.float32) for _ in range(2))
    tiles_kernel[(min(triton.cdiv(rows, BLOCK_M) * across, RESIDENT * processors),)](
        None if e is None else operand(e, [BLOCK_M, n // 2]), shifts, sums,
        operand(x, [BLOCK_M, k]), operand(weight, [n, k]), bias, chosen, rows, classes, width,
        BLOCK_M=BLOCK_M, BLOCK_N=n, BLOCK_K=k, TMA=tma, GROUP=GROUP, num_warps=WARPS,
        num_stages=max(_stages(shared_memory, tma and e is not None), 1),
        maxnreg=128 if WARPS * RESIDENT > 8 else None,
    )  # fmt: skip
    return shifts, sums


def _one_fp32_tile(
    e: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's shift, sum and target's logit."""
    z = torch.mm(x, weight.T, out=e[:, : len(weight)])
    z = z if bias is None else z.add_(bias)
    shifts, chosen = z.amax(1, keepdim=True), z.gather(1, targets.clamp(0, len(weight) - 1)[:, None])
    e[:, len(weight) :] = 0
    return shifts, z.sub_(shifts).exp_().sum(1), chosen


def _multiply(out: Tensor, a: Tensor, b: Tensor, add: bool = False) -> None:
    """out = a @ b, or out += a @ b, where out may be fp32 though a and b are not."""
    if out.dtype == a.dtype or not out.is_cuda:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))
    else:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


def _evaluate(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, needed: list[bool]
) -> list[Tensor]:
    """The loss. Then, if any is needed: a factor that they lack, and the gradients of x, weight and bias.

    These are fp32, as fp16 would underflow before a loss scale reaches it. Only a bf16 weight's is bf16.
    """
    (rows, width), classes, trains = x.shape, len(weight), any(needed)
    is_fp32, is_bf16 = x.dtype == torch.float32, x.dtype == torch.bfloat16
    normalise = needed[2] or (trains and x.dtype == torch.float16)
    x, weight = _aligned(x), _aligned(weight, 8 if trains else 1)  # cuBLAS is slow on odd sizes
    targets, bias = targets.contiguous(), None if bias is None else bias.contiguous()
    step, span = CHUNK if trains or is_fp32 else max(rows, 1), _tile_size(_card(x)[1])[0]
    pitch = triton.cdiv(classes, LINE.value) * LINE.value

    def fp32(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.float32)

    buffer = x.new_empty(min(rows, step), pitch) if trains or is_fp32 else None
    dx, dweight = fp32(*x.shape) if needed[0] else fp32(0, 0), fp32(0, 0)
    if needed[1]:
        dtype = x.dtype if is_bf16 and rows <= ROUNDED_CHUNKS * step else torch.float32
        dweight = (torch.empty_like if rows else torch.zeros_like)(weight, dtype=dtype)
    dbias, totals, logits = fp32(classes * needed[2]).zero_(), fp32(2).zero_(), fp32(rows)
    if rows and not is_fp32:
        chosen_kernel[(triton.cdiv(rows, 64),)](logits, x, weight, bias, targets, rows, classes, x.shape[1])
    for start in range(0, rows, step):
        chunk, labels, chosen = (whole[start : start + step] for whole in (x, targets, logits))
        e, out = None if buffer is None else buffer[: len(chunk)], fp32(3, len(chunk))
        if is_fp32 and e is not None:
            shifts, sums, chosen = _one_fp32_tile(e, chunk, weight[:classes], bias, labels)
        else:
            preferred = chosen if trains and not normalise else None
            shifts, sums = _tiles(e, chunk, weight[:classes], bias, preferred)
        rows_kernel[(len(chunk),)](
            out, e if trains else None, shifts, sums, chosen, labels, classes, pitch, shifts.shape[1],
            NORMALISE=normalise, SPAN=span, TILES=max(triton.next_power_of_2(shifts.shape[1]), 256),
            BLOCK=4096, num_warps=8 if trains else 1,
        )  # fmt: skip
        totals += out[:2].sum(1)
        if e is None:
            continue
        e, scale = e[:, : len(weight)], out[2, :, None]
        if needed[0]:
            _multiply(part := dx[start : start + step], e, weight)
            if not normalise:
                part *= scale
        if needed[1]:
            scaled = chunk if normalise else torch.mul(chunk, scale, out=torch.empty_like(chunk))
            _multiply(dweight, e.T, scaled, add=start > 0)
        if needed[2]:
            dbias += e.sum(0, dtype=torch.float32)[:classes]
    loss, count = totals
    if not trains:
        return [loss / count]
    dweight = dweight[:classes, :width].to(x.dtype if is_bf16 else torch.float32)
    gradients = [gradient.contiguous() for gradient in compress((dx[:, :width], dweight, dbias), needed)]
    return [loss / count, (1 / GAIN.value if normalise else 1) / count.clamp(min=1), *gradients]


def _run(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, needed: list[bool]) -> list[Tensor]:
    with torch.cuda.device(x.get_device()):
        return _evaluate(x, weight, targets, bias, needed)


# A graph calls all of that as one operator, since it depends on addresses and loops over the rows.
_operator = torch.library.custom_op(f"{__name__.replace('.', '_')}::loss", _run, mutates_args=())


@_operator.register_fake
def _(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, needed: list[bool]) -> list[Tensor]:
    scalars = [x.new_empty((), dtype=torch.float32) for _ in range(1 + any(needed))]
    dx, dbias = (x.new_empty(shape, dtype=torch.float32) for shape in (x.shape, weight.shape[:1]))
    dweight = x.new_empty(weight.shape, dtype=x.dtype if x.dtype == torch.bfloat16 else torch.float32)
    return [*scalars, *compress((dx, dweight, dbias), needed)]


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, needed: list[bool]
    ) -> Tensor:
        loss, *saved = _operator(x, weight, targets, bias, needed)
        ctx.save_for_backward(*saved)
        ctx.needed, ctx.dtype = needed, x.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this cross-entropy kernel has no second derivative")
        factor, *saved = ctx.saved_tensors
        factor = (factor * dloss).reshape(1)  # with no dimension, it would be rounded to the gradient's dtype
        scaled = [torch.mul(g, factor, out=torch.empty_like(g, dtype=ctx.dtype)) for g in saved]
        return *[scaled.pop(0) if need else None for need in ctx.needed], None, None


def supports(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, upcast: bool = False
) -> bool:
    return (
        x.dtype in DTYPES
        and (weight.dtype, weight.device) == (x.dtype, x.device)
        and (targets.dtype, targets.device) == (torch.int64, x.device)
        and x.ndim == weight.ndim == 2
        and targets.shape == x.shape[:1]
        and x.shape[0] < 2**24
        and 0 < weight.shape[0] <= 2**20
        and 0 < x.shape[1] == weight.shape[1]
        and (bias is None or (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], x.dtype, x.device))
        and not torch.is_autocast_enabled(x.device.type)
        and _card(x)[1] >= MIN_SHARED_MEMORY
    )


def kernel_fn(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, upcast: bool = False
) -> Tensor:
    needed = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, bias)]
    if any(needed):
        loss = LinearCrossEntropy.apply(x, weight, bias, targets, needed)
    else:
        (loss,) = _operator(x, weight, targets, bias, needed)
    return loss if upcast else loss.to(x.dtype)
