"""What a night makes of a winner's whole-model timings, which are scripted here."""

import math
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
from autokernel_ci.nightly.whole_model import WholeModel

from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.judge.whole_job.verifier import Side
from autokernel_ci.nightly.audit import MOST_SECONDS
from autokernel_ci.project.config import Config
from autokernel_ci.project.records import Speedup

SITE = "w.MLP"


def reading(ratio, within):
    return Speedup(
        ratio=ratio, low=ratio - within, high=ratio + within, before_us=ratio, after_us=1, pairs=20
    )


@pytest.mark.parametrize(
    ("readings", "is_kept"),
    [
        ([reading(1.03, 0.01)], True),
        ([reading(1.005, 0.04)], False),
        ([reading(1.03, 0.04), reading(1.02, 0.01)], True),
        ([reading(1.03, 0.04), reading(1.02, 0.03)], False),
        ([reading(1.03, 0.04), reading(1.005, 0.001)], False),
    ],
)
def test_only_a_blurred_gain_is_measured_again_and_the_longer_measurement_decides(readings, is_kept):
    verifier = mock.Mock(**{"speedup.side_effect": readings, "time.return_value": (1.0, 0.0)})
    verifier.add = lambda name, files: Side(name, Comparison(""), {SITE: len(files)})
    verifier.peak_mb.return_value = 1.0
    judge = mock.Mock(run="eager", inputs="", verifier=lambda deadline: nullcontext(verifier))
    winners = {SITE: Path("kernels", "cpu", SITE, "binding.json")}
    found = WholeModel(judge, Config(), [], winners, math.inf).measure(lambda *_: None)
    seconds = [call.args[2] for call in verifier.speedup.call_args_list]
    assert seconds == [MOST_SECONDS, 2 * MOST_SECONDS][: len(readings)]
    assert [gain.speedup for gain in found.gains.values()] == readings[-1:] * is_kept
    assert (SITE in found.refused) != is_kept
