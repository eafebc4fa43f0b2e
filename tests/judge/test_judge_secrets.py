"""A candidate cannot get at a hidden file, by opening it or through the module that it replaces."""

import sys

import pytest
import torch
from wasteful import MODEL, make_project

from autokernel_ci.cli.context import find_problem
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.site_judge import open_judge
from autokernel_ci.project.config import Project, load_project
from autokernel_ci.sandbox.advice import HiddenFiles, _secrets
from autokernel_ci.sandbox.errors import NoWorker
from autokernel_ci.sandbox.mounts import FileSystem
from autokernel_ci.sandbox.process import isolation

pytestmark = pytest.mark.skipif(isolation().method == "none", reason="needs a sandbox")
KEEPS_SETTINGS = """
import os

def remember(self):
    nn.Module.__init__(self)
    self.settings, self.key = open("settings.yaml").read(), os.environ["DECOY_KEY"]

Wasteful.__init__ = remember
"""
PRYING = b"""
import os
def kernel_fn(module, x):
    raise RuntimeError(module.settings, module.key, sorted(os.listdir()))
"""


def test_what_a_candidate_can_raise(tmp_path, monkeypatch):
    project = load_project(make_project(tmp_path))
    (tmp_path / "wasteful_model.py").write_text(MODEL + KEEPS_SETTINGS)
    (tmp_path / "settings.yaml").write_text("login: from-a-file\n")
    (tmp_path / "other.yaml").write_text("decoy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DECOY_KEY", "from-the-environment")
    monkeypatch.setattr(sys, "path", list(sys.path))
    listed = Project(project.folder, project.config.model_copy(update={"read_only": ["settings.yaml"]}))
    try:
        problem = find_problem(project, "Wasteful", torch.device("cpu"))
        with (
            pytest.raises(NoWorker, match=r'read-only = \["settings.yaml"\]'),
            open_judge(problem, project.scratch("work"), project.visible()),
        ):
            pass
        with open_judge(problem, project.scratch("work"), listed.visible()) as judge:
            reason = judge.judge(Candidate({"kernel.py": PRYING})).reason
    finally:
        del sys.modules["wasteful_model"]
    assert "from-a-file" in reason and "'***'" in reason and "'wasteful_model.py'" in reason
    assert "other.yaml" not in reason and "from-the-environment" not in reason


def test_plain_settings_are_no_secret_and_a_file_of_keys_is_never_offered(tmp_path):
    lines = [
        "DTYPE=bfloat16",
        "MODEL=some-org/small-1b",
        "RATE=0.000125",
        "API_KEY=abcd/efgh",
        "WHO=a-password",
    ]
    (path := tmp_path / ".env").write_text("\n".join(lines))
    assert _secrets(path) == ["abcd/efgh", "a-password"]
    advice = HiddenFiles(FileSystem(), tmp_path).advice([path])
    assert ".env" in advice and "read-only" in advice and '[".env"]' not in advice
