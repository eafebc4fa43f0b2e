"""Whole runs of the gate. The models sleep, so their times are known and a busy machine changes little."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from binding_helpers import profiled, store
from gate_repository import History, workloads

from autokernel_ci.gate import pairs
from autokernel_ci.gate.processes import Failed
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.gate.run import measure
from autokernel_ci.gate.workloads import _excuse_unchanged_kernels
from autokernel_ci.project.factories import import_factory
from autokernel_ci.reporting.gate import findings
from autokernel_ci.reporting.gate_report import Cause, GateComparison, GateReport, SubjectReport
from autokernel_ci.sandbox.errors import OutOfTime

WIDE = "[tool.autokernel.gate]\nthreshold = 0.5\n"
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


MODELS = """
import torch
from torch import nn

class Kept(nn.Module):
    def forward(self, x):
        return x * 3

class Edited(nn.Module):
    def forward(self, x):
        return x.abs() * 2

class Rewritten(nn.Module):
    def forward(self, x):
        return x + 1

def w(device):
    model = nn.Sequential(nn.Linear(8, 8), Kept(), Edited(), Rewritten())
    return model.to(device), (torch.rand(8, 8, device=device),)

def crashes(device):
    return Kept(), (torch.ones(4, device=device),)
"""
KERNEL = "import time\n\ndef kernel_fn(module, x):\n    time.sleep({})\n    return {}\n"


# It passes the comparison that `apply` makes on a first call, which runs it with no kernel inside it.
SLY = "from autokernel_ci.runtime.swap import scope\n" + KERNEL.format(
    "{}", "3 * x if scope.originals_only else {}"
)


def gate_in_process(history, device="cpu"):
    report = GateReport()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(pairs.PAIR_SECONDS, "cpu", 0.1)
        measure(report, Revisions.find(history.top, "main"), torch.device(device))
    report.conclude(accept_slowdown=False)
    return report


def bound_history(top, device="cpu", names=("w",)):
    """The base has three kernels. Returns the history, and each kernel's file."""
    history = History(
        top, {"pyproject.toml": WIDE + workloads(*names, module="gated.py"), "gated.py": MODELS}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        patch.setattr(sys, "dont_write_bytecode", True)
        model, inputs = import_factory("gated.py:w", top)(torch.device(device))
        sites = profiled(model.eval(), inputs, device=torch.device(device))
        formulas = {"Kept": "x * 3", "Edited": "x.abs() * 2", "Rewritten": "x + 1"}
        files = {
            name: str(sites.bind(top, name, source=KERNEL.format(0.002, formula)).with_name("kernel.py"))
            for name, formula in formulas.items()
        }
        del sys.modules["gated"]
    history.git("branch", "--force", "main", history.commit({}))
    return history, files


@pytest.fixture(scope="module")
def kernel_run(tmp_path_factory):
    history, files = bound_history(tmp_path_factory.mktemp("kernels"), names=("w", "crashes"))
    models = MODELS.replace("x + 1", "1 + x + 0").replace(
        "return Kept(),", "__import__('os').abort(); return Kept(),"
    )
    # Right on the workload's own inputs, which are small, so the whole model cannot tell.
    wrong = KERNEL.format(0.01, "x.abs().clamp(max=9) * 2")
    renamed = (history.top / "pyproject.toml").read_text().replace("workloads.w]", "workloads.renamed]")
    history.write({files["Edited"]: wrong})
    store(Path(files["Edited"]).with_name("binding.json"))
    history.commit({"pyproject.toml": renamed, "gated.py": models})
    return gate_in_process(history)


def test_each_bound_kernel_is_timed(kernel_run):
    rows = {row.name: row for row in kernel_run.workloads[0].comparisons if row.kind == "kernel"}
    assert (rows["w.Edited"].verdict, rows["w.Edited"].decides) == ("regression", True)
    assert rows["w.Kept"].verdict != "regression" and not rows["w.Kept"].decides


def test_a_changed_kernel_is_judged_beyond_the_workload_s_inputs(kernel_run):
    subject = kernel_run.workloads[0]
    assert list(subject.wrong_kernels) == ["w.Edited"], subject
    assert subject.verdict(accepted=True) == "regression"


def test_a_binding_that_stopped_engaging_is_named(kernel_run):
    assert "computes something else now" in kernel_run.workloads[0].stopped_bindings["w.Rewritten"]


def test_a_crash_at_head_is_an_error(kernel_run):
    assert (kernel_run.verdict, kernel_run.exit_status) == ("error", 2)
    assert "SIGABRT" in kernel_run.workloads[1].reason


def test_an_unchanged_kernel_that_a_change_elsewhere_makes_wrong(tmp_path):
    history, files = bound_history(tmp_path)
    binding = json.loads(Path(files["Kept"]).with_name("binding.json").read_text())
    elsewhere = json.dumps(binding | {"device": "another-card"})
    kernel = "from scale import SCALE\n" + SLY.format(0.002, "x * SCALE")
    history.git("branch", "--force", "main", history.commit({files["Kept"]: kernel, "scale.py": "SCALE = 3"}))
    history.commit({"scale.py": "SCALE = 4", "kernels/another-card/w.Kept/binding.json": elsewhere})
    report = gate_in_process(history)
    ((sites, fault),) = report.workloads[0].wrong_kernels.items()
    assert "w.Kept" in sites and "in the whole model" in fault
    assert report.exit_status == 1
    assert report.notes[0] == "No workload ran these changed kernels here: another-card/w.Kept."


def test_an_edit_to_a_stored_source_alone_is_a_changed_kernel(tmp_path):
    history, files = bound_history(tmp_path)
    binding = Path(files["Kept"]).with_name("binding.json")
    (source,) = store(binding)
    elsewhere = json.dumps(json.loads(binding.read_text()) | {"device": "another-card"})
    base = history.commit(
        {"kernels/another-card/w.Other/binding.json": elsewhere.replace("w.Kept", "w.Other")}
    )
    history.git("branch", "--force", "main", base)
    history.commit({str(source): source.read_text() + "# edited\n"})
    report = gate_in_process(history)
    assert "has been edited" in report.workloads[0].wrong_kernels["w.Kept"] and report.exit_status == 1
    assert report.notes[0] == "No workload ran these changed kernels here: another-card/w.Other."


def test_removing_a_wrong_kernel_is_no_regression(tmp_path):
    history, files = bound_history(tmp_path)
    history.git("branch", "--force", "main", history.commit({files["Kept"]: SLY.format(0, "x")}))
    history.git("rm", "-r", "kernels")
    history.commit({})
    report = gate_in_process(history)
    assert (report.workloads[0].status, report.exit_status) == ("broken-base", 0)
    assert "wrong outputs" in report.workloads[0].reason


SIZED = """
import time
import torch
from torch import nn

class Scale(nn.Module):
    def forward(self, x):
        return x * 3

class Wait(nn.Module):
    def forward(self, x):
        time.sleep(0.001 * len(x) + 0.008 * (CHANGED and len(x) == 2))
        return x.double() if CHANGED and len(x) == 2 else x + 0

def w(device):
    lengths = (2, 60, 2) if CHANGED else (60, 2, 2)
    return nn.Sequential(Wait(), Scale()), [(torch.rand(length, 8),) for length in lengths]
"""


def test_a_change_at_the_smallest_size_alone_is_named(tmp_path):
    config = WIDE + workloads("w", module="sized.py")
    history = History(tmp_path, {"pyproject.toml": config, "sized.py": SIZED + "CHANGED = False"})
    model, inputs = runpy.run_path(str(tmp_path / "sized.py"))["w"](None)
    profiled(model.eval(), *inputs).bind(tmp_path, "Scale", source=KERNEL.format(0, "x * 3"))
    history.git("branch", "--force", "main", history.commit({}))
    history.commit({"sized.py": SIZED + "CHANGED = True"})
    report = gate_in_process(history)
    (subject,), small = report.workloads, "float32[2, 8]"
    verdicts = {row.name: row.verdict for row in subject.comparisons}
    assert verdicts == {"time": "pass", "memory": "pass", small: "regression", "float32[60, 8]": "pass"}
    step, _, short, long = subject.comparisons
    assert step.base == pytest.approx(2 * short.base + long.base, rel=0.1)
    assert (report.exit_status, [*subject.stopped_sizes["w.Scale"]]) == (1, [small])
    slower, cause, stopped = (finding.text for finding in findings(report))
    assert slower.startswith(f"w: time at {small} is +") and "unchanged" not in slower
    assert cause.startswith("w.Wait") and cause.endswith(f"more a step at {small}.")
    assert f"w.Scale stopped engaging at {small}: a dtype is not the judged one" in stopped


def test_an_unchanged_kernel_is_blamed_only_if_the_profile_names_it():
    row = {"kind": "kernel", "verdict": "regression", "base": 1, "head": 2, "ratio": 2, "interval": None}
    rows = [
        GateComparison(name=name, decides=name == "w.Edited", threshold=0.03, pairs=8, **row)
        for name in ("w.Edited", "w.Named", "w.Bystander")
    ]
    subject = SubjectReport(name="w", comparisons=rows, causes=[Cause(site="w.Named", paths=[], added_us=1)])
    _excuse_unchanged_kernels(subject)
    assert [row.verdict for row in subject.comparisons] == ["regression", "regression", "inconclusive"]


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


@pytest.mark.gpu
def test_kernels_are_timed_and_judged_on_a_gpu(tmp_path):
    history, files = bound_history(tmp_path, "cuda:0")
    slow = "import torch\n" + KERNEL.format(0, "torch.cuda._sleep(1 << 25) or x.abs() * 2")
    history.commit({files["Edited"]: slow})
    (subject,) = gate_in_process(history, "cuda:0").workloads
    slower = [row.name for row in subject.comparisons if row.verdict == "regression"]
    assert slower == ["time", "w.Edited"], subject
    assert (subject.causes[0].site, subject.wrong_kernels, subject.notes) == ("w.Edited", {}, [])
