"""The CUDA starters with no GPU: each builds for Hopper and for the cards before it."""

import re
from unittest import mock

import pytest
from starter_checks import FORMULAS, ROOT, TENSOR_CORE_FAMILIES

import autokernel_ci
from autokernel_ci.runtime import native, native_library
from autokernel_ci.runtime.kernel_file import load_kernel

pytestmark = pytest.mark.usefixtures("needs_nvcc")


def built(family, arch):
    """The library, with the defines that its launcher gives."""
    with mock.patch.object(autokernel_ci, "load_native") as load_native:
        load_kernel(ROOT / "cuda" / f"{family}.py")
    return native.build(ROOT / "cuda" / f"{family}.cu", load_native.call_args.kwargs, arch)


@pytest.mark.parametrize("family", FORMULAS)
@pytest.mark.parametrize("arch", ["90a", "80"])
def test_builds(family, arch):
    library = built(family, arch)
    ptx = library.with_suffix(".ptx").read_text()
    if family in TENSOR_CORE_FAMILIES:
        wanted = ["wgmma.mma_async", "cp.async.bulk.tensor"] if arch == "90a" else ["mma.sync", "cp.async"]
        assert all(instruction in ptx for instruction in wanted)
        assert "serialized" not in library.with_suffix(".ptxas").read_text()
    else:
        assert re.search(r"ld\.global\S*\.v4|cp\.async", ptx)
    module = native_library._module(str(library))
    called = re.findall(r"\blibrary\.(\w+)", (ROOT / "cuda" / f"{family}.py").read_text())
    assert called and all(module.implements_function(name) for name in called)
