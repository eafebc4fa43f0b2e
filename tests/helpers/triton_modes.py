"""Triton with no GPU. It picks its mode when it is imported, so each check has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

# The most that a block may use, by NVIDIA's tuning guide for each architecture.
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def run_check(file, check):
    """Calls a function of a test file, as "name argument ...". One named interpret* is interpreted."""
    pytest.importorskip("triton")
    name, *arguments = check.split()
    script = f"import torch, {Path(file).stem} as tests; torch.manual_seed(1); tests.{name}(*{arguments})"
    env = os.environ | {"TRITON_INTERPRET": str(int(name.startswith("interpret")))}
    command = [sys.executable, "-Wignore::RuntimeWarning", "-c", script]
    done = subprocess.run(command, env=env, cwd=Path(file).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def compile_instead_of_launching(arch=90):
    """Make every launch compile for `arch` and run nothing. Returns the list of what was compiled."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    return compiled
