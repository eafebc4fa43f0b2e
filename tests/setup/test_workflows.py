"""The workflows and the action as files: the linters, who holds which token, and their shell steps."""

import itertools
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from workflow_tools import SOURCE, init, new_repository, tool

from autokernel_ci.setup import requirements
from autokernel_ci.setup.workflows import CHECK, PINNED, WorkflowSettings, render

ROOT = Path(__file__).resolve().parents[2]
NIGHTLY, GATE, ACTION = (
    yaml.safe_load(render(name, WorkflowSettings(SOURCE))) for name in ("nightly", "gate", "action")
)


def run_step(step, folder, **env):
    shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    env = {"PATH": os.environ["PATH"], "GITHUB_OUTPUT": str(folder / "output")} | env
    return subprocess.run(shell, cwd=folder, env=env, capture_output=True).returncode


def test_our_own_workflows_are_in_step_with_the_templates():
    for name, text in runpy.run_path(ROOT / "scripts/render_workflows.py")["FILES"].items():
        assert (ROOT / name).read_text() == text, "run scripts/render_workflows.py"


@pytest.mark.parametrize("whose", ["ours", "plain", "every option"])
def test_actionlint_and_zizmor_find_nothing(tmp_path, whose):
    top = ROOT if whose == "ours" else new_repository(tmp_path)
    if whose == "plain":
        init(top)
    if whose == "every option":
        (folder := top / "a: 'b' $c").mkdir()
        (top / ".gitmodules").touch()
        labels = ["--runner", "h100", "--runner", "4090", "--runner", "no", "--light-runner", "self-hosted"]
        init(folder, *labels, "--minutes", "0.5", "--device", "cpu", "--source", '/a "b" #$(c)')
    files = [*top.glob(".github/**/*.yml"), *top.glob("action.yml")]
    assert len(files) >= 3
    for command in (
        [tool("actionlint"), "-shellcheck", tool("shellcheck")],
        [tool("zizmor"), "--offline", "--persona=pedantic", "--strict-collection", *files],
    ):
        done = subprocess.run(command, cwd=top, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    for file in files:
        assert set(re.findall(r"uses: ([^.].*)", file.read_text())) <= set(PINNED.values())


def test_our_tests_run_on_the_oldest_and_the_newest_supported_torch():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest, beyond = re.search(r"torch>=2\.(\d+),<2\.(\d+)", " ".join(dependencies)).groups()
    job = yaml.safe_load((ROOT / ".github/workflows/tests.yml").read_text())["jobs"]["supported"]
    tested = [entry["torch"] for entry in job["strategy"]["matrix"]["include"]]
    assert tested == [f"torch==2.{oldest}.*", f"torch==2.{int(beyond) - 1}.*"]


def test_only_jobs_that_run_no_model_can_write_and_only_the_search_gets_the_key():
    jobs = NIGHTLY["jobs"] | GATE["jobs"]
    assert NIGHTLY["permissions"] == GATE["permissions"] == {}
    writers = {name for name, job in jobs.items() if "write" in job.get("permissions", {}).values()}
    assert writers == {"publish", "comment"}
    for name, job in jobs.items():
        inputs = [step["with"] for step in job["steps"] if "with" in step]
        assert all(given["install"] == "light" for given in inputs if "install" in given) == (
            job["runs-on"] == "ubuntu-latest"
        )
        assert name not in writers or job["runs-on"] == "ubuntu-latest"
        for step in job["steps"]:
            assert "${{" not in step.get("run", "")
            assert "autokernel-ci " not in step.get("run", "") or step["run"].startswith("exec ")
    holders = {name for name, job in jobs.items() if re.search(r"secrets\.\w+ }}", str(job))}
    assert holders == {"optimize", "publish"}
    assert {name for name, job in jobs.items() if "github.token" in str(job)} == {"plan", "measure", *writers}
    assert jobs["comment"]["steps"][0]["with"]["ref"] == "${{ github.event.pull_request.base.ref }}"


def test_the_verdict_passes_only_what_was_measured_or_needs_no_measurement(tmp_path):
    verdict, results = GATE["jobs"]["verdict"], ("success", "failure", "cancelled", "skipped")
    assert (verdict["name"], verdict["if"]) == (CHECK, "always() && !github.event.pull_request.merged")
    passed = {
        (changes, needed, measure)
        for changes, needed, measure in itertools.product(results, ("true", "false", ""), results)
        if run_step(verdict["steps"][0], tmp_path, CHANGES=changes, NEEDED=needed, MEASURE=measure) == 0
    }
    assert passed == {("success", "true", "success"), ("success", "false", "skipped")}


@pytest.mark.parametrize(
    ("install", "python", "status", "reused"),
    [
        ("full", sys.executable, 0, True),
        ("full", "", 0, False),
        ("full", "/absent/python", 2, False),
        ("light", "/absent/python", 0, False),
        ("lite", "", 2, False),
    ],
    ids=["ready", "unset", "absent", "absent on a light runner", "typo"],
)
def test_the_action_reuses_a_ready_environment(tmp_path, install, python, status, reused):
    assert run_step(ACTION["runs"]["steps"][0], tmp_path, INSTALL=install, PYTHON=python) == status
    assert (tmp_path / "output").exists() == reused


def test_the_installer_needs_only_the_standard_library():
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {requirements.__name__}.__main__"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)
