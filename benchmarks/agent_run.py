"""Times the kernel in docs/agent-run beside its site in eager, and beside torch.compile of that site."""

import sys
import tempfile
from pathlib import Path

import torch
from transformers.models.convnextv2.modeling_convnextv2 import ConvNextV2GRN

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.site_judge import open_judge
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.library import LIBRARY

sys.path.append(str(LIBRARY / "tests" / "helpers"))
from judging import kernel, problem_at  # type: ignore[import-not-found]

COMPILED = """
    from transformers.models.convnextv2.modeling_convnextv2 import ConvNextV2GRN
    kernel_fn = torch.compile(ConvNextV2GRN.forward, dynamic=False, fullgraph=True)
"""

if __name__ == "__main__":
    device = choose_device(None)
    model = torch.nn.Sequential(ConvNextV2GRN(384)).to(device, torch.bfloat16)
    x = torch.randn(64, 56, 56, 384, device=device, dtype=torch.bfloat16)
    problem = problem_at(model, (x,), "ConvNextV2GRN", device=device)
    with tempfile.TemporaryDirectory() as scratch, open_judge(problem, Path(scratch)) as judge:
        verdict = judge.judge(Candidate.read(LIBRARY / "docs/agent-run/kernel.py"), kernel(COMPILED))
    print(f"{verdict.correctness}: {verdict.reason}")
    print(f"over eager: {verdict.speedup}\nover torch.compile: {verdict.over_best}")
