"""The gate under a recipe: what each side runs, what it has lost, and what is held against a change."""

import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from binding_helpers import Profiled, workload_of
from gate_repository import WIDE, History, gate_in_process, workloads
from recipe_helpers import recipe_for, write_recipe

import autokernel_ci
from autokernel_ci.gate.engagement import NOT_REPLAYED, Calls, lost_sizes
from autokernel_ci.gate.kernels import check_kernels
from autokernel_ci.gate.pairs import Built
from autokernel_ci.gate.worker import GateWorker
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.config import load_project
from autokernel_ci.project.under_recipe import under_recipe
from autokernel_ci.project.warm_up import compiled_graphs
from autokernel_ci.reporting.gate import findings
from autokernel_ci.reporting.gate_report import GateReport, SubjectReport
from autokernel_ci.runtime.declines import Reason

pytestmark = pytest.mark.filterwarnings("ignore::autokernel_ci.BindingWarning")
SMALL, LARGE = "float32[2, 8]", "float32[6, 8]"
MODELS = """
import time
import torch
from torch import nn

CHANGE = {change!r}

class Triple(nn.Module):
    def forward(self, x):
        return x * (4 if CHANGE == "maths" else 3)

class Mix(nn.Module):
    def forward(self, x):
        if CHANGE == "slow":
            x = x + 0 * torch.ones(1000, 1000).cumsum(0).sin().sum()
        return x.tanh()

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.triple, self.mix = nn.Linear(8, 8, bias=CHANGE != "resized"), Triple(), Mix()
        self.label = ""

    def forward(self, x):
        x = self.mix(self.triple(self.up(x)))
        if CHANGE == "break" or (CHANGE == "small" and x.shape[0] == 2):
            torch._dynamo.graph_break()
        return x + 0 * len(self.label)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        if CHANGE == "unsettled":
            self.block.label += "x"
        time.sleep(0.002)
        return self.block(x).sum() if self.training else self.block(x)

def w(device):
    return Net().to(device), [(torch.rand(rows, 8, device=device),) for rows in (6, 2)]
"""
# In a sandbox, this takes the place of Inductor and its C++ build.
COMPILER = """
from autokernel_ci.runtime.recipes import backend

def compile_fx(module, inputs, **options):
    held = torch.zeros(1 << 20)
    return lambda *args: [y + {error} + held.clone()[0] for y in module.forward(*args)]

backend.compile_fx = compile_fx
"""
OLD_APPLY = """
from types import SimpleNamespace

def match(model, files, outputs):
    assert not files
    return SimpleNamespace(kernels=[], engage=dict, unused_so_far=dict, faults=dict)
"""
NEVER_DECLINED = """
import os, autokernel_ci

def check(model, args, result):
    if torch._C._len_torch_function_stack() and "declined:" in autokernel_ci.explain(model):
        os.abort()

def w(device, build=w):
    model, inputs = build(device)
    model.register_forward_hook(check)
    return model, inputs
"""
KERNEL = "def kernel_fn(module, x):\n    return {}\n"
CONFIG = WIDE + workloads("w", module="model.py")


def project_files(change=None, config=CONFIG, error=None):
    compiler = "" if error is None else COMPILER.format(error=error)
    return {"pyproject.toml": config, "model.py": MODELS.format(change=change) + compiler}


def merge(top, recipe=True, kernel=None, options=(), device="cpu"):
    """A recipe for the block, and a kernel inside it, which names the recipe if there is one."""
    (top / "plain.py").write_text(MODELS.format(change=None))
    model, inputs = runpy.run_path(str(top / "plain.py"))["w"](device)
    found = recipe_for(model.eval(), "block", options) if recipe else None
    if kernel:
        workload = under_recipe(workload_of(model, *inputs), found)
        Profiled(workload, profile_workload(workload)).bind(top, "Triple", source=KERNEL.format(kernel))
    return found and write_recipe(top, found)


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    top = tmp_path_factory.mktemp("merged")
    merge(top, kernel="x * 3")
    return top / "kernels"


@pytest.fixture
def build(tmp_path, merged, monkeypatch, quick_compiler):
    """Builds a side in this process, with the merged recipe and its kernel."""
    monkeypatch.setattr(GateWorker, "_redirect", SimpleNamespace(adopt_own_package=lambda: 0), raising=False)
    monkeypatch.setattr("sys.path", [*sys.path])
    shutil.copytree(merged, tmp_path / "kernels")

    def build(change=None, config=CONFIG):
        name = f"model_{change}_{tmp_path.name}.py"
        files = {name: MODELS.format(change=change), "pyproject.toml": config.replace("model.py", name)}
        History(tmp_path).write(files)
        worker = GateWorker(load_project(tmp_path), "cpu", torch.get_num_threads())
        return worker, Built(**worker.build("w"))

    return build


def checked(top, base, head, monkeypatch, changed=()):
    """What the gate says of two builds, if the model's outputs are right."""
    monkeypatch.setattr(
        "autokernel_ci.gate.kernels._compare_model", lambda *_, **__: SimpleNamespace(fault="")
    )
    side = SimpleNamespace(checkout=SimpleNamespace(top=top, project=load_project(top)), tidy=str)
    subject = SubjectReport(name="w")
    check_kernels(subject, [side, side], {"base": base, "head": head}, list(changed))
    return subject


def texts(subject):
    return "\n".join(finding.text for finding in findings(GateReport(workloads=[subject])))


def test_a_training_step_is_profiled_inside_its_recipe(tmp_path, build):
    (path,) = tmp_path.glob("kernels/*/*/recipe.json")
    path.write_text(path.read_text().replace("inference", "train"))
    worker, built = build(config=CONFIG + 'step = "train"\n')
    graphs = compiled_graphs()
    assert built.calls["w.recipe"][SMALL].taken == 1
    assert any(stack.endswith("Mix block.mix") for stack in worker.site_times(SMALL)["device"])
    assert worker.turn(0, 1) and compiled_graphs() == graphs


def test_probes_see_inside_a_recipe_and_leave_its_code_in_use(build):
    worker, built = build(config=CONFIG + 'run = "compile"\n')
    assert built.ran.keys() == {"w.recipe", "w.Triple"} and not built.is_compiled
    (running,), graphs = worker._applied.recipes, compiled_graphs()
    assert worker.kernel_times().keys() == {"w.Triple"}
    assert worker.site_times(None)["calls"]["Mix block.mix"] == 2
    hits = running.hits
    assert worker.turn(0, 1)[0].keys() == {"time", SMALL, LARGE}
    assert (running.hits, running.declines.calls, compiled_graphs()) == (hits + 2, 0, graphs)


@pytest.mark.parametrize(
    ("change", "recipe", "kernel"),
    [
        ("break", ": it could not be compiled as one graph", f": {Reason.RECIPE.cause}"),
        ("small", f" at {SMALL}: it could not be compiled", f" at {SMALL}: {Reason.RECIPE.cause}"),
        ("unsettled", f" at {SMALL}: the code has been compiled as often", f" at {SMALL}: the call does not"),
        ("resized", ": it is for another size of Block", ": it was judged under a recipe that is not in use"),
        ("deleted", ": it was removed", ": it was judged under a recipe that is not in use"),
        ("maths", None, ": the code computes something else now"),
    ],
)
def test_what_stopped_engaging_is_named_with_its_cause(tmp_path, build, monkeypatch, change, recipe, kernel):
    _, base = build()
    if change == "deleted":
        shutil.rmtree(base.ran["w.recipe"])
    _, head = build(change, CONFIG + 'run = "compile"\n' * (change == "resized"))
    said = texts(checked(tmp_path, base, head, monkeypatch))
    assert f"the binding for w.Triple stopped engaging{kernel}" in said
    assert f"the recipe for w stopped engaging{recipe}" in said if recipe else "the recipe for" not in said
    assert not head.is_compiled
    assert (".py:" in said) == (change in ("break", "small"))


def test_a_damaged_recipe_fails_with_its_cause(tmp_path, build, monkeypatch):
    _, base = build()
    path = Path(base.ran["w.recipe"], "recipe.json")
    path.write_text(path.read_text().replace('"step"', '"stop"'))
    subject = checked(tmp_path, base, build()[1], monkeypatch, [path.relative_to(tmp_path)])
    assert "the recipe for w is wrong: unreadable: it lacks the key 'step'" in texts(subject)
    assert subject.verdict(accepted=True) == "regression"


def test_a_changed_recipe_displaces_the_old_one_s_kernels_without_a_warning(tmp_path, build, monkeypatch):
    _, base = build()
    path = merge(tmp_path, options=["drop-masks"]).relative_to(tmp_path)
    subject = checked(tmp_path, base, build()[1], monkeypatch, [path])
    assert not texts(subject) and subject.notes[0].endswith("judges them again: w.Triple.")
    _, idle = build("break")
    assert "its recipe takes no call: it could not" in checked(tmp_path, None, idle, monkeypatch).notes[0]


def test_a_size_that_is_no_longer_replayed_is_lost():
    before, uncaptured, plain = (Calls(taken=2, declined={}, idle="", replayed=n) for n in (2, 0, None))
    assert lost_sizes({"1": before}, {"1": uncaptured}) == {"1": NOT_REPLAYED}
    assert not lost_sizes({"1": before, "2": uncaptured}, {"1": plain, "2": uncaptured})


def history_with(top, files, **merged):
    history = History(top, files)
    merge(top, **merged)
    history.git("branch", "--force", "main", history.commit({}))
    return history


def test_a_night_s_recipe_passes_although_it_takes_memory_and_displaces_a_kernel(tmp_path):
    history = history_with(tmp_path, project_files(error=0), recipe=False, kernel="x * 3")
    merge(tmp_path)
    history.commit({})
    report = gate_in_process(history)
    (subject,) = report.workloads
    assert (report.verdict, report.has_news, report.notes) == ("pass", False, []), subject
    assert subject.checked_kernels[0].endswith("/w.recipe")
    displaced, memory = subject.notes
    assert "w.Triple" in displaced and "to 4" in memory


def test_a_recipe_with_wrong_outputs_fails(tmp_path):
    history = history_with(tmp_path, project_files(error=0.1), recipe=False)
    merge(tmp_path)
    history.commit({})
    report = gate_in_process(history)
    assert report.exit_status == 1
    assert findings(report)[0].text.startswith("w: the recipe for w is wrong: in the whole model")


def test_a_slowdown_inside_a_recipe_is_traced_to_its_module(tmp_path):
    """The head also drops the `run` key, which the recipe has made idle."""
    history = history_with(tmp_path, project_files(None, CONFIG + 'run = "compile"\n', 0), kernel="x * 3")
    history.commit(project_files("slow", error=0))
    (subject,) = gate_in_process(history).workloads
    verdicts = {row.name: row.verdict for row in subject.comparisons}
    assert {verdicts[name] for name in ("time", "memory", SMALL, LARGE)} == {"regression"}
    assert (subject.causes[0].site, subject.stopped_bindings, "w.Triple" in verdicts) == ("w.Mix", {}, True)


def test_a_changed_kernel_is_judged_under_its_recipe(tmp_path):
    history = history_with(tmp_path, project_files(error=0))
    merge(tmp_path, kernel="x.clamp(max=9) * 3")  # right on the workload's own inputs
    history.commit({})
    (subject,) = gate_in_process(history).workloads
    assert [*subject.wrong_kernels] == ["w.Triple"] and "whole model" not in texts(subject), subject


def test_each_side_may_have_its_own_copy_of_this_package(tmp_path):
    """The base's knows no recipes. The model chooses labels, so the head's recipe runs under our observer."""
    labels = project_files(error=0)["model.py"].replace("else self.block(x)", "else self.block(x).argmax(-1)")
    files = {"autokernel_ci/__init__.py": "", "autokernel_ci/runtime/apply.py": OLD_APPLY}
    plain = labels.partition("from autokernel_ci")[0]
    history = history_with(tmp_path, project_files() | files | {"model.py": plain})
    package, ignored = Path(autokernel_ci.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, tmp_path / "autokernel_ci", ignore=ignored, dirs_exist_ok=True)
    (path,) = tmp_path.glob("kernels/*/*/recipe.json")
    history.commit({"model.py": labels + NEVER_DECLINED, str(path): path.read_text() + "\n"})
    report = gate_in_process(history)
    assert report.verdict == "pass" and report.workloads[0].checked_kernels, report


@pytest.mark.gpu
def test_a_recipe_with_cuda_graphs_loses_one_size(tmp_path):
    History(tmp_path).write(project_files())
    merge(tmp_path, options=["cuda-graphs"], device="cuda:0")
    history = History(tmp_path, {})
    history.commit(project_files("small"))
    (subject,) = gate_in_process(history, "cuda:0").workloads
    assert [*subject.stopped_sizes["w.recipe"]] == [SMALL], subject
