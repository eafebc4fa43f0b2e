import numpy as np
import pytest
from scipy.stats import wilcoxon

from autokernel_ci.measure import stats
from autokernel_ci.search.loop import is_gain

NOISES = {
    "skewed": lambda rng, n: rng.lognormal(0, 0.05, (2, n)) ** 2,
    "stalls": lambda rng, n: rng.normal(1, 0.01, (2, n)) * np.where(rng.random((2, n)) < 0.1, 3, 1),
    "drifting": lambda rng, n: rng.normal(1, 0.01, (2, n)) * np.linspace(1, 2, n),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("pairs", [10, 40])
def test_the_interval_covers_the_truth(noise, pairs):
    rng, misses = np.random.default_rng(0), 0
    for _ in range(1000):
        before, after = NOISES[noise](rng, pairs)
        result = stats.speedup(before * 1.2, after)
        misses += not result.low <= 1.2 <= result.high
    assert misses <= 18  # 1% of 1000, and its own sampling error


@pytest.mark.parametrize("pairs", [10, 11, 20, 40])
def test_the_interval_holds_every_ratio_that_wilcoxon_s_exact_test_allows(pairs):
    before, after = NOISES["skewed"](np.random.default_rng(pairs), pairs)
    result, logs = stats.speedup(before, after), np.log(before / after)
    for outside in np.log(result.low) - 1e-9, np.log(result.high) + 1e-9:
        assert 0.1 < wilcoxon(logs - outside, method="exact").pvalue / (1 - stats.CONFIDENCE) <= 1


def test_a_small_real_gain_is_kept_and_none_is_not():
    rng = np.random.default_rng(0)
    runs = [NOISES["drifting"](rng, 20) for _ in range(200)]
    assert all(is_gain(stats.speedup(before * 1.03, after)) for before, after in runs)
    assert not any(is_gain(stats.speedup(before, after)) for before, after in runs)
