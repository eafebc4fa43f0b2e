"""How a night's sites share the search, on a simulated device."""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import pytest
from simulated import simulated_turns

from autokernel_ci.judge.stages import Verdict
from autokernel_ci.nightly.turns import ENDED
from autokernel_ci.project.plans import NO_TIME
from autokernel_ci.sandbox.errors import NoWorker
from autokernel_ci.search.agents.search import SearchAgent
from autokernel_ci.search.agents.space import Space
from autokernel_ci.search.loop import Stop, Tampered

SITES = {"w.Small": ("fused_mlp", 0.02), "w.Large": ("rmsnorm", 0.6), "w.Middle": ("layernorm", 0.2)}
BY_GAIN = ["w.Large", "w.Middle", "w.Small"]


@pytest.fixture
def night(tmp_path, monkeypatch):
    return functools.partial(simulated_turns, tmp_path, monkeypatch)


def is_starter(candidate):
    return candidate.values == Space.of(candidate).normal({})


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_every_site_s_starter_is_screened_before_any_site_is_refined(night, slots):
    done = night(lambda call: 50, SITES, slots=slots)
    screened = [(call.site, is_starter(call.candidate)) for call in done.calls if call.stage == "screen"]
    assert screened[:3] == [(site, True) for site in BY_GAIN]
    assert {site for site, _ in screened[3:]} == set(SITES) and not any(first for _, first in screened[3:])
    assert all(turn.winner for turn in done.finished.values())


def test_a_free_slot_goes_to_the_site_with_the_most_left_to_gain(night):
    """The largest site's starter leaves a fiftieth of its time."""
    done = night(lambda call: 2 if call.site == "w.Large" else 90, SITES)
    refined = [call.site for call in done.calls if call.stage == "screen"][3:]
    assert list(dict.fromkeys(refined)) == ["w.Middle", "w.Small", "w.Large"]


@pytest.mark.parametrize("error", [RuntimeError("a bug"), NoWorker("the worker could not start")])
def test_one_site_s_error_is_a_failure_and_costs_the_others_nothing(night, error):
    def outcome(call):
        if call.site == "w.Large":
            raise error
        return 50

    turns = night(outcome, SITES).finished
    assert [bool(turns[site].winner) for site in BY_GAIN] == [False, True, True]
    assert str(error) in turns["w.Large"].failure and not turns["w.Small"].failure


@pytest.mark.parametrize(("microseconds", "searched"), [(50, ["w.Outer"]), (200, ["w.Outer", "w.Inner"])])
def test_a_site_inside_another_of_its_family_gets_a_turn_only_if_that_finds_nothing(
    night, microseconds, searched
):
    sites = {"w.Inner": ("rmsnorm", 0.5), "w.Outer": ("rmsnorm", 0.01)}
    done = night(lambda call: microseconds, sites, slots=8, outer={"w.Inner": "w.Outer"})
    assert [site for site, _ in itertools.groupby(call.site for call in done.calls)] == searched
    assert ("only inside" in done.skipped.get("w.Inner", "")) == (len(searched) == 1)


def test_with_no_time_every_site_says_so(night):
    done = night(lambda call: 50, SITES, seconds=0)
    assert not done.calls and done.skipped == dict.fromkeys(SITES, NO_TIME)


def test_an_agent_writes_at_one_site_after_another_once_every_starter_is_tuned(night):
    def run(loop):
        visits.append(
            (loop.judge.problem.id, {call.site for call in loop.judge.calls}, bool(loop.journal.best))
        )
        raise Stop("finished")

    visits = []
    night(lambda call: 50, SITES | {"w.Odd": (None, 0.1)}, run)
    assert visits == [(site, set(SITES), site in SITES) for site in [*BY_GAIN[:2], "w.Odd", "w.Small"]]


def test_sites_that_an_agent_does_not_reach_keep_what_tuning_found(night, monkeypatch):
    def run(loop):
        monkeypatch.setattr("autokernel_ci.search.scheduler.time", SimpleNamespace(monotonic=lambda: 1e12))
        raise Stop("finished")

    done = night(lambda call: 50, SITES | {"w.Odd": (None, 0.1)}, run)
    assert {site for site, turn in done.finished.items() if turn.winner} == set(SITES)
    assert done.skipped == {"w.Odd": NO_TIME}


def test_after_tampering_nothing_is_confirmed(night):
    def run(loop):
        raise Tampered("the judge changed")

    done = night(lambda call: 50, SITES, run)
    assert not any(call.stage == "confirm" for call in done.calls)
    assert list(done.finished) == ["w.Large"] and done.finished["w.Large"].tampered
    assert done.skipped == dict.fromkeys(BY_GAIN[1:], ENDED)


@pytest.mark.parametrize(
    ("reason", "is_inner_right", "winners"),
    [("time", True, {"w.Inner"}), ("time", False, {"w.Outer"}), ("plateau", True, {"w.Inner", "w.Outer"})],
)
def test_a_night_that_is_short_of_time_confirms_no_kernel_that_an_overlapping_winner_outdoes(
    night, monkeypatch, reason, is_inner_right, winners
):
    def run(agent, loop, tune=SearchAgent.run):
        with contextlib.suppress(Stop):
            tune(agent, loop)
        tuned.append(loop)
        loop.judge.slots.queue.wait_until(lambda: len(tuned) == 2)
        raise Stop(reason)

    def outcome(call):
        if call.site == "w.Outer":
            return 90
        return 50 if is_inner_right or call.stage == "screen" else Verdict("FAIL", "it is off", 0)

    tuned, sites = [], {"w.Inner": ("rmsnorm", 0.5), "w.Outer": ("fused_mlp", 0.05)}
    monkeypatch.setattr(SearchAgent, "run", run)
    turns = night(outcome, sites, seconds=60, outer={"w.Inner": "w.Outer"}).finished
    assert {site for site, turn in turns.items() if turn.winner} == winners
    assert ("left for later: it overlaps w.Inner" in turns["w.Outer"].outcome) == (winners == {"w.Inner"})
