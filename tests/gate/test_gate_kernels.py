"""Runs of the gate on models with bound kernels: their times, their faults, and the calls that they lose."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from binding_helpers import profiled, store
from gate_repository import WIDE, History, gate_in_process, workloads

from autokernel_ci.gate.workloads import _excuse_unchanged_kernels
from autokernel_ci.project.factories import import_factory
from autokernel_ci.reporting.gate import findings
from autokernel_ci.reporting.gate_report import Cause, GateComparison, SubjectReport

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


@pytest.mark.gpu
def test_kernels_are_timed_and_judged_on_a_gpu(tmp_path):
    history, files = bound_history(tmp_path, "cuda:0")
    slow = "import torch\n" + KERNEL.format(0, "torch.cuda._sleep(1 << 25) or x.abs() * 2")
    history.commit({files["Edited"]: slow})
    (subject,) = gate_in_process(history, "cuda:0").workloads
    slower = [row.name for row in subject.comparisons if row.verdict == "regression"]
    assert slower == ["time", "w.Edited"], subject
    assert (subject.causes[0].site, subject.wrong_kernels, subject.notes) == ("w.Edited", {}, [])
