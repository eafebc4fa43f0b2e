"""What a night makes of its winners' whole-job results, which are scripted here."""

import math
import time
from pathlib import Path

import pytest

from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.judge.whole_job.compare import doubt
from autokernel_ci.judge.whole_job.sides import Sides
from autokernel_ci.judge.whole_job.verifier import WRONG, Side
from autokernel_ci.nightly.verification import NO_TIME_LEFT, Verification
from autokernel_ci.project.records import Speedup
from autokernel_ci.sandbox.errors import NoWorker, OutOfTime, Rejected

MARGIN = 1.01
DEAD = Rejected("CRASH", "the worker was killed by SIGSEGV")


def reading(ratio, within=0.002):
    return Speedup(
        ratio=ratio, low=ratio - within, high=ratio + within, before_us=ratio, after_us=1, pairs=20
    )


class ScriptedJob:
    """A judge and its verifier. Each site is one letter, and each side the letters of its kernels.

    `script` gives a side its ratio or reading, a comparison with a fault, or an error of its timing.
    A kernel that is `unused` in a side has no hits there. `crashes` ends a race in a step of the base.
    """

    name, device, run = "w", "cpu", "eager"

    def __init__(self, script, unused=(), crashes="", side_seconds=0):
        self._side_seconds = side_seconds
        self._script, self._unused, self._crashes = script, unused, crashes
        self._kernels, self.races, self.checks, self.latest = None, [], [], ""

    def verifier(self, deadline, checks=True):
        assert self._kernels is None, "two workers may not fit"
        self._kernels = {}
        self.checks.append(checks)
        return self

    def close(self):
        self._kernels = None

    def add(self, name, files):
        self.latest = name
        key = self._kernels[name] = "".join(path.parent.name for path in files)
        comparison = found if isinstance(found := self._script.get(key), Comparison) else Comparison()
        return Side(name, comparison, {site: int((key, site) not in self._unused) for site in key})

    def race(self, base, sides, seconds, question=None):
        self.races.append(([self._kernels[side.name] for side in sides], question))
        return {side.name: self._reading(base, side) for side in sides}

    def least_seconds(self, sides):
        return sides * self._side_seconds

    def speedup(self, before, after, seconds):
        return reading(1)

    def _reading(self, base, side):
        key = self._kernels[side.name]
        if set(self._crashes) & set(key):
            self.latest = base.name
            raise DEAD
        self.latest, found = side.name, self._script[key]
        if isinstance(found, Exception):
            raise found
        return found if isinstance(found, Speedup) else reading(found)

    def check_after_steps(self, side, seconds):
        return side.comparison

    def time(self, side, seconds):
        return 1.0, 0.0

    def inputs(self):
        return ""

    def peak_mb(self, side):
        return 1.0


def verify(script, overlaps=None, merged="", **more):
    """The winners are the script's single letters. Returns the findings, and the job."""
    job, deadline = ScriptedJob(script, **more), time.monotonic() + 1000

    def binding(site):
        return Path("kernels", "cpu", site, "binding.json")

    winners = {site: binding(site) for site in script if len(site) == 1 and site not in merged}
    sides = Sides(job, list(map(binding, merged)), math.inf)
    found = Verification(job, sides, winners, overlaps or {}, MARGIN, deadline).run()
    assert sorted([*found.gains, *found.refused]) == sorted(winners), "each winner has one outcome"
    assert found.disproved <= found.refused.keys()
    return found, job


def proposals(found):
    """Each pull request's sites, with its ratio."""
    return {"".join(gain.bundle or site): gain.speedup.ratio for site, gain in found.gains.items()}


@pytest.mark.parametrize(
    ("result", "is_kept", "is_disproved"),
    [
        (reading(1.03, 0.01), True, False),
        (reading(1.005, 0.04), False, False),
        (reading(1.03, 0.04), False, False),
        (reading(1.005, 0.001), False, False),
        (reading(0.99, 0.04), False, False),
        (reading(0.99, 0.005), False, True),
    ],
)
def test_a_gain_must_be_sure_and_reach_the_margin(result, is_kept, is_disproved):
    found, job = verify({"a": result})
    assert [gain.speedup for gain in found.gains.values()] == [result] * is_kept
    assert bool(found.disproved) == is_disproved and found.figures
    ((_, question),) = job.races
    assert question.margin == MARGIN and question.deadline - time.monotonic() == pytest.approx(500, abs=50)


def test_winners_race_in_one_run_and_those_that_gain_are_then_tried_together():
    found, job = verify({"a": 1.1, "b": 0.9, "c": 1.2, "ac": 1.3})
    assert [sides for sides, _ in job.races] == [["a", "b", "c"], ["ac"]] and job.checks == [True]
    assert (proposals(found), found.together.ratio, found.pull_requests) == ({"a": 1.1, "c": 1.2}, 1.3, 2)


def test_with_time_for_only_some_winners_the_most_promising_are_proved():
    found, _ = verify({"c": 1.2, "a": 1.1, "b": 1.1, "ac": 1.3}, side_seconds=200)
    assert proposals(found) == {"c": 1.2, "a": 1.1} and found.refused == {"b": NO_TIME_LEFT}


@pytest.mark.parametrize("other", [1.1, 1.006], ids=["together", "in a bundle"])
def test_a_combination_is_not_begun_if_it_would_cost_what_has_been_proved(monkeypatch, other):
    monkeypatch.setattr(Sides, "seconds_to_build", lambda *_: 1000)
    found, job = verify({"a": 1.2, "b": other, "ab": 1.3})
    assert proposals(found) == {"a": 1.2} and len(job.races) == 1 and found.figures


SMALL = {"x": 1.006, "y": 1.006}
BLURRED = reading(1.02, 0.03)


@pytest.mark.parametrize(
    ("script", "proposed", "together"),
    [
        pytest.param(SMALL | {"xy": 1.012}, {"xy": 1.012}, 1.012, id="real together"),
        pytest.param({"x": BLURRED, "y": 0.999, "xy": 1.03}, {"xy": 1.03}, 1.03, id="blurred, or no change"),
        pytest.param(SMALL | {"xy": 1.008}, {}, None, id="still under the margin"),
        pytest.param(SMALL | {"xy": BLURRED}, {}, None, id="still unsure"),
        pytest.param(SMALL | {"z": 0.98, "xy": 1.012}, {"xy": 1.012}, 1.012, id="without a slower one"),
        pytest.param(SMALL | {"xy": Comparison("off by 1")}, {}, None, id="wrong together"),
        pytest.param(SMALL | {"xy": doubt("it is chaotic")}, {}, None, id="unchecked together"),
        pytest.param(
            {"a": 1.1, **SMALL, "xy": 1.012, "axy": 1.11}, {"a": 1.1, "xy": 1.012}, 1.11, id="beside a gain"
        ),
        pytest.param(
            {"a": 1.1, **SMALL, "xy": 1.005, "axy": 1.2}, {"axy": 1.2}, 1.2, id="real only with that gain"
        ),
        pytest.param({"a": 1.1, "x": 1.006, "ax": 1.2}, {"ax": 1.2}, 1.2, id="one that adds to a gain"),
        pytest.param({"a": 1.1, "x": 1.006, "ax": 1.103}, {"a": 1.1}, 1.1, id="one that may add nothing"),
        pytest.param(
            {"a": 1.1, **SMALL, "xy": 1.012, "axy": Comparison("off by 1")},
            {"a": 1.1},
            1.1,
            id="wrong with a gain",
        ),
        pytest.param(
            {"a": 1.1, **SMALL, "xy": 1.012, "axy": 1.05}, {"a": 1.1}, 1.1, id="slower beside a gain"
        ),
    ],
)
def test_small_gains_are_proposed_only_as_a_bundle_that_is_real(script, proposed, together):
    found, _ = verify(script)
    assert (proposals(found), found.together and found.together.ratio) == (proposed, together)
    assert found.pull_requests == len(proposed) and found.figures and not found.unfinished


def test_a_bundle_holds_no_site_that_overlaps_a_gain_or_another_of_its_sites():
    script = {"a": 1.1, "w": 1.009, "x": 1.006, "y": 1.006, "z": 1.004, "xy": 1.012, "axy": 1.11}
    found, _ = verify(script, {"a": ["w"], "w": ["a"], "y": ["z"], "z": ["y"]})
    assert proposals(found) == {"a": 1.1, "xy": 1.012}


def test_a_bundle_in_which_a_kernel_never_runs_is_not_proposed():
    assert not verify(SMALL | {"xy": 1.012}, unused=[("xy", "y")])[0].gains


@pytest.mark.parametrize("error", [DEAD, OutOfTime()])
def test_what_was_proved_before_stands_when_the_bundle_breaks_off(error):
    found, _ = verify({"a": 1.1, "b": 1.1, "ab": 1.2, "x": 1.006, "abx": error})
    assert (proposals(found), found.together.ratio) == ({"a": 1.1, "b": 1.1}, 1.2)
    assert bool(found.figures) == isinstance(error, Rejected) and not found.failure


@pytest.mark.parametrize("together", [Comparison("off by 1"), DEAD, 0.8, 1.15])
def test_of_gains_that_are_wrong_or_slower_together_only_the_best_is_proposed(together):
    found, _ = verify({"a": 1.1, "b": 1.2, "ab": together})
    assert (proposals(found), found.together.ratio) == ({"b": 1.2}, 1.2)


@pytest.mark.parametrize("merged", ["", "m"])
@pytest.mark.parametrize("other", [1.2, 1.006], ids=["together", "in a bundle"])
def test_no_kernel_is_proposed_from_a_side_that_is_wrong_now_and_then(other, merged):
    script = {"a": 1.1, "b": other, "ab": Rejected("FAIL", "a timed step is wrong", WRONG)}
    found, _ = verify(script | {sites + merged: result for sites, result in script.items()}, merged=merged)
    assert not (found.gains or found.together or found.failure) and found.figures


def test_what_was_proved_stands_when_no_new_worker_can_start(monkeypatch):
    start = ScriptedJob.verifier

    def only_once(job, *args):
        if job.checks:
            raise NoWorker("out of memory")
        return start(job, *args)

    monkeypatch.setattr(ScriptedJob, "verifier", only_once)
    found, _ = verify({"a": 1.1, "x": 1.006, "ax": DEAD})
    assert proposals(found) == {"a": 1.1} and found.unfinished == "out of memory"


@pytest.mark.parametrize("error", [DEAD, Rejected("FAIL", "a timed step is wrong", WRONG)])
def test_a_kernel_that_ends_a_race_is_refused_and_the_others_get_a_new_worker(error):
    found, job = verify({"a": 1.1, "b": error, "c": 1.2, "ac": 1.3})
    assert proposals(found) == {"a": 1.1, "c": 1.2} and str(error) in found.refused["b"]
    assert bool(found.disproved) == (error.kind == WRONG) and len(job.checks) == 2


@pytest.mark.parametrize("merged", ["", "m"])
def test_a_kernel_that_takes_the_worker_down_in_a_step_of_the_base_costs_only_itself(merged):
    script = {"a": 1.1, "b": 1.1, "c": 1.2} | {f"a{merged}": 1.1, f"c{merged}": 1.2, f"ac{merged}": 1.3}
    found, _ = verify(script, merged=merged, crashes="b")
    assert proposals(found) == {"a": 1.1, "c": 1.2} and str(DEAD) in found.refused["b"]
    assert found.figures and not (found.failure or found.wrong or found.disproved)


def test_a_night_neither_proposes_nor_unbinds_what_it_could_not_check():
    chaotic = doubt("it is chaotic")
    found, _ = verify({"m": chaotic, "n": chaotic, "mn": chaotic}, merged="m")
    assert not (found.gains or found.wrong or found.disproved)
    assert "could not check" in found.refused["n"] and "could not check" in found.failure


@pytest.mark.parametrize(("script", "merged"), [({}, ""), ({"a": 1.1}, ""), ({}, "m")])
def test_outputs_are_checked_only_if_there_is_a_kernel(script, merged):
    found, job = verify(script, merged=merged)
    assert job.checks == [bool(script or merged)] and found.figures
