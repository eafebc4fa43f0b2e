"""The projections family: what it recognises, and its starters."""

import pytest
import torch
import torch.nn.functional as F
from starter_checks import ROOT, assert_near, widened
from torch import nn
from triton_modes import SHARED_MEMORY, compile_instead_of_launching, run_check

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import family_named
from autokernel_ci.profiling.recognise import recognise
from autokernel_ci.runtime import native, native_library
from autokernel_ci.runtime.kernel_file import load_kernel

LAYOUTS = [
    lambda t: t.new_empty(t.numel() + 1)[1:].view_as(t).copy_(t),  # misaligned
    lambda t: t.new_empty(*t.shape[:-1], t.shape[-1] + 8)[..., :-8].copy_(t),  # with aligned gaps
    lambda t: torch.stack([t, t], -1)[..., 0],
]


def starter(folder, **values):
    return load_kernel(ROOT / folder / "projections.py", values)


def call(shape, widths, biased=(), dtype=torch.float16, device="cpu"):
    weights = [torch.randn(n, shape[-1]) * shape[-1] ** -0.5 for n in widths] + [None] * (3 - len(widths))
    biases = [torch.randn(widths[i]) if i in biased else None for i in range(3)]
    return [t if t is None else t.to(device, dtype) for t in (torch.randn(shape), *weights, *biases)]


def calls(rows, dtype, device):
    yield call((rows, 200), (136, 40, 24), (0, 2), dtype, device)
    yield call((1, rows, 72), (13, 51), (1,), dtype, device)
    for layout in LAYOUTS:
        x, w1, w2, w3, b1, b2, b3 = call((rows, 40), (8, 24, 16), (0, 1, 2), dtype, device)
        yield [x, w1, layout(w2), w3, b1, b2, layout(b3)]
        yield [layout(x), w1, w2, w3, b1, b2, b3]


def assert_right(outs, args):
    assert type(outs) is tuple
    for out, expected in zip(outs, family_named("projections").reference(*widened(args)), strict=True):
        assert out.is_contiguous() and out.data_ptr() % 16 == 0
        assert_near(out, expected, args[0].dtype, 2)


def check(kernel, args):
    assert kernel.supports(*args)
    assert_right(kernel.kernel_fn(*args), args)


class Attention(nn.Module):
    def __init__(self, finish=lambda q: q):
        super().__init__()
        self.k, self.v, self.q = nn.Linear(32, 8, bias=False), nn.Linear(32, 8), nn.Linear(32, 32)
        self.finish = finish

    def forward(self, x):
        return self.finish(self.q(x)), self.k(x), self.v(x)


def recognised(site, *shapes):
    """Where each argument of the kernel comes from."""
    case = Case(tuple(tensor(torch.float32, *shape) for shape in shapes))
    if found := recognise(site, case, torch.device("cpu")):
        assert found[0].name == "projections"
        (only,) = found[1].calls
        return [value.key for value in only.args], {name: value.key for name, value in only.kwargs.items()}
    return None


def test_a_module_is_recognised_in_the_order_of_its_results():
    weights, biases = ["q.weight", "k.weight", "v.weight"], {"b1": "q.bias", "b3": "v.bias"}
    assert recognised(Attention(), (2, 7, 32)) == ([0, *weights], biases)
    assert recognised(Attention(lambda q: q / 2), (2, 7, 32)) is None


def test_a_function_of_its_weights_is_recognised():
    def region(x, w1, w2, b2):
        return F.linear(x, w1), F.linear(x, w2, b2)

    assert recognised(region, (7, 32), (32, 32), (32, 32), (32,)) == ([0, 1, 2], {"b2": 3})


def interpret():
    kernel = starter("kernels")
    for args in [*calls(3, torch.float16, "cpu"), *list(calls(70, torch.float16, "cpu"))[:5]]:
        check(kernel, args)
    check(kernel, call((300, 72), (264, 8, 520), (1,)))  # a layer ends in the middle of a wave
    check(kernel, call((40,), (8, 8)))
    check(kernel, call((5, 40), (8, 8), dtype=torch.float32))
    x, w, *_ = call((5, 40), (8, 8))
    for args in [(x, w, w.float()), (x, w, w[:, :8]), (x, w, w, None, None, None, w[:, 0]), (x, w, w[:0])]:
        assert not kernel.supports(*args)
    with torch.autocast("cpu"):
        assert not kernel.supports(x, w, w)


def compile_for(arch):
    arch, kernel = int(arch), starter("kernels")
    compiled, kernel.card = (
        compile_instead_of_launching(arch),
        lambda x: (1, SHARED_MEMORY[arch], arch >= 90),
    )
    kernel.kernel_fn(*call((512, 512), (512, 256, 256), (0,), torch.bfloat16))
    assert kernel.fits(SHARED_MEMORY[arch], 2) and compiled[0].metadata.shared <= SHARED_MEMORY[arch]
    assert ("cp.async.bulk.tensor" if arch >= 90 else "mma.sync") in compiled[0].asm["ptx"]


@pytest.mark.parametrize("name", ["interpret", "compile_for 90", "compile_for 80", "compile_for 89"])
def test_the_triton_starter_with_no_gpu(name):
    run_check(__file__, name)


@pytest.mark.usefixtures("needs_nvcc")
def test_cuda_builds():
    library = native.build(ROOT / "cuda/projections.cu", {"STRIPS": 3, "WARPS": 0, "PREFETCH": 4096}, "90a")
    ptx = library.with_suffix(".ptx").read_text()
    assert "mma.sync" in ptx and "griddepcontrol.wait" in ptx
    assert "ld.global.nc" not in ptx  # such a load could move above the wait
    assert native_library._module(str(library)).implements_function("project")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cuda_matches_the_formula(dtype):
    kernel = starter("cuda")
    for rows in (1, 8, 9, 16):
        for args in calls(rows, dtype, "cuda"):
            check(kernel, args)
        for width in (100, 1001, 2048, 3001, 5000, 9001):  # on an H100, blocks of each size
            check(kernel, call((rows, 2056), (width, 509, 512), (0, 2), dtype, "cuda"))
    check(kernel, call((17,), (3, 1), (0,), dtype, "cuda"))
    assert not kernel.supports(*call((17, 8), (8, 8), (), dtype, "cuda"))
    assert not kernel.supports(*call((1, 8), (8, 8), (), torch.float32, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "portable"), [(torch.bfloat16, False), (torch.float16, True)], ids=str)
def test_triton_matches_the_formula(dtype, portable):
    kernel = starter("kernels", PORTABLE=portable)
    for args in list(calls(5, dtype, "cuda"))[:3]:  # each layout is compiled anew
        check(kernel, args)
    for widths in [(2200, 520, 264), (8, 1032), (131, 77)]:
        check(kernel, call((3000, 328), widths, (1,), dtype, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("folder", "rows"), [("cuda", 2), ("kernels", 2), ("kernels", 300)])
def test_compiles_and_replays_in_a_cuda_graph(folder, rows):
    kernel, args = starter(folder), call((rows, 256), (256, 64, 64), (1,), torch.bfloat16, "cuda")
    for dynamic in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *args: kernel.supports(*args) and kernel.kernel_fn(*args), fullgraph=True, dynamic=dynamic
        )
        assert_right(compiled(*args), args)

    kernel.kernel_fn(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        first = kernel.kernel_fn(*args)
        second = kernel.kernel_fn(first[0], *args[1:])  # it may start early, and must wait for its input
    args[1].neg_()
    graph.replay()
    assert_right(first, args)
    assert_right(second, [first[0], *args[1:]])
