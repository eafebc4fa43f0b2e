import math
import random
import runpy
from pathlib import Path

import pytest
from scipy.stats import ttest_1samp

from autokernel_ci.gate.causes import SiteTimes, slower_sites
from autokernel_ci.gate.rule import MAX_PAIRS, Estimate, Limit, SequentialTest, time_limits

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gate_power.py"))
rates = SIMULATION["rates"]


@pytest.mark.parametrize("count", [4, 5, 32])
def test_the_interval_and_the_decisions_are_those_of_a_t_test(count):
    rng = random.Random(count)
    logs = [rng.gauss(0.05, 0.05) for _ in range(count)]
    estimate = Estimate.of([(1, math.exp(value)) for value in logs])
    expected = ttest_1samp(logs, 0).confidence_interval(0.95)
    assert estimate.interval() == pytest.approx([math.exp(end) for end in expected])
    for decides, alternative in (estimate.is_above, "greater"), (estimate.is_below, "less"):
        chance = ttest_1samp(logs, math.log(1.03), alternative=alternative).pvalue
        assert decides(1.03, 1.001 * chance) and not decides(1.03, 0.999 * chance)


def test_the_interval_covers_the_truth_as_often_as_it_says():
    rng = random.Random(0)
    samples = ([(1, rng.lognormvariate(0, 0.05)) for _ in range(5)] for _ in range(1000))
    covered = sum(low < 1 < high for low, high in (Estimate.of(sample).interval() for sample in samples))
    assert 930 < covered < 970


@pytest.mark.parametrize("noise", ["skewed", "drifting", "bimodal"])
@pytest.mark.parametrize(("comparisons", "runs"), [(1, 600), (6, 150)])
def test_false_alarms_are_under_one_in_a_hundred(noise, comparisons, runs):
    assert rates(noise, 0, runs, comparisons)["regression"] < runs / 100


def test_power():
    assert rates("quiet", 0.05, 200)["regression"] == 200
    assert rates("skewed", 0.05, 200)["regression"] > 190
    assert rates("bimodal", 0.25, 200)["regression"] == 200
    assert rates("quiet", 0, 200)["pass"] == 200


def pairs(*ratios, **others):
    return [{"time": (1, ratio)} | {name: (1, value) for name, value in others.items()} for ratio in ratios]


def test_a_regression_needs_fresh_pairs_that_agree():
    for later, decision in (1.2, "regression"), (1.0, "pass"):
        evidence = SequentialTest({"time": Limit(0.03)})
        assert evidence.add(pairs(1.2, 1.21, 1.19, 1.2))
        assert (evidence.decision("time"), evidence.owed, evidence.is_done) == ("inconclusive", 4, False)
        assert not evidence.add(pairs(later, later + 0.01, later - 0.01, later))
        assert evidence.is_done and evidence.decision("time") == decision


def test_a_sure_but_small_slowdown_passes():
    evidence = SequentialTest({"time": Limit(0.03)})
    assert not evidence.add(pairs(1.02, 1.021, 1.019, 1.02))
    assert evidence.decision("time") == "pass"


def test_a_large_but_unsure_slowdown_is_inconclusive():
    evidence = SequentialTest({"time": Limit(0.03)})
    while not evidence.is_done:
        evidence.add(pairs(1.6, 0.7))
    assert (evidence.decision("time"), len(evidence.pairs)) == ("inconclusive", MAX_PAIRS)


@pytest.mark.parametrize(("step", "decision"), [(0.9, "inconclusive"), (1.02, "regression")])
def test_an_unchanged_kernel_counts_only_if_the_step_is_slower_too(step, decision):
    evidence = SequentialTest({"time": Limit(0.03), "kernel": Limit(0.03, follows="time")})
    while not evidence.is_done:
        evidence.add(pairs(step, kernel=1.1))
    assert (evidence.decision("time"), evidence.decision("kernel")) == ("pass", decision)


def sized_test(count):
    step, sizes = time_limits(0.03, [str(index) for index in range(count)])
    return SequentialTest({"time": step, "memory": Limit(0.03)} | sizes)


@pytest.mark.parametrize("count", [0, 8])
def test_false_suspicions_do_not_grow_with_the_sizes(count):
    rng, names = random.Random(count), ["time", *map(str, range(count))]

    def pair():
        return {name: (1e4, 1e4 * rng.lognormvariate(0, 1)) for name in names}

    # The step's half of 0.1 / 8 gives 12.5 in 2,000. The same level for each size too would give 110.
    assert sum(sized_test(count).add([pair() for _ in range(4)]) for _ in range(2000)) < 25


@pytest.mark.parametrize(("base", "decision"), [(20, "pass"), (200, "regression")])
def test_a_size_must_lose_more_than_microseconds(base, decision):
    evidence = sized_test(1)
    while not evidence.is_done:
        evidence.add([{"time": (base, 3 * base), "memory": (1, 1), "0": (base, 3 * base)}] * 4)
    assert evidence.decision("0") == evidence.decision("time") == decision


@pytest.mark.parametrize(("ratios", "is_done"), [((0.7, 1.4), True), ((1.3, 2), False)])
def test_a_noisy_size_holds_up_the_gate_only_while_it_looks_worse(ratios, is_done):
    evidence = sized_test(1)
    evidence.add([{"time": (1, 1), "memory": (1, 1), "0": (1e4, 1e4 * ratio)} for ratio in ratios * 2])
    assert (evidence.decision("0"), evidence.decides("0")) == ("inconclusive", False)
    assert evidence.is_done == is_done


def test_a_suspected_size_that_is_not_yet_confirmed_is_inconclusive():
    evidence = sized_test(1)
    assert evidence.add([{"time": (1, 1), "memory": (1, 1), "0": (1e4, 3e4)}] * 4)
    assert (evidence.decision("0"), evidence.decides("0"), evidence.owed) == ("inconclusive", True, 4)


def profiles(calls, device, host=None):
    return [SiteTimes(calls=calls, device=device, host=host or device)] * 2


def test_extra_calls_and_new_children_are_the_caller_s_doing():
    base = profiles({"MLP mlp": 1, "Linear mlp.up": 1}, {"MLP mlp": 10, "MLP mlp\nLinear mlp.up": 100})
    head = profiles(
        {"MLP mlp": 1, "Linear mlp.up": 2, "Tanh mlp.act": 1},
        {"MLP mlp": 10, "MLP mlp\nLinear mlp.up": 200, "MLP mlp\nTanh mlp.act": 30},
    )
    (cause,) = slower_sites("chat", base, head, 130)
    assert (cause.site, cause.paths, cause.added_us) == ("chat.MLP", ["mlp"], 130)


def test_the_host_is_blamed_when_the_device_s_work_is_the_same():
    calls, device = {"Norm a": 1, "Feed b": 1}, {"Norm a": 50, "Feed b": 50}
    base = profiles(calls, device, {"Norm a": 5, "Feed b": 5})
    head = profiles(calls, device | {"Feed b": 51}, {"Norm a": 105, "Feed b": 5})
    assert [cause.site for cause in slower_sites("chat", base, head, 100)] == ["chat.Norm"]
