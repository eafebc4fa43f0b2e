"""The Triton and CUDA starters on a GPU."""

import pytest
import torch
from test_starters_cases import (
    ACTIVATIONS,
    FORMULAS,
    ROOT,
    assert_right,
    calls,
    check_activation,
    check_starter,
)

from autokernel_ci.runtime.kernel_file import load_kernel

pytestmark = pytest.mark.gpu
STARTERS = [f"kernels/{family}" for family in FORMULAS] + ["cuda/rmsnorm"]


def starter(name):
    return load_kernel(ROOT / f"{name}.py"), name.split("/")[1]


@pytest.mark.parametrize("name", STARTERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_compiles_as_one_graph(name, dtype):
    kernel, family = starter(name)
    args = calls(family, dtype, "cuda")[0]
    torch.compiler.reset()
    guarded = torch.compile(
        lambda *args: kernel.kernel_fn(*args) if kernel.supports(*args) else None,
        fullgraph=True,
        dynamic=dtype == torch.float32,  # so that one dtype covers fixed shapes, and the other symbolic ones
    )
    assert_right(family, guarded(*args), args)


@pytest.mark.parametrize("name", STARTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_matches_the_formula(name, dtype):
    check_starter(*starter(name), dtype, "cuda")


def test_activations_are_accurate():
    for name in ACTIVATIONS:
        check_activation(starter("kernels/fused_mlp")[0], name, "cuda")


@pytest.mark.parametrize("name", STARTERS)
def test_replays_in_a_cuda_graph(name):
    kernel, family = starter(name)
    args = calls(family, torch.bfloat16, "cuda")[0]
    kernel.kernel_fn(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel.kernel_fn(*args)
    args[0].neg_()
    out.fill_(torch.nan)
    graph.replay()
    assert_right(family, out, args)
    assert torch.equal(out, kernel.kernel_fn(*args))


@pytest.mark.parametrize("name", STARTERS)
def test_rows_beyond_2_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    kernel, family = starter(name)
    x = torch.randn(2**21 + 256, 1024, dtype=torch.bfloat16, device="cuda")
    w = x[:1024] / 32
    targets = torch.full(x.shape[:1], -100, device="cuda")
    targets[-16:] = 5

    def arguments(x):
        return {
            "rmsnorm": (x, w[0]),
            "layernorm": (x, w[0], w[1]),
            "matmul": (x, w),
            "cross_entropy": (x, targets[-len(x) :]),
            "flash_attention": (x.view(-1, 1, 16, 64),) * 3,
            "fused_mlp": (x, w, -w, None),
            "rotary_embedding": (x, w[0, :512], w[1, :512]),
        }.get(family, (x,))

    assert kernel.supports(*arguments(x))
    out = kernel.kernel_fn(*arguments(x))
    tail = out[-16:].clone() if out.ndim else out
    del out
    try:
        assert_right(family, tail, arguments(x[-16:]))
    finally:
        x = None
        torch.cuda.empty_cache()
