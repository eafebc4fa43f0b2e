"""Generated kernels are compiled for each kind of card, and keep to its limits. Nothing runs."""

import pytest
import torch
from fusing import EXAMPLES, REDUCTIONS, converted, generated, loaded
from starter_cards import TENSOR_CORES, check_limits, pretend_card
from triton_modes import SHARED_MEMORY, compile_instead_of_launching, run_check

ONE_OF_EACH = ("gating", "relative bias", "GroupNorm, channels last")


def compile_for(arch, dtype, which):
    arch, dtype = int(arch), getattr(torch, dtype)
    names = ONE_OF_EACH if which == "some" else EXAMPLES
    files = {name: generated(EXAMPLES[name], "triton", dtype) for name in names}
    compiled = compile_instead_of_launching(arch)
    pretend_card(arch)
    for name in names:
        print(name, flush=True)
        kernel = loaded(files[name])
        assert kernel.fits(SHARED_MEMORY[arch], dtype.itemsize) == (arch >= 80 or name in REDUCTIONS)
        # Triton makes a constant of an argument that is 1, so that size is another kernel.
        for sizes in [(4, 130), (1, 1)] if kernel.fits(SHARED_MEMORY[arch], dtype.itemsize) else []:
            compiled.clear()
            kernel.kernel_fn(*converted(EXAMPLES[name][1](*sizes), dtype))
            for binary in compiled:
                check_limits(binary, arch)
            assert bool(TENSOR_CORES.search(compiled[0].asm["ptx"])) == (name not in REDUCTIONS)


def test_one_of_each_for_hopper():
    run_check(__file__, "compile_for 90 bfloat16 some")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_each_card(arch, dtype):
    run_check(__file__, f"compile_for {arch} {dtype} {'all' if arch == 90 else 'some'}")
