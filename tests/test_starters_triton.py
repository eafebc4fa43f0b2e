"""The Triton starters with no GPU: run in the interpreter, and compiled for sm_90.

Triton picks its mode when it is imported, so each check runs this file in a process of its own.
"""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from starter_calls import calls
from starter_checks import ACTIVATIONS, FORMULAS, ROOT, check_activation, check_starter

from autokernel_ci.runtime.kernel_file import load_kernel

H100_SHARED_MEMORY = 232448


def starter(family, **values):
    return load_kernel(ROOT / "kernels" / f"{family}.py", values)


def interpret():
    for family in FORMULAS:
        for dtype in (torch.float32, torch.float16):
            check_starter(starter(family), family, dtype, "cpu")
    for name in ACTIVATIONS:
        check_activation(starter("fused_mlp"), name, "cpu")
    for target in (-1, 16, 2**40):
        assert starter("cross_entropy").kernel_fn(torch.ones(2, 16), torch.tensor([3, target])).isnan()


def compile_instead_of_launching():
    """Make every launch compile for sm_90 and run nothing. Returns the list of what was compiled."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    return compiled


def compile_for_hopper():
    compiled = compile_instead_of_launching()
    for family in FORMULAS:
        kernel = starter(family)
        kernel.kernel_fn(*calls(family, torch.bfloat16, "cpu")[0])
        assert not hasattr(kernel, "fits") or kernel.fits(H100_SHARED_MEMORY, 2)
    assert all(kernel.metadata.shared <= H100_SHARED_MEMORY for kernel in compiled)
    ptx = {kernel.name: kernel.asm["ptx"] for kernel in compiled}
    assert "wgmma" in ptx["hidden_kernel"] and "cp.async.bulk.tensor" in ptx["hidden_kernel"]
    assert "ld.global.v4" in ptx["row_loss_kernel"]  # though its rows have an odd width


@pytest.mark.parametrize("check", ["interpret", "compile_for_hopper"])
def test_starters(check):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": str(int(check == "interpret"))}
    command = [sys.executable, "-Wignore::RuntimeWarning", __file__, check]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
