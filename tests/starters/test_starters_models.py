"""Every starter, bound at each site of its family in whole models, on a GPU."""

import copy

import pytest
import stock_models
import torch
from binding_helpers import Profiled, profiled, workload_of
from pooling_model import pooling
from starter_checks import FORMULAS

import autokernel_ci
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.devices import capture, warm_up_on
from autokernel_ci.project.library import plain_starter_path, starter_path
from autokernel_ci.runtime.tensors import named_tensors

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
MODELS = {  # with the families that must run in each
    stock_models.llama: {"rmsnorm", "rotary_embedding", "fused_mlp", "cross_entropy", "flash_attention"},
    stock_models.padded_bert: {"layernorm", "fused_mlp", "flash_attention", "matmul"},
    pooling: {"rmsnorm", "layernorm", "softmax", "reduce"},
}


def built(factory, dtype):
    torch.manual_seed(0)
    model, inputs = factory(CUDA)
    if isinstance(inputs, dict):
        return model.to(dtype), inputs | {"use_cache": False} if "labels" in inputs else inputs
    return model.to(dtype), tuple(x.bfloat16().to(dtype) for x in inputs)


def step(model, inputs):
    return named_tensors(model(**inputs) if isinstance(inputs, dict) else model(*inputs))


def bind_starters(found, backend, root, only=None):
    """Returns the family of each site that is bound."""
    families = {}
    for site in found.profile.sites:
        path = starter_path(site.family, backend, found.workload.trains)
        if path and not site.obstacle and (only is None or site.family in only):
            found.bind(root, site.id.removeprefix("w."), starter=path)
            families[site.id] = site.family
    return families


def with_starters(model, inputs, backend, root, step="inference"):
    families = bind_starters(profiled(model, inputs, step=step, device=CUDA), backend, root)
    autokernel_ci.apply(model, root=root)
    return families


def families_hit(model, families):
    return {families[site] for site, count in autokernel_ci.hits(model).items() if count}


def assert_as_near_as_eager(ours, eager, exact):
    assert ours.keys() == exact.keys()
    for name, right in exact.items():
        allowed = 2 * (eager[name] - right).norm() + 2**-8 * right.norm()
        assert (ours[name] - right).norm() <= allowed, name


def test_the_models_cover_every_family():
    assert set().union(*MODELS.values()) == FORMULAS.keys()


@pytest.mark.parametrize("run", ["eager", "compile", "cuda-graph"])
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("factory", MODELS, ids=lambda factory: factory.__name__)
@torch.no_grad()
def test_inference(factory, backend, run, tmp_path):
    model, inputs = built(factory, torch.bfloat16)
    eager, exact = step(model, inputs), step(copy.deepcopy(model).float(), built(factory, torch.float32)[1])
    families = with_starters(model, inputs, backend, tmp_path)
    if run == "cuda-graph":
        warm_up_on(stream := torch.cuda.Stream(), lambda: step(model, inputs))
        graph, ours = capture(lambda: step(model, inputs), None, stream)
        graph.replay()
    else:
        torch.compiler.reset()
        ours = step(torch.compile(model, fullgraph=True) if run == "compile" else model, inputs)
    # While it is traced, Llama passes attention a mask. That is not the call that was bound. BERT's is.
    changed = {"flash_attention"} if (factory, run) == (stock_models.llama, "compile") else set()
    assert families_hit(model, families) >= MODELS[factory] - changed
    assert_as_near_as_eager(ours, eager, exact)


@pytest.mark.parametrize("run", ["eager", "compile"])
def test_training(run, tmp_path):
    def gradients(model, call):
        model.zero_grad()
        call(**inputs).loss.backward()
        return {name: weight.grad.clone() for name, weight in model.named_parameters()}

    model, inputs = built(stock_models.llama, torch.bfloat16)
    wide = copy.deepcopy(model.train()).float()
    eager, exact = gradients(model, model), gradients(wide, wide)
    families = with_starters(model, inputs, "triton", tmp_path, "train")
    torch.compiler.reset()
    ours = gradients(model, torch.compile(model, fullgraph=True) if run == "compile" else model)
    assert families_hit(model, families) == {"rmsnorm", "rotary_embedding", "fused_mlp", "cross_entropy"}
    assert_as_near_as_eager(ours, eager, exact)


@pytest.mark.parametrize(("backend", "trains"), [("triton", False), ("cuda", False), ("triton", True)])
def test_regions_under_inductor(backend, trains, tmp_path):
    def results(dtype, bind=False):
        model, inputs = built(stock_models.llama, torch.bfloat16)
        inputs = {name: x[:1, :12].clone() if torch.is_tensor(x) else x for name, x in inputs.items()}
        config = {"step": "train" if trains else "inference", "run": "compile", "outputs": ["loss"]}
        workload = workload_of(model.to(dtype), inputs, device=CUDA, **config)
        if not bind:
            return workload.outputs(workload.step())
        found, bound = Profiled(workload, profile_workload(workload)), set()
        for site in found.profile.sites:
            path = starter_path(site.family, backend, trains) or plain_starter_path(site.family)
            if site.target.pattern and path:
                found.bind(tmp_path, site.id.removeprefix("w."), starter=path)
                bound.add(site.id)
        autokernel_ci.apply(model, root=tmp_path, outputs=["loss"])
        ours = workload.outputs(workload.runner()())
        assert len(bound) >= 2 and {site for site, hits in autokernel_ci.hits(model).items() if hits} == bound
        return ours

    assert_as_near_as_eager(results(torch.bfloat16, True), results(torch.bfloat16), results(torch.float32))


@pytest.mark.parametrize("run", ["eager", "compile"])
def test_training_under_autocast(run, tmp_path):
    def workload(**config):
        model, inputs = built(stock_models.llama, torch.float32)
        return workload_of(model, inputs, device=CUDA, step="train", run=run, outputs=["loss"], **config)

    ours, eager, exact = workload(autocast="bfloat16"), workload(autocast="bfloat16"), workload()
    found = Profiled(ours, profile_workload(ours))
    families = bind_starters(found, "triton", tmp_path, only=("fused_mlp", "linear_cross_entropy"))
    autokernel_ci.apply(ours.model, root=tmp_path, outputs=["loss"])
    torch.compiler.reset()
    ours.reset()
    results = [ours.outputs(ours.runner()()), *(other.outputs(other.step()) for other in (eager, exact))]
    assert families_hit(ours.model, families) == {"fused_mlp", *["linear_cross_entropy"] * (run == "compile")}
    assert_as_near_as_eager(*results)
