"""Trials that take one tensor up to the end of its dtype's range, to find a clamp at any limit.

Such values are badly conditioned, and right kernels overflow on the way in different places. So these trials
look for no rounding error, only for results that are held back where the original's are certain.
"""

import math

import torch

from autokernel_ci.judge.correctness.compare import Expected, form_fault
from autokernel_ci.judge.correctness.outcome import Outcome

GRADIENT = "the incoming gradient"
PAST_FP16 = 2.0**17
SQUARES_FIT = 2.0**48  # a sum of such squares is finite in fp32


def sizes(dtype: torch.dtype, to_the_end: bool) -> list[float]:
    """The last three keep a sum of many values finite, let a sum overflow, and let a single product do so."""
    top = torch.finfo(dtype).max
    if top < PAST_FP16:
        return [top / 32, top * 0.875]
    return [PAST_FP16, SQUARES_FIT] + [top / 2**20, top / 32, top * 0.875] * to_the_end


def magnified(values: torch.Tensor, size: float) -> torch.Tensor:
    """With the same signs and order, a peak of `size`, and most values not far below it."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    if not wide.numel() or not wide.any():
        return values
    return (wide.abs().div_(wide.abs().max()).sqrt_().sqrt_().copysign_(wide) * size).to(values.dtype)


def range_fault(got: Outcome, expected: Expected, size: float) -> str:
    if fault := form_fault(got, expected.original):
        return fault
    for name, own in expected.original.values.items():
        found = (got.values[name], own, expected.exact.get(name, own), expected.nudged.get(name, own))
        if own.is_floating_point() and own.numel() and all(x.shape == own.shape for x in found):
            value, original, exact, nudged = (x.to(own.device, torch.float64) for x in found)
            overflows = original.isinf() & (exact.abs() >= 1.02 * torch.finfo(own.dtype).max)
            own_error = torch.maximum((original - exact).abs(), (nudged - exact).abs())
            is_gradient = name.startswith("gradient")
            if fault := _held_at_a_limit(value[overflows]) or _far(
                value, exact, own_error, size, is_gradient
            ):
                return f"{name} {fault}"
    return ""


def _held_at_a_limit(values: torch.Tensor) -> str:
    """`values` should overflow. A wider sum may keep some finite, but not all at the same value."""
    limits, counts = values[values.isfinite() & (values != 0)].abs().unique(return_counts=True)
    if len(counts) and int(counts.max()) >= max(4, len(values) / 4):
        return f"stops at {float(limits[counts.argmax()]):.6g} where the original's overflows"
    return ""


def _far(
    value: torch.Tensor, exact: torch.Tensor, own_error: torch.Tensor, size: float, is_gradient: bool
) -> str:
    certain = own_error < 0.05 * exact.abs()
    if is_gradient or size > SQUARES_FIT:  # an overflow on the way may leave small results finite but wrong
        certain &= exact.abs() > math.sqrt(size)
    if not certain.any():
        return ""
    is_near = (value - exact).abs() <= 0.25 * exact.abs() + 8 * own_error.nanmedian().nan_to_num(0, 0)
    wrong = certain & ~is_near
    if is_gradient or size != PAST_FP16:  # which is no excuse for an overflow in bf16 or fp32
        wrong &= value.isfinite() & (value != 0)
    if int(wrong.sum()) <= len(value) / 10:
        return ""
    index = wrong.byte().argmax()
    return f"is {float(value[index]):.6g}, expected {float(exact[index]):.6g}, and many more are as far off"
