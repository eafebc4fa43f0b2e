"""Whole runs of the gate. The models sleep, so their times are known and a busy machine changes little."""

import json
from types import SimpleNamespace

import pytest
import torch
from gate_repository import WIDE, History, gate_in_process, workloads

from autokernel_ci.gate import pairs
from autokernel_ci.gate.processes import Failed
from autokernel_ci.sandbox.errors import OutOfTime

LAYERS = """
import time
import torch
from torch import nn
from dial import SECONDS

class Steady(nn.Module):
    def forward(self, x):
        time.sleep(0.004)
        return x + 1

class Dialled(nn.Module):
    def forward(self, x):
        time.sleep(SECONDS)
        return x + torch.ones(ELEMENTS)[0]
"""
FACTORIES = """
import fcntl
import torch
from torch import nn
from layers import Dialled, Steady

def slower(device):
    assert open("weights/big.bin").read() == "not in git"
    return nn.Sequential(Steady(), Dialled()), (torch.ones(4),)

def crowded(device):
    model = Steady()
    model.card = open("weights/big.bin")
    try:
        fcntl.flock(model.card, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise torch.OutOfMemoryError("another copy holds the device") from None
    return model, [(torch.ones(4),), (torch.ones(2),), (torch.ones(4),)]

def reshaped(device):
    return Steady(), (torch.ones(64 if BASE else 2),)

def mended(device):
    assert not BASE, "the base is broken"
    return reshaped(device)

added = dropped = retrained = reshaped
"""
# What setuptools installs for an editable package that no plain path can express.
HOOK = """
import importlib.util, os, sys

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "dial" and os.path.exists(FILE):
            return importlib.util.spec_from_file_location(name, FILE)

sys.meta_path.append(Finder)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A pull request as Actions checks it out, in a subfolder, installed in editable mode."""
    folder = tmp_path_factory.mktemp("gate")
    top = '[tool.autokernel]\nread-only = ["weights"]\n'
    shared = workloads("crowded", "reshaped", "mended", "slower")
    history = History(
        folder / "repository",
        {
            ".gitignore": "*.bin\n",
            "app/pyproject.toml": top + WIDE + shared + workloads("dropped", "retrained"),
            "app/workloads.py": FACTORIES + "BASE = True\n",
            "app/hooked/dial.py": "SECONDS = 0.001\n",
            "app/weights/README": "The weights go here.",
            "library/src/layers.py": LAYERS + "ELEMENTS = 1\n",
        },
    )
    loosened = (
        top
        + WIDE
        + shared
        + "threshold = 0.99\n"
        + workloads("added", "retrained")
        + 'outputs = ["output"]\n'
    )
    history.commit(
        {
            "app/pyproject.toml": loosened,
            "app/workloads.py": FACTORIES + "BASE = False\n",
            "app/hooked/dial.py": "SECONDS = 0.02\n",
            "library/src/layers.py": LAYERS + "ELEMENTS = 1 << 20\n",
        }
    )
    history.git("switch", "--detach", "main")
    history.git("merge", "--no-ff", "change", "-m", "Merge")
    history.write({"app/weights/big.bin": "not in git", "app/workloads.py": "raise SystemExit('unfinished')"})
    history.git("add", "app/workloads.py")
    history.write({"app/hooked/dial.py": "SECONDS = 0\n"})
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(
        f"FILE = {str(history.top / 'app/hooked/dial.py')!r}\n{HOOK}"
    )
    env = {
        "PYTHONPATH": f"{folder / 'site'}:{history.top / 'library/src'}",
        "GITHUB_ACTIONS": "true",
        "GITHUB_STEP_SUMMARY": folder / "summary.md",
    }
    before = history.state()
    arguments = ("--base", "main", "--device", "cpu", "--json", "--out", folder / "out")
    done = history.gate(*arguments, folder="app", env=env, torch=True)
    assert done.returncode == 1, done.stderr
    by_name = {subject["name"]: subject for subject in done.data["workloads"]}
    return SimpleNamespace(folder=folder, history=history, before=before, done=done, by_name=by_name)


def test_each_side_imports_its_own_commit_through_hooks_and_paths(run):
    time, memory = run.by_name["slower"]["comparisons"]
    assert (run.done.data["verdict"], time["verdict"], memory["verdict"]) == ("regression",) * 3
    assert time["ratio"] > 2 and time["pairs"] >= 8
    assert memory["head"] - memory["base"] == pytest.approx(4 << 20, rel=0.01)


def test_the_threshold_is_the_base_s(run):
    assert run.by_name["slower"]["comparisons"][0]["threshold"] == 0.5


def test_it_names_the_site(run):
    (cause,) = run.by_name["slower"]["causes"]
    assert cause["site"] == "slower.Dialled"


def test_the_user_s_tree_is_left_alone_and_uncommitted_work_is_mentioned(run):
    assert run.history.state() == run.before
    assert any("uncommitted" in note for note in run.done.data["notes"])


def test_sides_that_do_not_fit_together_run_one_at_a_time(run):
    crowded = run.by_name["crowded"]
    assert [row["verdict"] for row in crowded["comparisons"]] == ["pass"] * 4
    assert "one after the other" in crowded["notes"][0]


def test_each_size_has_a_row_with_the_time_of_one_call(run):
    step, _, short, long = run.by_name["crowded"]["comparisons"]
    assert [(row["kind"], row["name"]) for row in (short, long)] == [
        ("size", f"float32[{n}]") for n in (2, 4)
    ]
    assert step["base"] == pytest.approx(short["base"] + 2 * long["base"], rel=0.2)


@pytest.mark.parametrize(
    ("name", "status", "reason"),
    [
        ("added", "new", ""),
        ("dropped", "removed", ""),
        ("reshaped", "changed", "were float32[64] and are now float32[2]"),
        ("retrained", "changed", "config entry has changed (outputs)"),
        ("mended", "broken-base", "the base is broken (workloads.py:"),
    ],
)
def test_workloads_that_cannot_be_compared(run, name, status, reason):
    subject = run.by_name[name]
    assert (subject["status"], subject["comparisons"]) == (status, [])
    assert reason in subject["reason"]


def test_the_report_is_written_before_the_command_fails(run):
    assert json.loads((run.folder / "out/gate.json").read_text())["verdict"] == "regression"
    assert "slower.Dialled" in (run.folder / "summary.md").read_text()
    assert "\n::error title=autokernel-ci gate::slower: step time is +" in run.done.stderr


def test_a_base_that_runs_out_of_time_does_not_hide_a_crash_at_head():
    def side(error):
        def process():
            raise error

        return SimpleNamespace(process=process, device=torch.device("cpu"))

    with pytest.raises(Failed, match="crashed"):
        pairs.Pairs([side(OutOfTime()), side(Failed("head", "crashed"))], "w").build_both()


SUITE = """
import time
from dial import SECONDS

def test_dialled(benchmark):
    benchmark.pedantic(time.sleep, [SECONDS], rounds=5)

def test_steady(gpu_benchmark):
    assert gpu_benchmark(lambda seconds: time.sleep(seconds) or 7, 0.01) == 7
"""


def test_a_pytest_benchmark_suite_is_under_the_same_rule(tmp_path):
    config = (
        WIDE + 'benchmarks = ["bench", "-p", "autokernel_ci.gate.pytest_plugin", "-p", "no:autokernel"]\n'
    )
    history = History(
        tmp_path, {"pyproject.toml": config, "bench/test_it.py": SUITE, "dial.py": "SECONDS = 0.002"}
    )
    history.commit({"dial.py": "SECONDS = 0.01"})
    (suite,) = gate_in_process(history).workloads
    verdicts = {row.name.partition("::")[2]: row.verdict for row in suite.comparisons}
    assert verdicts == {"test_dialled": "regression", "test_steady": "pass"}, suite
