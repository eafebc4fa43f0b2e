"""Finding the two commits, copying them out, and importing from the copies. None of it needs torch."""

import subprocess
import sys

import pytest
from gate_repository import CONFIG, History, workloads

from autokernel_ci.gate.checkout import check_out
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.project.config import parse_config
from autokernel_ci.runtime.errors import CannotRun


@pytest.fixture
def history(tmp_path):
    return History(
        tmp_path / "origin", {"pyproject.toml": CONFIG, "workloads.py": "", ".gitignore": "*.so\n"}
    )


def shallow_clone(history, *options):
    top = history.top.with_name("clone")
    history.git("clone", "--depth=1", *options, f"file://{history.top}", top)
    return History(top)


def diverge(history):
    """Returns the merge base."""
    fork = history.git("rev-parse", "main")
    history.commit({"workloads.py": "# changed"})
    history.git("switch", "main")
    history.commit({"other.py": ""})
    return fork


def test_the_base_is_the_merge_base(history):
    fork = diverge(history)
    history.git("switch", "change")
    revisions = Revisions.find(history.top, "main")
    assert (revisions.base, revisions.changed) == (fork, ["workloads.py"])


def test_a_config_that_head_lacks_is_told_from_one_that_is_elsewhere(history):
    history.commit({"src/model.py": ""})
    with pytest.raises(CannotRun, match=f"Run from {history.top}"):
        Revisions.find(history.top / "src", "main").head_config()
    history.commit({"pyproject.toml": "[project]"})
    (history.top / "pyproject.toml").write_text(CONFIG)
    with pytest.raises(CannotRun, match=r"so commit pyproject\.toml"):
        Revisions.find(history.top, "main").head_config()


@pytest.mark.parametrize("ref", ["main", "origin/main"])
def test_a_shallow_clone_fetches_what_it_lacks(history, ref):
    fork = diverge(history)
    clone = shallow_clone(history, "--branch=change")
    head = clone.git("rev-parse", "HEAD")
    assert Revisions.find(clone.top, ref).base == fork
    assert clone.git("rev-parse", "HEAD") == head and not clone.git("status", "--porcelain")


def test_a_shallow_clone_that_cannot_fetch_names_the_fix(history):
    diverge(history)
    clone = shallow_clone(history, "--branch=change")
    clone.git("remote", "set-url", "origin", history.top.with_name("gone"))
    with pytest.raises(CannotRun, match="fetch-depth: 0"):
        Revisions.find(clone.top, "origin/main")


def test_a_shallow_detached_merge_commit_needs_no_fetch(history):
    diverge(history)
    history.git("switch", "--create", "merged")
    history.git("merge", "change", "-m", "Merge")
    clone = shallow_clone(history, "--no-single-branch")
    clone.git("switch", "--detach", "origin/merged")
    clone.git("remote", "set-url", "origin", history.top.with_name("gone"))
    revisions = Revisions.find(clone.top, "origin/main")
    assert (revisions.base, revisions.changed) == (history.git("rev-parse", "main"), ["workloads.py"])


def test_an_unknown_ref(history):
    with pytest.raises(CannotRun, match="'--all' is not a commit"):
        Revisions.find(history.top, "--all")


@pytest.mark.parametrize(
    ("files", "needed"),
    [
        ({"docs/a/b.png": "", "README.md": "", "baselines/h100.json": ""}, False),
        ({"README.md": "", "model.py": ""}, True),
        ({"docs/workloads.py": "", "workloads.py": None}, True),
        ({"pyproject.toml": CONFIG + '[tool.autokernel.gate]\nignore = ["*"]\n', "model.py": ""}, True),
        ({}, True),
    ],
)
def test_ignored_paths_are_the_base_s(history, files, needed):
    history.commit(files)
    assert Revisions.find(history.top, "main").needs_measuring == needed


def test_a_factory_is_never_ignored(tmp_path):
    history = History(tmp_path, {"pyproject.toml": workloads("chat", module="docs/demo.py")})
    history.commit({"docs/demo.py": ""})
    assert Revisions.find(history.top, "main").needs_measuring


def test_a_renamed_workload_keeps_the_base_s_threshold(tmp_path):
    history = History(tmp_path, {"pyproject.toml": CONFIG + "threshold = 0.01\n" + workloads("dropped")})
    renamed = CONFIG.replace("workloads.chat", "workloads.talk")
    history.commit({"pyproject.toml": workloads("added") + renamed + "threshold = 0.9\n"})
    revisions, names = Revisions.find(history.top, "main").following_renames()
    thresholds = {name: entry.threshold for name, entry in revisions.base_config.workloads.items()}
    assert (names, thresholds) == ({"talk": "chat"}, {"talk": 0.01, "dropped": None})


def copies(history, work, folder="."):
    revisions = Revisions.find(history.top / folder, "main")
    configs = {"base": revisions.base_config, "head": revisions.head_config()}
    return [check_out(revisions, name, config, work) for name, config in configs.items()]


def test_data_and_built_modules_that_git_does_not_hold_reach_both_sides(tmp_path):
    config = '[tool.autokernel]\nread-only = ["data", "../../outside"]\n'
    files = {".gitignore": "*.so\ndata/\n", "app/pyproject.toml": config, "app/model.py": "old"}
    history = History(tmp_path / "repository", files)
    history.commit({"app/model.py": "new"})
    history.write({"app/data/x": "x", "../outside/y": "y", "app/fast.so": "z", "app/draft.py": ""})
    for copy, model in zip(copies(history, tmp_path / "work", "app"), ["old", "new"], strict=True):
        names = ("model.py", "data/x", "../../outside/y", "fast.so")
        assert [(copy.project.folder / name).read_text() for name in names] == [model, "x", "y", "z"]
        assert not (copy.project.folder / "draft.py").exists()
        assert tmp_path / "outside" in copy.visible and copy.built == ["app/fast.so"]


def test_a_change_cannot_widen_what_its_sandbox_sees(tmp_path):
    private = tmp_path / "private"
    private.mkdir()
    history = History(
        tmp_path / "repository", {"pyproject.toml": '[tool.autokernel]\nread-only = ["data"]\n'}
    )
    (history.top / "data").symlink_to(private)
    history.commit({"pyproject.toml": f'[tool.autokernel]\nread-only = ["data", "{private}", ".git"]\n'})
    for copy in copies(history, tmp_path / "work"):
        assert not {private, history.top / ".git"} & set(copy.visible)


def test_each_side_has_its_own_commit_of_a_submodule(history, tmp_path):
    library = History(tmp_path / "library", {"ops.py": "old"})
    history.git("-c", "protocol.file.allow=always", "submodule", "add", library.top, "library")
    history.git("branch", "--force", "main", history.commit({}))
    History(history.top / "library").commit({"ops.py": "new"})
    history.commit({})
    assert [(c.top / "library/ops.py").read_text() for c in copies(history, tmp_path / "work")] == [
        "old",
        "new",
    ]


def test_a_submodule_counts_whatever_gitmodules_ignores_and_a_missing_commit_is_named(history, tmp_path):
    library = History(tmp_path / "library", {"ops.py": ""})
    history.git("-c", "protocol.file.allow=always", "submodule", "add", library.top, "library")
    history.git("config", "--file", ".gitmodules", "submodule.library.ignore", "all")
    history.git("branch", "--force", "main", history.commit({}))
    history.commit({"README.md": ""})
    history.git("update-index", "--cacheinfo", f"160000,{library.commit({'new.py': ''})},library")
    history.git("commit", "--allow-empty", "-m", "Move the submodule")
    assert Revisions.find(history.top, "main").needs_measuring
    assert [copy.lacking for copy in copies(history, tmp_path / "work")] == [[], ["library"]]


IMPORTS = """
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from autokernel_ci.gate.imports import Redirect

user, copy = map(Path, sys.argv[1:])

class Hook:
    def find_spec(name, path=None, target=None):
        if name.startswith("hooked"):
            return PathFinder.find_spec(name, [str(user / "lib" / name.rpartition(".")[0])])

sys.meta_path.append(Hook)
redirect = Redirect(user, copy, copy)
sys.path[:0] = [str(user / "more"), str(user / ".venv/site-packages")]
redirect.install()
redirect.adopt_own_package()
import autokernel_ci, flat, hooked.part, in_src, installed, linked, on_path
print(*(m.WHOSE for m in (autokernel_ci, flat, hooked.part, in_src, linked, on_path, installed)))
try:
    import hooked.later
except ModuleNotFoundError:
    print("absent")
"""


def test_imports_come_from_the_copy_however_the_project_is_installed(tmp_path):
    names = ["autokernel_ci/__init__", "flat", "src/in_src", "more/on_path", "far/linked"]
    for whose in "user", "copy":
        modules = [*names, "lib/hooked/__init__", "lib/hooked/part"]
        History(tmp_path / whose).write({f"{name}.py": f"WHOSE = {whose!r}" for name in modules})
    user = History(tmp_path / "user")
    user.write({"lib/hooked/later.py": "", ".venv/site-packages/installed.py": "WHOSE = 'environment'"})
    (user.top / ".venv/site-packages/linked.py").symlink_to(user.top / "far/linked.py")
    said = subprocess.check_output([sys.executable, "-c", IMPORTS, user.top, tmp_path / "copy"], text=True)
    assert said.split() == [*["copy"] * 6, "environment", "absent"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[tool.autokernel.gate]\nignored = []", "did you mean ignore?"),
        ("[tool.autokernel.pull-requests]\nmax_open = 1", "did you mean max-open?"),
        ("[tool.autokernel]\ndraft = true", "it belongs under [tool.autokernel.pull-requests]"),
        ("[tool.autokernel]\nthreshold = 0.1", "[tool.autokernel.workloads.NAME] or [tool.autokernel.gate]"),
        (CONFIG + "threshold = 5", "such as 0.05 for 5%, not 5"),
    ],
)
def test_config_mistakes_get_advice(text, advice):
    with pytest.raises(CannotRun) as caught:
        parse_config(text.encode())
    assert advice in str(caught.value)


def test_a_threshold_is_no_part_of_what_a_workload_is():
    plain, strict = (
        parse_config(t.encode()).workloads["chat"] for t in (CONFIG, CONFIG + "threshold = 0.01")
    )
    assert strict.threshold == 0.01
    assert (repr(plain), plain.model_dump()) == (repr(strict), strict.model_dump())
