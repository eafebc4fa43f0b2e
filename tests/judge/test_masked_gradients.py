"""What attention's backward is excused, and what it is not."""

import math

import pytest
import torch

from autokernel_ci.judge.correctness.compare import Expected, compare
from autokernel_ci.judge.correctness.masked_gradients import without_artefacts
from autokernel_ci.judge.correctness.outcome import Outcome

NAN = math.nan


def outcome(name, values):
    return Outcome.of({name: torch.tensor(values), "gradient of input 2": torch.ones(3)}, 0)


@pytest.mark.parametrize(
    ("name", "original", "got", "right"),
    [
        ("gradient of input 1", [NAN, NAN, 1.0], [NAN, 5.0, 1.0], True),
        ("gradient of input 1", [NAN, NAN, 1.0], [4.0, 5.0, 1.0], False),  # the NaN is lost
        ("gradient of input 1", [NAN, 2.0, 1.0], [NAN, NAN, 1.0], False),
        ("gradient of input 1", [NAN, NAN, 1.0], [NAN, 5.0, 2.0], False),
        ("output", [NAN, NAN, 1.0], [NAN, 5.0, 1.0], False),
        ("gradient of input 0", [0.0, 0.0, 0.0], [3e-7, 0.0, 0.0], True),
        ("gradient of input 0", [0.0, 0.0, 0.0], [1e-4, 0.0, 0.0], False),
        ("gradient of input 0", [1e-4, 0.0, 0.0], [0.0, 0.0, 0.0], False),
    ],
)
def test_only_artefacts_are_excused(name, original, got, right):
    expected = Expected(own := outcome(name, original), own.values, {}, 64)
    assert compare(outcome(name, got), expected).fault
    assert bool(compare(without_artefacts(outcome(name, got), expected), expected).fault) != right
