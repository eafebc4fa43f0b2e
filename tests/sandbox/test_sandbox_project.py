"""The sandbox shows a project's tracked files, imported code and `read-only` paths, and nothing else."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from boxes import eventually, write

from autokernel_ci.project.accesses import recording
from autokernel_ci.project.config import Config, Project
from autokernel_ci.sandbox import sources as sandbox_sources
from autokernel_ci.sandbox.advice import HiddenFiles

# The files that can be read under a folder.
READ_ALL = """
    found = set()
    for folder, _, names in os.walk(sys.argv[1]):
        for path in (os.path.join(folder, name) for name in names):
            if os.path.isfile(path) and attempt(open, path, 'rb'):
                found.add(os.path.relpath(path, sys.argv[1]))
    report(sorted(found))
"""


def track(folder, *names):
    for name in names:
        if not os.path.lexists(folder / name):
            write(folder / name, "tracked")
    for command in ["init", "-q"], ["add", "-f", *names]:
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)


def visible(folder, *read_only):
    return Project(folder, Config.model_validate({"read-only": list(read_only)})).visible()


@pytest.fixture
def imports(monkeypatch):
    """Imports modules from a folder, and forgets them afterwards."""
    before = set(sys.modules)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def imports(folder, *names):
        monkeypatch.syspath_prepend(folder)
        for name in names:
            importlib.import_module(name)

    yield imports
    for name in sys.modules.keys() - before:
        del sys.modules[name]


@pytest.fixture
def seen(run, isolated, project, tmp_path):
    def seen(read_only, under=project):
        return set(run(isolated, READ_ALL, under, read_only=read_only, scratch=tmp_path / "scratch"))

    return seen


@pytest.mark.parametrize("copies", [2000, 0], ids=["copied", "linked"])
def test_only_what_the_workload_needs(seen, project, tmp_path, imports, monkeypatch, copies):
    monkeypatch.setattr(sandbox_sources, "MAX_COPIES", copies)
    write(project / "conf/large.bin", "x" * (sandbox_sources.LARGE_BYTES + 1))
    (project / "conf/alias").symlink_to("base.yaml")
    (project / "conf/trap").symlink_to("prod.yaml")
    write(project / ".gitattributes", "*.crypt filter=git-crypt")
    tracked = {"model.py", ".gitattributes", "conf/base.yaml", "conf/large.bin", "conf/alias", "a b/é.txt"}
    track(project, *tracked, "conf/trap", "conf/keys.crypt", "swapped/file", "deleted")
    (project / "deleted").unlink()
    (project / "swapped/file").unlink()
    (project / "swapped").rmdir()
    (project / "swapped").symlink_to(write(project / "vault/file").parent)

    inner = project / "vendor/library"
    track(write(inner / "ops.py").parent, "ops.py")
    gitlink = f"160000,{'1' * 40},vendor/library"
    subprocess.run(["git", "update-index", "--add", "--cacheinfo", gitlink], cwd=project, check=True)

    code = {"drafts/__init__.py", "drafts/factory.py", "by_path.py", "env/site-packages/installed.py"}
    for name in code:
        write(project / name, "")
    (project / "linked.py").symlink_to(write(tmp_path / "elsewhere/linked.py", ""))
    imports(project / "env/site-packages")
    imports(project, "drafts.factory", "linked")
    with recording():
        runpy.run_path(str(project / "by_path.py"))

    write(project / "data/samples/x.pt")
    (project / "weights").symlink_to(write(tmp_path / "disk/w.pt"))
    for name in "notes", "conf/prod.yaml", "drafts/keys.py", "vendor/library/local.ini", "data/customers.csv":
        write(project / name)
    write(project / "conf/__pycache__/removed.cpython-311.pyc")
    write(project / ".autokernel/sites/agent.log")

    expected = {*tracked, *code, "linked.py", "vendor/library/ops.py", "data/samples/x.pt", "weights"}
    assert seen(visible(project, "data/samples", "weights")) == expected
    assert {"notes", "conf/prod.yaml"} < seen(visible(project, "."))


def test_a_project_that_is_not_in_git(seen, project, imports):
    binding = "kernels/cpu/site/binding.json"
    shown = {"pyproject.toml", "factory.py", binding, ".autokernel/work/run/problem.pt"}
    for name in *shown, "settings.py", "kernels/notes":
        write(project / name, "")
    imports(project, "factory")
    assert seen(visible(project)) == shown


def test_a_folder_around_the_project_is_not_shown_for_being_on_a_path(
    seen, project, tmp_path, imports, monkeypatch
):
    top = tmp_path / "home/repository"
    track(write(top / "app/pyproject.toml").parent.parent, "app/pyproject.toml", "shared/sizes.json")
    track(write(tmp_path / "home/sibling/api.py").parent, "api.py")
    for name in "notes", "repository/notes", "repository/app/notes", "sibling/notes", "plain/notes":
        write(tmp_path / "home" / name)
    write(top / "app/bundled.dist-info/METADATA")
    write(tmp_path / "home/helper.py", "")
    write(tmp_path / "home/plain/tool.py", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", f"{top}:{top / 'app'}:{tmp_path / 'home/sibling'}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(top / "app"))
    imports(tmp_path / "home", "helper")
    imports(tmp_path / "home/plain", "tool")
    assert seen(visible(top / "app"), tmp_path / "home") == {
        *("repository/app/pyproject.toml", "repository/shared/sizes.json"),
        *("sibling/api.py", "helper.py", "plain/tool.py"),
    }


@pytest.mark.parametrize("copies", [2000, 0], ids=["small", "large"])
def test_a_file_written_later_stays_hidden_and_no_copy_is_left(start, isolated, project, monkeypatch, copies):
    monkeypatch.setattr(sandbox_sources, "MAX_COPIES", copies)
    track(project, "model.py", "conf/base.yaml")
    code = """
        while not os.path.exists(sys.argv[1]): time.sleep(0.01)
        report([readable("conf/base.yaml"), readable("conf/token"), writable("model.py"), writable("new")])
    """
    box = start(isolated, code, project / "scratch/go", read_only=visible(project))
    assert Path(box.files.stage).is_dir()
    write(project / "conf/token")
    write(project / "scratch/go")
    assert box.wait(30) == 0 and box.output().strip() == "[true, false, false, false]"
    assert eventually(lambda: not Path(box.files.stage).exists())


def test_a_large_folder_is_linked_and_takes_one_mount(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox_sources, "MAX_COPIES", 10)
    files = [write(tmp_path / f"project/part{i}/{j}.py") for i in range(5) for j in range(5)]
    layout = sandbox_sources.Layout(sandbox_sources.tree_of(map(str, files)), (), tmp_path / "stage")
    layout.add(tmp_path / "project")
    assert [mount.path for mount in layout.mounts] == [str(tmp_path / "project")]
    assert len(list((tmp_path / "stage").rglob("*.py"))) == 25
    assert 15 <= sum(file.stat().st_nlink == 2 for file in files) < 25


def test_an_error_about_a_hidden_file_names_it_and_the_key(start, isolated, project):
    track(project, "model.py", "data/README")
    for name in "data/my sizes.txt", "table.csv", "helpers.py", "unnamed.bin":
        write(project / name)
    hidden = HiddenFiles(start(isolated, "", read_only=visible(project)).files, project)
    for error, name in {
        f"No such file or directory: '{project}/data/my sizes.txt'": "data/my sizes.txt",
        "table.csv not found.": "table.csv",
        "No module named 'helpers'": "helpers.py",
    }.items():
        assert hidden.explain(error).endswith(f'read-only = ["{name}"]')
    for error in "'model.py' is wrong", "no 'absent.txt'", "bad 'data'", f"'{'x' * 5000}'":
        assert hidden.explain(error) == error
    assert "unnamed.bin" not in hidden.explain_workload("IndexError")
    with recording():
        (project / "unnamed.bin").read_bytes()
    assert 'read-only = ["unnamed.bin"]' in hidden.explain_workload("IndexError")
