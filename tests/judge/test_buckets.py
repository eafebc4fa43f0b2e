"""From a winner's speed at each size to its guard. The times are made up, so no machine can change them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import profiled
from torch import nn

from autokernel_ci.judge.neighbours import earned_guard
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.project.records import Roofline
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.sandbox.errors import OutOfTime, Rejected

HEADS, WIDTH = 3, 4


class Attention(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def call(batch, length):
    return tuple(torch.randn(batch, HEADS, length, WIDTH) for _ in "qkv")


def problem_of(*sizes):
    found = profiled(Attention(), *(call(*each) for each in sizes))
    problem = site_problem(found.site("Attention"), found.profile, found.workload)
    return replace(
        problem, run="compile", roofline=Roofline(flops=1, bytes=1, peak_flops=1e9, peak_bytes=1e9)
    )


@pytest.fixture(scope="module")
def problem():
    return problem_of((8, 128))


class MadeUpJudge:
    """The examiner, the timer and the worker. `speedup` is a function of the batch and the length."""

    def __init__(self, problem, speedup):
        self.speedup, self.worker, self.ran, self.told, self.host_time = speedup, self, [], {}, {}
        self.oracle = SimpleNamespace(
            subject=SimpleNamespace(problem=problem), original=lambda trial: SimpleNamespace(error=None)
        )

    def call(self, name, argument):
        self.told[name] = argument

    def examine(self, trial, compiled=False):
        self.ran.append(trial)
        return True

    def warm_up(self, case):
        return 1

    def ratio_near(self, case, bar, repeats):
        size = case.tensors[0].shape[::2]
        self.host_time[size] = self.told["count_host_time"]
        return self.speedup(*size)

    def guard(self, static_speedup=1.2):
        guard = earned_guard(self, self, SimpleNamespace(ratio=static_speedup), seed=0)
        return Guard.from_json(guard.to_json())


def taken(guard, *sizes):
    return [guard.accepts(call(*each), {}) for each in sizes]


def test_a_compiled_kernel_that_always_wins_runs_from_one_row_to_well_past_the_recorded_size(problem):
    judge = MadeUpJudge(problem, lambda batch, length: 1.2)
    sizes = (1, 1), (6, 112), (2, 64), (3, 500), (128, 128), (513, 128)
    assert taken(judge.guard(), *sizes) == [True] * 5 + [False]
    assert min(map(min, judge.host_time)) == 2, "a size of 1 would cost another compilation"
    assert {dim for _, dim in judge.told["compile_symbolically"]} == {0, 2}


@pytest.mark.parametrize("run", ["eager", "compile"])
def test_a_loss_in_the_middle_leaves_a_gap(problem, run):
    judge = MadeUpJudge(replace(problem, run=run), lambda b, n: 0.9 if 64 <= b * n <= 128 else 1.2)
    sizes = (1, 1), (2, 8), (2, 20), (2, 64), (2, 100), (2, 128), (8, 128)
    assert taken(judge.guard(), *sizes) == [True, True, False, False, False, True, True]


def test_what_symbolic_sizes_cost_the_original_is_not_the_kernel_s_gain(problem):
    judge = MadeUpJudge(problem, lambda batch, length: 1.5 if batch * length >= 512 else 1.1)
    assert taken(judge.guard(static_speedup=1.5), (4, 128), (2, 64)) == [True, True]
    assert taken(judge.guard(static_speedup=1.2), (4, 128), (2, 64)) == [True, False]


def test_as_many_elements_at_a_length_that_loses_run_the_original(problem):
    guard = MadeUpJudge(problem, lambda batch, length: 1.2 if 32 <= length <= 256 else 0.8).guard()
    assert taken(guard, (64, 16), (32, 32), (4, 256), (2, 512)) == [False, True, True, False]
    assert "32 to 256" in guard.describe()[0]


def test_a_recorded_size_at_which_it_loses_runs_the_original():
    problem = problem_of((8, 128), (2, 4))
    for speedup in (0.8, 1.2):
        guard = MadeUpJudge(problem, lambda b, n, small=speedup: small if b * n == 8 else 1.2).guard()
        assert taken(guard, (8, 128), (2, 4)) == [True, speedup > 1]


def test_when_time_runs_out_it_keeps_to_what_was_timed(problem):
    def speedup(batch, length):
        if batch > 16:
            raise OutOfTime
        return 1.2

    guard = MadeUpJudge(problem, speedup).guard()
    assert taken(guard, (8, 128), (16, 128), (17, 128), (4, 128), (16, 64)) == [True, True] + [False] * 3


def test_a_kernel_that_fails_with_symbolic_sizes_is_timed_uncompiled(problem):
    class Specialises(MadeUpJudge):
        def warm_up(self, case):
            if "leave_uncompiled" not in self.told:
                raise Rejected("CRASH", "it was specialised to a constant", "ConstraintViolationError")
            return 1

    guards = [kind(problem, lambda batch, length: 1.2).guard() for kind in (MadeUpJudge, Specialises)]
    assert [guard.static_only for guard in guards] == [False, True]
    assert guards[0].elements == guards[1].elements


@pytest.mark.parametrize(
    ("run", "counts"),
    [("eager", [False, True, True]), ("compile", [False, False, True]), ("compile+cuda-graph", [False] * 3)],
)
def test_host_time_counts_only_at_sizes_where_the_step_would_wait_for_the_host(problem, run, counts):
    judge = MadeUpJudge(replace(problem, run=run, host_ratio=0.2), lambda batch, length: 1.2)
    judge.guard()
    assert [judge.host_time[size] for size in ((4, 128), (2, 64), (2, 8))] == counts
