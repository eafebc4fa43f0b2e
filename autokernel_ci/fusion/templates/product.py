"""A matrix product, or two with the same left factor, and an epilogue on the sums in their registers.

    epilogue(data, m, n, first, second)    # a column of rows, a row of columns, and a tile of each product

The epilogue masks its own loads and stores. What it returns goes to `out`, if there is one. Sums are fp32.
fp32 factors are split into two TF32 parts each, and three products of those keep fp32's accuracy.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autokernel_ci.fusion.templates.pointwise import MIN_SHARED_MEMORY, card, ceil_div, power_of_2, tma_reads


@triton.jit
def _columns(tile: tl.tensor, first: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """tile[:, first : first + WIDTH], by halving, which moves no data."""
    if tile.shape[1] > WIDTH:
        HALF: tl.constexpr = tile.shape[1] // 2
        halves = tile.reshape(tile.shape[0], 2, HALF).permute(0, 2, 1).split()
        return _columns(halves[first // HALF], first - first // HALF * HALF, WIDTH)
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return tile


@triton.jit(do_not_specialize=["M"])
def product_kernel(
    out: tl.tensor, a: tl.tensor, b: tl.tensor, data: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    a_m: tl.tensor, a_k: tl.tensor, b_k: tl.tensor, b_n: tl.tensor, gap: tl.tensor,
    EPILOGUE: tl.constexpr, TMA: tl.constexpr, RIGHT: tl.constexpr, PAIR: tl.constexpr, SWAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PART: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:  # fmt: skip
    # With TMA the matrices are descriptors: reads past an edge give zeros, and writes there are dropped.
    # With two products, a tile's columns go to one and to the other in turns of PAIR. Their right factors
    # are then one matrix, or else RIGHT is "stacked", and the second lies `gap` elements after the first.
    COLUMNS: tl.constexpr = BLOCK_N // 2 if PAIR else BLOCK_N  # of each product
    STRETCH: tl.constexpr = 1 if RIGHT == "stacked" else BLOCK_N // COLUMNS
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, COLUMNS)
    # Flattening lets the next tile's loads run during this tile's epilogue.
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=TMA):
        # Tiles sweep bands of GROUP row tiles, so those that run together share operands in L2.
        band, within = tile // (GROUP * column_tiles), tile % (GROUP * column_tiles)
        height = tl.minimum(row_tiles - band * GROUP, GROUP)
        top, left = (band * GROUP + within % height) * BLOCK_M, within // height * COLUMNS
        m = top + tl.arange(0, BLOCK_M)[:, None]
        if not TMA:
            lane, k = tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
            column = left * STRETCH + (lane % COLUMNS if RIGHT == "stacked" else lane)
            a_ptr = a + m.to(tl.int64) * a_m + k[None, :].to(tl.int64) * a_k
            b_ptr = b + column.to(tl.int64) * b_n + k[:, None].to(tl.int64) * b_k
            if RIGHT == "stacked":
                b_ptr += (lane // COLUMNS).to(tl.int64) * gap
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            start = step * BLOCK_K
            if not TMA:
                x = tl.load(a_ptr, (m < M) & (k[None, :] < K - start), 0.0)
                y = tl.load(b_ptr, (column < N * STRETCH) & (k[:, None] < K - start), 0.0)
                a_ptr += tl.cast(a_k, tl.int64) * BLOCK_K
                b_ptr += tl.cast(b_k, tl.int64) * BLOCK_K
            else:
                x = a.load([top, start])
                if RIGHT == "stacked":
                    y = b.load([0, left, start]).reshape(BLOCK_N, BLOCK_K).T
                elif RIGHT == "transposed":
                    y = b.load([left * STRETCH, start]).T
                else:
                    y = b.load([start, left * STRETCH])
            sums = tl.dot(x, y, sums, input_precision="tf32x3")

        first, second = sums, sums
        if PAIR == COLUMNS:
            first, second = sums.reshape(BLOCK_M, 2, COLUMNS).permute(0, 2, 1).split()
        elif PAIR:
            turns = sums.reshape(BLOCK_M, COLUMNS // PAIR, 2, PAIR).permute(0, 1, 3, 2)
            first, second = turns.reshape(BLOCK_M, COLUMNS, 2).split()
        if SWAPPED:
            first, second = second, first
        for part in tl.static_range(0, COLUMNS, PART):
            n = left + part + tl.arange(0, PART)[None, :]
            result = EPILOGUE(data, m, n, _columns(first, part, PART), _columns(second, part, PART))
            if out is not None:
                if TMA:
                    out.store([top, left + part], result.to(out.dtype))
                else:
                    tl.store(out + m.to(tl.int64) * N + n, result, (m < M) & (n < N))


BLOCK_M = 128
BLOCK_N = 256
BLOCK_K = 64  # of 16-bit values
GROUP = 16
WARPS = 8
STAGES = 4  # fewer where shared memory is short
TUNABLES = {
    "BLOCK_M": [64, 128, 256],
    "BLOCK_N": [64, 128, 256],
    "BLOCK_K": [32, 64, 128],
    "GROUP": [4, 8, 16],
    "WARPS": [4, 8],
    "STAGES": [2, 3, 4, 5],
}

THIN_ROWS = 64  # up to here, the time is that of reading the right factor, so tiles turn narrow and deep


def fits(shared_memory: int, itemsize: int) -> bool:
    in_registers = BLOCK_M * BLOCK_N <= 128 * 32 * WARPS  # at most 128 sums for each thread
    return in_registers and BLOCK_M >= 16 * WARPS and shared_memory >= MIN_SHARED_MEMORY


def _tile(M: int, N: int, least_n: int, x: torch.Tensor) -> tuple[int, int, int, int]:
    """Its rows, columns and depth, and its warps. Tiles shrink until they fill most of the card."""
    processors, shared_memory, _ = card(x)
    is_wide = x.element_size() == 4  # its parts take registers too
    if M <= THIN_ROWS:
        m, n = max(power_of_2(M), 16), max(64, least_n)
        while n > least_n and 3 * processors * n > 4 * N:
            n //= 2
        return m, n, min(8192 // max(m, n), 256) // (4 if is_wide else 1), 4
    is_small = is_wide or shared_memory <= MIN_SHARED_MEMORY
    m, n, k = BLOCK_M, max(BLOCK_N // (1 + is_small), least_n), BLOCK_K // (1 + is_small)
    while n > max(64, least_n) and (n // 2 >= N or 2 * ceil_div(M, m) * ceil_div(N, n) <= processors):
        n //= 2
    if m > 64 and 2 * ceil_div(M, m) * ceil_div(N, n) <= processors:
        return 64, n, k, 4 if n < 256 else WARPS
    return m, n, k, WARPS


def multiply(
    a: torch.Tensor, rights: Sequence[torch.Tensor], out: torch.Tensor | None, data: tuple[Any, ...],
    epilogue: Any, pair: int = 0, in_parts: bool = False,
) -> None:  # fmt: skip
    """With `pair`, the one right factor holds the columns of two, in turns of that many. `out` is contiguous.

    `in_parts` is for an epilogue that loads or stores whole tiles, and so needs registers for those.
    """
    is_stacked = len(rights) == 2
    if is_stacked and rights[0].stride() != rights[1].stride():
        rights = [each.T.contiguous().T for each in rights]
    b, other = sorted((rights[0], rights[-1]), key=torch.Tensor.data_ptr)
    (M, K), N, size = a.shape, b.shape[1] // (2 if pair else 1), a.element_size()
    gap, products = (other.data_ptr() - b.data_ptr()) // size, 1 + bool(is_stacked or pair)
    m, n, k, warps = _tile(M, N * products, products * max(pair, 16), a)
    processors, shared_memory, has_tma = card(a)
    part = min(n // products, 64 if in_parts or size == 4 else max(n // 2, 16))
    right = "stacked" if is_stacked else "transposed" if b.stride(0) == 1 else "plain"
    tma = has_tma and M > THIN_ROWS and tma_reads(a) and tma_reads(b if right == "plain" else b.T)
    tma = tma and (out is None or tma_reads(out))
    tma = tma and (not is_stacked or (tma_reads(other.T) and N * b.stride(1) <= gap < 2**40 // size))
    tiles, matrices = ceil_div(M, m) * ceil_div(N * products, n), [out, a, b]
    spare = shared_memory - 1024 - (m + n) * k * size * 2 * (size == 4)
    if tma:
        describe = TensorDescriptor.from_tensor
        matrices = [None if out is None else describe(out, [m, part]), describe(a, [m, k])]
        if is_stacked:
            matrices.append(TensorDescriptor(b, [2, N, K], [gap, b.stride(1), 1], [2, n // 2, k]))
        else:
            matrices.append(describe(b, [k, n]) if right == "plain" else describe(b.T, [n, k]))
        spare -= m * part * (4 if in_parts else size)  # the epilogue's, while the next tile is loaded
    with torch.cuda.device(a.get_device()):
        product_kernel[(min(tiles, processors) if tma else tiles,)](
            *matrices, data, M, N, K, *a.stride(), *b.stride(), gap,
            EPILOGUE=epilogue, TMA=tma, RIGHT=right, PAIR=n // 2 if is_stacked else pair,
            SWAPPED=b is not rights[0], BLOCK_M=m, BLOCK_N=n, BLOCK_K=k, PART=part, GROUP=GROUP,
            num_warps=warps, num_stages=max(min(STAGES, spare // ((m + n) * k * size)), 1),
        )  # fmt: skip
