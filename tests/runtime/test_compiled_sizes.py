"""Kernels in compiled graphs at other sizes than the recorded one, and in blocks with graphs of their own."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import MARK, plain_llama, profiled, workload_of
from region_model import ATTENTION, LOSS, QKV, Model, counts, inputs, marked
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autokernel_ci import apply, explain, hits
from autokernel_ci.profiling.compiled_step import CompiledStep
from autokernel_ci.profiling.regions import find_regions
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.compiled_blocks import take_out_compilation
from autokernel_ci.runtime.binding import parse_binding
from autokernel_ci.runtime.masks import _OnTheCpu

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")


class Graphs(list):
    """A backend that keeps the names of each graph's ops, and runs it as it is."""

    def __call__(self, module, example_inputs):
        self.append([getattr(node.target, "__name__", node.target) for node in module.graph.nodes])
        return module

    def compile(self, model, **options):
        return torch.compile(model, backend=lambda *graph: self(*graph), fullgraph=True, **options)


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    return Graphs()


@pytest.fixture(scope="module")
def found():
    return profiled(Model(), inputs(), run="compile", step="train", outputs=["loss"])


@pytest.fixture(scope="module")
def root(found, tmp_path_factory):
    root = tmp_path_factory.mktemp("regions")
    for name in (ATTENTION, LOSS, QKV):
        found.bind(root, name, source=marked(found.site(name).family))
    return root


def taken(model, run, call):
    """For each region, the calls that its kernel takes in one right run."""
    before = counts(model)
    assert_close(run(*call)["loss"], model(*call)["loss"])
    return [new - old for new, old in zip(counts(model), before, strict=True)]


@pytest.mark.parametrize(("dynamic", "compilations"), [(False, 3), (None, 2), (True, 1)])
@torch.no_grad()
def test_every_region_runs_at_other_sizes(root, graphs, dynamic, compilations):
    model = apply(Model(), root=root, outputs=["loss"])
    run = graphs.compile(model, dynamic=dynamic)
    for length, batch in ((7, 5), (12, 2), (4, 4)):
        assert taken(model, run, inputs(length, batch)) == [2, 1, 2]
    assert len(graphs) == compilations


@torch.no_grad()
def test_a_mask_of_one_key_is_causal_too(root, graphs):
    model = apply(Model(), root=root, outputs=["loss"])
    assert taken(model, graphs.compile(model), inputs(1, 1)) == [2, 1, 2]


@pytest.mark.parametrize("lengths", [(2, 3, 8, 3, 6), (8, 3, 6, 2)])
@torch.no_grad()
def test_a_mask_that_is_causal_only_at_some_lengths_is_checked_at_each(root, graphs, lengths):
    model = apply(Model(), root=root, outputs=["loss"])
    model.blocks[1].twist = "window"  # of three keys
    run = graphs.compile(model, dynamic=True)
    for length in lengths:
        assert taken(model, run, inputs(length, 5))[0] == (2 if length <= 3 else 1)
    assert len(graphs) == 2


def test_such_a_mask_is_checked_where_autograd_traces_the_kernel_too(root, graphs):
    model = apply(Model(), root=root, outputs=["loss"])
    model.blocks[1].twist = "window"
    run = graphs.compile(model, dynamic=True)
    for length in (3, 8):
        taken(model, run, inputs(length, 5))
    assert [ops.count("region_kernel") for ops in graphs] == [5, 4]


def test_during_a_capture_a_mask_for_the_gpu_is_built_on_the_cpu():
    graph = torch.fx.Graph()
    ones = graph.call_function(torch.ones, (graph.placeholder("size"),), {"device": torch.device("cuda:0")})
    graph.output(graph.call_method("to", (ones, "cuda")))
    assert_close(_OnTheCpu(torch.fx.GraphModule({}, graph)).run(3), torch.ones(3))


@torch.no_grad()
def test_a_scale_that_dynamo_made_symbolic_is_guarded(root, graphs):
    model = apply(Model(), root=root, outputs=["loss"])
    run = graphs.compile(model, dynamic=True)
    assert taken(model, run, inputs())[0] == 2
    model.blocks[0].scale = 2.5
    assert taken(model, run, inputs())[0] == 1


@torch.no_grad()
def test_the_original_runs_in_a_gap_and_all_ranges_share_a_graph(found, graphs, tmp_path):
    rows = ((4, 12), (30, 60))
    ranges = tuple((16 * low, 16 * high) for low, high in rows)
    found.bind(tmp_path, QKV, source=marked("projections"), elements=ranges)
    model = apply(Model(), root=tmp_path)
    run = graphs.compile(model, dynamic=True)
    calls = [taken(model, run, inputs(length, 2))[2] for length in (5, 6, 7, 14, 15, 30, 31, 3)]
    assert calls == [2, 2, 0, 0, 2, 2, 0, 2]
    assert len(graphs) == 2
    assert "64 to 192 or 480 to 960 elements" in explain(model)


def test_a_binding_with_one_range_of_an_earlier_version_keeps_it(root):
    document = json.loads(next(root.glob("kernels/*/*/binding.json")).read_text()) | {"version": 3}
    del document["guard"]["elements"], document["guard"]["static_only"]
    document["guard"] |= {"min_elements": 432, "max_elements": 432}
    assert parse_binding(json.dumps(document).encode()).guard.elements == ((432, 432),)


@pytest.fixture(scope="module")
def llama():
    model, call = plain_llama(layers=1)
    return profiled(model, call)


@torch.no_grad()
def test_module_and_function_kernels_share_one_graph_for_all_sizes(llama, graphs, tmp_path):
    llama.bind(tmp_path, "GatedMLP", "rotary", elements=((1, 10**6),))
    model = apply(copy.deepcopy(llama.workload.model), root=tmp_path)
    run = graphs.compile(model, dynamic=True)
    for shape in ((5, 7), (2, 33), (9, 3)):
        ids = torch.randint(50, shape)
        assert_close(run(ids, ids.roll(1)), llama.workload.model(ids, ids.roll(1)))
    (ops,) = graphs
    assert ops.count(MARK) == 3  # Q, K and the MLP


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_kernel_that_failed_with_symbolic_sizes_runs_only_in_static_graphs(
    found, llama, graphs, tmp_path, dynamic
):
    found.bind(tmp_path / "region", QKV, source=marked("projections"), static_only=True)
    llama.bind(tmp_path / "module", "GatedMLP", static_only=True)
    ids = torch.randint(50, (5, 7))
    for stock, call, name in ((Model(), inputs(), "region"), (llama.workload.model, (ids, ids), "module")):
        model = apply(copy.deepcopy(stock), root=tmp_path / name)
        graphs.compile(model, dynamic=dynamic)(*call)
        assert any(hits(model).values()) != dynamic
        assert ("torch.compile: with symbolic sizes" in explain(model)) == dynamic


def summary(regions):
    return {r.name: (r.pattern, r.recording.calls, len(r.recording.cases)) for r in regions}


def regions_of(workload):
    return find_regions(workload, CompiledStep(workload, [], None, only_traced=True))[0]


def test_the_regions_of_inputs_of_several_sizes_are_found_once_with_all_cases(found):
    sizes = ((9, 1), (5, 2), (12, 4), (6, 3))
    regions = regions_of(workload_of(Model(), *(inputs(*each) for each in sizes), outputs=["loss"]))
    assert len(regions) == 3
    assert summary(regions) == {
        name.removesuffix("_region"): (found.site(name).target.pattern, 4 * found.site(name).calls, 4)
        for name in (ATTENTION, LOSS, QKV)
    }


def test_regions_in_checkpointed_blocks_are_found_and_train(found, root):
    stock = Model()
    stock.checkpoints = True
    regions = regions_of(workload_of(stock, inputs(), step="train", outputs=["loss"]))
    patterns = {found.site(name).target.pattern.source("f") for name in (ATTENTION, LOSS, QKV)}
    assert {region.pattern.source("f") for region in regions} == patterns
    model, call = apply(copy.deepcopy(stock), root=root, outputs=["loss"]), inputs(7, 5)
    for run in (torch.compile(model, backend="aot_eager", fullgraph=True), stock):
        run(*call)["loss"].backward()
    assert counts(model) == [2, 1, 2]
    assert_close(*([weight.grad for weight in m.parameters()] for m in (model, stock)))


@pytest.mark.parametrize("writes", [False, True])
def test_a_write_after_a_checkpointed_block_counts_as_one_after_its_region(root, graphs, writes):
    model = apply(Model(), root=root, outputs=["loss"])
    block = model.blocks[0]

    def projections(x):
        block(x + 1, None)  # which brings the pass in
        return block.q(x), block.k(x), block.v(x)

    def step(x):
        q, k, v = checkpoint(projections, x, use_reentrant=False)
        return q.mul_(2) if writes else q * 2, k, v

    x = torch.randn(3, 9, 16)
    assert_close(graphs.compile(step)(x), step(x))
    assert counts(model)[2] == (1 if writes else 2)


class Attention(nn.Module):
    def forward(self, x, mask, padding):
        if padding is not None:
            mask[1:][:, :1] = padding
        return F.scaled_dot_product_attention(x, x * 2, x + 1, mask)


class MaskFromOutside(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

    def forward(self, x, padding=None):
        mask = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).tril().triu(-5)
        return checkpoint(self.attention, x, mask, padding, use_reentrant=False)


@torch.no_grad()
def test_a_mask_is_followed_into_a_checkpointed_block(graphs, tmp_path):
    name = "Attention.attention_region"
    found = profiled(MaskFromOutside(), (torch.randn(2, 3, 5, 8),), run="compile")
    found.bind(tmp_path, name, source=marked(found.site(name).family))
    model = apply(MaskFromOutside(), root=tmp_path)
    run = graphs.compile(model, dynamic=True)
    for length, padding, total in ((4, None, 1), (6, None, 2), (7, None, 2), (4, torch.tensor(False), 2)):
        x = torch.randn(2, 3, length, 8)
        assert_close(run(x, padding), model(x, padding))
        assert hits(model) == {f"w.{name}": total}


@torch.no_grad()
def test_blocks_compiled_one_by_one_share_their_regions_and_one_graph(graphs, tmp_path):
    stock = Model()
    for block in stock.blocks:
        block.compile(backend="eager")
    workload = workload_of(stock, inputs(), run="compile")
    workload.call, (workload.model, workload.blocks) = stock, take_out_compilation(stock)
    found = profiled(Model(), inputs())
    found.workload, found.profile = workload, profile_workload(workload)
    assert {site.id: site.calls for site in found.profile.sites if site.target.pattern} == {
        f"w.{ATTENTION}": 2,
        f"w.{QKV}": 2,
    }
    layers = [site.id for site in found.profile.sites if site.name == "Linear" and site.calls > 1]
    assert layers and not any(found.profile.cost_of(site, outside={f"w.{QKV}"}) for site in layers)
    for name in (ATTENTION, QKV):
        found.bind(tmp_path, name, source=marked(found.site(name).family))
    model = apply(copy.deepcopy(stock), root=tmp_path)
    for block in model.blocks:
        block.compile(backend=graphs.__call__, fullgraph=True, dynamic=True)
    for call in (inputs(7, 5), inputs(12, 2)):
        before = sum(counts(model))
        assert_close(model(*call), stock(*call))
        assert sum(counts(model)) - before == 4
    assert len(graphs) == 1
