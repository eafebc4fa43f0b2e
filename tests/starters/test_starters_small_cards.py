"""The code that starters run only on other cards than an H100, run in the interpreter or on any GPU."""

import pytest
import test_linear_cross_entropy as loss
import test_projections as projections
import torch
from starter_checks import FORMULAS, ROOT, TENSOR_CORE_FAMILIES, check_starter
from triton_modes import SHARED_MEMORY, run_check

from autokernel_ci.runtime import native
from autokernel_ci.runtime.kernel_file import load_kernel


def starter(family, arch):
    """It sees such a card's shared memory, and uses TMA only if that card has it."""
    kernel = load_kernel(ROOT / "kernels" / f"{family}.py", {"PORTABLE": arch < 90})
    card = kernel.card
    kernel.card = lambda x: (card(x)[0], SHARED_MEMORY[arch], card(x)[2])
    return kernel


def check(family, arch, dtype, device):
    kernel = starter(family, arch)
    if family == "linear_cross_entropy":
        loss.check_calls(kernel, dtype, device, 131, classes=300)
    elif family == "projections":
        for args in projections.calls(140, dtype, device):
            projections.check(kernel, args)
    else:
        check_starter(kernel, family, dtype, device)


def interpret(family, arch):
    check(family, int(arch), torch.float16, "cpu")


CASES = [(family, arch) for family in ("matmul", "projections", "linear_cross_entropy") for arch in (89, 120)]
CASES += [("linear_cross_entropy", 80), ("fused_mlp", 75)]


@pytest.mark.parametrize(("family", "arch"), CASES)
def test_triton_in_the_interpreter(family, arch):
    run_check(__file__, f"interpret {family} {arch}")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("family", "arch"), CASES)
def test_triton_on_a_gpu(family, arch, dtype):
    card = torch.cuda.get_device_properties(0)
    if card.shared_memory_per_block_optin < SHARED_MEMORY[arch] or (arch >= 90 and card.major < 9):
        pytest.skip("needs a card with at least that shared memory, and TMA if that one has it")
    check(family, arch, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", [family for family in FORMULAS if family not in TENSOR_CORE_FAMILIES])
def test_cuda_source_for_the_t4(family, dtype, monkeypatch):
    """sm_75's PTX is assembled for the card that is here."""
    flags = native._cuda_flags

    def from_sm_75(arch):
        return [flag.replace("code=sm_75", f"code=sm_{arch.rstrip('a')}") for flag in flags("75")]

    monkeypatch.setattr(native, "_cuda_flags", from_sm_75)
    kernel = load_kernel(ROOT / "cuda" / f"{family}.py")
    assert ".target sm_75" in native.compiler_output(kernel.library, ".ptx")
    check_starter(kernel, family, dtype, "cuda")
