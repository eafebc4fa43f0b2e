"""The fused projection and loss: its starters under the judge's rule, in graphs, and its sites."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from triton_modes import SHARED_MEMORY, compile_instead_of_launching, run_check

from autokernel_ci.judge.correctness.compare import Expected, compare
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, family_named
from autokernel_ci.profiling.recognise import recognise
from autokernel_ci.runtime.kernel_file import load_kernel

FAMILY = "linear_cross_entropy"
FILLS = {
    "normal": lambda x: x,
    "large": lambda x: x * 60,
    "tiny": lambda x: x * 1e-3,
    "negative": lambda x: x - 200,
    "NaN in a counted row": lambda x: x.index_fill(0, torch.tensor(0), math.nan),
    "NaN in an ignored row": lambda x: x.index_fill(0, torch.tensor(len(x) // 2), math.nan),
}


def starter(folder, **values):
    return load_kernel(Path(__file__).parents[2] / folder / f"{FAMILY}.py", values)


def inputs(dtype, rows, width, classes, bias=False, fill="normal", device="cpu"):
    x, weight = FILLS[fill](torch.randn(rows, width)), torch.randn(classes, width) * 2 / width**0.5
    targets = torch.randint(classes, (rows,))
    targets[:1], targets[max(rows // 2, 1) :: 5] = classes - 1, -100
    bias = torch.randn(classes).to(device, dtype) if bias else None
    return [x.to(device, dtype), weight.to(device, dtype), targets.to(device), bias]


def with_gradients(args, trained, dtype=None):
    floats = [a if a is None or i == 2 else a.detach().to(dtype or a.dtype) for i, a in enumerate(args)]
    return [a.requires_grad_() if a is not None and i in trained else a for i, a in enumerate(floats)]


def outcome(function, args, trained, dtype=None, passes=1):
    args = with_gradients(args, trained, dtype)
    values = {"loss": (loss := function(*args, True))}
    sources = [a for a in args if a is not None and a.requires_grad]
    for left in reversed(range(passes if sources else 0)):
        gradients = torch.autograd.grad(loss, sources, torch.full_like(loss, 300.7), retain_graph=bool(left))
        values |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients)}
    return Outcome.of(values, 0)


def check(function, args, trained=(0, 1, 3), passes=2):
    """By the judge's rule, but a 16-bit original's loss gets no credit or blame for its luck."""
    reference, wide = family_named(FAMILY).reference, args[0].dtype == torch.float32
    own = outcome(reference, args, trained)
    exact = outcome(reference, args, trained, torch.float64 if wide else torch.float32).values
    nudged = {"loss": exact["loss"] * (1 + 1e-5)} if not wide else {}
    result = compare(
        outcome(function, args, trained, passes=passes), Expected(own, exact, nudged, len(args[1]))
    )
    assert not result.fault, (result.fault, [a if a is None else (a.shape, a.dtype) for a in args], trained)


def check_calls(kernel, dtype, device, rows, width=40, classes=601):
    def made(*sizes, **details):
        return inputs(dtype, *sizes, device=device, **details)

    for fill in FILLS:
        check(kernel.kernel_fn, made(rows, width, classes, fill=fill))
    for trained in [(), (0,), (1,), (0, 1, 3)]:
        x, weight, targets, bias = made(rows, 13, classes, bias=True)
        bias[: classes // 2] = -math.inf
        targets[targets >= 0] = targets[targets >= 0].clamp(min=classes // 2)
        check(kernel.kernel_fn, [x, weight.T.contiguous().T, targets, bias], trained)
    check(kernel.kernel_fn, made(rows, width, classes, fill="large"), ())
    check(kernel.kernel_fn, made(0, 16, 17))
    x, weight, targets, _ = made(2, 16, 17)
    check(kernel.kernel_fn, [x, weight, torch.full_like(targets, -100), None])


def check_graphs(kernel, dtype, device, backend="aot_eager"):
    """AOTAutograd with no Dynamo sees one operator, and Dynamo finds no break."""
    from torch._functorch.aot_autograd import aot_function, make_boxed_func

    def site(x, weight, targets, bias, upcast):
        assert kernel.supports(x, weight, targets, bias, upcast)
        return kernel.kernel_fn(x, weight, targets, bias, upcast)

    def compiler(graph, _):
        operators.extend(node for node in graph.graph.nodes if kernel.__name__ in str(node.target))
        return make_boxed_func(graph)

    operators, args = [], inputs(dtype, 5, 13, 41, bias=True, device=device)
    check(aot_function(site, compiler), args, passes=1)
    assert len(operators) == 1
    check(torch.compile(site, backend=backend, fullgraph=True), args, passes=1)
    for needed in ([False] * 3, [True, True, False], [False, False, True]):
        torch.library.opcheck(kernel._operator, (*args, needed), test_utils="test_faketensor")


def teach_the_interpreter_bfloat16():
    """It multiplies their bits as integers, and truncates where it should round."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, truncate = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype("uint32") << 16).view("float32"), tl.float32)

    def rounded(self, x, to):
        if to.scalar != tl.bfloat16:
            return truncate(self, x, to)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    InterpreterBuilder.create_fp_trunc = rounded


def interpret():
    teach_the_interpreter_bfloat16()
    kernel = starter("kernels", CHUNK=2, ROUNDED_CHUNKS=2)
    check_calls(kernel, torch.bfloat16, "cpu", 3, classes=300)
    for dtype in DTYPES:
        check(kernel.kernel_fn, inputs(dtype, 5, 72, 300))
    x, weight, _, _ = inputs(torch.float16, 2, 16, 17)
    for target in (-1, 17, 2**40):
        assert kernel.kernel_fn(x, weight, torch.tensor([3, target])).isnan()
    check_graphs(kernel, torch.bfloat16, "cpu")


def compile_for(arch):
    arch, kernel = int(arch), starter("kernels")
    compiled, kernel._card = compile_instead_of_launching(arch), lambda x: (2, SHARED_MEMORY[arch])
    kernel.kernel_fn(*with_gradients(inputs(torch.bfloat16, 130, 128, 601), (0, 1)))
    assert kernel.fits(SHARED_MEMORY[arch], 2)
    assert all(binary.metadata.shared <= SHARED_MEMORY[arch] for binary in compiled)
    (ptx,) = (binary.asm["ptx"] for binary in compiled if binary.name == "tiles_kernel")
    assert "wgmma" in ptx and "cp.async.bulk.tensor" in ptx if arch >= 90 else "mma.sync" in ptx


@pytest.mark.parametrize("name", ["interpret", "compile_for 90", "compile_for 80", "compile_for 89"])
def test_the_triton_starter_with_no_gpu(name):
    run_check(__file__, name)


def test_the_cpu_starter():
    kernel = starter("cpu", CHUNK=1, MIN_ROWS=16)
    check_calls(kernel, torch.float32, "cpu", 37, classes=2201)
    check_graphs(kernel, torch.float32, "cpu")
    x, weight, targets, _ = inputs(torch.float32, 2, 16, 17)
    for target in (-1, 17):
        with pytest.raises(Exception, match="out of bounds"):
            kernel.kernel_fn(x, weight, torch.tensor([3, target]))
    assert not kernel.supports(x.half(), weight.half(), targets)
    with torch.autocast("cpu"):
        assert not kernel.supports(x, weight, targets)


def region(x, labels, weight):
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), labels.flatten())


def shifted_region(x, labels, weight, bias):
    return F.cross_entropy((x @ weight + bias)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def smoothed_region(x, labels, weight):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels.flatten(), label_smoothing=0.1)


class Head(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    ("site", "shapes", "keywords"),
    [
        (region, [(50, 16)], {"upcast"}),
        (shifted_region, [(16, 50), (50,)], {"bias"}),
        (Head(16, 50, dtype=torch.bfloat16), [], {"bias"}),
        (smoothed_region, [(50, 16)], None),
    ],
)
def test_sites_are_recognised(site, shapes, keywords):
    x, labels = tensor(torch.bfloat16, 2, 7, 16), tensor(torch.int64, 2, 7, sample=torch.arange(50))
    case = Case((x, labels, *(tensor(torch.bfloat16, *shape) for shape in shapes)))
    found = recognise(site, case, torch.device("cpu"))
    assert (found and (found[0].name, set(found[1].calls[0].kwargs))) == (keywords and (FAMILY, keywords))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_odd_sizes_on_a_gpu(dtype):
    kernel = starter("kernels", CHUNK=256)
    check_calls(kernel, dtype, "cuda", 777, 328, 5003)
    for sizes in [(1, 16, 17), (1500, 768, 50257)]:
        check(kernel.kernel_fn, inputs(dtype, *sizes, device="cuda"))


@pytest.mark.gpu
def test_graphs_on_a_gpu():
    kernel = starter("kernels", CHUNK=256)
    check_graphs(kernel, torch.bfloat16, "cuda", "inductor")
    args = *inputs(torch.bfloat16, 777, 328, 5003, device="cuda"), [True, True, False]
    expected, graph = kernel._operator(*args), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = kernel._operator(*args)
    graph.replay()
    torch.testing.assert_close(replayed, expected, rtol=0, atol=0)
