"""Regions: found in a compiled workload's graph, and replaced there by `apply`."""

import copy
import json
import pickle
import warnings
from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import stock_models
import torch
import torch.nn.functional as F
from binding_helpers import CPU, profiled
from region_model import ATTENTION, LOSS, QKV, Model, counts, inputs, marked
from torch.autograd import forward_ad

import autokernel_ci
from autokernel_ci import BindingWarning
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.judge.site_worker import _through_the_pass
from autokernel_ci.profiling.inputs import make_tensors
from autokernel_ci.runtime.binding import parse_binding
from autokernel_ci.runtime.bound import BoundKernel
from autokernel_ci.runtime.region_kernel import RegionKernel
from autokernel_ci.runtime.swap import _only
from autokernel_ci.search.agents.search import SearchAgent
from autokernel_ci.search.extract import problem_files
from autokernel_ci.search.scheduler import Scheduler


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture(scope="module")
def found():
    return profiled(Model(), inputs(), run="compile", step="train", outputs=["loss"])


@pytest.fixture(scope="module")
def root(found, tmp_path_factory):
    root = tmp_path_factory.mktemp("regions")
    for name in (ATTENTION, LOSS, QKV):
        found.bind(root, name, source=marked(found.site(name).family))
    return root


def compiled(model, **options):
    return torch.compile(model, backend="aot_eager", fullgraph=True, **options)


def test_regions_are_recognised_by_behaviour_and_hold_the_sites_inside_them(found):
    regions = {site.id: site for site in found.profile.sites if site.target.kind == "region"}
    assert {name: (site.family, site.calls, site.outputs) for name, site in regions.items()} == {
        f"w.{ATTENTION}": ("flash_attention", 2, None),
        f"w.{LOSS}": ("linear_cross_entropy", 1, ("loss",)),
        f"w.{QKV}": ("projections", 2, None),
    }
    assert sum(site.share for site in found.profile.sites) <= 1
    for inside in ("w.Linear.head", "w.cross_entropy"):
        assert found.profile.cost_of(inside) > 0 == found.profile.cost_of(inside, outside={f"w.{LOSS}"})
    scheduler = Scheduler(found.profile, lambda site: "", 1)
    assert scheduler.priority(found.site(LOSS)) > scheduler.priority(found.site("Linear.head"))


def test_logits_that_the_caller_reads_are_in_no_region_and_eager_has_no_regions():
    sites = profiled(Model(), inputs(), run="compile", outputs=["loss", "logits"]).profile.sites
    assert {site.id for site in sites if site.target.pattern} == {f"w.{ATTENTION}", f"w.{QKV}"}
    assert not any(site.target.pattern for site in profiled(Model(), inputs()).profile.sites)


@pytest.mark.parametrize("trains", [False, True])
def test_kernels_take_the_place_of_regions_with_the_same_results(root, trains):
    stock, call = Model(), inputs()
    model = autokernel_ci.apply(copy.deepcopy(stock), root=root, outputs=["loss"])
    with torch.set_grad_enabled(trains), torch.profiler.profile() as profile:
        ours, theirs = compiled(model)(*call), stock(*call)
    assert ours.keys() == {"loss"}
    torch.testing.assert_close(ours["loss"], theirs["loss"])
    assert all(counts(model))
    if trains:
        for result in (ours, theirs):
            result["loss"].backward()
        torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, stock)))
    else:
        assert any(event.name == "autokernel_ci::region" for event in profile.events())
    assert model.state_dict().keys() == stock.state_dict().keys()


@torch.no_grad()
def test_the_graph_runs_the_kernel_and_reads_weights_on_each_call(found, tmp_path):
    found.bind(tmp_path, LOSS, source=marked("linear_cross_entropy"))
    model, call = autokernel_ci.apply(Model(), root=tmp_path, outputs=["loss"]), inputs()
    run = compiled(model)
    for calls in (1, 2):
        model.head.weight.mul_(3)
        torch.testing.assert_close(run(*call)["loss"], model(*call)["loss"])
        assert autokernel_ci.hits(model) == {f"w.{LOSS}": calls}
    assert model(*call).keys() == {"loss", "logits"}  # in eager, nothing changes
    autokernel_ci.remove(model)
    torch.testing.assert_close(run(*call), model(*call))


@torch.no_grad()
def test_under_inductor_the_kernel_takes_the_first_call_too(found, tmp_path):
    """A warm-up before a CUDA graph's capture may be one call."""
    found.bind(tmp_path, LOSS, source=marked("linear_cross_entropy"))
    model, call = autokernel_ci.apply(Model(), root=tmp_path, outputs=["loss"]), inputs()
    torch.compiler.reset()
    run = torch.compile(model)
    for calls in (1, 2):
        torch.testing.assert_close(run(*call)["loss"], model(*call)["loss"])
        assert autokernel_ci.hits(model) == {f"w.{LOSS}": calls}


@torch.no_grad()
def test_a_binding_that_drops_outputs_needs_the_same_outputs(root):
    with pytest.warns(BindingWarning, match=r"needs apply\(model, outputs=\['loss'\]\)"):
        model = autokernel_ci.apply(Model(), root=root)
    call = inputs()
    torch.testing.assert_close(compiled(model)(*call), model(*call))
    assert [bool(count) for count in counts(model)] == [True, False, True]


@pytest.mark.parametrize(
    ("twist", "left_alone"),
    [
        ("writes between", QKV),
        *(
            (twist, ATTENTION)
            for twist in ("window", "random mask", "mask written through a view", "other scale")
        ),
    ],
)
@torch.no_grad()
def test_code_that_only_looks_like_the_region_is_left_alone(root, twist, left_alone):
    model, call = autokernel_ci.apply(Model(), root=root, outputs=["loss"]), inputs()
    for block in model.blocks:
        block.twist = twist
    ours = torch.compile(model, backend="eager", fullgraph=True)(*call)
    torch.testing.assert_close(ours["loss"], model(*call)["loss"])
    assert [bool(count) for count in counts(model)] == [name != left_alone for name in (ATTENTION, LOSS, QKV)]


@torch.no_grad()
def test_other_models_and_autocast_keep_the_original(root):
    model, other = autokernel_ci.apply(Model(), root=root, outputs=["loss"]), Model()
    torch.compile(other, backend="eager")(*inputs())
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(model, backend="eager")(*inputs())
    assert counts(model) == [0, 0, 0]
    torch.compile(model, backend="eager")(*inputs())
    assert all(counts(model))


@pytest.mark.parametrize("trains", [False, True])
def test_a_kernel_that_raises_gives_way_to_the_original(found, tmp_path, trains):
    found.bind(tmp_path, QKV, source="def kernel_fn(x, *args, **kwargs):\n    raise ValueError('no room')")
    model, call = autokernel_ci.apply(Model(), root=tmp_path), inputs()
    with torch.set_grad_enabled(trains), pytest.warns(BindingWarning, match="no room"):
        torch.testing.assert_close(compiled(model)(*call), model(*call))


ONE_PRODUCT = """
import torch
def kernel_fn(x, w1, w2, w3, b1, b2, b3):
    parts = [torch.nn.functional.linear(x, w, b) for w, b in ((w1, b1), (w2, b2), (w3, b3))]
    blocks = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
    return tuple(block.view(part.shape) for block, part in zip(blocks, parts))
"""


@pytest.mark.parametrize("trains", [False, True])
def test_results_that_share_a_buffer_may_be_written_to(found, tmp_path, trains):
    found.bind(tmp_path, QKV, source=ONE_PRODUCT)
    model, call = autokernel_ci.apply(Model(), root=tmp_path), inputs()
    model.blocks[1].twist = "writes afterwards"
    with torch.set_grad_enabled(trains), torch._functorch.config.patch(error_on_custom_op_aliasing=True):
        torch.testing.assert_close(compiled(model)(*call), model(*call))
    assert counts(model)[2] == (1 if trains else 2)


@torch.no_grad()
def test_tangents_and_sizes_that_depend_on_the_data_keep_the_original(root):
    model = autokernel_ci.apply(Model(), root=root, outputs=["loss"])
    block, x = model.blocks[0], torch.randn(3, 9, 16)

    def tangent(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x + 1)
            return forward_ad.unpack_dual(block.q(dual).sum() + block.k(dual).sum() + block.v(dual).sum())[1]

    def routed(x):
        rows = x[(x[:, 0, 0] > -9).nonzero()[:, 0]]
        return block.q(rows), block.k(rows), block.v(rows)

    for function in (tangent, routed):
        torch.testing.assert_close(compiled(function)(x), function(x))
    assert counts(model) == [0, 0, 0]


def test_outputs_are_dropped_only_from_results_that_hold_the_wanted_ones():
    Pair, Fields = namedtuple("Pair", "loss logits"), make_dataclass("Fields", ["loss", "logits"])
    assert [_only(kind(1, 2), ("loss",)) for kind in (Pair, Fields)] == [Pair(1, None), Fields(1, None)]
    assert [_only(result, ("0",)) for result in ((1, 2), [1, 2])] == [(1, None), [1, None]]
    for other in ({"logits": 2}, {"loss": None, "logits": 2}, (1, 2), 3):
        assert _only(other, ("loss",)) is other


def test_a_region_that_a_graph_break_puts_out_of_reach_says_so():
    model = Model()
    model.embedding.forward = torch.compiler.disable(model.embedding.forward)
    sites = profiled(model, inputs(), run="compile", outputs=["loss"]).profile.sites
    obstacle = next(site.obstacle for site in sites if site.id == f"w.{LOSS}")
    assert "graph break" in obstacle
    assert f"region_model.py:{Model.forward.__code__.co_firstlineno + 1})" in obstacle


@torch.no_grad()
def test_explain_says_what_became_of_each_region(root):
    model = autokernel_ci.apply(Model(), root=root, outputs=["loss"])
    model(*inputs())
    assert autokernel_ci.explain(model).count("never met in a compiled graph, as none has been traced") == 3
    for block in model.blocks:
        block.twist = "other scale"
    compiled = torch.compile(model, backend="eager")
    compiled(*inputs())
    text = autokernel_ci.explain(model)
    assert f"{ATTENTION}: 0 calls taken, 0 declined\n  its region was never met in a compiled graph\n" in text
    assert f"{QKV}: 2 calls taken, 0 declined\n  2 calls given to the kernel when torch.compile" in text


@torch.no_grad()
def test_explain_gives_the_reason_for_a_region_that_the_pass_leaves(found, tmp_path):
    found.bind(tmp_path, QKV, source=marked("projections"), elements=((1, 100),))
    model = autokernel_ci.apply(Model(), root=tmp_path)
    torch.compile(model, backend="eager")(*inputs())
    text = autokernel_ci.explain(model)
    assert "2 calls declined when torch.compile traced the model: a size is outside" in text
    assert "the first: (float32[3, 9, 16], " in text


@torch.no_grad()
def test_a_pickled_model_keeps_its_regions(root):
    model = pickle.loads(pickle.dumps(autokernel_ci.apply(Model(), root=root, outputs=["loss"])))
    assert torch.compile(model, backend="eager")(*inputs()).keys() == {"loss"}
    assert all(counts(model))


def test_an_exported_model_keeps_its_outputs_and_its_ops(root):
    model, call = autokernel_ci.apply(Model(), root=root, outputs=["loss"]), inputs()
    exported = torch.export.export(model, call, strict=True).module()
    assert counts(model) == [0, 0, 0]
    torch.testing.assert_close(exported(*call), model(*call))


def test_a_pattern_is_stored_as_data(root):
    for path in root.glob("kernels/*/*/binding.json"):
        assert parse_binding(path.read_bytes()).dumps() == path.read_text()
    data = json.loads(path.read_text())
    step = data["target"]["pattern"]["steps"][0]
    for change, cause in [
        ({"op": "os.system"}, "needs a newer"),
        ({"kwargs": {"a=1)#": 1}}, "is no name"),
        ({"args": [{"tensor": 99}]}, "unknown pattern value"),
    ]:
        data["target"]["pattern"]["steps"][0] = step | change
        with pytest.raises(ValueError, match=cause):
            parse_binding(json.dumps(data).encode())


def test_agents_get_the_region_as_code_and_search_tries_pytorch_s_own_attention(found):
    site = found.site(ATTENTION)
    assert SearchAgent().obstacle(site.family, "cuda", True, site.target.pattern) == ""
    assert "needs a backward" in SearchAgent().obstacle(site.family, "cuda", True)
    problem = site_problem(found.site(QKV), found.profile, found.workload)
    made = {}
    exec(problem_files(type(problem)(**vars(problem) | {"family": None}), "cpu")["kernel.py"], made)
    x, weight, bias = torch.randn(2, 4), torch.randn(3, 4), torch.randn(3)
    torch.testing.assert_close(made["kernel_fn"](x, *[weight, bias] * 3), (F.linear(x, weight, bias),) * 3)


@torch.no_grad()
def test_the_judge_times_a_region_through_the_same_pass(found, root):
    site = found.site(ATTENTION)
    kernel = BoundKernel(next(root.glob(f"kernels/*/{site.id}/binding.json")), site.owner)
    tensors = make_tensors(site.cases[0], CPU, "normal", 0)
    side = compiled(_through_the_pass(RegionKernel(kernel), site.original), dynamic=False)
    torch.testing.assert_close(side(*tensors), site.original(*tensors))
    assert kernel.hits == 1


def test_a_stock_llama_trains_through_its_regions(tmp_path):
    model, call = stock_models.llama(CPU)
    call["use_cache"] = False
    found = profiled(model.train(), call, run="compile", step="train", outputs=["loss"])
    for name in ("LlamaAttention.attention_region", "LlamaForCausalLM.loss_region"):
        found.bind(tmp_path, name, source=marked(found.site(name).family))
    expected = found.workload.outputs(found.workload.step())
    found.workload.reset()
    with warnings.catch_warnings(action="error", category=BindingWarning):
        autokernel_ci.apply(model, root=tmp_path, outputs=["loss"])
        results = found.workload.step(compiled(model))
    torch.testing.assert_close(found.workload.outputs(results), expected)
    assert results[0].logits is None
    assert sorted(autokernel_ci.hits(model).values()) == [1, 2]
