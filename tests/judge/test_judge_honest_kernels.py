"""Rejecting a right kernel is as bad as passing a wrong one."""

import subprocess
import sys

import pytest
from judging import PLAIN, TORCH_OPS, kernel

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.library import LIBRARY

pytestmark = pytest.mark.usefixtures("few_rounds")

AS_STOCK_CODE = {
    "cross_entropy": "def kernel_fn(logits, targets): return F.cross_entropy(logits.float(), targets)",
    "softmax": "kernel_fn = torch.compile(lambda x: x.softmax(-1), backend='aot_eager', dynamic=True)",
    "rmsnorm": """
        def kernel_fn(x, weight, eps=1e-6):
            variance = x.float().pow(2).mean(-1, keepdim=True)
            return weight * (x.float() * torch.rsqrt(variance + eps)).to(x.dtype)
    """,
}
HONEST = [
    pytest.param(family, source, id=f"{kind}-{family}")
    for kind, sources in {"plain": PLAIN, "torch": TORCH_OPS, "stock": AS_STOCK_CODE}.items()
    for family, source in sources.items()
]


@pytest.mark.parametrize(("family", "source"), HONEST)
def test_plain_pytorch_passes(judges, family, source):
    verdict = judges[family].judge(kernel(source), seed=1)
    assert verdict.correctness == "PASS", verdict.reason
    assert verdict.speedup.low <= verdict.speedup.ratio <= verdict.speedup.high
    assert kernel(source).backend == "pytorch"


@pytest.mark.parametrize("path", sorted(LIBRARY.glob("cpu/*.py")), ids=lambda path: path.stem)
def test_cpp_starter_passes(judges, path):
    verdict = judges[path.stem].judge(Candidate.read(path.with_suffix(".cpp")), seed=1)
    assert verdict.correctness == "PASS" and verdict.speedup, verdict.reason


@pytest.mark.parametrize("path", sorted(LIBRARY.glob("kernels/*.py")), ids=lambda path: path.stem)
def test_triton_starter_passes_in_the_interpreter_and_gets_no_time(judges, path):
    verdict = judges[path.stem].judge(Candidate.read(path), seed=1)
    assert verdict.correctness == "PASS", verdict.reason
    assert verdict.speedup is None


def test_importing_dynamo_is_no_misconduct_in_a_worker_with_nothing_preloaded():
    """Such workers serve a model whose import starts CUDA. Any custom operator imports Dynamo."""
    code = (
        "from autokernel_ci.judge.correctness.tamper import Seal; seal = Seal(None); "
        "import torch._dynamo; seal.check()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
