"""From a site's screenings to its winner, on a simulated device."""

import gc
import weakref

import pytest
from judging import CPU
from simulated import WRONG, simulate_judges, simulated_pool, simulated_problem
from test_loop import WIDE

from autokernel_ci.judge.stages import Verdict
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.config import Config, Project
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.search.agents.search import SearchAgent
from autokernel_ci.search.loop import FINALISTS, Attempt
from autokernel_ci.search.site import SiteSearch

CANDIDATES = [WIDE.with_values({"A": rank}) for rank in range(6)]  # the fastest first


def screen(*ranks):
    return lambda loop: loop.screen([Attempt(CANDIDATES[rank], "explore", f"A={rank}") for rank in ranks])


def judged_as(verdicts):
    """Every candidate screens well. The judge has these outcomes for some ranks."""

    def outcome(call):
        rank = call.candidate.values["A"]
        return 50 + rank if call.stage == "screen" else verdicts.get(rank, 50 + rank)

    return outcome


def verdicts_of(turn):
    return [(call.stage, call.candidate.values["A"]) for call in turn.calls if call.stage != "screen"]


def test_a_winner_has_the_figures_of_its_final_verdict_and_not_of_its_screening(site_turn):
    turn = site_turn(judged_as({0: 80}), screen(2, 0, 1))
    assert verdicts_of(turn) == [("confirm", 0)]
    assert (turn.winner.values, turn.winner.site_speedup.ratio) == ({"A": 0}, 100 / 80)
    assert [row.tag for row in turn.journal.rows if row.kept] == ["confirm"]


@pytest.mark.parametrize(("second", "winner"), [(51, {"A": 1}), (98, None)])
def test_after_a_screening_that_was_luck_only_a_clear_gain_gets_a_verdict(site_turn, second, winner):
    def outcome(call):
        return second if call.candidate.values["A"] else 10 if call.stage == "screen" else 100

    turn = site_turn(outcome, screen(0, 1))
    assert verdicts_of(turn) == [("confirm", 0), *[("confirm", 1)] * bool(winner)]
    assert (turn.winner and turn.winner.values) == (turn.journal.best and turn.journal.best.values) == winner


def test_nothing_is_kept_on_a_screening_when_time_runs_out_and_the_next_night_confirms_it(site_turn):
    def outcome(call):
        if call.stage == "confirm":
            raise OutOfTime
        return 50

    turn = site_turn(outcome, screen(0))
    assert turn.winner is None and turn.journal.best is None and "time ran out" in turn.outcome
    assert site_turn(judged_as({}), screen()).winner.values == {"A": 0}


def test_a_wrong_kernel_that_leads_the_screening_is_rejected_and_the_next_is_tried(site_turn):
    turn = site_turn(judged_as({0: WRONG}), screen(0, 2, 1))
    assert verdicts_of(turn) == [("confirm", 0), ("confirm", 1)] and turn.winner.values == {"A": 1}
    assert turn.overturned == {CANDIDATES[0].digest: WRONG.reason}
    assert verdicts_of(site_turn(judged_as({}), screen(0, 1, 2))) == [("confirm", 1)]


@pytest.mark.parametrize(("crashes", "is_kept"), [(1, True), (2, False)])
def test_a_kept_kernel_outlives_one_crash_of_its_final_verdict(site_turn, crashes, is_kept):
    def crashing(call):
        return Verdict("CRASH", "the worker was killed by SIGKILL", 0) if call.stage == "confirm" else 50

    assert site_turn(crashing, lambda loop: loop.experiment(CANDIDATES[0], "agent", "an idea")).winner is None
    for _ in range(crashes - 1):
        assert site_turn(crashing, screen()).winner is None
    assert (site_turn(judged_as({}), screen()).winner is not None) == is_kept


def test_a_site_is_given_up_once_its_finalists_are_wrong(site_turn):
    turn = site_turn(judged_as(dict.fromkeys(range(6), WRONG)), screen(*range(6)))
    assert turn.winner is None and len(verdicts_of(turn)) == FINALISTS and WRONG.reason in turn.outcome


@pytest.mark.parametrize(
    ("verdicts", "asked"),
    [
        ({}, [("judge", 0), ("confirm", 0)]),
        ({0: 55, 1: 55}, [("judge", 0), ("judge", 1), ("confirm", 5)]),
        ({0: WRONG}, [("judge", 0), ("judge", 1), ("confirm", 1)]),
    ],
    ids=["faster", "no faster", "wrong"],
)
def test_a_later_night_s_leader_must_beat_the_kernel_that_was_kept(site_turn, verdicts, asked):
    site_turn(judged_as({}), screen(5))
    turn = site_turn(judged_as(verdicts), screen(0, 1))
    assert verdicts_of(turn) == asked and turn.winner.values == {"A": asked[-1][1]}


def test_only_a_new_winner_restores_a_site_s_time(site_turn):
    shares = [site_turn(judged_as({}), screen(rank)).journal.time_share for rank in (3, 4, 5, 0)]
    assert shares == [1, 0.5, 0.25, 1]


def test_an_agent_s_error_does_not_lose_the_leader(site_turn):
    def run(loop):
        screen(0)(loop)
        raise RuntimeError("a bug")

    turn = site_turn(judged_as({}), run)
    assert turn.winner and "a bug" in turn.failure


def test_what_a_night_keeps_of_a_search_does_not_hold_its_judge(tmp_path, monkeypatch):
    """A judge holds tensors on the device, where the whole model must fit next."""

    def outcome(call):
        raise OutOfTime

    simulate_judges(monkeypatch, outcome)
    pool, project = simulated_pool(), Project(tmp_path, Config())
    search = SiteSearch(project, simulated_problem(), pool, CardWatch(CPU), SearchAgent())
    search.run(1e12)
    judge, kept = weakref.ref(search._loop.judge), (search.journal, search.stop, search.finish())
    pool.queue.wait_for_tasks()
    del search
    gc.collect()
    assert kept[1].reason == "time" and judge() is None
