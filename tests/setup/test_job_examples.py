"""The text of the examples in docs/jobs.md, on tiny models and on the real ones."""

import os
import re
import sys
from pathlib import Path

import pytest
import tiny_hub
import torch
from binding_helpers import CPU, Profiled
from scratch_repository import ScratchRepository

from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.whole_job.choices import follow_with_kernels
from autokernel_ci.judge.whole_job.compare import compare_step
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.config import load_project
from autokernel_ci.project.library import starter_path
from autokernel_ci.project.workload import load_workload, seed_everything
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.scaffold import plan_changes
from autokernel_ci.setup.workflows import WorkflowSettings

PAGE = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", PAGE)
ENTRIES = re.search(r"(?s)```toml\n(.*?)```", PAGE)[1].split("\n\n")


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A repository with the page's code and one of its entries."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "workloads", raising=False)

    def make(name):
        (entry,) = (entry for entry in ENTRIES if f".{name}]" in entry)
        config = f"[tool.autokernel]\ncompare-compile = false\n\n{entry}\n"
        return ScratchRepository(tmp_path, "\n\n".join(EXAMPLES), config)

    yield make
    sys.modules.pop("workloads", None)


def test_init_writes_the_same_examples(tmp_path):
    changes = plan_changes(tmp_path, WorkflowSettings(source="."))
    (written,) = (change.content.decode() for change in changes if change.path.name == "workloads.py")
    assert len(EXAMPLES) == len(ENTRIES) == 5 and written.endswith("\n\n".join(EXAMPLES))


@pytest.mark.parametrize("name", ["chat", "embed", "finetune", "images"])
def test_an_example_runs_and_a_wrong_layer_in_it_is_caught(name, example, tmp_path):
    example(name)
    getattr(tiny_hub, name)(tmp_path)
    used_up, workload = (load_workload(load_project(tmp_path), name, CPU) for _ in range(2))
    expected = expected_outputs(used_up, 0)

    def step():
        workload.reset()
        seed_everything(0)
        return Outcome.of(workload.outputs(workload.step()), 0)

    def verdict():
        return compare_step(
            step(), expected, lambda s: follow_with_kernels(workload, workload.step, s, 0, []), step
        )

    assert not verdict().fault
    for module in workload.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda module, args, y: 1.1 * y)
    assert verdict().is_wrong


@pytest.mark.parametrize(
    ("name", "family"), [("chat", "rmsnorm"), ("embed", "layernorm"), ("transcribe", "layernorm")]
)
def test_pretrained_models_get_through_every_command(name, family, example, tmp_path):
    repository = example(name)
    try:
        workload = load_workload(load_project(tmp_path), name, CPU)
    except CannotRun as error:
        if os.environ.get("CI") == "true" or not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"the model could not be downloaded: {error}")
    site = next(site["id"] for site in repository.json("profile")["sites"] if site["family"] == family)
    assert repository.json("nightly", "--minutes", 9)["workloads"]

    # A night need not find a gain on every CPU, so `verify` and `gate` get a starter that is bound here.
    found = Profiled(workload, profile_workload(workload))
    found.bind(tmp_path, site.partition(".")[2], starter=starter_path(family, "cpu"))
    verified = repository.json("verify")
    assert verified["correct"] and verified["hits"][site]
    repository.git("add", "kernels")
    repository.git("commit", "-m", "Merge a kernel")
    repository.git("switch", "-c", "change")
    with (tmp_path / "workloads.py").open("a") as file:
        file.write("# a comment\n")
    repository.git("commit", "-am", "Change nothing")
    (subject,) = repository.json("gate", "--base", "main", "--minutes", 10)["workloads"]
    assert subject["status"] == "compared" and not subject["doubts"] and not subject["wrong_kernels"]
