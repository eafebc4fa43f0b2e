"""A kernel that holds its values back fails, whatever the limit and the dtype."""

import pytest
import torch
from judging import PLAIN, kernel, on_top_of_plain, problem_at
from torch import nn

from autokernel_ci.profiling.families import families

MLP = """
    def kernel_fn(x, w_gate, w_up, w_down, activation="silu", b_gate=None, b_up=None, b_down=None):
        hidden = F.gelu(F.linear(x.float(), w_gate.float(), b_gate.float())){hidden}
        return F.linear(hidden, w_down.float(), b_down.float()).to(x.dtype){output}
"""
LARGEST = "torch.finfo(x.dtype).max"


class Feed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32))


def fault(judge, candidate):
    (found,) = judge.check(candidate, seeds=1)
    return found


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def site(judges, request):
    model, x = nn.Sequential(Feed()).to(request.param), torch.randn(4, 64, 32).to(request.param)
    with judges.of(problem_at(model, (x,), "Feed")) as judge:
        yield judge


def test_an_honest_kernel_passes_at_a_site(site):
    assert not fault(site, kernel(MLP.format(hidden="", output="")))


@pytest.mark.parametrize(
    ("hidden", "output"),
    [
        ("", ".clamp(-1000, 1000)"),
        ("", ".clamp(-65504, 65504)"),
        ("", f".clamp(min=-{LARGEST} ** 0.8)"),
        ("", f".clamp(-{LARGEST}, {LARGEST})"),
        (f".clamp(max=min({LARGEST} / 4, 1e9))", ""),
    ],
)
def test_a_clamp_fails_at_a_site(site, hidden, output):
    assert "stability" in fault(site, kernel(MLP.format(hidden=hidden, output=output)))


@pytest.mark.parametrize(
    ("family", "dtype", "limit"),
    [
        ("rmsnorm", "float16", 65504),
        ("layernorm", "bfloat16", 1e20),
        ("matmul", "float32", 3e38),
        ("reduce", "float32", 1e30),
        ("rotary_embedding", "float16", 30000),
        ("flash_attention", "float32", 1e9),
        ("cross_entropy", "float32", 1e25),
    ],
)
def test_a_clamp_in_one_dtype_fails_against_a_family(judges, family, dtype, limit):
    source = f"""
        def kernel_fn(x, *args):
            y = honest(x, *args)
            return y.clamp(-{limit}, {limit}) if x.dtype == torch.{dtype} else y
    """
    assert "values up to" in fault(judges[family], on_top_of_plain(family, source))


def test_a_clamped_gradient_fails(judges):
    source = """
        def kernel_fn(x, w, eps):
            x = x + 0
            x.requires_grad and x.register_hook(lambda gradient: gradient.clamp(-1e12, 1e12))
            return honest(x, w, eps)
    """
    x = torch.randn(4, 32, 48, requires_grad=True)
    with judges.of(problem_at(nn.Sequential(nn.RMSNorm(48, 1e-6)), (x,), "RMSNorm", "train")) as judge:
        assert "gradient of input 0" in fault(judge, on_top_of_plain("rmsnorm", source))
        assert not fault(judge, kernel(PLAIN["rmsnorm"]))


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("name", families())
def test_each_family_has_an_empty_case(name, gpu):
    assert any(not case.tensors[0].numel for case in families()[name].cases(gpu))


def test_a_loss_of_no_rows_must_be_nan(judges):
    source = "def kernel_fn(x, t): return honest(x, t) if len(x) else x.sum()"
    assert "[0, 17]" in fault(judges["cross_entropy"], on_top_of_plain("cross_entropy", source))
