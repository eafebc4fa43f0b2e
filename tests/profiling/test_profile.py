"""Sites, cases and shares, on stock models and on small ones with known answers."""

import copy
import json
import pickle
import time

import pytest
import stock_models
import torch
import torch.nn.functional as F
from binding_helpers import CPU, plain, plain_llama, profiled, run, workload_of
from torch import nn
from torch.testing import assert_close

from autokernel_ci.profiling.attribution import attribute_time
from autokernel_ci.profiling.cases import MAX_CASES, SAMPLE_ELEMENTS
from autokernel_ci.profiling.memory import write_memory_snapshot
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.profiling.watch import find_places
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.runtime.kernel_file import load_kernel

DECODER = {"rmsnorm", "rotary_embedding", "fused_mlp", "cross_entropy", "flash_attention", "matmul"}
ENCODER = {"layernorm", "fused_mlp", "flash_attention", "matmul"}
FAMILIES = {
    "llama": DECODER,
    "llama_bf16": DECODER,
    "qwen2": DECODER,
    "gemma": DECODER,
    "gpt2": ENCODER,
    "bert": ENCODER,
    "vit": ENCODER,
    "t5": {"rmsnorm", "fused_mlp", "matmul", "flash_attention"},
    "resnet": set(),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_stock_models(name):
    model, inputs = getattr(stock_models, name)(CPU)
    if name == "gpt2":
        inputs = {"input_ids": inputs["input_ids"][:2, :16]}
    profile = profiled(model, inputs).profile
    shares = [site.share for site in profile.sites]
    assert {site.family for site in profile.sites} - {None} == FAMILIES[name]
    assert 0.5 < sum(shares) <= 1
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) + profile.uncovered == pytest.approx(1)
    assert all(0 <= site.share <= site.total_share <= 1 + 1e-9 and site.calls for site in profile.sites)
    assert len({site.id.lower() for site in profile.sites}) == len(shares)


def test_a_site_that_takes_a_cache_is_open():
    site = profiled(*stock_models.llama(CPU)).site("LlamaAttention")
    assert site.obstacle == "" and "DynamicCache" in str(site.cases[0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_own_encoder(padded):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    mask = torch.arange(6) >= torch.tensor([[6], [4]]) if padded else None
    profile = profiled(model, {"src": torch.randn(2, 6, 16), "src_key_padding_mask": mask}).profile
    assert 0.5 < sum(site.share for site in profile.sites) <= 1


def test_cases_hold_the_real_calls():
    found = profiled(*plain_llama())
    rotary = found.site("rotary")
    assert (rotary.calls, rotary.target.kind, rotary.target.paths) == (4, "function", ("blocks.*.attention",))
    assert [(case.count, case.tensors[0].shape, case.tensors[0].stride) for case in rotary.cases] == [
        (2, (3, 4, 10, 8), (320, 8, 32, 1)),
        (2, (3, 2, 10, 8), (160, 8, 16, 1)),
    ]
    assert found.site("scaled_dot_product_attention").cases[0].kwargs == {
        "is_causal": True,
        "enable_gqa": True,
    }
    targets = found.site("cross_entropy").cases[0].tensors[1]
    assert_close(targets.sample, found.workload.inputs[0][1]["targets"].flatten())
    assert found.site("RMSNorm").cases[0].form().args[0].shape == (None, None, 32)
    assert found.site("Linear.head").roofline.flops == 2 * 30 * 32 * 50
    assert found.site("Linear.head").roofline.bytes == 4 * (30 * 32 + 32 * 50 + 30 * 50)


def test_the_cap_on_cases_keeps_the_costliest():
    rows = [*range(1, 20), 400, 400]
    site = profiled(nn.Sequential(nn.LayerNorm(8)), *((torch.randn(n, 8),) for n in rows)).site("LayerNorm")
    assert (site.calls, len(site.cases)) == (len(rows), MAX_CASES)
    assert (site.cases[0].tensors[0].shape, site.cases[0].count) == ((400, 8), 2)


def sampled_bytes(profile):
    specs = [spec for site in profile.sites for case in site.cases for spec in case.tensors]
    return sum(spec.sample.untyped_storage().nbytes() for spec in specs)


def test_samples_grow_with_neither_layers_nor_batch():
    few, many = (profiled(*plain_llama(layers=layers)).profile for layers in (1, 10))
    assert sampled_bytes(many) == sampled_bytes(few) > 0
    assert sampled_bytes(profiled(nn.LayerNorm(64), (torch.randn(9000, 64),)).profile) <= 4 * SAMPLE_ELEMENTS


class Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.03)
        return gradient


class SlowBackward(nn.Module):
    def forward(self, x):
        return Wait.apply(x)


class Sum(nn.Module):
    def forward(self, x):
        return x.sum()


def test_backward_time_goes_to_the_site_whose_forward_it_undoes():
    model = nn.Sequential(nn.Linear(8, 8), SlowBackward(), nn.LayerNorm(8), nn.Dropout(0.5), Sum())
    found = profiled(model, (torch.randn(4, 8),), step="train")
    assert found.profile.sites[0].id == "w.SlowBackward"
    assert found.site("SlowBackward").time_us >= 30_000
    assert found.site("LayerNorm").cases[0].tensors[0].requires_grad
    assert "random numbers" in found.site("Dropout").obstacle
    assert all(weight.grad is None for weight in model.parameters())


def test_time_under_a_recognised_site_is_counted_once():
    found = profiled(*plain_llama())
    mlp, inner = found.site("GatedMLP"), found.site("Linear.down")
    assert inner.share == 0 < inner.total_share < mlp.share
    assert found.profile.cost_of(inner.id, outside=[mlp.id]) == 0


def test_a_module_that_counts_its_calls_is_skipped():
    class Counter(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    assert (
        "changes its attributes"
        in profiled(nn.Sequential(Counter()), (torch.ones(2),)).site("Counter").obstacle
    )


def test_profiling_changes_nothing_and_gives_the_same_sites_again():
    model, inputs = plain_llama()
    twin, names, functional = copy.deepcopy(model), dict(vars(plain)), dict(vars(F))
    first = profiled(model, inputs).profile
    assert vars(plain) == names and vars(F) == functional
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_close(run(model, inputs), run(twin, inputs), rtol=0, atol=0)
    for ours, theirs in zip(model.modules(), twin.modules(), strict=True):
        assert (type(ours), ours.training, vars(ours).keys()) == (type(theirs), False, vars(theirs).keys())
        assert not (ours._forward_hooks or ours._forward_pre_hooks)
    second = profiled(*plain_llama()).profile
    assert {site.id: site.target for site in first.sites} == {site.id: site.target for site in second.sites}


def test_a_step_that_raises_leaves_no_hook_or_patch():
    model, inputs = plain_llama()
    names, calls = dict(vars(plain)), []

    def fail_later(*_):
        calls.append(1)
        if len(calls) == 2:
            raise OSError("disk")

    model.head.register_forward_pre_hook(fail_later)
    with pytest.raises(OSError, match="disk"):
        profiled(model, inputs)
    assert vars(plain) == names
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.gpu
def test_a_kernel_that_no_torch_op_launches_is_its_module_s_time():
    triton_softmax = load_kernel(LIBRARY / "kernels/softmax.py").kernel_fn

    class Launches(nn.Module):
        def forward(self, x):
            return triton_softmax(x)

    x = torch.randn(16384, 4096, device="cuda")
    workload = workload_of(nn.Sequential(Launches(), nn.ReLU()), (x,), device=x.device)
    times = attribute_time(workload, {place: place.name for place in find_places(workload.model, [])})
    own = {stack[-1]: us for stack, us in times.device.items() if stack}
    assert 0.3 < own["Launches"] / own["ReLU"] < 3, own  # each reads and writes the tensor once


def test_the_trace_and_the_memory_snapshot_load(tmp_path):
    workload = workload_of(*plain_llama())
    profile_workload(workload, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"autokernel:w.RMSNorm", "autokernel:w.rotary", "aten::rsqrt"} <= {e.get("name") for e in events}

    write_memory_snapshot(workload, tmp_path / "memory.pickle")
    snapshot = pickle.loads((tmp_path / "memory.pickle").read_bytes())
    assert 4 * 30 * 50 in {
        entry["size"] for entry in snapshot["device_traces"][0] if entry["action"] == "alloc"
    }
    assert "<html" in torch.cuda._memory_viz.trace_plot(snapshot)
