"""A busy machine is no fault of a kernel: it is tried again."""

import math
from types import SimpleNamespace

import pytest
from judging import CPU, PLAIN, kernel
from test_loop import KERNEL, SimulatedJudge, bowl, search

from autokernel_ci.judge.site_judge import Verdict
from autokernel_ci.judge.timing import Timer, Untimed
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.records import Cost
from autokernel_ci.search import site
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import IDEA, Loop

CLOCKS = "the worker reports 1347 µs, and the judge's clock 3639 µs"
BUSY = [Verdict("TIMEOUT", f"could not be timed: {CLOCKS}", 1), Verdict("FAIL", f"timing: {CLOCKS}", 1)]
WRONG = Verdict("FAIL", "timing, case (float32[8]), a timed call: output[0] is 0, expected 1", 1)


def loop_in(folder, *verdicts):
    """Its judge gives these verdicts first."""
    judge, waiting = SimulatedJudge(lambda **_: 50), list(verdicts)
    honest = judge.judge
    judge.judge = judge.confirm = lambda *args: waiting.pop(0) if waiting else honest(*args)
    loop = Loop(judge, Journal(folder, judge.problem), CardWatch(CPU), math.inf, Cost(agent="test"))
    loop.begin()
    return loop


@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize(("busy", "correctness"), [(1, "PASS"), (2, "TIMEOUT")])
def test_the_judge_tries_again_and_then_says_that_it_could_not_time(judges, monkeypatch, busy, correctness):
    def cross_check(*_):
        if next(attempts) < busy:
            raise Untimed(CLOCKS)

    attempts = iter(range(2))
    monkeypatch.setattr(Timer, "cross_check", cross_check)
    verdict = judges["softmax"].judge(kernel(PLAIN["softmax"]))
    assert verdict.correctness == correctness
    assert (verdict.reason == BUSY[0].reason) == (verdict.speedup is None) == (busy == 2)


@pytest.mark.parametrize("next_run", [False, True])
@pytest.mark.parametrize("verdict", [*BUSY, WRONG])
def test_only_an_untimed_kernel_is_judged_again(tmp_path, verdict, next_run):
    loop = loop_in(tmp_path, verdict)
    assert site.is_wrong(loop.experiment(KERNEL, IDEA, "an idea")) == (verdict is WRONG)
    if next_run:
        loop.journal.end_run(stalled=None)
        loop = loop_in(tmp_path)
    assert loop.experiment(KERNEL, IDEA, "an idea").kept == (verdict is not WRONG)


@pytest.mark.parametrize("verdict", [*BUSY, WRONG])
def test_an_untimed_confirmation_does_not_overturn_the_best(tmp_path, verdict):
    loop = loop_in(tmp_path)
    loop.experiment(KERNEL, IDEA, "an idea")
    assert site._confirmed(loop_in(tmp_path, verdict), None, math.inf)[0] is None
    assert (loop_in(tmp_path).journal.best is None) == (verdict is WRONG)


def test_a_busy_start_neither_ends_the_search_nor_shortens_the_next_turn(tmp_path):
    judge, busy = SimulatedJudge(bowl), [BUSY[0]] * 10
    honest = judge.judge
    judge.judge = lambda *args: busy.pop() if busy else honest(*args)
    assert search(judge, tmp_path / "later")[0].best

    loop = loop_in(tmp_path / "never", BUSY[0])
    loop.experiment(KERNEL, IDEA, "an idea")
    site.SiteResult.end(SimpleNamespace(journal=loop.journal, stop_reason="exhausted"))
    assert loop.journal.time_share == 1
