"""Every starter is compiled for each kind of card, and keeps to its limits or declines it. Nothing runs."""

import re
from unittest import mock

import pytest
from starter_cards import (
    FAMILIES,
    PRODUCT_FAMILIES,
    TENSOR_CORES,
    check_limits,
    cuda_launcher,
    cuda_library,
    demanding_calls,
    pretend_card,
)
from starter_checks import ROOT, as_tuple, trained
from triton_modes import SHARED_MEMORY, compile_instead_of_launching, run_check

from autokernel_ci.runtime import native_library
from autokernel_ci.runtime.architectures import arch_name
from autokernel_ci.runtime.kernel_file import load_kernel


def check_declines(kernel, family, arch):
    assert not kernel.fits(SHARED_MEMORY[arch], 2)
    assert not any(kernel.supports(*args) for args in demanding_calls(family))


def compile_for(family, arch):
    arch = int(arch)
    compiled, kernel = compile_instead_of_launching(arch), load_kernel(ROOT / "kernels" / f"{family}.py")
    pretend_card(arch)
    if arch < 80 and family in PRODUCT_FAMILIES and family != "fused_mlp":
        check_declines(kernel, family, arch)
        return
    assert not hasattr(kernel, "fits") or kernel.fits(SHARED_MEMORY[arch], 2)
    kernel._multiply = mock.Mock()  # the loss's calls to cuBLAS, whose `out_dtype` a CPU lacks
    for args in demanding_calls(family):
        assert kernel.supports(*args)
        kernel.kernel_fn(*args)
        if hasattr(kernel, "BACKWARD"):
            sum(out.sum() for out in as_tuple(kernel.kernel_fn(*trained(family, args)))).backward()
    assert compiled
    for binary in compiled:
        check_limits(binary, arch)
    products = [binary for binary in compiled if "tt.dot" in binary.asm["ttir"]]
    assert bool(products) == (arch >= 80 and family in PRODUCT_FAMILIES)
    # A kernel's first call has aligned 16-bit tensors, so its loads should run ahead of its products.
    for binary in {binary.name: binary for binary in reversed(products)}.values():
        assert TENSOR_CORES.search(binary.asm["ptx"]) and "cp.async" in binary.asm["ptx"], binary.name
        assert binary.metadata.num_stages > 2, binary.name  # with mma.sync, two stages share one buffer


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_triton(arch, family):
    run_check(__file__, f"compile_for {family} {arch}")


@pytest.mark.usefixtures("needs_nvcc")
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "linear_cross_entropy"])
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_cuda(arch, family, monkeypatch):
    """ptxas holds a kernel to its registers and static shared memory, and static_asserts to the rest."""
    library = cuda_library(family, arch_name(*divmod(arch, 10)))
    module = native_library._module(str(library))
    pretend_card(arch, monkeypatch.setattr)
    kernel, _ = cuda_launcher(family)
    if arch < 80 and family in PRODUCT_FAMILIES:
        check_declines(kernel, family, arch)
        return
    assert not hasattr(kernel, "fits") or kernel.fits(SHARED_MEMORY[arch], 2)
    assert any(kernel.supports(*args) for args in demanding_calls(family))
    wanted = TENSOR_CORES if family in PRODUCT_FAMILIES else r"ld\.global\S*\.v[24]"
    assert re.search(wanted, library.with_suffix(".ptx").read_text())
    called = re.findall(r"\blibrary\.(\w+)", (ROOT / "cuda" / f"{family}.py").read_text())
    assert called and all(module.implements_function(name) for name in called)
