"""The CUDA starters with no GPU: each builds for Hopper, with the instructions that make it fast."""

import re

import pytest
from starter_cards import cuda_library
from starter_checks import FORMULAS, ROOT, TENSOR_CORE_FAMILIES

from autokernel_ci.runtime import native_library

pytestmark = pytest.mark.usefixtures("needs_nvcc")


@pytest.mark.parametrize("family", FORMULAS)
def test_builds(family):
    library = cuda_library(family, "90a")
    ptx = library.with_suffix(".ptx").read_text()
    if family in TENSOR_CORE_FAMILIES:
        assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx
        assert "serialized" not in library.with_suffix(".ptxas").read_text()
    else:
        assert re.search(r"ld\.global\S*\.v4|cp\.async", ptx)
    module = native_library._module(str(library))
    called = re.findall(r"\blibrary\.(\w+)", (ROOT / "cuda" / f"{family}.py").read_text())
    assert called and all(module.implements_function(name) for name in called)
