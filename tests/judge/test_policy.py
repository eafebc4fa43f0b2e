"""What may run on a machine with no sandbox."""

import pytest
from binding_helpers import store

from autokernel_ci.judge import policy
from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.library import starter_path
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.process import Isolation

SHIPPED = Candidate.read(starter_path("rmsnorm", "cuda"))


@pytest.fixture
def project(monkeypatch, tmp_path):
    """With one merged kernel in each form."""
    monkeypatch.setattr(policy, "isolation", lambda: Isolation("none"))
    for site in ("flat", "stored"):
        files = {"kernel.py": site.encode(), "binding.json": b'{"version": 2}'}
        folder = write_folder(tmp_path / "kernels/cpu" / site, files)
    store(folder / "binding.json")
    return Project(tmp_path, Config())


def test_only_starters_and_merged_kernels(project):
    for files in (SHIPPED.files, {"kernel.py": b"flat"}, {"kernel.py": b"stored"}):
        policy.check_may_run(project, Candidate(files))
    for files in ({**SHIPPED.files, "kernel.cu": b""}, {"kernel.py": b"flat", "kernel.cu": b""}, {}):
        with pytest.raises(CannotRun, match="only the shipped starters"):
            policy.check_may_run(project, Candidate(files))


def test_a_source_that_no_binding_lists_is_not_merged(project):
    (project.root / "kernels/cpu/stored/binding.json").unlink()
    with pytest.raises(CannotRun, match="only the shipped starters"):
        policy.check_may_run(project, Candidate({"kernel.py": b"stored"}))


def test_a_journal_loses_only_the_kernels_that_may_not_run(project, tmp_path):
    kept = {"shipped": SHIPPED.files, "merged": {"kernel.py": b"flat"}, "other": {"kernel.py": b"other"}}
    for name, files in kept.items():
        write_folder(tmp_path / "journal/kept" / name, files)
    policy.drop_refused(project, tmp_path / "journal")
    assert {path.name for path in tmp_path.glob("journal/kept/*")} == {"shipped", "merged"}
