"""A repository that the release 2e1f066 made works as it is. `make_repository.py` remakes it."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from git_commands import git
from scratch_repository import ScratchRepository

from autokernel_ci.measure.card import machine_versions
from autokernel_ci.project.devices import software_versions
from autokernel_ci.project.results import parse_results
from autokernel_ci.runtime.store import binding_files

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernels are bound to cpu-x86_64")

CPU, DEVICE = torch.device("cpu"), "cpu-x86_64"
APPLY = """
import torch, autokernel_ci, workloads
model, (x,) = workloads.chat(torch.device("cpu"))
with torch.no_grad():
    before = model(x)
    torch.testing.assert_close(autokernel_ci.apply(model)(x), before, atol=1e-4, rtol=1e-4)
assert autokernel_ci.hits(model) == {"chat.Norm": 4, "chat.Feed": 1}
"""


class Clone(ScratchRepository):
    def __init__(self, folder):
        self.folder, self.device, self.forked = folder, "cpu", True
        git(
            folder.parent,
            "clone",
            "--branch=main",
            str(Path(__file__).with_name("repository.bundle")),
            str(folder),
        )
        self.git("branch", "autokernel-data", "origin/autokernel-data")
        self.git("remote", "remove", "origin")

    def rows(self, site):
        return parse_results(
            self.git("show", f"autokernel-data:v1/{DEVICE}/{site}/results.tsv").encode(), site
        )

    def report(self):
        command = [sys.executable, "-m", "autokernel_ci", "report", "--summary", "--json"]
        return json.loads(subprocess.check_output(command, cwd=self.folder))


@pytest.fixture
def repository(tmp_path):
    return Clone(tmp_path / "user")


def check_apply(repository, versions):
    files = binding_files(repository.folder / "kernels")
    assert [json.loads(path.read_text())["version"] for path in files] == versions
    subprocess.run(
        [sys.executable, "-B", "-W", "error::UserWarning", "-c", APPLY], cwd=repository.folder, check=True
    )


def test_apply(repository):
    check_apply(repository, versions=[1, 1])


def test_verify(repository):
    verdict = repository.json("verify")
    assert verdict["correct"] and all(verdict["hits"].values()) and len(verdict["hits"]) == 2


def test_the_gate_checks_its_kernels_and_judges_an_edit_to_one(repository):
    with (repository.folder / "pyproject.toml").open("a") as config:
        config.write("threshold = 0.9\n")  # so that no noise fails it
    repository.git("commit", "--all", "-m", "Widen the threshold")
    repository.git("switch", "--create", "change")
    launcher = repository.folder / "kernels" / DEVICE / "chat.Norm/kernel.py"
    launcher.write_text(launcher.read_text() + "# A note.\n")
    repository.git("commit", "--all", "-m", "Edit a kernel")
    (subject,) = repository.json("gate", "--base", "main")["workloads"]
    assert (subject["status"], subject["checked_kernels"]) == ("compared", [f"{DEVICE}/chat.Norm"])
    assert {"chat.Norm", "chat.Feed"} < {row["name"] for row in subject["comparisons"]}
    assert not subject["wrong_kernels"] and not subject["stopped_bindings"] and not subject["doubts"]


def test_report(repository):
    result = repository.report()
    assert (result["nights"], result["devices"]) == (1, [DEVICE])
    for text in result["summary"], Path(result["dashboard"]).read_text():
        assert "chat.Norm" in text and "chat.Feed" in text


def test_a_night_carries_on_and_its_kernel_runs_beside_the_earlier_one(repository):
    baseline_file = repository.folder / "baselines" / f"{DEVICE}.json"
    baseline, earlier = json.loads(baseline_file.read_text()), repository.rows("chat.Feed")
    is_same_software = software_versions(CPU).items() <= baseline["versions"].items()
    # A baseline is compared only on the hardware that it names.
    baseline["versions"] = software_versions(CPU) | machine_versions(CPU) | {"torch": "0.1"}
    baseline_file.write_text(json.dumps(baseline))
    repository.git("rm", "-r", f"kernels/{DEVICE}/chat.Feed", f"reports/{DEVICE}/chat.Feed")
    repository.git("commit", "--all", "-m", "Unbind a kernel")

    result = repository.json("nightly", "--minutes", 8)
    (branch,) = (gain["branch"] for gain in result["improvements"] if gain["site"] == "chat.Feed")
    rows, report = repository.rows("chat.Feed"), repository.report()
    assert (rows[: len(earlier)] == earlier) == is_same_software  # other software starts a site afresh
    assert report["nights"] == 2 and "torch has gone from 0.1" in report["summary"]
    repository.git("merge", branch)
    check_apply(repository, versions=[4, 1])
