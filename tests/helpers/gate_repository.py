"""A repository with a base and a change, for the gate's tests."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scratch_repository import clean_environment

from autokernel_ci.gate import pairs
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.gate.run import measure
from autokernel_ci.reporting.gate_report import GateReport

WIDE = "[tool.autokernel.gate]\nthreshold = 0.5\n"

CONFIG = '[tool.autokernel.workloads.chat]\nfactory = "workloads.py:chat"\n'
NO_TORCH = "import sys; sys.modules['torch'] = None; from autokernel_ci.cli import main; main()"


class History:
    def __init__(self, top: Path, files=None):
        self.top = top
        if files is not None:
            top.mkdir(parents=True, exist_ok=True)
            self.git("init", "--initial-branch=main")
            self.commit(files)
            self.git("switch", "--create", "change")

    def git(self, *arguments):
        identity = ("-c", "user.name=user", "-c", "user.email=user@example.invalid")
        command = ["git", *identity, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.top, text=True, stderr=subprocess.PIPE).strip()

    def write(self, files):
        """None removes a file."""
        for name, text in files.items():
            path = self.top / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def commit(self, files):
        self.write(files)
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", "Change")
        return self.git("rev-parse", "HEAD")

    def state(self):
        questions = (
            "status --porcelain --ignored",
            "diff",
            "diff --cached",
            "worktree list",
            "show-ref --head",
        )
        return [self.git(*question.split()) for question in questions]

    def gate(self, *arguments, folder=".", env=None, torch=False):
        """Unless `torch` is set, importing it fails."""
        start = ["-m", "autokernel_ci"] if torch else ["-c", NO_TORCH]
        done = subprocess.run(
            [sys.executable, "-B", *start, "gate", *map(str, arguments)],
            cwd=self.top / folder,
            env=clean_environment() | {name: str(value) for name, value in (env or {}).items()},
            capture_output=True,
            text=True,
            timeout=900,
        )
        done.data = json.loads(done.stdout) if "--json" in arguments else None
        return done


def workloads(*names, module="workloads.py"):
    return "".join(f'[tool.autokernel.workloads.{name}]\nfactory = "{module}:{name}"\n' for name in names)


def gate_in_process(history, device="cpu"):
    report = GateReport()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(pairs.PAIR_SECONDS, "cpu", 0.1)
        measure(report, Revisions.find(history.top, "main"), torch.device(device))
    report.conclude(accept_slowdown=False)
    return report
