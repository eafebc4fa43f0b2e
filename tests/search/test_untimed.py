"""A busy machine is no fault of a kernel: it is tried again."""

import pytest
from judging import PLAIN, kernel
from simulated import WRONG
from test_loop import KERNEL, bowl, judge_of, loop_of, search

from autokernel_ci.judge.stages import Verdict
from autokernel_ci.judge.timing import Timer, Untimed
from autokernel_ci.search.loop import IDEA, Attempt

CLOCKS = "the worker reports 1347 µs, and the judge's clock 3639 µs"
BUSY = [Verdict("TIMEOUT", f"could not be timed: {CLOCKS}", 1)]


def loop_in(folder, *verdicts):
    """Its judge gives these verdicts first."""
    waiting = list(verdicts)
    return loop_of(judge_of(lambda **_: waiting.pop(0) if waiting else 50), folder)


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
    assert loop.experiment(KERNEL, IDEA, "an idea").is_wrong == (verdict is WRONG)
    if next_run:
        loop.journal.end_run(stalled=None)
        loop = loop_in(tmp_path)
    assert loop.experiment(KERNEL, IDEA, "an idea").kept == (verdict is not WRONG)


@pytest.mark.parametrize("stage", ["screen", "judge"], ids=["a screening's leader", "a kept kernel"])
@pytest.mark.parametrize("verdict", [*BUSY, WRONG])
def test_an_untimed_confirmation_does_not_overturn_the_best(site_turn, verdict, stage):
    def propose(loop):
        if stage == "screen":
            loop.screen([Attempt(KERNEL, "variant", "")])
        else:
            loop.experiment(KERNEL, IDEA, "an idea")

    assert site_turn(lambda call: verdict if call.stage == "confirm" else 50, propose).winner is None
    assert (site_turn(lambda call: 50, lambda loop: None).winner is None) == (verdict is WRONG)


def test_a_busy_start_does_not_end_the_search(tmp_path):
    busy = [BUSY[0]] * 10
    loop = loop_of(judge_of(lambda **values: busy.pop() if busy else bowl(**values)), tmp_path)
    search(loop)
    assert loop.journal.best and not busy


@pytest.mark.parametrize(("outcome", "share"), [(BUSY[0], 1), (200, 0.5)], ids=["busy", "slower"])
def test_a_busy_machine_does_not_shorten_the_next_turn(site_turn, outcome, share):
    def propose(loop):
        loop.experiment(KERNEL.with_values({"BLOCK": 32}), IDEA, "a slower one")
        loop.experiment(KERNEL, IDEA, "an idea")

    turn = site_turn(lambda call: 200 if call.candidate.values else outcome, propose)
    assert turn.journal.time_share == share
