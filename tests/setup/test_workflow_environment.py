"""Which torch a driver can run, and what `doctor` says of the environment that the workflows will have."""

import os
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from test_doctor import doctor
from test_install import TORCH, script
from workflow_tools import commit_all, init, new_repository

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.driver import Gpus, build_for, check_own_torch
from autokernel_ci.setup.environment import check_environment
from autokernel_ci.setup.installed import Advice, JobSettings, job_settings
from autokernel_ci.setup.workflows import ACTION, NIGHTLY, WorkflowSettings, render


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    script(tmp_path / "bin/nvidia-smi", "exit 9")
    return lambda line: script(tmp_path / "bin/nvidia-smi", f"echo '{line}'")


@pytest.fixture
def check(tmp_path, gpu):
    def check(requirements="", **job):
        (tmp_path / "pyproject.toml").touch()
        (tmp_path / "requirements.txt").write_text(requirements)
        return check_environment(tmp_path, JobSettings(**job))

    return check


@pytest.mark.parametrize(
    ("driver", "card", "tag"),
    [(580, (7, 5), None), (579, (9, 0), "cu126"), (580, (7, 0), "cu126"), (570, (12, 0), "cu128")],
)
def test_the_build_for_a_driver_and_a_card(driver, card, tag):
    assert getattr(build_for(Gpus(driver, (card,))), "tag", None) == tag


def test_a_driver_that_is_too_old_for_every_build():
    with pytest.raises(CannotRun, match="needs NVIDIA driver 525 or later, and this machine has 515"):
        build_for(Gpus(515))


def test_a_torch_that_is_too_new_for_the_driver_does_not_fall_back_to_the_cpu(gpu, monkeypatch):
    gpu("550.54.15, 8.0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(CannotRun, match=r"driver 580 or later, and this machine has 550\. Install the cu126"):
        check_own_torch(None)
    check_own_torch("cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # through forward compatibility
    check_own_torch(None)


@pytest.mark.parametrize("line", ["torch==2.8.0", "torch~=2.9.0", "Torch>=2.15", "torch<2.11", "numpy==1.*"])
def test_a_pin_that_would_stop_the_install_is_an_error(check, line):
    with pytest.raises(CannotRun, match="the install will stop"):
        check(line)


def test_pins_that_hold_here_pass(check, gpu):
    assert "torch" in check(f"torch=={torch.__version__}\nnumpy>2.0,!=2.0.1\ntorch==1; os_name == 'nt'")
    gpu("550.54.15, 8.0")
    assert "cu126" in check() and "cu126" not in check(device="cpu")
    gpu("570.86.10, 10.0")
    with pytest.raises(CannotRun, match=r"torch==2\.13\.0 and torch<2\.12 conflict"):
        check("torch==2.13.0")


def test_other_versions_than_the_workflows_will_have_are_named(check):
    with pytest.raises(Advice, match=r"they install torch.*2\.12\.99.*; they use Python 3\.1,"):
        check(requirements="torch==2.12.99", python_version="3.1")


def test_a_package_that_only_this_environment_has_is_named(check, tmp_path, monkeypatch):
    (file := tmp_path / "model.py").write_text("import os, torch, sympy\nfrom pytest import mark")
    monkeypatch.setitem(sys.modules, "model", SimpleNamespace(**runpy.run_path(str(file))))
    with pytest.raises(Advice, match=r"workflows: the project imports pytest, so add pytest to its \w+$"):
        check()
    check("pytest-xdist")


def test_a_ready_environment_is_asked_for_its_own_torch(check, gpu, tmp_path):
    (tmp_path / "torch.py").write_text(TORCH.format("2.14.0", "13.0"))
    script(python := tmp_path / "bin/python", f'cd "{tmp_path}"; exec "{sys.executable}" -c "$3"')
    with pytest.raises(CannotRun, match="lacks autokernel-ci"):
        check(python=str(python))
    script(tmp_path / "bin/autokernel-ci", "")
    gpu("580.65.06, 9.0")
    with pytest.raises(Advice, match=r"another environment, with torch 2\.14\.0"):
        check(python=str(python))
    gpu("550.54.15, 9.0")
    with pytest.raises(CannotRun, match="needs NVIDIA driver 580"):
        check(python=str(python))


def test_the_jobs_settings_are_read_from_the_workflow_and_the_action(tmp_path):
    settings = WorkflowSettings("", device="cpu", python_version="3.11", requirements="a\nb>1")
    for template, name in ("nightly", NIGHTLY), ("action", ACTION):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(render(template, settings))
    nightly = tmp_path / NIGHTLY
    assert job_settings(tmp_path, nightly, "/ready") == JobSettings("cpu", "/ready", "3.11", ("a", "b>1"))
    nightly.write_text(nightly.read_text().replace('"a\\nb>1"', "|\n            c\n            d"))
    assert job_settings(tmp_path, nightly, "").requirements == ("c", "d")


def test_doctor_fails_on_a_pin_that_the_workflows_cannot_keep(tmp_path):
    init(new_repository(tmp_path))
    (tmp_path / "requirements.txt").write_text("torch==2.8.0\n")
    commit_all(tmp_path)
    status, detail = doctor(tmp_path, 2)["workflow environment"]
    assert status == "error" and "torch==2.8.0" in detail
