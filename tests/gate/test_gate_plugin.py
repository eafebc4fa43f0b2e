import json
import subprocess
import sys

import pytest

ON_GPU = """
import torch

def test_queued_work(gpu_benchmark):
    torch.cuda.init()  # any tensor would; the private call below does not
    gpu_benchmark(torch.cuda._sleep, 20_000_000)
"""


def test_the_plugin_imports_nothing_heavy():
    code = "import sys, autokernel_ci.gate.pytest_plugin as p; p.timer(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pytest" in imported and not {"torch", "numpy", "pydantic"} & set(imported)


@pytest.mark.gpu
def test_the_fixture_waits_for_the_gpu(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text(ON_GPU)
    plugin = ("-p", "no:autokernel", "-p", "autokernel_ci.gate.pytest_plugin")
    options = ("--benchmark-json=times.json", "--benchmark-max-time=0.1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would switch itself off
    subprocess.run([sys.executable, "-m", "pytest", "-q", *plugin, *options], cwd=tmp_path, check=True)
    (test,) = json.loads((tmp_path / "times.json").read_text())["benchmarks"]
    assert test["stats"]["min"] > 20e6 / 4e9  # no card's clock is that fast, and a launch takes microseconds
