"""The Triton and CUDA starters on a GPU."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from starter_calls import calls
from starter_checks import (
    ACTIVATIONS,
    FORMULAS,
    ROOT,
    TENSOR_CORE_FAMILIES,
    assert_gradients_right,
    assert_right,
    check_activation,
    check_starter,
    trained,
)

from autokernel_ci.project.library import starter_path
from autokernel_ci.runtime.kernel_file import load_kernel

pytestmark = pytest.mark.gpu
STARTERS = [f"{folder}/{family}" for folder in ("kernels", "cuda") for family in FORMULAS]
# What sm_80 and sm_89 run, forced on any card.
PORTABLE = [f"{name}:portable" for name in STARTERS if "\nPORTABLE" in (ROOT / f"{name}.py").read_text()]
TRAINED = [f"kernels/{family}" for family in FORMULAS if starter_path(family, "triton", backward=True)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def starter(name):
    name, _, portable = name.partition(":")
    return load_kernel(ROOT / f"{name}.py", {"PORTABLE": True} if portable else {}), name.split("/")[1]


def takes(name, dtype):
    return dtype != torch.float32 or name.partition(":")[0].removeprefix("cuda/") not in TENSOR_CORE_FAMILIES


def compiled(kernel, dynamic):
    torch.compiler.reset()
    return torch.compile(
        lambda *args: kernel.kernel_fn(*args) if kernel.supports(*args) else None,
        fullgraph=True,
        dynamic=dynamic,
    )


@pytest.mark.parametrize("name", STARTERS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(name, dynamic):
    kernel, family = starter(name)
    args = calls(family, torch.bfloat16, "cuda")[0]
    assert_right(family, compiled(kernel, dynamic)(*args), args)


@pytest.mark.parametrize("name", TRAINED)
def test_the_backward_compiles_too(name):
    kernel, family = starter(name)
    args = trained(family, calls(family, torch.bfloat16, "cuda")[0])
    assert_gradients_right(family, compiled(kernel, dynamic=False), args, passes=1)


@pytest.mark.parametrize("name", STARTERS + PORTABLE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_formula(name, dtype):
    kernel, family = starter(name)
    if takes(name, dtype):
        check_starter(kernel, family, dtype, "cuda")
    else:
        assert not kernel.supports(*calls(family, dtype, "cuda")[0])


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_match_the_formula(name, dtype):
    check_starter(*starter(name), dtype, "cuda", backward=True)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", STARTERS + PORTABLE)
def test_touches_no_memory_outside_its_tensors(name):
    """Every bf16 call, with its backward. With no caching, a tensor ends where its allocation does."""
    options = ["--error-exitcode", "9", "--report-api-errors", "no", "--print-limit", "3"]
    options += ["--kernel-name-exclude", "regex=at::|2at6|cublas|cutlass|nvjet|sm\\d+_xmma"]  # PyTorch's
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", *options, sys.executable, __file__, name]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout + done.stderr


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
    assert_right(family, tail, arguments(x[-16:]))


if __name__ == "__main__":
    for backward in (False, True) if sys.argv[1] in TRAINED else (False,):
        check_starter(*starter(sys.argv[1]), torch.bfloat16, "cuda", backward)
