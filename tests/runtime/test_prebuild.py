import ast
import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from binding_helpers import store
from forked_command import run_forked

from autokernel_ci.judge.candidate import write_folder
from autokernel_ci.runtime import native
from autokernel_ci.runtime.defines import native_defines
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import load_kernel
from autokernel_ci.runtime.prebuild import prebuild_kernels

ROOT = Path(__file__).parents[2]
LAUNCHER = b"""
from autokernel_ci import load_native
VALUE = 1
library = load_native(__file__, VALUE=VALUE)
kernel_fn = print
"""
VALUES = {"VALUE": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path / "cache"))


def merge(root, device, source):
    binding = json.loads(min(ROOT.glob("kernels/*/*/binding.json")).read_text())
    binding |= {"site": "site", "device": device, "values": VALUES}
    del binding["sources"]
    files = {
        "kernel.py": LAUNCHER,
        source: b"int value = VALUE;",
        "binding.json": json.dumps(binding).encode(),
    }
    launcher, native = store(write_folder(root / "kernels" / device / "site", files) / "binding.json")
    return functools.partial(load_kernel, launcher, native=native)


def enter_final_image(tmp_path, monkeypatch):
    """Only the prebuilt libraries, somewhere else, with no compiler."""
    shutil.copytree(tmp_path / "cache/prebuilt", tmp_path / "final/prebuilt")
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path / "final"))
    monkeypatch.setattr(shutil, "which", lambda name: None)


@pytest.mark.usefixtures("needs_nvcc")
def test_cuda_loads_with_no_compiler_on_another_cpu(tmp_path, monkeypatch):
    load = merge(tmp_path, "nvidia-h100-80gb-hbm3", "kernel.cu")
    done = run_forked(["prebuild", "--json"], tmp_path, os.environ)
    (built,) = json.loads(done.stdout)["built"]
    assert (done.returncode, built["site"], built["arch"]) == (0, "site", "90a")
    enter_final_image(tmp_path, monkeypatch)
    monkeypatch.setattr(native, "_cpu_model", lambda: ["another"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    load(VALUES)
    with pytest.raises(native.BuildError, match="no nvcc"):
        load({"VALUE": 3})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with pytest.raises(native.BuildError, match="no nvcc"):
        load(VALUES)


def test_cpp_loads_with_no_compiler_only_on_the_same_cpu(tmp_path, monkeypatch):
    load = merge(tmp_path, device_slug(torch.device("cpu")), "kernel.cpp")
    merge(tmp_path, "cpu-riscv64", "kernel.cpp")
    assert len(list(prebuild_kernels(tmp_path / "kernels", []))) == 1
    enter_final_image(tmp_path, monkeypatch)
    load(VALUES)
    monkeypatch.setattr(native, "_cpu_model", lambda: ["another"])
    with pytest.raises(native.BuildError, match=r"no C\+\+ compiler"):
        load(VALUES)


def test_errors_name_the_fix(tmp_path):
    with pytest.raises(CannotRun, match="--root"):
        list(prebuild_kernels(tmp_path / "kernels", []))
    merge(tmp_path, "nvidia-next", "kernel.cu")
    with pytest.raises(CannotRun, match="nvidia-next with --arch"):
        list(prebuild_kernels(tmp_path / "kernels", []))


def test_defines_are_read_from_the_text():
    text = "A = 1\nB = max(A * 4, 2)\nload_native(__file__, A=A, B=B // 2, C='float')"
    assert native_defines(ast.parse(text), {"A": 8}) == [{"A": 8, "B": 16, "C": "float"}]
    for path in (*ROOT.glob("cuda/*.py"), *ROOT.glob("cpu/*.py")):
        assert native_defines(ast.parse(path.read_text()), {})


@pytest.mark.parametrize(
    "text",
    [
        "A = 1\nA += 1\nload_native(__file__, A=A)",
        "A = 1\ndef library(A):\n    return load_native(__file__, A=A)",
        "load_native(__file__, **macros)",
        "load_native('other.py')",
        "cached = cache(load_native)",
    ],
)
def test_defines_that_are_not_fixed_are_refused(text):
    with pytest.raises(ValueError, match="load_native"):
        native_defines(ast.parse(text), {})
