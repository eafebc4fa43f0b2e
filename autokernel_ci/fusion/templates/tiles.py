"""One tile of a matrix product: which it is, the main loop that sums it, and its columns."""

import triton
import triton.language as tl


@triton.jit
def tile_at(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Tiles sweep bands of GROUP rows of tiles, so those that run together share operands in L2."""
    band, within = tile // (GROUP * columns), tile % (GROUP * columns)
    height = tl.minimum(rows - band * GROUP, GROUP)
    return band * GROUP + within % height, within // height


@triton.jit
def tile_sums(
    a: tl.tensor, b: tl.tensor, top: tl.tensor, left: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    strides: tl.tensor, READ: tl.constexpr, RIGHT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """READ is "tma", "pointers", or "once" for pointers to a right factor that no other tile reads.

    RIGHT is "plain", "transposed", or "stacked" for two matrices, `gap` apart, that have half the tile each.
    """
    if READ != "tma":
        a_m, a_k, b_k, b_n, gap = strides
        m, lane = top + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
        n, k = left + (lane % (BLOCK_N // 2) if RIGHT == "stacked" else lane), tl.arange(0, BLOCK_K)
        a += m.to(tl.int64) * a_m + k[None, :].to(tl.int64) * a_k
        b += n.to(tl.int64) * b_n + k[:, None].to(tl.int64) * b_k
        if RIGHT == "stacked":
            b += (lane // (BLOCK_N // 2)).to(tl.int64) * gap
    EVICT: tl.constexpr = "evict_first" if READ == "once" else ""
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        start = step * BLOCK_K
        if READ != "tma":
            x = tl.load(a, (m < M) & (k[None, :] < K - start), 0.0)
            y = tl.load(b, (n < N) & (k[:, None] < K - start), 0.0, eviction_policy=EVICT)
            a += tl.cast(a_k, tl.int64) * BLOCK_K
            b += tl.cast(b_k, tl.int64) * BLOCK_K
        else:  # the matrices are descriptors, which give zeros past an edge
            x = a.load([top, start])
            if RIGHT == "stacked":
                y = b.load([0, left, start]).reshape(BLOCK_N, BLOCK_K).T
            elif RIGHT == "transposed":
                y = b.load([left, start]).T
            else:
                y = b.load([start, left])
        sums = tl.dot(x, y, sums, input_precision="tf32x3")
    return sums


@triton.jit
def columns_of(tile: tl.tensor, first: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """tile[:, first : first + WIDTH], by halving, which moves no data."""
    if tile.shape[1] > WIDTH:
        HALF: tl.constexpr = tile.shape[1] // 2
        halves = tile.reshape(tile.shape[0], 2, HALF).permute(0, 2, 1).split()
        return columns_of(halves[first // HALF], first - first // HALF * HALF, WIDTH)
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return tile
