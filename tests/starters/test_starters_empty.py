"""A starter gives the reference's result for tensors with no elements, or declines them."""

import pytest
import torch
from starter_cards import FAMILIES, cuda_launcher, pretend_card
from starter_checks import ROOT, as_tuple, is_float, trained
from triton_modes import run_check

from autokernel_ci.profiling.families import family_named
from autokernel_ci.runtime.kernel_file import load_kernel


def families_in(folder):
    return [family for family in FAMILIES if (ROOT / folder / f"{family}.py").exists()]


def empty_calls(family, dtype, device):
    """Each dimension is zero in turn. The first call has no rows."""

    def ones(*shape):
        return torch.ones(shape, dtype=dtype, device=device)

    def labels(count):
        return torch.zeros(count, dtype=torch.int64, device=device)

    rows = [ones(3, 0, 2520), ones(0, 16), ones(3, 0), ones(0)]
    products = [(0, 16, 8), (3, 0, 8), (3, 16, 0), (130, 0, 8), (130, 16, 0), (0, 0, 0)]  # rows, in, out
    match family:
        case "rmsnorm" | "layernorm":
            plain = [(x, *[ones(x.shape[-1])] * (1 + (family == "layernorm"))) for x in rows]
            return plain + [(*args, 1e-5, 1.0, ones(*args[0].shape), True) for args in plain]
        case "softmax":
            return [(x,) for x in rows]
        case "reduce":
            return [(x, dim, op) for x in rows for dim in (-1, 0) for op in ("sum", "max")]
        case "rotary_embedding":
            shapes = [(3, 0, 2520), (0, 2, 5, 16), (2, 0, 5, 16), (2, 5, 0)]
            return [(ones(*s), *[ones(s[-2], s[-1] // 2)] * 2) for s in shapes]
        case "cross_entropy":
            return [(ones(m, n), labels(m)) for m, n in [(0, 16), (3, 0), (0, 0)]]
        case "linear_cross_entropy":
            return [(ones(m, k), ones(n, k), labels(m), ones(n)) for m, k, n in products]
        case "matmul":
            return [(ones(m, k), ones(k, n), ones(n), "relu") for m, k, n in products]
        case "projections":
            return [(ones(3, m, k), ones(n, k), ones(8, k), None, ones(n)) for m, k, n in products]
        case "fused_mlp":
            return [(ones(3, m, k), ones(n, k), ones(n, k), ones(k, n)) for m, k, n in products]
        case "flash_attention":
            shapes = [(2, 2, 0, 5, 16), (2, 2, 3, 0, 16), (2, 2, 70, 0, 16), (0, 2, 3, 5, 16)]
            shapes += [(2, 0, 3, 5, 16), (2, 2, 3, 5, 0), (2, 2, 0, 0, 16)]
            return [
                (ones(b, h, q, d), ones(b, h, k, d), ones(b, h, k, d), *rest)
                for b, h, q, k, d in shapes
                for rest in [(True,), (False, None, ones(q, k) > 0)]
            ]


def results(function, family, args, backward):
    args = trained(family, args) if backward else args
    outputs = as_tuple(function(*args))
    if not backward:
        return outputs
    sources = [a for a in args if is_float(a) and a.requires_grad]
    return *outputs, *torch.autograd.grad(sum(out.sum() for out in outputs), sources)


def check(kernel, family, dtype, device):
    taken = [args for args in empty_calls(family, dtype, device) if kernel.supports(*args)]
    for args in taken:
        for backward in {False, hasattr(kernel, "BACKWARD")}:
            # On a GPU, torch 2.11's own attention returns None for an empty batch.
            on_cpu = [arg.cpu() if torch.is_tensor(arg) else arg for arg in args]
            expected = results(family_named(family).reference, family, on_cpu, backward)
            got = results(kernel.kernel_fn, family, args, backward)
            torch.testing.assert_close(got, expected, equal_nan=True, check_device=False)
    return len(taken)


def interpret():
    for family in FAMILIES:
        for dtype in (torch.float32, torch.float16):
            assert check(load_kernel(ROOT / "kernels" / f"{family}.py"), family, dtype, "cpu"), family


def test_triton():
    run_check(__file__, "interpret")


@pytest.mark.parametrize("family", families_in("cpu"))
def test_cpp(family):
    assert check(load_kernel(ROOT / "cpu" / f"{family}.py"), family, torch.float32, "cpu")


@pytest.mark.parametrize("family", families_in("cuda"))
def test_cuda_launches_no_empty_grid(family, monkeypatch):
    pretend_card(90, monkeypatch.setattr)
    kernel, _ = cuda_launcher(family)
    for args in empty_calls(family, torch.float16, "cpu"):
        if kernel.supports(*args):
            kernel.library.reset_mock()
            got, expected = kernel.kernel_fn(*args), family_named(family).reference(*args)
            assert all(call.args[0].numel() for call in kernel.library.method_calls)
            if not kernel.library.method_calls:
                torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [f"{f}/{family}" for f in ("kernels", "cuda") for family in families_in(f)])
def test_on_a_gpu(name):
    check(load_kernel(ROOT / f"{name}.py"), name.split("/")[1], torch.bfloat16, "cuda")
