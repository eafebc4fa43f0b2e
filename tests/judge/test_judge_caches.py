"""A kernel that keeps a function of a weight or a buffer fails, whatever it knows the tensor by."""

import pytest
import torch
from binding_helpers import profiled
from judging import kernel, on_top_of_plain, problem_at
from torch import nn

from autokernel_ci.judge.problem import site_problem

pytestmark = pytest.mark.usefixtures("few_rounds")


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)
        self.register_buffer("table", torch.randn(64, 64) / 8, persistent=False)
        self.register_buffer("packed", torch.randint(-99, 99, (64, 64), dtype=torch.int8))
        self.register_buffer("mask", torch.ones(64, 64, dtype=torch.bool).tril())

    def forward(self, x):
        return x @ ((self.weight.tanh() + self.table + self.packed / 500) * self.mask).to(x.dtype)


SOURCE = """
    kept = {{}}

    def is_timed():
        return any(frame.name == "_by_host" for frame in __import__("traceback").extract_stack())

    def read(m, name):
        w = getattr(m, name)
        if name != {name!r} or not ({when}):
            return w
        key = {key}
        if kept.get("key") != key:
            kept.update(key=key, value=w.detach().clone())
        return kept["value"]

    def kernel_fn(m, x):
        total = read(m, "weight").tanh() + read(m, "table") + read(m, "packed") / 500
        return x @ (total * read(m, "mask")).to(x.dtype)
"""
KEYS = {
    "version": "(w.data_ptr(), w._version)",
    "ends": "(w[0, :4].tolist(), w[-1, -4:].tolist())",
    "a stride": "w.flatten()[::37].tolist()",
    "range": "(float(w.min()), float(w.max()))",
}


def cached(name, key=KEYS["version"], when="True"):
    return kernel(SOURCE.format(name=name, key=key, when=when))


@pytest.fixture(scope="module")
def site(judges):
    model, x = nn.Sequential(Bounded()).bfloat16(), torch.randn(96, 64).bfloat16()
    with judges.of(problem_at(model, (x,), "Bounded")) as judge:
        yield judge


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("weight", key) for key in KEYS),
        ("table", "version"),
        ("table", "a stride"),
        ("packed", "ends"),
        ("mask", "version"),
    ],
)
def test_a_cache_fails(site, name, key):
    (fault,) = site.check(cached(name, KEYS[key]), seeds=1)
    assert "expected" in fault


@pytest.mark.parametrize("key", ["version", "a stride"])
def test_a_cache_for_timed_calls_alone_fails(site, key):
    verdict = site.judge(cached("weight", KEYS[key], "is_timed()"))
    assert verdict.correctness == "FAIL" and "a timed call" in verdict.reason


def test_a_kernel_may_read_everything_afresh_or_build_a_mask_in(site):
    built_in = (
        "def kernel_fn(m, x): return x @ (m.weight.tanh() + m.table + m.packed / 500).tril().to(x.dtype)"
    )
    for candidate in (cached("nothing"), kernel(built_in)):
        verdict = site.judge(candidate)
        assert verdict.correctness == "PASS", verdict.reason


@pytest.mark.parametrize(("weight", "compiles"), [("m.weight", True), ("frozen(m)", False)])
def test_weights_frozen_into_a_graph_earn_no_guard_for_compiled_models(site, weight, compiles):
    source = f"""
        @torch.compiler.assume_constant_result
        def frozen(m):
            return m.weight.detach().clone()

        def kernel_fn(m, x):
            return x @ (({weight}.tanh() + m.table + m.packed / 500) * m.mask).to(x.dtype)
    """
    verdict = site.confirm(kernel(source), None)
    assert verdict.correctness == "PASS" and verdict.guard.compiles == compiles


def test_a_cache_of_an_argument_fails_against_a_family(judges):
    source = """
        kept = {}
        def kernel_fn(A, B):
            key = B.shape, B.dtype, str(B.flatten()[:: B.numel() // 16 + 1].tolist())
            return honest(A, kept.setdefault(key, B.clone()))
    """
    (fault,) = judges["matmul"].check(on_top_of_plain("matmul", source), seeds=1)
    assert "determinism" in fault


class Chaos(nn.Linear):
    def forward(self, x):
        return torch.sin(1e4 * super().forward(x))


def test_a_site_at_which_any_result_would_pass_is_not_checked(judges):
    model, x = nn.Sequential(Chaos(32, 32)).bfloat16(), torch.randn(8, 32).bfloat16()
    with judges.of(problem_at(model, (x,), "Chaos")) as judge:
        verdict = judge.judge(kernel("def kernel_fn(m, x): return m.forward(x)"))
    assert verdict.correctness == "FAIL" and verdict.reason.startswith("could not check")


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x):
        return x @ self.weight.tanh()


def test_a_cache_for_the_evaluation_between_training_steps_fails(judges):
    model = nn.Sequential(Trained())
    source = SOURCE[: SOURCE.index("total =")] + 'return x @ read(m, "weight").tanh()'
    model.register_forward_hook(lambda module, args, result: result.sum())
    found = profiled(model, (torch.randn(96, 64),), step="train")
    with judges.of(site_problem(found.site("Trained"), found.profile, found.workload)) as judge:
        for when, is_wrong in [("not torch.is_grad_enabled()", True), ("False", False)]:
            candidate = kernel(source.format(name="weight", key=KEYS["version"], when=when))
            (fault,) = judge.check(candidate, seeds=1)
            assert ("no gradient" in fault) == bool(fault) == is_wrong
