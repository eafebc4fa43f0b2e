"""A winner's guard reaches no further in any dimension than the judge has gone."""

from dataclasses import replace

import pytest
import torch
from binding_helpers import profiled
from torch import nn

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.judge.site_judge import open_judge

pytestmark = pytest.mark.usefixtures("few_rounds")
NORM = """
import torch

def kernel_fn(x, weight, eps):
    y = torch.rms_norm(x, x.shape[-1:], weight, eps)
    return y if x.shape[1] <= {} else y.roll(1, 1)
"""


class Norm(nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.weight, self.longest = nn.Parameter(torch.rand(32) + 0.5), longest

    def forward(self, x):
        y = self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return y if x.shape[1] <= self.longest else 2 * y


@pytest.fixture(autouse=True)
def _any_speed_will_do(monkeypatch):
    monkeypatch.setattr("autokernel_ci.judge.neighbours.NEIGHBOUR_LOSS", 0)


def confirmed(tmp_path, longest, right_up_to):
    found = profiled(nn.Sequential(Norm(longest)), (torch.randn(4, 24, 32),))
    with open_judge(site_problem(found.site("Norm"), found.profile, found.workload), tmp_path) as judge:
        return judge.confirm(Candidate({"kernel.py": NORM.format(right_up_to).encode()}), None)


@torch.no_grad()
def test_the_length_is_limited_to_one_that_was_tried(tmp_path):
    guard = confirmed(tmp_path, 10**9, 10**9).guard
    (slot,) = guard.forms[0].args
    longest = slot.max_shape[1]
    assert longest > 400
    guard = replace(guard, elements=((1, None),))
    assert guard.accepts((torch.empty(1, longest, 32),), {})
    assert not guard.accepts((torch.empty(1, longest + 1, 32),), {})


def test_a_kernel_that_is_wrong_only_for_long_inputs_fails(tmp_path):
    assert confirmed(tmp_path, 10**9, 400).correctness == "FAIL"


def test_a_length_at_which_the_code_branches_is_no_fault_of_the_kernel(tmp_path):
    verdict = confirmed(tmp_path, 30, 10**9)
    assert verdict.correctness == "PASS" and verdict.declined
    assert 24 <= verdict.guard.forms[0].args[0].max_shape[1] <= 30


class Shift(nn.Module):
    def forward(self, x, table):
        return x + table[:, None]


@pytest.mark.parametrize("is_right", [True, False])
def test_a_table_that_was_recorded_at_batch_1_is_judged_as_broadcast_too(tmp_path, is_right):
    result = "x + table[:, None]" if is_right else "x + table[:, None] * (len(table) == len(x))"
    source = f"def kernel_fn(module, x, table):\n    return {result}\n"
    found = profiled(Shift(), (torch.randn(1, 24, 32), torch.randn(1, 32)))
    with open_judge(site_problem(found.site("Shift"), found.profile, found.workload), tmp_path) as judge:
        verdict = judge.confirm(Candidate({"kernel.py": source.encode()}), None)
    assert verdict.correctness == ("PASS" if is_right else "FAIL"), verdict.reason
    if is_right:
        x = torch.empty(20, 24, 32)
        taken = [verdict.guard.accepts((x, torch.empty(rows, 32)), {}) for rows in (1, 20, 2)]
        assert taken == [True, True, False]


@pytest.mark.parametrize(
    ("rows", "static_only", "correctness"),
    [
        ("x", False, "PASS"),
        ("torch.stack([x[row] for row in range(len(x))])", True, "PASS"),
        ("x.roll(int(bool(torch.compiler.is_compiling() and 10 < x.shape[0] < 20)), 0)", None, "FAIL"),
    ],
    ids=["right", "a graph for each batch", "wrong only when compiled at another size"],
)
def test_a_compiled_site_is_judged_at_other_sizes_with_symbolic_ones(
    tmp_path, rows, static_only, correctness
):
    source = f"import torch\nkernel_fn = lambda x, weight, eps: torch.rms_norm({rows}, (32,), weight, eps)\n"
    found = profiled(nn.Sequential(Norm(10**9)), (torch.randn(4, 24, 32),), run="compile")
    with open_judge(site_problem(found.site("Norm"), found.profile, found.workload), tmp_path) as judge:
        verdict = judge.confirm(Candidate({"kernel.py": source.encode()}), None)
    assert verdict.correctness == correctness, verdict.reason
    if correctness == "FAIL":
        assert "float32[16, 24, 32]" in verdict.reason
    else:
        assert (verdict.guard.elements, verdict.guard.static_only) == (((32, 64 * 4 * 24 * 32),), static_only)
