"""A user's repository, and the command line run in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from forked_command import run_forked

# The formulas written out, as model code often has them, so that the starters win by far.
MODEL = """
import math

import torch
from torch import nn


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        size = (wide.abs().pow(2.0).mean(-1, keepdim=True) + 1e-6).sqrt().expand_as(x).contiguous()
        return (wide.sign() * wide.abs() / size).type_as(x) * self.weight


class Feed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.up(x)
        return self.down(0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h))))


def chat(device):
    width, rows, dtype = (16, 1024, torch.float32) if device.type == "cpu" else (256, 16384, torch.bfloat16)
    model = nn.Sequential(Norm(width), Norm(width), Feed(width), Norm(width), Norm(width))
    return model.to(device, dtype), (torch.randn(8, rows, width, device=device, dtype=dtype),)
"""
CONFIG = """
[tool.autokernel]
compare-compile = false
site-minutes = 0.8

[tool.autokernel.workloads.chat]
factory = "workloads.py:chat"
"""


def clean_environment():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GITHUB_", "GH_", "ANTHROPIC_"))
    }


class ScratchRepository:
    constants = None  # for `run_forked`

    def __init__(self, folder: Path, model=MODEL, config=CONFIG, device="cpu", forked=False):
        """With `forked`, `run` and `json` start from a process that has already imported torch."""
        self.folder, self.device, self.forked = folder, device, forked
        folder.mkdir(exist_ok=True)
        (folder / "workloads.py").write_text(model)
        (folder / "pyproject.toml").write_text(config)
        self.git("init", "--initial-branch=main")
        self.git("add", ".")
        self.git("commit", "-m", "Add a model")

    def git(self, *arguments):
        identity = ("-c", "user.name=user", "-c", "user.email=user@example.invalid")
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.folder, text=True).strip()

    def start(self, *arguments, env=None):
        return subprocess.Popen(
            [sys.executable, "-m", "autokernel_ci", *map(str, arguments), "--device", self.device],
            cwd=self.folder,
            env=clean_environment() | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, env=None):
        """Returns stdout and stderr."""
        if self.forked:
            env = clean_environment() | (env or {})
            process = run_forked(
                [*arguments, "--device", self.device], self.folder, env, constants=self.constants
            )
            out, err = process.stdout, process.stderr
        else:
            process = self.start(*arguments, env=env)
            out, err = process.communicate(timeout=600)
        assert process.returncode == status, out + err
        return out, err

    def json(self, *arguments, status=0, env=None):
        return json.loads(self.run(*arguments, "--json", status=status, env=env)[0])
