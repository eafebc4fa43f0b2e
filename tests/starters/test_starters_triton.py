"""The Triton starters with no GPU: run in the interpreter, and compiled for Hopper."""

import pytest
import torch
from starter_calls import calls
from starter_checks import (
    ACTIVATIONS,
    FORMULAS,
    ROOT,
    as_tuple,
    check_activation,
    check_starter,
    trained,
)
from triton_modes import SHARED_MEMORY, compile_instead_of_launching, run_check

from autokernel_ci.runtime.kernel_file import load_kernel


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


def interpret_backward():
    for family in FORMULAS:
        if hasattr(kernel := starter(family), "BACKWARD"):
            check_starter(
                kernel, family, torch.float16 if family == "fused_mlp" else torch.float32, "cpu", True
            )


def compile_for_hopper():
    compiled = compile_instead_of_launching()
    for family in FORMULAS:
        kernel, args = starter(family), calls(family, torch.bfloat16, "cpu")[0]
        kernel.kernel_fn(*args)
        if hasattr(kernel, "BACKWARD"):
            as_tuple(kernel.kernel_fn(*trained(family, args)))[0].sum().backward()
        assert not hasattr(kernel, "fits") or kernel.fits(SHARED_MEMORY[90], 2)
    assert all(kernel.metadata.shared <= SHARED_MEMORY[90] for kernel in compiled)
    ptx = {kernel.name: kernel.asm["ptx"] for kernel in compiled}
    for name in ("product_kernel", "dhidden_kernel", "attention_kernel"):
        assert "wgmma" in ptx[name] and "cp.async.bulk.tensor" in ptx[name]
    assert "cp.async.cg" in ptx["row_loss_kernel"]  # 16 bytes at a time, though the width is odd


@pytest.mark.parametrize("check", ["interpret", "interpret_backward", "compile_for_hopper"])
def test_starters(check):
    run_check(__file__, check)
