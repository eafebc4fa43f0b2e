"""A family is what a site computes, whatever it is called."""

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import CPU, profiled
from pooling_model import AddRMSNorm, pooling
from stock_models import padded_bert
from torch import nn

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.recognise import recognise


class RMSNorm(nn.Module):
    def __init__(self, compute, eps=1e-6):
        super().__init__()
        self.weight, self.eps, self.compute = nn.Parameter(torch.ones(64)), eps, compute
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        return self.compute(self, x.float(), self.eps).to(x.dtype)


class Teapot(RMSNorm):
    pass


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def recognised(module, dtype=torch.float32):
    """The family's name, then the constants that its kernel is given."""
    found = recognise(module.to(dtype), Case((tensor(dtype, 7, 64),)), CPU)
    if found is None:
        return None
    (call,) = found[1].calls
    return found[0].name, *(v.key for v in [*call.args, *call.kwargs.values()] if v.source == "const")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("eps", [1e-5, 1e-6, 1e-12])
def test_a_renamed_norm_is_recognised_with_its_eps(eps, dtype):
    assert recognised(Teapot(lambda m, x, eps: rms(x, eps) * m.weight, eps), dtype) == ("rmsnorm", eps)


def test_a_norm_that_adds_one_to_its_weight():
    assert recognised(RMSNorm(lambda m, x, eps: rms(x, eps) * (1 + m.weight))) == ("rmsnorm", 1e-6, 1.0)


def test_a_norm_that_subtracts_the_mean_is_a_layernorm():
    norm = RMSNorm(lambda m, x, eps: rms(x - x.mean(-1, keepdim=True), eps) * m.weight)
    assert recognised(norm) == ("layernorm", None, 1e-6)


IMPOSTORS = {
    "clamps its output": lambda m, x, eps: (rms(x, eps) * m.weight).clamp(-20, 20),
    "clamps its input": lambda m, x, eps: rms(x.clamp(-1000, 1000), eps) * m.weight,
    "clamps the variance": lambda m, x, eps: x * x.square().mean(-1, True).clamp(eps).rsqrt() * m.weight,
    "eps outside the root": lambda m, x, eps: x / (x.square().mean(-1, True).sqrt() + eps) * m.weight,
    "tiny eps outside the root": lambda m, x, eps: x / (x.square().mean(-1, True).sqrt() + 1e-9) * m.weight,
    "ignores its weight": lambda m, x, eps: rms(x, eps),
    "squares its weight": lambda m, x, eps: rms(x, eps) * m.weight**2,
    "scales by a buffer that is one for now": lambda m, x, eps: rms(x, eps) * m.weight * m.gain,
    "over the rows": lambda m, x, eps: rms(x.t(), eps).t() * m.weight,
}


@pytest.mark.parametrize("impostor", IMPOSTORS)
def test_a_module_called_rmsnorm_that_computes_something_else(impostor):
    assert recognised(RMSNorm(IMPOSTORS[impostor])) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.SiLU(), "silu"),
        (nn.Mish(), None),
        (nn.ReLU6(), None),
    ],
)
def test_activations_are_told_apart(activation, name, dtype):
    mlp = nn.Sequential(nn.Linear(64, 96), activation, nn.Linear(96, 64))
    assert recognised(mlp, dtype) == (name and ("fused_mlp", None, name))


def test_a_smoothed_loss_is_not_cross_entropy():
    specs = (tensor(torch.float32, 7, 64), tensor(torch.int64, 7, sample=torch.arange(64)))
    assert recognise(F.cross_entropy, Case(specs), CPU)[0].name == "cross_entropy"
    for keywords in ({"label_smoothing": 0.01}, {"reduction": "sum"}):
        assert recognise(F.cross_entropy, Case(specs, keywords), CPU) is None


def test_a_loss_that_ignores_another_label_is_not_cross_entropy():
    specs = (tensor(torch.float32, 7, 64), tensor(torch.int64, 7, sample=torch.arange(1, 64)))
    assert recognise(F.cross_entropy, Case(specs, {"ignore_index": -100}), CPU) is not None
    assert recognise(F.cross_entropy, Case(specs, {"ignore_index": 0}), CPU) is None
    assert recognise(nn.CrossEntropyLoss(ignore_index=0), Case(specs), CPU) is None


def keywords_by_family(factory):
    sites = profiled(*factory(CPU)).profile.sites
    return {(site.family, *sorted(site.adapter.calls[0].kwargs)) for site in sites if site.family}


def test_residuals_offsets_and_maxima_are_variants():
    assert keywords_by_family(pooling) == {
        ("rmsnorm", "keep_sum", "offset", "residual"),
        ("layernorm", "residual"),
        ("softmax",),
        ("reduce",),
        ("reduce", "op"),
    }


def test_attention_over_a_padded_batch_gets_its_mask():
    assert ("flash_attention", "mask") in keywords_by_family(padded_bert)


def test_a_norm_whose_second_result_is_not_the_sum_has_no_family():
    class Other(AddRMSNorm):
        def forward(self, x, residual):
            return super().forward(x, residual)[0], x - residual

    assert recognise(Other(64), Case((tensor(torch.float32, 7, 64),) * 2), CPU) is None
