"""A repository with two wasteful sites that no template takes, and an agent that knows the answer to each."""

import json
import sys

from forked_command import run_forked
from scratch_repository import ScratchRepository, clean_environment

MODEL = """
import torch
from torch import nn


class Sine(nn.Module):
    def forward(self, x):
        for _ in range(40):
            y = torch.sinh(x) * 3
        return y


class Cosine(nn.Module):
    def forward(self, x):
        for _ in range(25):
            y = torch.cosh(x) * 3
        return y


def build(device):
    return nn.Sequential(nn.Linear(8, 64), Sine(), Cosine()), (torch.randn(256, 8),)
"""
AGENT = """
from pathlib import Path
name = "cosh" if "tiny.Cosine" in Path("site.md").read_text() else "sinh"
Path("kernel.py").write_text(f"import torch\\ndef kernel_fn(module, x):\\n    return torch.{name}(x) * 3\\n")
"""
CONFIG = f"""
[tool.autokernel]
agent = "command"
agent-command = [{json.dumps(sys.executable)}, "-c", {json.dumps(AGENT)}]
compare-compile = false
require-isolation = false
min-speedup = 1.1
[tool.autokernel.workloads.tiny]
factory = "workloads.py:build"
"""


def make_repository(folder):
    return ScratchRepository(folder, MODEL, CONFIG)


def command(repository, *arguments, status=0, env=None):
    done = run_forked([*arguments, "--json"], repository.folder, clean_environment() | (env or {}))
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)
