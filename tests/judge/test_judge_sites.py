"""Judging at a site: gradients, state, precision, neighbouring sizes and a compiled workload."""

import re
import time
from dataclasses import replace

import pytest
import torch
from judging import CPU, PLAIN, kernel, on_top_of_plain, problem_at
from torch import nn

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import family_problem
from autokernel_ci.project.library import starter_path
from autokernel_ci.runtime.errors import CannotRun

WITH_BACKWARD = """
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps):
            ctx.save_for_backward(x, weight)
            ctx.eps = eps
            return honest(x, weight, eps)

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            {first}
            r = torch.rsqrt((x * x).mean(-1, keepdim=True) + ctx.eps)
            dx = r * dy * weight - x * r**3 * (dy * weight * x).mean(-1, keepdim=True)
            dw = (dy * x * r).flatten(0, -2).sum(0)
            {last}
            return dx, dw, None

    def kernel_fn(x, weight, eps=1e-6):
        return Norm.apply(x, weight, eps)
"""


@pytest.fixture(scope="module")
def training(judges):
    x = torch.randn(4, 32, 48, requires_grad=True)
    problem = problem_at(nn.Sequential(nn.RMSNorm(48, 1e-6)), (x,), "RMSNorm", "train")
    with judges.of(problem) as judge:
        yield judge


def test_a_right_backward_passes_and_earns_a_guard_for_training(training):
    verdict = training.confirm(on_top_of_plain("rmsnorm", WITH_BACKWARD.format(first="", last="")), None)
    assert verdict.correctness == "PASS", verdict.reason
    assert verdict.guard.backward


@pytest.mark.parametrize(
    ("first", "last", "reason"),
    [
        ("", "dw = dw / 2", "gradient of weight.* expected"),
        ("", "dx = r * dy * weight", "gradient of input 0.* expected"),
        ("", "dy.copy_(dx) if dy.is_contiguous() else None", "overwrites the incoming gradient"),
        ("dy = dy if all(dy.stride()) else torch.ones_like(dy)", "", "a gradient of stride 0"),
    ],
)
def test_a_wrong_backward_is_rejected(training, first, last, reason):
    verdict = training.judge(on_top_of_plain("rmsnorm", WITH_BACKWARD.format(first=first, last=last)))
    assert verdict.correctness == "FAIL" and re.search(reason, verdict.reason), verdict.reason


def test_a_kernel_with_no_backward_fails_in_training(training):
    verdict = training.judge(on_top_of_plain("rmsnorm", "def kernel_fn(*a): return honest(*a).detach()"))
    assert "no backward" in verdict.reason


def test_a_starter_s_backward_passes_against_its_family_whose_tables_get_no_gradient(judges):
    pytest.importorskip("triton")
    problem = family_problem("rotary_embedding", CPU, backward=True)
    assert [spec.requires_grad for spec in problem.cases[0].tensors] == [True, False, False]
    with judges.of(problem) as judge:
        verdict = judge.judge(Candidate.read(starter_path("rotary_embedding", "triton", backward=True)))
    assert verdict.correctness == "PASS", verdict.reason


class OffsetNorm(nn.Module):
    """Scales by 1 + weight in fp32, and is slow on large inputs only."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((64,), 2.0**-8))

    def forward(self, x):
        time.sleep(0.002 * (x.numel() >= 4096))
        y = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        return (y * (1 + self.weight.float())).type_as(x)


@pytest.fixture(scope="module")
def mixed(judges):
    """bf16 inputs, with an fp32 weight."""
    problem = problem_at(nn.Sequential(OffsetNorm()), (torch.randn(4, 256, 64).bfloat16(),), "OffsetNorm")
    with judges.of(problem) as judge:
        yield judge


def test_the_output_keeps_the_original_s_dtype(mixed):
    promoted = "def kernel_fn(x, w, eps, offset): return honest(x.float(), w, eps, offset)"
    assert "output is float32" in mixed.judge(on_top_of_plain("rmsnorm", promoted)).reason


def test_a_kernel_without_the_site_s_variant_says_so(mixed):
    assert "offset" in mixed.judge(on_top_of_plain("rmsnorm", "def kernel_fn(x, w, eps): return x")).reason


def test_the_guard_stops_where_the_kernel_loses(mixed):
    source = "def kernel_fn(x, w, eps, offset): time.sleep(5e-4); return honest(x, w, eps, offset)"
    verdict = mixed.confirm(on_top_of_plain("rmsnorm", source), None)
    assert verdict.speedup.low > 1
    assert verdict.guard.elements == ((2 * 32 * 64, 64 * 4 * 256 * 64),)
    assert not verdict.guard.compiles, "Dynamo cannot trace a sleep, so a compiled model gets the original"


def test_a_winner_that_is_wrong_on_a_larger_batch_is_overturned(mixed):
    source = "def kernel_fn(x, w, eps, offset): return honest(x, w, eps, offset) * (x.numel() < 2**17)"
    assert mixed.judge(on_top_of_plain("rmsnorm", source)).correctness == "PASS"
    assert mixed.confirm(on_top_of_plain("rmsnorm", source), None).reason.startswith("neighbours")


def test_the_one_of_an_offset_norm_must_be_added_in_fp32(judges):
    model, x = nn.Sequential(OffsetNorm()).bfloat16(), torch.randn(4, 16, 64)
    with judges.of(problem_at(model, (x,), "OffsetNorm")) as judge:
        early = "def kernel_fn(x, w, eps, offset): return honest(x, w + offset, eps)"
        assert judge.judge(on_top_of_plain("rmsnorm", early)).correctness == "FAIL"
        assert judge.judge(kernel(PLAIN["rmsnorm"])).correctness == "PASS"


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def test_autocast_is_replayed(judges):
    with judges.of(problem_at(Autocast(nn.Linear(32, 48)), (torch.randn(4, 16, 32),), "Linear")) as judge:
        assert (
            judge.judge(kernel("def kernel_fn(A, B, bias): return torch.addmm(bias, A, B)")).correctness
            == "PASS"
        )
        assert "float32" in judge.judge(kernel("def kernel_fn(A, B, bias): return A @ B + bias")).reason


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        self.total += x.sum((0, 1))
        return x.relu_()


def test_changes_of_state_are_compared_as_outputs(judges):
    with judges.of(problem_at(nn.Sequential(Running()), (torch.randn(3, 40, 16),), "Running")) as judge:
        right = judge.judge(kernel("def kernel_fn(m, x): m.total += x.sum(0).sum(0); return x.clamp_(min=0)"))
        assert right.correctness == "PASS", right.reason
        assert "no total" in judge.judge(kernel("def kernel_fn(m, x): return x.relu_()")).reason
        assert (
            "no input 0"
            in judge.judge(kernel("def kernel_fn(m, x): m.total += x.sum((0, 1)); return x.relu()")).reason
        )


class Masked(nn.Module):
    def forward(self, q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def test_a_row_that_is_all_masked_must_give_what_torch_gives(judges):
    mask = torch.ones(2, 1, 12, 12, dtype=torch.bool)
    inputs = (*torch.randn(3, 2, 4, 12, 16), mask)
    source = "def kernel_fn(m, q, k, v, mask): return (q @ k.mT / 4).masked_fill(~mask, {}).softmax(-1) @ v"
    with judges.of(own_call(problem_at(Masked(), inputs, "Masked"))) as judge:
        for fill in ("-math.inf", "-1e30"):
            verdict = judge.judge(kernel(source.format(fill)))
            assert verdict.correctness == "FAIL" and "all false" in verdict.reason, verdict.reason


def own_call(problem):
    """The problem as a merged kernel has it that was written for the site's own call."""
    return problem.as_bound_by(replace(problem.binding({}, problem.guard()), family=None, adapter=None))


def test_a_site_of_a_family_still_judges_a_merged_kernel_for_its_own_call(judges):
    inputs = (*torch.randn(3, 2, 4, 12, 16), torch.rand(2, 1, 12, 12) > 0.2)
    problem = problem_at(Masked(), inputs, "Masked")
    assert problem.family == "flash_attention"
    own = kernel("def kernel_fn(m, q, k, v, mask): return m.forward(q, k, v, mask)")
    with judges.of(own_call(problem)) as judge:
        assert list(judge.check(own, 1)) == [""]
    with judges.of(problem) as judge:
        source = (
            "def kernel_fn(Q, K, V, c, s, mask=None): return F.scaled_dot_product_attention(Q, K, V, mask)"
        )
        assert list(judge.check(kernel(source), 1)) == [""]
        assert judge.judge(own).correctness != "PASS"


class AddNorm(nn.RMSNorm):
    def forward(self, x, residual=None):
        return super().forward(x if residual is None else x + residual)


class Twice(nn.Module):
    def __init__(self, mixed):
        super().__init__()
        self.norm, self.mixed = AddNorm(16, 1e-6), mixed

    def forward(self, x):
        y = self.norm(x) if self.mixed else x
        for _ in range(3):
            y = self.norm(y, residual=x * 2)
        return y


def test_a_residual_norm_takes_its_starter(judges):
    problem = problem_at(Twice(mixed=False), (torch.randn(3, 20, 16),), "AddNorm")
    with judges.of(problem) as judge:
        assert list(judge.check(Candidate.read(starter_path("rmsnorm", "cpu")), 1)) == [""]


def test_a_site_of_a_family_keeps_the_calls_that_fit_its_costliest():
    problem = problem_at(Twice(mixed=True), (torch.randn(3, 20, 16),), "AddNorm")
    assert (problem.family, [case.count for case in problem.cases]) == ("rmsnorm", [3])


class Turned(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(8), torch.arange(8.0)))

    def forward(self, x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2)).contiguous()) * self.turns)


@pytest.mark.parametrize(
    ("module", "shape", "wrong"),
    [
        (Turned(), (3, 20, 16), "m.forward(x) * 0"),
        (nn.BatchNorm1d(16), (40, 16), "x * (m.weight / math.sqrt(1 + m.eps)) + m.bias"),
    ],
    ids=["complex", "statistics"],
)
def test_buffers_count(judges, module, shape, wrong):
    problem = problem_at(nn.Sequential(module), (torch.randn(shape),), type(module).__name__)
    with judges.of(problem) as judge:
        assert judge.judge(kernel(f"def kernel_fn(m, x): return {wrong}")).correctness == "FAIL"
        assert judge.judge(kernel("def kernel_fn(m, x): return m.forward(x)")).correctness == "PASS"


def test_a_hook_inside_a_site_is_declined_with_the_reason():
    model = nn.Sequential(Autocast(nn.Linear(8, 8)))
    model[0][0].register_forward_pre_hook(lambda *_: None)
    with pytest.raises(CannotRun, match="has a hook"):
        problem_at(model, (torch.randn(4, 8),), "Autocast")


def test_active_dropout_is_declined_with_the_reason():
    with pytest.raises(CannotRun, match="random numbers"):
        problem_at(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), (torch.randn(4, 8),), "Dropout", "train")
