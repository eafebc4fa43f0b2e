"""What every starter file keeps to."""

import ast

import pytest
from starter_checks import FORMULAS, ROOT

from autokernel_ci.project.library import starter_path
from autokernel_ci.runtime.includes import standalone
from autokernel_ci.runtime.kernel_file import constants


@pytest.mark.parametrize(
    "path",
    [f"{folder}/{p.name}" for folder in ("kernels", "cpu", "cuda") for p in (ROOT / folder).glob("*.py")],
)
def test_tunables_are_literals_that_include_the_defaults(path):
    found = constants(ast.parse(standalone(ROOT / path)))
    tunables = ast.literal_eval(found["TUNABLES"].value)
    for name, choices in tunables.items():
        assert choices == sorted(choices)
        assert ast.literal_eval(found[name].value) in choices
    if "VARIANTS" in found:
        variants = ast.literal_eval(found["VARIANTS"].value)
        assert ast.literal_eval(found["VARIANT"].value) in variants
        assert all(name in tunables for names in variants.values() for name in names)


def parameters(path, name):
    (function,) = (node for node in ast.parse(path.read_bytes()).body if getattr(node, "name", "") == name)
    return [arg.arg for arg in function.args.args], list(map(ast.literal_eval, function.args.defaults))


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("family", FORMULAS)
def test_both_backends_take_every_variant_of_the_family(family, backend):
    expected = parameters(ROOT / "reference" / f"{family}.py", "reference")
    path = starter_path(family, backend)
    assert parameters(path, "kernel_fn") == parameters(path, "supports") == expected


def test_six_families_have_a_backward():
    trained = {family for family in FORMULAS if starter_path(family, "triton", backward=True)}
    assert trained == FORMULAS.keys() - {"matmul", "flash_attention", "reduce"}
