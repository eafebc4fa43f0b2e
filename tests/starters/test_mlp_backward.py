"""The Triton MLP's backward: its routes, its frozen weights, and what it keeps."""

from unittest.mock import MagicMock, patch

import pytest
import torch
from starter_checks import ROOT, assert_gradients_right
from triton_modes import run_check

from autokernel_ci.runtime.kernel_file import load_kernel

NAMES = ("x", "w_gate", "w_up", "w_down", "activation", "b_gate", "b_up", "b_down")
BIASES = NAMES[5:]
CALLS = [  # what is absent, and what is frozen
    ((), ()),
    (("w_up", "b_up"), ()),
    (BIASES, NAMES[1:]),
    ((), ("x", "w_gate", "b_up")),
    ((), ("x", "w_gate", "w_up", "b_gate", "b_up")),
    (("w_down", "b_down"), ()),
]
ROUTES = [{"FUSED_BACKWARD": True}, {"FUSED_BACKWARD": False}]


def starter(**values):
    return load_kernel(ROOT / "kernels" / "fused_mlp.py", values)


def arguments(sizes, dtype, device, absent=(), frozen=()):
    M, K, N = sizes
    shapes = [(M, K), (N, K), (N, K), (K + 8, N), None, (N,), (N,), (K + 8,)]
    args = dict.fromkeys(NAMES) | {"activation": "gelu" if "w_up" in absent else "silu"}
    for name, shape in zip(NAMES, shapes, strict=True):
        if shape and name not in absent:
            values = torch.randn(shape, device=device) * (shape[1] ** -0.5 if name[0] == "w" else 1)
            args[name] = values.to(dtype).requires_grad_(name not in frozen)
    return list(args.values())


def check_route(values, calls, sizes, dtype, device):
    kernel = starter(**values)
    for absent, frozen in calls:
        args = arguments(sizes, dtype, device, absent, frozen)
        with patch.object(kernel.dhidden_kernel, "run", wraps=kernel.dhidden_kernel.run) as launch:
            assert_gradients_right("fused_mlp", kernel.kernel_fn, args, passes=1)
        reaches_gate = not {"x", "w_gate", "w_up"} <= set(frozen)
        fuses = (
            values["FUSED_BACKWARD"] and kernel.card(args[0])[2] and "w_down" not in absent and reaches_gate
        )
        assert launch.called == bool(fuses), (values, absent, frozen)


def count_kept(function, args):
    """Of the tensors saved for the backward, those as large as the hidden one."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        function(*args)
    return sum(t.numel() == len(args[0]) * len(args[1]) for t in kept)


@pytest.mark.parametrize("compiles", [False, True])
def test_only_gate_and_up_are_kept(compiles):
    pytest.importorskip("triton")
    kernel = starter()
    kernel.product_kernel = MagicMock()
    function = torch.compile(kernel.kernel_fn, backend="aot_eager", fullgraph=True, disable=not compiles)
    assert count_kept(function, arguments((128, 8, 24), torch.float16, "cpu")) == 2


def interpret():
    check_route(ROUTES[0], CALLS, (128, 64, 72), torch.float16, "cpu")
    check_route(ROUTES[0], CALLS[:1], (130, 8, 264), torch.float16, "cpu")
    check_route(ROUTES[1], CALLS[:1], (9, 8, 24), torch.float16, "cpu")


def test_in_the_interpreter():
    run_check(__file__, "interpret")


@pytest.mark.gpu
@pytest.mark.parametrize("values", ROUTES, ids=lambda values: str(values["FUSED_BACKWARD"]))
def test_each_route(values):
    """With ragged edges, and several tiles for each program."""
    check_route(values, CALLS, (9000, 328, 1096), torch.bfloat16, "cuda")


@pytest.mark.gpu
def test_inductor_keeps_only_gate_and_up():
    function = torch.compile(starter().kernel_fn, fullgraph=True, dynamic=False)
    args = arguments((300, 72, 264), torch.bfloat16, "cuda")
    assert count_kept(function, args) == 2
    assert_gradients_right("fused_mlp", function, args, passes=1)
