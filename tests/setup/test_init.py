"""`init`: what it writes, what it keeps, and what it refuses."""

import codecs
import json
import re
from types import SimpleNamespace

import pytest
import yaml
from workflow_tools import SOURCE, commit_all, git, init, new_repository

from autokernel_ci.project.config import load_project
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.pyproject import parse_pyproject
from autokernel_ci.setup import source
from autokernel_ci.setup.config_file import with_workload
from autokernel_ci.setup.workflows import ACTION, GATE, NIGHTLY, WorkflowSettings

THEIRS = '# Café models\n[project]\nname = "models"  # keep me\n\n[tool.ruff]\nline-length = 99\n'
COMMIT = "c0ffee" * 6 + "c0ff"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def actions(result):
    return {file["path"]: file["action"] for file in result["files"]}


def test_an_empty_folder_gets_everything_and_a_second_run_changes_nothing(tmp_path):
    result = init(tmp_path)
    names = {"pyproject.toml", "workloads.py", NIGHTLY, GATE, ACTION}
    assert actions(result) == dict.fromkeys(names, "created") and set(contents(tmp_path)) == names
    assert load_project(tmp_path).config.workloads["main"].factory == "workloads.py:workload"
    assert "create and approve pull requests" in result["settings"][0]

    (tmp_path / "workloads.py").write_text("mine")
    edited = (tmp_path / NIGHTLY).rename(tmp_path / ".github/workflows/renamed.yaml")
    edited.write_text(edited.read_text().replace("17 2", "41 4"))
    before = contents(tmp_path)
    again = actions(init(tmp_path))
    assert again.pop(".github/workflows/renamed.yaml") == "kept" and set(again.values()) == {"unchanged"}
    assert contents(tmp_path) == before


def test_the_advice_follows_the_files_that_are_there(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.poetry.dependencies]\neinops = "*"\n')
    assert "requirements.txt" in str(init(tmp_path, "--runner", "h100")["next"])
    (tmp_path / "requirements.txt").write_text("einops\n")
    again = init(tmp_path)
    assert "requirements.txt" not in str(again["next"]) and "labelled h100." in str(again["settings"])


def test_the_users_files_index_and_links_are_kept(tmp_path):
    folder = new_repository(tmp_path)
    (folder / "real.toml").write_text(THEIRS)
    (folder / "real.toml").chmod(0o640)
    (folder / "pyproject.toml").symlink_to("real.toml")
    (folder / "workloads.py").write_text("mine")
    git(folder, "add", "workloads.py")
    assert actions(init(folder))["pyproject.toml"] == "extended"
    assert (folder / "real.toml").read_text().startswith(THEIRS) and (folder / "pyproject.toml").is_symlink()
    assert (folder / "real.toml").stat().st_mode & 0o777 == 0o640
    assert (folder / "workloads.py").read_text() == "mine" and git(folder, "ls-files") == "workloads.py"
    assert load_project(folder).config.workloads["main"].factory == "autokernel_workloads.py:workload"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (b"", "utf-16-be")],
)
def test_the_config_keeps_its_bytes_encoding_and_line_endings(mark, encoding, newline):
    before = mark + THEIRS.rstrip().replace("\n", newline).encode(encoding)
    after = with_workload(before, "a.py:b")
    assert after.startswith(before) and set(re.findall(r"\r?\n", after.decode(encoding))) == {newline}
    assert parse_pyproject(after)["tool"]["autokernel"]["workloads"]["main"]["factory"] == "a.py:b"


@pytest.mark.parametrize(
    "text",
    [
        'tool = { ruff = { line-length = 99 } } # why\n[project]\nname = "a"\n',
        'tool.ruff.line-length = 99 # why\n[project]\nname = "a"\n',
        '[tool.autokernel]\nagent = "search" # why\n[tool.ruff]\nline-length = 99\n',
        "[tool.autokernel]\nworkloads = {} # why\n[tool.ruff]\nline-length = 99\n",
        "[tool.autokernel.workloads] # why\n[tool.ruff]\nline-length = 99\n",
    ],
)
def test_every_way_to_write_a_table_is_extended(text):
    after = with_workload(text.encode(), "a.py:b")
    tools = parse_pyproject(after)["tool"]
    assert b"# why" in after and tools["ruff"] == {"line-length": 99}
    assert tools["autokernel"]["workloads"]["main"]["factory"] == "a.py:b"


def test_a_project_in_a_subfolder_gets_workflows_at_the_top_and_a_second_is_refused(tmp_path):
    name = "ml: $(touch x) 'a' \"b\" #é"
    folder = new_repository(tmp_path) / name
    folder.mkdir()
    init(folder)
    assert (folder / "workloads.py").is_file() and not (folder / ".github").exists()
    for workflow in NIGHTLY, GATE:
        assert (
            yaml.safe_load((tmp_path / workflow).read_text())["defaults"]["run"]["working-directory"] == name
        )
    assert yaml.safe_load((tmp_path / ACTION).read_text())["inputs"]["project"]["default"] == name
    assert set(actions(init(folder)).values()) == {"unchanged"}
    before = contents(tmp_path)
    assert "already serves" in init(tmp_path, status=2)["error"] and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"pyproject.toml": "[project"}, [], "not valid TOML"),
        ({"pyproject.toml": "tool = 1"}, [], "should be a table"),
        ({"pyproject.toml": THEIRS, ".github": "a file"}, [], "No file was changed"),
        ({}, ["--runner", "h100,a100"], "once for each type"),
        ({}, ["--source", "https://me:hunter2@git.example.invalid/a/b"], "holds a login"),
        ({}, ["--source", "autokernel-ci"], "there is no package at"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(tmp_path, files, options, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    error = init(tmp_path, *options, status=2)["error"]
    assert cause in error and "hunter2" not in error and contents(tmp_path) == before


@pytest.mark.parametrize(
    "values",
    [
        {"runners": ("gpu\n",)},
        {"runners": ("a'b",)},
        {"runners": ("..",)},
        {"runners": ("gpu", "GPU")},
        {"light_runner": "${{ secrets.KEY }}"},
        {"source": "/a/${{ secrets.KEY }}"},
        {"folder": "a\nb"},
        {"device": "cuda; ls"},
        {"minutes": float("nan")},
    ],
)
def test_values_that_a_workflow_cannot_hold_as_text_are_refused(values):
    with pytest.raises(CannotRun):
        WorkflowSettings(**{"source": SOURCE} | values)


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("https://h.invalid/a/b@v1", "git+https://h.invalid/a/b@v1"),
        ("git@h.invalid:a/b.git", "git+ssh://git@h.invalid/a/b.git"),
        ("https://h.invalid/a-1-py3-none-any.whl", "https://h.invalid/a-1-py3-none-any.whl"),
        ("vendor", "./vendor"),
        ("/opt/tool", "/opt/tool"),
    ],
)
def test_a_given_source_is_written_as_pip_reads_it(tmp_path, monkeypatch, given, written):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    assert source.given_source(given, tmp_path) == written


@pytest.fixture
def installed_from(monkeypatch, tmp_path):
    def find(**record):
        found = SimpleNamespace(read_text=lambda name: json.dumps(record) if record else None)
        monkeypatch.setattr(source, "distribution", lambda name: found)
        return source.installed_source(tmp_path / "project")

    return find


def test_the_default_source_is_where_pip_got_the_package_less_any_login(installed_from, tmp_path):
    git_url = installed_from(url="https://me:a@b@h.invalid/a/b?key=c", vcs_info={"commit_id": COMMIT})
    assert git_url == f"git+https://h.invalid/a/b@{COMMIT}"
    assert installed_from(url=(tmp_path / "project/a b").as_uri()) == "./a b"
    with pytest.raises(CannotRun, match="--source"):
        installed_from()


def test_a_clone_stands_for_the_newest_commit_that_its_origin_has(installed_from, tmp_path):
    clone = new_repository(tmp_path / "clone")
    (clone / "a").touch()
    pushed = commit_all(clone)
    assert installed_from(url=clone.as_uri()) == str(clone) and "outside" in source.concern(str(clone))
    git(clone, "remote", "add", "origin", "https://hunter2@h.invalid/a/b.git")
    git(clone, "update-ref", "refs/remotes/origin/main", pushed)
    git(clone, "commit", "--allow-empty", "-m", "Not pushed")
    assert installed_from(url=clone.as_uri()) == f"git+https://h.invalid/a/b.git@{pushed}"
