"""A change under the gate reads only what the base lets it, and runs only where the base lets it."""

import pytest
import torch
from gate_repository import CONFIG, History

from autokernel_ci.gate.checkout import check_out
from autokernel_ci.gate.processes import Failed, open_sides
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.gate.run import measure
from autokernel_ci.judge import policy
from autokernel_ci.reporting.gate_report import GateReport
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.process import Isolation, isolation

CPU = torch.device("cpu")
IGNORED = {"pkg/_version.py": "from . import _built", "pkg/_built.py": "", "pkg/local_settings.py": "decoy"}


def head_copy(history, work):
    revisions = Revisions.find(history.top, "main")
    return check_out(revisions, "head", revisions.head_config(), work)


def test_only_ignored_modules_that_the_base_s_workloads_import_are_copied(tmp_path):
    files = {
        ".gitignore": "\n".join(IGNORED),
        "pyproject.toml": CONFIG,
        "workloads.py": "import pkg",
        "pkg/__init__.py": "from ._version import version",
        "pkg/server.py": "from . import local_settings",
    }
    history = History(tmp_path / "repository", files | {"deploy/README": ""})
    history.commit(IGNORED | {"workloads.py": "import pkg.local_settings"})
    (history.top / "deploy/_version.py").write_text("")  # of the same name as one that is needed
    (history.top / ".git/info/exclude").write_text("deploy/_version.py")
    copy = head_copy(history, tmp_path / "work")
    assert not (copy.top / "deploy/_version.py").exists()
    assert [name for name in IGNORED if (copy.top / name).exists()] == ["pkg/_version.py", "pkg/_built.py"]


@pytest.mark.parametrize(("base", "shown"), [(CONFIG, False), ("", True), (None, False)])
def test_only_the_change_that_adds_the_config_can_show_a_path(tmp_path, base, shown):
    history = History(tmp_path / "repository", {"pyproject.toml": base or "", ".gitignore": "private"})
    if base is None:  # main got its config after the branch began
        history.git("switch", "main")
        history.commit({"pyproject.toml": CONFIG})
        history.git("switch", "change")
    history.commit({"pyproject.toml": '[tool.autokernel]\nread-only = ["private"]', "private": "decoy"})
    assert (head_copy(history, tmp_path / "work").top / "private").exists() == shown


@pytest.mark.skipif(isolation().method == "none", reason="needs a sandbox")
def test_a_change_cannot_read_the_user_s_tree_and_the_error_says_how_to_allow_it(tmp_path):
    config = '[tool.autokernel]\nread-only = ["data.txt"]\n' + CONFIG
    history = History(tmp_path / "repository", {"pyproject.toml": config, ".gitignore": "*.txt"})
    source = f"""
import os
def chat(device):
    assert open("data.txt").read() == "allowed" and not os.path.exists("{history.top}/conf/keys.txt")
    open("conf/keys.txt")
"""
    history.commit({"workloads.py": source, "data.txt": "allowed", "conf/keys.txt": "decoy"})
    with (
        open_sides([head_copy(history, tmp_path / "work")], CPU) as (side,),
        side.process() as process,
        pytest.raises(Failed, match=r'read-only = \["conf/keys.txt"\].*base commit'),
    ):
        process.call("build", "chat")


@pytest.mark.parametrize(
    ("base", "head", "runs"),
    [("true", "true", False), ("true", "false", False), ("false", "true", False), ("false", "false", True)],
)
def test_with_no_sandbox_both_commits_must_allow_it(tmp_path, monkeypatch, base, head, runs):
    config = "[tool.autokernel]\nrequire-isolation = {}\n" + CONFIG
    history = History(tmp_path, {"pyproject.toml": config.format(base)})
    history.commit({"pyproject.toml": config.format(head)})
    monkeypatch.setattr(policy, "isolation", lambda: Isolation("none"))

    def reached(*_):
        raise CannotRun("it went on to check the code out")

    monkeypatch.setattr("autokernel_ci.gate.run.check_out", reached)
    with pytest.raises(CannotRun, match="it went on" if runs else "require-isolation = false"):
        measure(GateReport(), Revisions.find(history.top, "main"), CPU)
