"""The C++ starters against fp64 PyTorch."""

import pytest
import torch
from starter_calls import calls
from starter_checks import ACTIVATIONS, ROOT, assert_right, check_activation, check_starter

from autokernel_ci.runtime.kernel_file import load_kernel

FAMILIES = ["rmsnorm", "layernorm", "fused_mlp"]


def starter(family):
    return load_kernel(ROOT / "cpu" / f"{family}.py")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_formula(family, dtype):
    check_starter(starter(family), family, dtype, "cpu")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_accurate(name):
    check_activation(starter("fused_mlp"), name, "cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_converts_and_rounds_as_in_pytorch(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[None]
    for factor in (1.0, 0.75, 3.0):
        gate = torch.full_like(values, factor)
        starter("fused_mlp").library.bias_activation(gate, values, None, None, 3, 0)
        torch.testing.assert_close(gate, values * factor, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_traces_as_one_graph(family):
    kernel, args = starter(family), calls(family, torch.float32, "cpu")[0]
    guarded = torch.compile(
        lambda *args: kernel.kernel_fn(*args) if kernel.supports(*args) else None,
        fullgraph=True,
        backend="aot_eager",
    )
    assert_right(family, guarded(*args), args)
    torch.compiler.reset()
