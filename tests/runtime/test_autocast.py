"""Mixed precision: the adapter does autocast's casts, so a kernel for 16-bit inputs serves fp32 weights."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import profiled, workload_of
from judging import kernel
from torch import nn
from torch.testing import assert_close

from autokernel_ci import apply, hits
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.project.library import starter_path
from autokernel_ci.runtime.binding import parse_binding
from autokernel_ci.search.extract import kernel_calls, plain_kernel

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")
SITES = ("Sequential", "Model.projections_region", "Model.attention_region", "Model.loss_region")
LIKE_A_STARTER = """
def supports(*args, **kwargs):
    floats = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return all(x.dtype == torch.float16 for x in floats) and not torch.is_autocast_enabled("cpu")
"""


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 16), nn.RMSNorm(16)
        self.q, self.k, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 50, bias=False)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))

    def forward(self, ids):
        x = self.norm(self.embedding(ids))
        mixed = F.scaled_dot_product_attention(self.q(x)[:, None], self.k(x)[:, None], x[:, None])
        logits = self.head(self.mlp(x + mixed[:, 0]))
        return F.cross_entropy(logits.view(-1, 50), ids.view(-1))


def batch():
    return (torch.randint(50, (3, 9)),)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture(scope="module")
def found():
    return profiled(Model(), batch(), run="compile", step="train", autocast="float16")


@pytest.fixture(scope="module")
def root(found, tmp_path_factory):
    root = tmp_path_factory.mktemp("autocast")
    for name in SITES:
        source = f"import torch\n{plain_kernel(found.site(name).family).decode()}{LIKE_A_STARTER}"
        found.bind(root, name, source=source)
    return root


def problem(found, name):
    return site_problem(found.site(name), found.profile, found.workload)


def test_only_what_autocast_lowers_is_cast(found):
    casts = {name: found.site(name).adapter.casts for name in (*SITES, "RMSNorm")}
    assert casts == dict.fromkeys(SITES, True) | {"RMSNorm": False}
    loss = problem(found, "Model.loss_region")
    (call,) = kernel_calls(loss, loss.cases[0])
    assert str(call) == "float16[27, 16], float16[50, 16], int64[27], upcast=True"


class Head(nn.Linear):
    lowers = True

    def forward(self, x, targets):
        with nullcontext() if self.lowers else torch.autocast("cpu", enabled=False):
            return F.cross_entropy(super().forward(x), targets)


@pytest.mark.parametrize("lowers", [True, False])
def test_a_site_that_turns_autocast_off_keeps_its_precision(lowers):
    """Its result is in fp32 either way."""
    head = Head(16, 50)
    head.lowers = lowers
    site = profiled(head, (torch.randn(9, 16), torch.arange(9)), step="train", autocast="float16").site(
        "Head"
    )
    assert (site.family, site.adapter.casts) == ("linear_cross_entropy", lowers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_eager_inference_leaves_fp32_weights_to_autocast_s_cache(dtype):
    site = profiled(nn.Linear(16, 8).to(dtype), (torch.randn(9, 16),), autocast="float16").site("Linear")
    assert site.adapter.casts == (dtype == torch.float16)


def test_a_merged_kernel_is_judged_again_with_the_casts_that_it_has(found):
    casting = problem(found, "Sequential")
    plain = replace(casting, adapter=casting.adapter.cast_to(None))
    for stored in (plain, casting):
        binding = parse_binding(stored.binding({}, stored.guard()).dumps().encode())
        assert casting.as_bound_by(binding).adapter == plain.as_bound_by(binding).adapter == stored.adapter


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("way", ["eager", "around the graph", "inside the graph"])
def test_kernels_give_what_autocast_gives(root, way, trains):
    stock, call = Model(), batch()
    model = apply(copy.deepcopy(stock), root=root)
    mixed = torch.autocast("cpu", torch.float16)

    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def inside(ids):
        with torch.autocast("cpu", torch.float16):
            return model(ids)

    ours = {"eager": mixed(model), "around the graph": mixed(compiled(model))}.get(way, compiled(inside))
    with torch.set_grad_enabled(trains):
        losses = ours(*call), mixed(stock)(*call)
    assert_close(*losses)
    assert [bool(hits(model)[f"w.{name}"]) for name in SITES] == [True, *[way != "eager"] * 3]
    if trains:
        sum(losses).backward()
        assert_close(*([weight.grad for weight in m.parameters()] for m in (model, stock)), rtol=0, atol=2e-4)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@torch.no_grad()
def test_another_precision_runs_the_original(root, dtype):
    model = apply(Model(), root=root)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        torch.compile(model, backend="eager")(*batch())
    assert not any(hits(model).values())


def test_a_16_bit_model_s_region_is_traced_as_it_was_judged_under_an_autocast_that_changes_nothing(tmp_path):
    model, call = Model().half(), batch()
    source = f"import torch\n{plain_kernel('projections').decode()}{LIKE_A_STARTER}"
    profiled(model, call, run="compile", step="train").bind(tmp_path, SITES[1], source=source)
    apply(model, root=tmp_path)

    def inside(ids):
        with torch.autocast("cpu", torch.float16):
            return model(ids)

    assert_close(torch.compile(inside, backend="aot_eager", fullgraph=True)(*call), inside(*call))
    assert hits(model) == {f"w.{SITES[1]}": 1}


def test_the_judge_holds_a_kernel_to_the_precision_of_its_inputs(found, judges):
    source = plain_kernel("fused_mlp").decode()
    coarser = source.replace("F.linear(x, w_gate, b_gate)", "F.linear(x, w_gate, b_gate).bfloat16().half()")
    with judges.of(problem(found, "Sequential")) as judge:
        assert not next(judge.check(kernel(source, LIKE_A_STARTER), seeds=1))
        assert "off by" in next(judge.check(kernel(coarser), seeds=1))


@pytest.mark.parametrize("name", ["Sequential", "Model.loss_region"])
def test_a_triton_starter_passes_at_such_a_site(found, judges, name):
    starter = Candidate.read(starter_path(found.site(name).family, "triton", True))
    with judges.of(problem(found, name)) as judge:
        assert not next(judge.check(starter, seeds=1))


def test_the_whole_model_is_held_against_a_step_without_autocast():
    model, call = Model(), batch()
    expected = expected_outputs(workload_of(model, call, autocast="bfloat16"), 0)
    (exact,), (original,) = expected.exact.values(), expected.original.values.values()
    with torch.no_grad():
        assert exact == model(*call) != original == torch.autocast("cpu", torch.bfloat16)(model)(*call)
