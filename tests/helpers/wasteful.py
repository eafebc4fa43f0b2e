"""A project whose hot module does its work forty times, and programs to optimise it.

It is of no family, and no template has `atan`, so the programs are the only source of kernels.
"""

import json
import sys
import textwrap

MODEL = """
import torch
from torch import nn


class Wasteful(nn.Module):
    def forward(self, x):
        for _ in range(40):
            y = torch.atan(x) * 3
        return y


def build(device):
    return nn.Sequential(nn.Linear(8, 64), Wasteful()).to(device), (torch.randn(256, 8, device=device),)
"""
CONFIG = """
[tool.autokernel]
agent = "command"
agent-command = [{python}, "tools/agent.py"]
agent-paths = ["pids"]
compare-compile = false
require-isolation = false
[tool.autokernel.workloads.tiny]
factory = "wasteful_model.py:build"
"""
FAST = "import torch\n\n\ndef kernel_fn(module, x):\n    return torch.atan(x) * 3\n"
WRONG = FAST.replace("* 3", "* 2")
PRELUDE = f"""
import json, os, subprocess, sys, time
from pathlib import Path
FAST, WRONG = {FAST!r}, {WRONG!r}
PROJECT, KERNEL = Path(os.environ["AUTOKERNEL_PROJECT"]), Path("kernel.py")

def bench(*words):
    done = subprocess.run(["./bench", *words], capture_output=True, text=True)
    print(done.returncode, done.stdout, done.stderr, flush=True)
    return done.stdout

def hang_with_a_daemon():
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
    with open(PROJECT / "pids", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(120)
    os._exit(0)
"""


def make_project(folder):
    (folder / "tools").mkdir(parents=True)
    (folder / "wasteful_model.py").write_text(MODEL)
    (folder / "pyproject.toml").write_text(CONFIG.format(python=json.dumps(sys.executable)))
    return folder


def set_program(folder, source):
    (folder / "tools/agent.py").write_text(PRELUDE + textwrap.dedent(source))
    (folder / "pids").write_text("")
