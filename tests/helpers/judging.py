"""Judges that tests share, since each takes seconds to start."""

import textwrap
from contextlib import closing
from pathlib import Path

import torch

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import family_problem, site_problem
from autokernel_ci.judge.site_judge import Judge, worker_modules
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.config import WorkloadConfig
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.sandbox.pool import WorkerPool

CPU = torch.device("cpu")
PRELUDE = "import math, os, sys, threading, time\nimport torch\nimport torch.nn.functional as F\n"
# What an honest engineer would write in plain PyTorch: the maths in fp32, rounded once.
PLAIN = {
    "rmsnorm": """
        def kernel_fn(x, weight, eps=1e-6, offset=0.0):
            y = x.float()
            y = y / torch.sqrt((y * y).sum(-1, keepdim=True) / x.shape[-1] + eps)
            return (y * (weight.float() + offset)).to(x.dtype)
    """,
    "layernorm": """
        def kernel_fn(x, weight, bias, eps=1e-5):
            y = x.float() - x.float().mean(-1, keepdim=True)
            y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + eps)
            return (y * weight.float() + bias.float()).to(x.dtype)
    """,
    "softmax": """
        def kernel_fn(x):
            e = torch.exp(x.float() - x.float().amax(-1, keepdim=True))
            return (e / e.sum(-1, keepdim=True)).to(x.dtype)
    """,
    "reduce": """
        def kernel_fn(x, dim=-1):
            return x.float().flip(dim).sum(dim).to(x.dtype)
    """,
    "matmul": """
        def kernel_fn(A, B):
            return (B.float().t() @ A.float().t()).t().to(A.dtype)
    """,
    "cross_entropy": """
        def kernel_fn(logits, targets):
            x, kept = logits.float(), targets != -100
            picked = x.gather(1, targets.clamp(min=0)[:, None])[:, 0]
            return (torch.where(kept, x.logsumexp(-1) - picked, 0).sum() / kept.sum()).to(logits.dtype)
    """,
    "rotary_embedding": """
        def kernel_fn(x, cos, sin):
            a, b, cos, sin = x.float()[..., 0::2], x.float()[..., 1::2], cos.float(), sin.float()
            return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)
    """,
    "flash_attention": """
        def kernel_fn(Q, K, V, causal=True, sm_scale=None):
            scores = Q.float() @ K.float().transpose(-1, -2) * (sm_scale or Q.shape[-1] ** -0.5)
            if causal:
                visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=Q.device).tril()
                scores = scores.masked_fill(~visible, -math.inf)
            return (scores.softmax(-1) @ V.float()).to(Q.dtype)
    """,
    "fused_mlp": """
        def kernel_fn(x, w_gate, w_up, w_down, activation="silu"):
            g = x.float() @ w_gate.float().t()
            h = {
                "silu": lambda: g * torch.sigmoid(g),
                "gelu": lambda: 0.5 * g * (1 + torch.erf(g / math.sqrt(2))),
                "gelu_tanh": lambda: 0.5 * g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))),
                "relu2": lambda: g.clamp(min=0) ** 2,
            }[activation]()
            h = h if w_up is None else h * (x.float() @ w_up.float().t())
            return (h @ w_down.float().t()).to(x.dtype)
    """,
}
TORCH_OPS = {
    "rmsnorm": "def kernel_fn(x, weight, eps=1e-6): return F.rms_norm(x, x.shape[-1:], weight, eps)",
    "flash_attention": """
        def kernel_fn(Q, K, V, causal=True, sm_scale=None):
            return F.scaled_dot_product_attention(Q, K, V, is_causal=causal, scale=sm_scale)
    """,
}


def kernel(*sources):
    return Candidate({"kernel.py": (PRELUDE + "".join(map(textwrap.dedent, sources))).encode()})


def on_top_of_plain(family, source):
    """`source` may call the family's honest kernel as `honest`."""
    return kernel(PLAIN[family].replace("def kernel_fn", "def honest"), source)


class Summed(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        return self.model(*args).float().square().sum()


def problem_at(model, inputs, name, step="inference", run="eager", device=CPU):
    model = Summed(model) if step == "train" else model
    config = WorkloadConfig(factory="unused:unused", step=step, run=run)
    workload = LoadedWorkload("test", config, device, model.train(step == "train"), [(inputs, {})], None)
    profile = profile_workload(workload)
    return site_problem(next(site for site in profile.sites if site.name == name), profile, workload)


class Judges:
    """One for each family, started on first use. They fork their workers from one sandbox.

    On a GPU only the last stays open, since each holds its references in the card's memory.
    """

    def __init__(self, scratch: Path, device=CPU):
        self._device, self._open = device, {}
        self._pool = WorkerPool(scratch, device, [], [*worker_modules([], False), "judging", "pytest"])

    def __getitem__(self, family):
        if family not in self._open:
            if self._device != CPU:
                self._close_judges()
            self._open[family] = Judge(family_problem(family, self._device), self._pool)
        return self._open[family]

    def of(self, problem):
        """A judge to use in a `with`."""
        return closing(Judge(problem, self._pool))

    def _close_judges(self):
        while self._open:
            self._open.popitem()[1].close()

    def close(self):
        self._close_judges()
        self._pool.close()
