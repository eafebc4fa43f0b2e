"""The judge compares what a kernel leaves in a cache."""

import pytest
import torch
from binding_helpers import profiled
from cache_models import Appends, Decoder, Fills, Scatters, kernel

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.judge.site_judge import open_judge


def candidate(fault=None):
    return Candidate({"kernel.py": kernel(fault).encode()})


def judge_of(kind, folder):
    found = profiled(Decoder(kind, steps=12), (torch.randn(2, 3, 8),))
    return open_judge(site_problem(found.site("Mixer"), found.profile, found.workload), folder)


@pytest.mark.parametrize(
    ("kind", "faults"),
    [
        (Appends, ["forgets", "twice", "first layer"]),
        (Fills, ["miscounts", "misplaces"]),
        (Scatters, ["twice", "fixed position"]),
    ],
    ids=["appends", "fills", "scatters"],
)
def test_a_right_kernel_passes_and_one_that_leaves_another_cache_does_not(kind, faults, tmp_path, few_rounds):
    with judge_of(kind, tmp_path) as judge:
        verdict = judge.judge(candidate())
        assert verdict.correctness == "PASS", verdict.reason
        for fault in faults:
            verdict = judge.judge(candidate(fault))
            assert verdict.correctness == "FAIL", (fault, verdict.reason)


def test_the_guard_that_a_kernel_earns_has_a_range_for_the_cache_s_length(tmp_path, few_rounds):
    with judge_of(Appends, tmp_path) as judge:
        verdict = judge.confirm(candidate(), None)
    assert verdict.correctness == "PASS", verdict.reason
    (rows,) = (slot for form in verdict.guard.forms for slot in form.args[1][1:])
    assert rows.shape == (None, None, 8) and rows.max_shape[1] > 15
    assert not verdict.guard.compiles
