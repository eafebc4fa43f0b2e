"""The table of whole models, on a CPU and with no compiler."""

from multiprocessing import forkserver

import pytest
import torch
from binding_helpers import CPU, profiled, workload_of
from torch import nn

from autokernel_ci.project.config import WorkloadConfig, load_project
from autokernel_ci.project.factories import import_factory
from benchmarks.model_peers import eager, find_blocks
from benchmarks.model_process import Failed
from benchmarks.model_race import Entry, run_races
from benchmarks.model_table import notes, row

MODEL = """
import torch

class Bend(torch.nn.Module):
    def forward(self, x):
        return x.tanh() * x

def build(device):
    return torch.nn.Sequential(torch.nn.Linear(16, 16), Bend()), (torch.randn(8, 16),)
"""
KERNEL = """
import os, torch
{}
def kernel_fn(module, x):
    return x.tanh() * x
"""


@pytest.fixture(scope="module")
def race(tmp_path_factory):
    """Runs eager and ours, with a right kernel whose file also holds the given line."""
    forkserver.set_forkserver_preload(["benchmarks.model_process", "torch._inductor"])  # for the profiler
    forkserver.ensure_running()
    folder = tmp_path_factory.mktemp("project")
    (folder / "bent_model.py").write_text(MODEL)
    config = '[tool.autokernel.workloads.w]\nfactory = "bent_model.py:build"\nrun = "cuda-graph"\n'
    (folder / "pyproject.toml").write_text(config)
    profile = profiled(*import_factory("bent_model.py:build", folder)(CPU))

    def run(line):
        profile.bind(folder, "Bend", source=KERNEL.format(line))
        (done,) = run_races(load_project(folder), ["w"], ["ours", "eager"], "cpu", limit=60, seconds=0)
        return done.entries

    return run


def test_a_binding_engages_in_ours_alone(race):
    entries = race("")
    assert [len(entry.times) for entry in entries.values()] == [10, 10]
    assert entries["ours"].sites == ["w.Bend"] and entries["eager"].sites == []
    assert entries["eager"].peak > 16 * 16 * 4
    assert row("w", entries).endswith(" over eager |")


@pytest.mark.parametrize(
    ("line", "cell"), [("torch.Tensor.tanh = torch.Tensor.sigmoid", "wrong"), ("os._exit(1)", "failed")]
)
def test_a_bad_contender_gets_no_time_and_harms_no_other(race, line, cell):
    entries = race(line)
    assert entries["ours"].times == [] and len(entries["eager"].times) == 10
    assert row("w", entries).startswith(f"| w | {cell} | ") and row("w", entries).endswith(" | - |")


def test_the_row_names_the_best_peer_and_marks_what_is_unlike():
    entries = {
        "eager": Entry([9e3] * 10, 2**31),
        "liger": Entry([3e3] * 10, 2**30, uncaptured="it waits"),
        "ours": Entry([2e3] * 10, 2**30),
    }
    assert row("w", entries) == (
        "| w | 9.00 ±0.0% (2 GiB) | 3.00 ±0.0% (1 GiB, no graph) | 2.00 ±0.0% (1 GiB, no binding) "
        "| 1.50× ±0.0% over liger |"
    )
    liger, ours = notes("w", entries)
    assert "it waits" in liger and "no binding engages" in ours
    entries["liger"] = Entry(failure=Failed("wrong", "it is off"))
    assert row("w", entries).endswith("| 4.50× ±0.0% over eager, with a peer out |")


def test_blocks_are_found_by_structure():
    def pair():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    stack, norm, last = nn.ModuleList([pair(), pair()]), nn.LayerNorm(2), nn.Linear(2, 2)
    body = nn.ModuleDict({"lm_head": nn.Embedding(2, 2), "a": stack, "b": norm, "c": nn.ReLU()})
    layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    assert find_blocks(nn.ModuleDict({"d": body, "e": last})) == [*stack, norm, last]
    assert find_blocks(nn.ModuleDict({"layers": layers})) == []


def test_peers_return_only_what_the_workload_reads():
    workload = workload_of(nn.Identity())
    workload.config = WorkloadConfig(factory="test:model", outputs=["loss"])
    assert list(eager(workload)({"loss": torch.ones(()), "logits": torch.ones(2)})) == ["loss"]
