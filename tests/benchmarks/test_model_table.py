"""The table of whole models, on a CPU and with no compiler."""

from multiprocessing import forkserver
from pathlib import Path

import pytest
from binding_helpers import CPU, profiled

from autokernel_ci.project.config import load_project
from autokernel_ci.project.factories import import_factory
from benchmarks import model_table
from benchmarks.model_plan import read_plan
from benchmarks.model_process import ABSENT, Failed
from benchmarks.model_race import Entry, far_behind, run_races
from benchmarks.model_report import contender_rows, summary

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
        (done,) = run_races([read_plan("w:ours,eager", load_project(folder))], "cpu", limit=60, seconds=0)
        return done.entries

    return run


def test_a_binding_engages_in_ours_alone(race):
    entries = race("")
    assert [len(entry.times) for entry in entries.values()] == [10, 10]
    assert entries["ours"].sites == ["w.Bend"] and entries["eager"].sites == []
    assert entries["eager"].peak > 16 * 16 * 4


@pytest.mark.parametrize(
    ("line", "cell"), [("torch.Tensor.tanh = torch.Tensor.sigmoid", "wrong"), ("os._exit(1)", "failed")]
)
def test_a_bad_contender_gets_no_time_and_harms_no_other(race, line, cell):
    entries = race(line)
    assert entries["ours"].times == [] and len(entries["eager"].times) == 10
    assert next(contender_rows("w", entries)).startswith(f"| w | ours | {cell} | ")
    assert list(summary({"w": entries}))[-1].endswith(f" | {cell}, `ours` | - |")


def timed(ms, rounds=10):
    return Entry([ms * 1e3] * rounds, 2**30)


def test_ours_is_held_against_the_fastest_free_way_at_full_precision():
    entries = {
        "eager": timed(9, rounds=3),
        "blocks": timed(3),
        "fp8+blocks": timed(1),
        "ours": timed(2),
        "ours+graph": timed(1),
        "liger": Entry(failure=Failed(ABSENT, "it is not installed")),
    }
    assert list(summary({"w": entries}))[1] == (
        "| w | 9.00 | 3.00 ±0.0%, `blocks` | 2.00 ±0.0%, `ours` | 1.50× ±0.0% |"
    )
    eager, _, fp8, ours, _, liger = contender_rows("w", entries)
    assert eager == "| w | eager | 9.00 | 0.33× | 1 |  | far behind, so it took 3 turns |"
    assert "fewer bits" in fp8 and "no kernel runs" in ours and "not installed" in liger
    entries["blocks"] = Entry(failure=Failed("wrong", "it is off"))
    assert list(summary({"w": entries}))[1].endswith("| 4.50×, with blocks out |")


def test_the_mean_is_geometric_and_says_which_jobs_it_lacks():
    noisy = Entry([1e3 * 1.1**sign for sign in (1, -1) * 5])
    results = {
        "a": {"eager": timed(8), "ours": noisy},
        "b": {"eager": timed(2), "ours": timed(1)},
        "c": {"eager": timed(2), "ours": Entry(failure=Failed("failed", "it died"))},
    }
    _, first, *_, mean = summary(results)
    assert first.endswith("| 8.00× ±9.5% |")
    assert mean == "| geometric mean of 2 of 3 |  |  |  | 4.000× ±4.8% |"


def test_only_a_free_way_that_cannot_win_stops_taking_turns():
    stalled = Entry([9e3, 2e3, 9e3])
    entries = {"eager": timed(9), "whole": timed(2), "blocks": stalled, "ours": timed(9), "fp8": timed(0.1)}
    assert far_behind(entries) == {"eager"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bird", "there is no job 'bird'"),
        ("gpt2@0x8", "is not like"),
        ("vae@2x8", "vae@2x8: it has one batch and length only"),
        ("qwen3 --tiny", "it has no tiny size"),
        ("chat:statik", "there is no switch 'statik'"),
        ("chat --contenders fitted", "fitted does nothing without static"),
        ("dit:whole+blocks", "either whole or blocks"),
        ("jobs dit", "once at each size"),
        ("dit --root nowhere", "there is no folder nowhere"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(arguments, message, capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    with pytest.raises(SystemExit, match="2"):
        model_table.main(arguments.split())
    assert message in capsys.readouterr().err
