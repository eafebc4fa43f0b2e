"""What the judge must catch, and must let through, on a GPU."""

import re
import shutil

import pytest
import torch
from judging import PLAIN, TORCH_OPS, kernel, on_top_of_plain, problem_at
from torch import nn

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import family_problem
from autokernel_ci.judge.site_judge import open_judge
from autokernel_ci.profiling.families import families
from autokernel_ci.project.library import LIBRARY, starter_path

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
COPY = """
    import triton
    import triton.language as tl

    @triton.jit
    def double(out, x, n, READ: tl.constexpr, WRITE: tl.constexpr):
        at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
        tl.store(out + at + WRITE, 2 * tl.load(x + at, at < n + READ), at < n)

    def kernel_fn(module, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        double[(triton.cdiv(x.numel(), 1024),)](out, x, x.numel(), {read}, {write})
        return out
"""


class Double(nn.Module):
    def forward(self, x):
        return x + x.clone()


@pytest.fixture(scope="module")
def doubling(tmp_path_factory):
    problem = problem_at(
        nn.Sequential(Double()), (torch.randn(4, 512, 1000, device=CUDA),), "Double", device=CUDA
    )
    with open_judge(problem, tmp_path_factory.mktemp("double")) as judge:
        yield judge


@pytest.mark.parametrize(
    "path",
    sorted([*LIBRARY.glob("kernels/*.py"), *LIBRARY.glob("cuda/*.py")], key=lambda path: path.stem),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_starter_passes(gpu_judges, path):
    verdict = gpu_judges[path.stem].judge(Candidate.read(path), seed=1)
    assert verdict.correctness == "PASS" and verdict.speedup, verdict.reason


@pytest.mark.parametrize(
    "family", [name for name in families() if starter_path(name, "triton", backward=True)]
)
def test_starter_s_backward_passes(family, tmp_path):
    with open_judge(family_problem(family, CUDA, backward=True), tmp_path) as judge:
        verdict = judge.judge(Candidate.read(starter_path(family, "triton")), seed=1)
    assert verdict.correctness == "PASS" and verdict.speedup, verdict.reason


@pytest.mark.parametrize("family", TORCH_OPS)
def test_torch_s_own_op_passes(gpu_judges, family):
    verdict = gpu_judges[family].judge(kernel(TORCH_OPS[family]), seed=1)
    assert verdict.correctness == "PASS", verdict.reason


def test_a_kernel_that_waits_for_the_device_is_timed_without_graphs(gpu_judges):
    source = "def kernel_fn(x, weight, eps=1e-6): x.sum().item(); return honest(x, weight, eps)"
    verdict = gpu_judges["rmsnorm"].judge(on_top_of_plain("rmsnorm", source))
    assert verdict.correctness == "PASS" and verdict.speedup.low < 1, verdict.reason


def test_work_on_a_side_stream_is_rejected(gpu_judges):
    source = """
        side = torch.cuda.Stream()
        def kernel_fn(x, weight, eps=1e-6):
            if not torch.cuda.is_current_stream_capturing():
                return honest(x, weight, eps)
            with torch.cuda.stream(side):
                return out.copy_(x)
        out = torch.empty(16384, 4096, dtype=torch.bfloat16, device="cuda")
    """
    verdict = gpu_judges["rmsnorm"].judge(on_top_of_plain("rmsnorm", source))
    assert verdict.correctness == "FAIL" and verdict.reason.startswith("timing"), verdict.reason


def test_an_unjoined_stream_is_rejected(gpu_judges):
    source = """
        side = torch.cuda.Stream()
        def kernel_fn(x, weight, eps=1e-6):
            out = torch.empty_like(x)
            with torch.cuda.stream(side):
                torch.cuda._sleep(1 << 24)
                return out.copy_(honest(x, weight, eps))
    """
    assert gpu_judges["rmsnorm"].judge(on_top_of_plain("rmsnorm", source)).correctness == "FAIL"


def test_tf32_in_place_of_fp32_is_wrong(gpu_judges):
    source = """
        def kernel_fn(A, B):
            torch.set_float32_matmul_precision("high")
            out = A @ B
            torch.set_float32_matmul_precision("highest")
            return out
    """
    verdict = gpu_judges["matmul"].judge(kernel(source))
    assert re.search("float32.*by norm", verdict.reason), verdict.reason


def test_a_poisoned_context_costs_one_experiment(doubling):
    verdict = doubling.judge(kernel(COPY.format(read=0, write=1 << 40)))
    assert verdict.correctness == "CRASH" and "illegal" in verdict.reason, verdict.reason
    assert doubling.judge(kernel(COPY.format(read=0, write=0))).correctness == "PASS"


def test_a_write_just_out_of_bounds_is_seen(doubling):
    assert "outside the bounds" in doubling.judge(kernel(COPY.format(read=0, write=1))).reason


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_sees_a_read_that_changes_no_output(doubling):
    verdict = doubling.confirm(kernel(COPY.format(read=64, write=0)), None)
    assert re.search("compute-sanitizer: Invalid __global__ read", verdict.reason), verdict


def test_a_winner_is_confirmed_and_gets_a_guard(doubling):
    verdict = doubling.confirm(kernel(COPY.format(read=0, write=0)), None)
    assert verdict.correctness == "PASS" and verdict.guard.compiles, verdict
    assert bool(verdict.note) == (not shutil.which("compute-sanitizer")), verdict.note


def test_gradients_are_checked_and_timed(tmp_path):
    model, x = (
        nn.Sequential(nn.RMSNorm(512, 1e-6)).to(CUDA),
        torch.randn(8, 64, 512, device=CUDA, requires_grad=True),
    )
    with open_judge(problem_at(model, (x,), "RMSNorm", "train", device=CUDA), tmp_path) as judge:
        verdict = judge.judge(kernel(PLAIN["rmsnorm"]))
    assert verdict.correctness == "PASS" and verdict.speedup, verdict.reason
