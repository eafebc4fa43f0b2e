"""How long the rounds behind a pull request's table go on, with scripted times."""

import contextlib
import itertools
import math
from types import SimpleNamespace

import pytest

from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.judge.whole_job.verifier import Side, Verifier
from autokernel_ci.measure import stats
from autokernel_ci.measure.stopping import USUAL_PAIRS, Question, is_real

NOISY = [1.4, 0.8, 1.3, 1.25, 0.9]


@pytest.mark.parametrize(
    ("ratios", "question", "goes_on", "is_proved"),
    [
        (NOISY, None, False, False),
        (NOISY, Question(1.01, 0), False, False),
        (NOISY, Question(1.01, math.inf), True, True),
        ([1.5, 1.6], Question(1.01, math.inf), False, True),
        ([0.9, 0.8], Question(1.01, math.inf), False, False),
    ],
)
def test_rounds_go_on_only_while_a_question_is_open(monkeypatch, ratios, question, goes_on, is_proved):
    worker = SimpleNamespace(alone=contextlib.nullcontext, call=lambda _: {})
    steps = {"today": itertools.cycle(ratios), "recipe": itertools.repeat(1.0)}
    monkeypatch.setattr(Verifier, "_step", lambda _, name, is_timed: (next(steps[name]), 0))
    sides = [Side(name, Comparison(), {}) for name in steps]
    times = Verifier(worker, None, 0, "eager").time_sizes(sides, 60, question)
    assert (len(times["today"][""]) > USUAL_PAIRS) == goes_on
    assert is_real(stats.speedup(times["today"][""], times["recipe"][""]), 1.01) == is_proved
