"""A matrix product, or two with the same left factor, and an epilogue on the sums in their registers.

    epilogue(data, m, n, first, second)    # a column of rows, a row of columns, and a tile of each product

The epilogue masks its own loads and stores. It returns a tuple, with a tile for each of up to three `outs`.
Sums are fp32. fp32 factors are split into two TF32 parts each, and three products of those keep fp32's
accuracy. Large products that TMA can read run in resident programs. With few rows the time is that of reading
the right factor, so tiles turn narrow and deep.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autokernel_ci.fusion.templates.pointwise import MIN_SHARED_MEMORY, card, ceil_div, power_of_2, tma_reads
from autokernel_ci.fusion.templates.tiles import columns_of, tile_at, tile_sums


@triton.jit
def _store(
    out: tl.tensor, tile: tl.tensor, top: tl.tensor, left: tl.tensor, M: tl.tensor, N: tl.tensor,
    READ: tl.constexpr,
) -> None:  # fmt: skip
    if READ == "tma":  # it drops writes past an edge
        out.store([top, left], tile.to(out.dtype))
    else:
        m, n = top + tl.arange(0, tile.shape[0])[:, None], left + tl.arange(0, tile.shape[1])[None, :]
        tl.store(out + m.to(tl.int64) * N + n, tile, (m < M) & (n < N))


@triton.jit(do_not_specialize=["M"])
def product_kernel(
    out: tl.tensor, out2: tl.tensor, out3: tl.tensor, a: tl.tensor, b: tl.tensor, data: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tensor, taken: tl.tensor,
    EPILOGUE: tl.constexpr, RIGHT: tl.constexpr, PAIR: tl.constexpr, SWAPPED: tl.constexpr,
    READ: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PART: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    # With two products, a tile's columns go to one and to the other in turns of PAIR.
    # A kernel that runs several products in a row says how many tiles the earlier ones have `taken`.
    COLUMNS: tl.constexpr = BLOCK_N // 2 if PAIR else BLOCK_N  # of each product
    STRETCH: tl.constexpr = 1 if RIGHT == "stacked" else BLOCK_N // COLUMNS
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, COLUMNS)
    program, programs = tl.program_id(0), tl.num_programs(0)
    if taken is not None:
        program = (program + programs - taken % programs) % programs
    tl.assume(tl.cdiv(K, BLOCK_K) > 0)  # or the loop is compiled twice
    tiles = row_tiles * column_tiles
    RESIDENT: tl.constexpr = READ == "tma"  # any other program has one tile, and its loop is compiled away
    if RESIDENT or program < tiles:
        begin, end, step = (program, tiles, programs) if RESIDENT else (0, 1, 1)
        # Flattening lets the next tile's loads run during this tile's epilogue.
        for tile in tl.range(begin, end, step, flatten=RESIDENT):
            row, column = tile_at(tile if RESIDENT else program, row_tiles, column_tiles, GROUP)
            top, left = row * BLOCK_M, column * COLUMNS
            sums = tile_sums(
                a, b, top, left * STRETCH, M, N * STRETCH, K, strides, READ, RIGHT, BLOCK_M, BLOCK_N, BLOCK_K
            )
            first, second = sums, sums
            if PAIR == COLUMNS:
                first, second = sums.reshape(BLOCK_M, 2, COLUMNS).permute(0, 2, 1).split()
            elif PAIR:
                turns = sums.reshape(BLOCK_M, COLUMNS // PAIR, 2, PAIR).permute(0, 1, 3, 2)
                first, second = turns.reshape(BLOCK_M, COLUMNS, 2).split()
            if SWAPPED:
                first, second = second, first
            for part in tl.static_range(0, COLUMNS, PART):
                m, n = top + tl.arange(0, BLOCK_M)[:, None], left + part + tl.arange(0, PART)[None, :]
                results = EPILOGUE(data, m, n, columns_of(first, part, PART), columns_of(second, part, PART))
                if out3 is not None:
                    _store(out3, results[2], top, left + part, M, N, READ)
                if out2 is not None:
                    _store(out2, results[1], top, left + part, M, N, READ)
                if out is not None:
                    _store(out, results[0], top, left + part, M, N, READ)


BLOCK_M = 128
BLOCK_N = 256  # of two products together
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

THIN_ROWS = 64


def tiles_fit(shared_memory: int) -> bool:
    in_registers = BLOCK_M * BLOCK_N <= 128 * 32 * WARPS  # at most 128 sums for each thread
    return in_registers and BLOCK_M >= 16 * WARPS and shared_memory >= MIN_SHARED_MEMORY


def fits(shared_memory: int, itemsize: int) -> bool:
    return tiles_fit(shared_memory)


def by_tma(a: torch.Tensor, *others: torch.Tensor) -> bool:
    return len(a) > THIN_ROWS and card(a)[2] and all(map(tma_reads, (a, *others)))


def _has_wide_loads(a: torch.Tensor, rights: Sequence[torch.Tensor]) -> bool:
    return a.shape[1] % 16 == 0 and all(tma_reads(x) or tma_reads(x.T) for x in (a, *rights))


def _tile(a: torch.Tensor, N: int, least_n: int, is_aligned: bool) -> tuple[int, int, int, int]:
    """Its rows, columns and depth, and its warps. Tiles shrink until they fill most of the card."""
    M, (processors, shared_memory, _) = len(a), card(a)
    is_wide = a.element_size() == 4  # its parts take registers too
    if M <= THIN_ROWS:
        m, n = max(power_of_2(M), 16), max(BLOCK_N // 4, least_n)
        while n > least_n and 3 * processors * n > 4 * N:
            n //= 2
        return m, n, max(min(128 * BLOCK_K // max(m, n), 512) // (4 if is_wide else 1), 16), 4
    if not is_aligned:  # loads go element by element, and more addresses would spill
        return 64, max(128, least_n), 32, 8
    halvings = is_wide + (shared_memory <= MIN_SHARED_MEMORY)
    m, n, k = BLOCK_M, max(BLOCK_N >> min(halvings, 1), least_n), max(BLOCK_K >> halvings, 16)
    while n > max(64, least_n) and (n // 2 >= N or 2 * ceil_div(M, m) * ceil_div(N, n) <= processors):
        n //= 2
    if m > 64 and 2 * ceil_div(M, m) * ceil_div(N, n) <= processors:
        return 64, n, k, 4 if n < 256 else WARPS
    return m, n, k, WARPS


def tiling(
    a: torch.Tensor,
    rights: Sequence[torch.Tensor],
    widths: Sequence[int],
    tma: bool,
    turn: int = 0,
    in_parts: bool = False,
) -> tuple[int, dict[str, Any]]:
    """The programs to launch, and the kernel's options. Two products that share tiles have a `turn`."""
    products, size, (processors, shared_memory, _) = 1 + bool(turn), a.element_size(), card(a)
    is_aligned = tma or len(a) <= THIN_ROWS or _has_wide_loads(a, rights)
    m, n, k, warps = _tile(a, sum(widths) * products, products * max(turn, 16), is_aligned)
    # A tile leaves in halves or less, which frees room for another stage.
    part = min(n // products, 64 if in_parts or size == 4 else n // 2 if tma else n)
    tiles = ceil_div(len(a), m) * sum(ceil_div(N * products, n) for N in widths)
    spare = shared_memory - 1024 - (m + n) * k * size * 2 * (size == 4)
    spare -= m * part * (4 if in_parts else size) * tma  # the epilogue's, while the next tile is loaded
    return min(tiles, processors) if tma else tiles, {
        "READ": "tma" if tma else "once" if len(a) <= THIN_ROWS else "pointers",
        "BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "PART": part, "GROUP": GROUP,
        "num_warps": warps, "num_stages": max(min(STAGES, spare // ((m + n) * k * size)), 1),
    }  # fmt: skip


def multiply(
    a: torch.Tensor, rights: Sequence[torch.Tensor], outs: Sequence[torch.Tensor], data: tuple[Any, ...],
    epilogue: Any, pair: int = 0, in_parts: bool = False,
) -> None:  # fmt: skip
    """With `pair`, the one right factor holds the columns of two, in turns of that many.

    `outs` are contiguous. `in_parts` is for an epilogue that loads or stores whole tiles by itself.
    """
    b, other, size = rights[0], rights[-1], a.element_size()
    right, gap = "stacked" if len(rights) == 2 else "transposed" if b.stride(0) == 1 else "plain", 0
    if right == "stacked":  # both are read in place, as one tensor whose first stride is their distance
        if b.stride() != other.stride():
            b, other = b.T.contiguous().T, other.T.contiguous().T
        gap = (other.data_ptr() - b.data_ptr()) // size
        b, other = (other, b) if gap < 0 else (b, other)
    (M, K), N = a.shape, b.shape[1] // (2 if pair else 1)
    tma = by_tma(a, *outs, *([b] if right == "plain" else [b.T, other.T]))
    tma = tma and (right != "stacked" or N * b.stride(1) <= abs(gap) < 2**40 // size)
    programs, options = tiling(a, [b], [N], tma, pair or int(right == "stacked"), in_parts)
    m, n, k = options["BLOCK_M"], options["BLOCK_N"], options["BLOCK_K"]
    results: list[Any] = list(outs)
    factors: list[Any] = [a, b]
    if tma:
        describe = TensorDescriptor.from_tensor
        results, factors = [describe(out, [m, options["PART"]]) for out in outs], [describe(a, [m, k])]
        if right == "stacked":
            factors.append(TensorDescriptor(b, [2, N, K], [abs(gap), b.stride(1), 1], [2, n // 2, k]))
        else:
            factors.append(describe(b, [k, n]) if right == "plain" else describe(b.T, [n, k]))
    with torch.cuda.device(a.get_device()):
        product_kernel[(programs,)](
            *[*results, None, None, None][:3], *factors, data, M, N, K,
            None if tma else (*a.stride(), *b.stride(), abs(gap)), None,
            EPILOGUE=epilogue, RIGHT=right, PAIR=n // 2 if right == "stacked" else pair, SWAPPED=gap < 0,
            **options,
        )  # fmt: skip
