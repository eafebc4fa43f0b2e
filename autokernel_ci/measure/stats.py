"""Speedups with intervals, from paired times."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from autokernel_ci.project.records import Speedup

CONFIDENCE = 0.99
MIN_PAIRS = 10  # fewer cannot give an interval at that confidence


def speedup(before_us: Sequence[float], after_us: Sequence[float], confidence: float = CONFIDENCE) -> Speedup:
    """The Hodges-Lehmann estimate of the ratio, with Wilcoxon's interval.

    Each pair was taken side by side, so drift cancels. Ranks make no assumption of normal noise, and a
    stall in a few pairs does not move the result.
    """
    logs = np.log(np.asarray(before_us) / np.asarray(after_us))
    n = len(logs)
    if n < MIN_PAIRS:
        raise ValueError(f"an interval needs {MIN_PAIRS} pairs, not {n}")
    first, second = np.triu_indices(n)
    means = np.sort(logs[first] + logs[second]) / 2
    # SciPy has the signed-rank test, but not its interval. This normal approximation errs on the wide side.
    signed_rank = statistics.NormalDist(len(means) / 2, math.sqrt(n * (n + 1) * (2 * n + 1) / 24))
    cut = max(0, math.floor(signed_rank.inv_cdf((1 - confidence) / 2) - 0.5))
    ratio, before = math.exp(np.median(means)), statistics.median(before_us)
    return Speedup(
        ratio=ratio,
        low=math.exp(means[cut]),
        high=math.exp(means[-1 - cut]),
        before_us=before,
        after_us=before / ratio,
        pairs=n,
    )


def rough_speedup(before_us: Sequence[float], after_us: Sequence[float]) -> Speedup:
    """From too few pairs for a confidence interval: their median ratio, and its range."""
    ratios = np.asarray(before_us) / np.asarray(after_us)
    ratio, before = float(np.median(ratios)), statistics.median(before_us)
    low, high = float(ratios.min()), float(ratios.max())
    return Speedup(
        ratio=ratio, low=low, high=high, before_us=before, after_us=before / ratio, pairs=len(ratios)
    )


def is_precise(result: Speedup, within: float) -> bool:
    """Whether more pairs would add little: the interval is narrow, or small beside the effect."""
    return math.log(result.high / result.low) / 2 <= max(within, abs(math.log(result.ratio)) / 8)
