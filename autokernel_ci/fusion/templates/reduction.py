"""One statistic over rows or columns, with pointwise work before and after it.

    prologue(data, b, r, j)                      # returns a tile of x, and may store on the way
    again(data, b, r, j)                         # returns the same tile in a second pass
    epilogue(data, b, r, j, x, first, second)    # takes x and its statistic, and stores

They mask their own loads and stores. With `pools`, the epilogue has no x, and runs once for each statistic.
A row that fits in registers is read once. Anything else takes three launches: partial statistics from all
over the card, their merger, and a second pass, which runs backwards to find what the first left in L2.

    kind       first      second
    sum        the sum
    max        the maximum
    moments    the mean   the sum of squared deviations
    softmax    the max    the sum of exp(x - max)
"""

from typing import Any

import torch
import triton
import triton.language as tl

from autokernel_ci.fusion.templates.pointwise import LOWEST, card, ceil_div, power_of_2


@triton.jit
def _of_one(x: tl.tensor, live: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each element's own statistic and count. The second number of a maximum carries any NaN."""
    count = tl.where(live, 1.0, 0.0)
    if KIND == "max":
        first, second = tl.where(live, x, -float("inf")), tl.where(live & (x != x), x, 0.0)
    elif KIND == "softmax":
        first, second = tl.where(live, x, -float("inf")), count
    else:
        first, second = tl.where(live, x, 0.0), count * 0.0
    return first, second, count


@triton.jit
def _fold(
    first: tl.tensor, second: tl.tensor, count: tl.tensor, AXIS: tl.constexpr, KIND: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Merges the statistics along one axis of a tile."""
    total = tl.sum(count, AXIS, keep_dims=True)
    if KIND == "moments":
        whole = tl.sum(first * count, AXIS, keep_dims=True) / tl.maximum(total, 1.0)
        second += count * (first - whole) * (first - whole)
    elif KIND == "sum":
        whole = tl.sum(first, AXIS, keep_dims=True)
    else:
        whole = tl.max(first, AXIS, keep_dims=True)
        if KIND == "softmax":
            whole = tl.maximum(whole, LOWEST)  # so that a part of -inf alone adds 0 and not NaN
            second *= tl.exp(first - whole)
    return whole, tl.sum(second, AXIS, keep_dims=True), total


@triton.jit
def _merge(
    first: tl.tensor, second: tl.tensor, count: tl.tensor, x: tl.tensor, y: tl.tensor, n: tl.tensor,
    KIND: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Of two tiles of statistics, element by element."""
    if KIND == "moments":
        step, share = x - first, n / tl.maximum(count + n, 1.0)
        first, second = first + step * share, second + y + step * share * (step * count)
    elif KIND == "sum":
        first += x
    elif KIND == "max":
        first, second = tl.maximum(first, x), second + y
    else:
        peak = tl.maximum(tl.maximum(first, x), LOWEST)
        first, second = peak, second * tl.exp(first - peak) + y * tl.exp(x - peak)
    return first, second, count + n


@triton.jit
def _nothing(ROWS: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    return _of_one(zeros, zeros != 0, KIND)


@triton.jit(do_not_specialize=["B"])
def row_kernel(
    data: tl.tensor, B: tl.tensor, J: tl.tensor, PROLOGUE: tl.constexpr, EPILOGUE: tl.constexpr,
    KIND: tl.constexpr, POOLS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    b, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    x = PROLOGUE(data, b, 0, j)
    first, second, count = _of_one(x, j < J, KIND)
    first, second, _ = _fold(first, second, count, 1, KIND)
    EPILOGUE(data, b, 0, 0 if POOLS else j, x, first + second if KIND == "max" else first, second)


@triton.jit
def _tile(
    step: tl.tensor, block: tl.tensor, R: tl.tensor, J: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ALONG_J: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A long row is walked along j. Otherwise the steps go down r, within one block of columns."""
    r = (0 if ALONG_J else step * ROWS) + tl.arange(0, ROWS)[:, None]
    j = (step if ALONG_J else block) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return r, j, j < J if ALONG_J else r < R  # the columns past the end are never stored


@triton.jit(do_not_specialize=["R", "steps", "splits"])
def partial_kernel(
    parts_ptr: tl.tensor, data: tl.tensor, R: tl.tensor, J: tl.tensor, steps: tl.tensor, splits: tl.tensor,
    PROLOGUE: tl.constexpr, KIND: tl.constexpr, ALONG_J: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # Parts are [b, column, split, 3], with one column for a row.
    blocks = 1 if ALONG_J else tl.cdiv(J, COLUMNS)
    block, split = tl.program_id(0) % blocks, tl.program_id(0) // blocks % splits
    b = tl.program_id(0) // blocks // splits + tl.zeros((1, 1), tl.int32)
    first, second, _ = _nothing(ROWS, COLUMNS, KIND)
    count = tl.zeros((ROWS, COLUMNS if ALONG_J else 1), tl.float32)
    for step in tl.range(split, steps, splits, num_stages=STAGES):
        r, j, live = _tile(step, block, R, J, ROWS, COLUMNS, ALONG_J)
        x, y, n = _of_one(PROLOGUE(data, b, r, j), live, KIND)
        first, second, count = _merge(first, second, count, x, y, n, KIND)
    first, second, count = _fold(first, second, count, 1 if ALONG_J else 0, KIND)
    column = block * COLUMNS + tl.arange(0, 1 if ALONG_J else COLUMNS)[None, :]
    parts_ptr += ((b.to(tl.int64) * (1 if ALONG_J else J) + column) * splits + split) * 3
    tl.store(parts_ptr, first, column < J)
    tl.store(parts_ptr + 1, second, column < J)
    tl.store(parts_ptr + 2, count, column < J)


@triton.jit(do_not_specialize=["total", "groups", "width", "length"])
def merge_kernel(
    whole_ptr: tl.tensor, parts_ptr: tl.tensor, data: tl.tensor,
    total: tl.tensor, groups: tl.tensor, width: tl.tensor, length: tl.tensor,
    EPILOGUE: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    # There are `total` statistics, `groups` for each b. Each has `length` parts, side by side.
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    first, second, count = _nothing(ROWS, COLUMNS, KIND)
    for start in range(0, length, COLUMNS):
        part = start + tl.arange(0, COLUMNS)[None, :]
        at, live = parts_ptr + (row.to(tl.int64) * length + part) * 3, (row < total) & (part < length)
        x = tl.load(at, live, 0.0 if KIND == "sum" or KIND == "moments" else -float("inf"))
        y, n = tl.load(at + 1, live, 0.0), tl.load(at + 2, live, 0.0)
        first, second, count = _merge(first, second, count, x, y, n, KIND)
    first, second, _ = _fold(first, second, count, 1, KIND)
    if KIND == "max":
        first += second
    if whole_ptr is None:
        EPILOGUE(
            data, row // groups, 0, tl.where(row < total, row % groups, groups) * width, 0.0, first, second
        )
    else:
        tl.store(whole_ptr + 2 * row, first, row < total)
        tl.store(whole_ptr + 2 * row + 1, second, row < total)


@triton.jit(do_not_specialize=["R", "steps", "splits", "width"])
def second_pass_kernel(
    whole_ptr: tl.tensor, data: tl.tensor, R: tl.tensor, J: tl.tensor, steps: tl.tensor, splits: tl.tensor,
    width: tl.tensor, AGAIN: tl.constexpr, EPILOGUE: tl.constexpr,
    ALONG_J: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    blocks, program = 1 if ALONG_J else tl.cdiv(J, COLUMNS), tl.num_programs(0) - 1 - tl.program_id(0)
    block, split = program % blocks, program // blocks % splits
    b = program // blocks // splits + tl.zeros((1, 1), tl.int32)
    column = block * COLUMNS + tl.arange(0, 1 if ALONG_J else COLUMNS)[None, :]
    whole_ptr += 2 * (b * (J // width) + column // width)
    first, second = tl.load(whole_ptr, column < J, 0.0), tl.load(whole_ptr + 1, column < J, 0.0)
    for step in tl.range(split, steps, splits, num_stages=STAGES):
        r, j, _ = _tile(steps - 1 - step, block, R, J, ROWS, COLUMNS, ALONG_J)
        EPILOGUE(data, b, r, j, AGAIN(data, b, r, j), first, second)


@triton.jit
def map_kernel(data: tl.tensor, WORK: tl.constexpr, TILE: tl.constexpr) -> None:
    WORK(data, tl.program_id(0) * TILE + tl.arange(0, TILE))


TILE = 2048  # elements
WARPS = 4
PROGRAMS = 8  # for each multiprocessor, when the work is split
STAGES = 3  # of loads that are under way, in those programs
TUNABLES = {
    "STAGES": [1, 2, 3],
    "TILE": [1024, 2048, 4096, 8192],
    "WARPS": [2, 4, 8],
    "PROGRAMS": [2, 4, 8, 16],
}

LONGEST_ROW = 16384  # that registers hold
WIDEST_BLOCK = 256  # of columns


def fits(shared_memory: int, itemsize: int) -> bool:
    in_flight = 4 * (STAGES - 1) * TILE * itemsize  # of up to four inputs
    return 8 <= TILE // (32 * WARPS) <= 32 and in_flight <= shared_memory


def map_elements(like: torch.Tensor, J: int, data: tuple[Any, ...], work: Any) -> None:
    """Pointwise work alone: `work(data, j)` loads and stores."""
    with torch.cuda.device(like.get_device()):
        map_kernel[(ceil_div(J, TILE),)](data, work, TILE, num_warps=WARPS)


def reduce_rows(
    like: torch.Tensor, B: int, J: int, data: tuple[Any, ...], prologue: Any, again: Any, epilogue: Any,
    kind: str, pools: bool,
) -> None:  # fmt: skip
    if J > LONGEST_ROW:
        _in_two_passes(like, (B, 1, J, J), (1, TILE), True, data, (prologue, again, epilogue), kind, pools)
        return
    columns = power_of_2(J)
    rows = max(TILE // columns, 1)
    with torch.cuda.device(like.get_device()):
        row_kernel[(ceil_div(B, rows),)](
            data, B, J, PROLOGUE=prologue, EPILOGUE=epilogue, KIND=kind, POOLS=pools, ROWS=rows,
            COLUMNS=columns, num_warps=min(WARPS * rows * columns // TILE, 16),
        )  # fmt: skip


def reduce_columns(
    like: torch.Tensor, B: int, R: int, J: int, width: int, data: tuple[Any, ...], prologue: Any, again: Any,
    epilogue: Any, kind: str, pools: bool,
) -> None:  # fmt: skip
    """Each statistic is over all of r, and over `width` neighbours along j."""
    columns = min(power_of_2(J), WIDEST_BLOCK)
    while columns > 64 and 8 * (-J % columns) > J:
        columns //= 2
    functions = prologue, again, epilogue
    _in_two_passes(like, (B, R, J, width), (TILE // columns, columns), False, data, functions, kind, pools)


def _in_two_passes(
    like: torch.Tensor, sizes: tuple[int, ...], tile: tuple[int, int], along_j: bool, data: tuple[Any, ...],
    functions: tuple[Any, ...], kind: str, pools: bool,
) -> None:  # fmt: skip
    (B, R, J, width), (rows, columns), (prologue, again, epilogue) = sizes, tile, functions
    steps, blocks = (ceil_div(J, columns), B) if along_j else (ceil_div(R, rows), B * ceil_div(J, columns))
    wanted = max(PROGRAMS * card(like)[0] // blocks, 1)
    splits = min(wanted, ceil_div(steps, 8))  # a program's partial statistics cost as much as a few steps
    total, length = B * (J // width), splits * (1 if along_j else width)
    parts = like.new_empty((total, length, 3), dtype=torch.float32)
    whole = None if pools else like.new_empty((total, 2), dtype=torch.float32)
    shared = {"ALONG_J": along_j, "ROWS": rows, "COLUMNS": columns, "STAGES": STAGES, "num_warps": WARPS}
    merged = 1024 if length > 32 else 32 if length > 1 else 1  # few choices, since each is compiled
    with torch.cuda.device(like.get_device()):
        partial_kernel[(blocks * splits,)](parts, data, R, J, steps, splits, prologue, kind, **shared)
        merge_kernel[(ceil_div(total, 1024 // merged),)](
            whole, parts, data, total, J // width, width, length, epilogue, kind, 1024 // merged, merged
        )
        if whole is not None:
            splits = min(4 * wanted, ceil_div(steps, 2))
            second_pass_kernel[(blocks * splits,)](
                whole, data, R, J, steps, splits, width, again, epilogue, **shared
            )
