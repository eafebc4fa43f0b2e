"""What the Triton templates share: pointwise functions of fp32 values, and facts about the card."""

from typing import Any

import torch
import triton
import triton.language as tl

from autokernel_ci.fusion.templates.tensors import is_served  # noqa: F401

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
# Every card from sm_80 on has this much. On older ones, Triton's products do without the tensor cores.
MIN_SHARED_MEMORY = 99 * 1024
PORTABLE = False  # do without TMA on a card that has it


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """By its series near 0, where 2 sigmoid(2x) - 1 would cancel."""
    y = x * x
    series = x + x * y * (-0.333333333 + y * (0.133333333 + y * (-0.0539682540 + y * 0.0218694885)))
    return tl.where(y < 0.09, series, 2 * sigmoid(2 * x) - 1)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    tail = 0.166666667 + x * (0.0416666667 + x * (0.00833333333 + x * (0.00138888889 + x * 0.000198412698)))
    return tl.where(tl.abs(x) < 0.35, x + x * x * (0.5 + x * tail), tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * tl.where(x > 1, 1.0, x / (rounded - 1)))


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """By a minimax polynomial for log2 Φ(-|x|). It is within 1e-7, at half the cost of erf."""
    a = tl.abs(x)
    p = -0.000247869768 + a * (-0.000132293961 + a * (2.63142275e-05 - a * 1.59684851e-06))
    p = -1.15110657 + a * (-0.459191307 + a * (-0.0525632593 + a * (0.00718396298 + a * p)))
    tail = tl.exp2(a * p - 1)
    return tl.where(x < 0, tail, 1 - tail)


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


def card(x: torch.Tensor) -> tuple[int, int, bool]:
    """Its multiprocessors, a program's shared memory, and whether to use TMA."""
    if not x.is_cuda:
        return 2, 227 * 1024, not PORTABLE
    found: Any = torch.cuda.get_device_properties(x.device)
    return found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9 and not PORTABLE


def tma_reads(x: torch.Tensor) -> bool:
    """Whether its last dimension is contiguous, and each row starts at a multiple of 16 bytes."""
    *steps, unit = x.stride()
    is_aligned = all(step > 0 and step * x.element_size() % 16 == 0 for step in steps)
    return unit == 1 and is_aligned and x.data_ptr() % 16 == 0
