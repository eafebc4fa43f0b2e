"""How long a race on the whole job goes on. The verifier is real, and its worker's times are scripted."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from autokernel_ci.judge.whole_job.verifier import Verifier
from autokernel_ci.measure import stats
from autokernel_ci.measure.stopping import MAX_PAIRS, USUAL_PAIRS, Question, StoppingRule, is_real
from autokernel_ci.project.records import Speedup

MARGIN = 1.01
SECONDS = 2.0  # ten pairs


class ScriptedWorker:
    """A step takes 0.1 s over its side's ratio, with noise. Only steps move its clock."""

    def __init__(self, ratios, noise, seed):
        self._ratios, self._noise, self._rng = {"base": 1} | ratios, noise, np.random.default_rng(seed)
        self.now, self.steps = 0.0, []

    alone = nullcontext

    def call(self, name, *args, seconds=None):
        if name == "prepare":
            self._side = args[0]
        if name == "step":
            times = 1e5 / self._ratios[self._side] * self._rng.lognormal(0, self._noise, args[0])
            self.now += times.sum() / 1e6 + 1e-5
            self.steps.append(self._side)
            return times.tolist()
        return {"hits": {}, "unused": {}, "failures": {}, "first_step_seconds": 0, "is_compiled": False}


@pytest.fixture
def race(monkeypatch):
    def race(ratios, noise, seed=0, until=math.inf, seconds=SECONDS):
        """With no time `until` which a question may stay open, none is asked."""
        worker = ScriptedWorker(ratios, noise, seed)
        clock = SimpleNamespace(monotonic=lambda: worker.now, perf_counter=lambda: worker.now)
        for module in "measure.stopping", "judge.whole_job.verifier":
            monkeypatch.setattr(f"autokernel_ci.{module}.time", clock)
        verifier = Verifier(worker, None, seed, "eager")
        base, *sides = (verifier.add(name, []) for name in ("base", *ratios))
        worker.now, worker.steps = 0.0, []
        return verifier.race(base, sides, seconds, until and Question(MARGIN, until)), worker

    return race


@pytest.mark.parametrize("noise", [0.003, 0.04])
def test_the_same_code_against_itself_is_not_accepted(race, noise):
    results = [race({"same": 1}, noise, seed)[0]["same"] for seed in range(20)]
    assert not any(is_real(result, MARGIN) for result in results)
    assert all(result.high < MARGIN or result.pairs == MAX_PAIRS for result in results)


def test_a_noisy_gain_of_four_percent_is_measured_until_it_is_settled(race):
    def accepted(until):
        results = [race({"norm": 1.04}, 0.04, seed, until)[0]["norm"] for seed in range(20)]
        return [result.pairs for result in results if is_real(result, MARGIN)]

    assert len(accepted(until=None)) < 10
    pairs = accepted(until=math.inf)
    assert len(pairs) == 20 and USUAL_PAIRS < max(pairs) < MAX_PAIRS


def test_a_question_that_stays_open_ends_at_its_deadline(race):
    results, worker = race({"norm": 1.01}, 0.2, until=7)
    assert Question(MARGIN, 7).is_open(results["norm"]) and 7 <= worker.now < 7.5


def test_a_narrow_interval_ends_the_timing_early_and_no_time_still_gives_an_interval(race):
    assert race({"norm": 1.04}, 0.001, seconds=1000)[0]["norm"].pairs == USUAL_PAIRS
    assert race({"norm": 1.04}, 0.04, until=None, seconds=0)[0]["norm"].pairs == stats.MIN_PAIRS


def test_sides_share_the_base_s_steps_and_each_leaves_when_it_is_settled(race):
    results, worker = race({"large": 2, "slower": 0.7, "small": 1.02}, 0.04)
    assert results["large"].pairs == results["slower"].pairs == stats.MIN_PAIRS < results["small"].pairs
    assert worker.steps.count("base") == results["small"].pairs
    assert [is_real(results[name], MARGIN) for name in ("large", "slower", "small")] == [True, False, True]
    rounds = [tuple(worker.steps[at : at + 4]) for at in range(0, 4 * stats.MIN_PAIRS, 4)]
    assert all(len(set(order)) == 4 for order in rounds) and len(set(rounds)) > 1


def test_an_open_question_is_asked_again_only_when_the_pairs_have_doubled():
    def stops(pairs, low):
        return rule.stops(
            "side", Speedup(ratio=1.03, low=low, high=1.08, before_us=1, after_us=1, pairs=pairs)
        )

    rule = StoppingRule(0, Question(MARGIN, math.inf))
    assert [stops(10, 0.99), stops(11, 1.001), stops(19, 1.001), stops(20, 0.99)] == [False] * 4
    assert [stops(39, 1.001), stops(40, 1.001)] == [False, True]
