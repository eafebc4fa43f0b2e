import os

import pytest
from git_commands import git

from autokernel_ci.project.git import Repository
from autokernel_ci.runtime.errors import CannotRun

BRANCH = "autokernel/cpu/mlp"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    top = tmp_path / "my models"
    for name in ("model.py", "kernels/mlp/old.py", "kernels/mlp2/kernel.py"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("original\n")
    git(top, "init", "-b", "main")
    git(top, "config", "user.useConfigOnly", "true")
    git(top, "add", ".")
    git(top, "commit", "-m", "Start")
    return Repository.open(top)


def commit(repository, branch=BRANCH, content=b"fast\r\n"):
    return repository.commit_files(branch, "HEAD", {"kernels/mlp/new.py": content}, "Add", ["kernels/mlp"])


def test_open_finds_the_top_from_a_subfolder(repository):
    assert Repository.open(repository.top / "kernels" / "mlp") == repository
    assert repository.head() == git(repository.top, "rev-parse", "HEAD")


def test_open_names_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(CannotRun, match="not in a git repository"):
        Repository.open(tmp_path)
    git(tmp_path, "init")
    with pytest.raises(CannotRun, match="no commit yet"):
        Repository.open(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CannotRun, match="git is not installed"):
        Repository.open(tmp_path)


def test_uncommitted_changes_are_found_without_rewriting_the_index(repository):
    index = (repository.top / ".git/index").read_bytes()
    (repository.top / "untracked.txt").write_text("x")
    os.utime(repository.top / "model.py", (1, 1))
    assert not repository.has_uncommitted_changes()
    (repository.top / "model.py").write_text("edited\n")
    assert repository.has_uncommitted_changes()
    assert (repository.top / ".git/index").read_bytes() == index


def test_a_commit_leaves_the_users_work_alone_whatever_their_settings(repository):
    top = repository.top
    (top / "model.py").write_text("staged\n")
    git(top, "add", "model.py")
    (top / "model.py").write_text("unstaged\n")
    (top / ".gitignore").write_text("kernels/\n")
    git(top, "config", "commit.gpgSign", "true")
    git(top, "config", "core.autocrlf", "true")
    (top / ".git/hooks").mkdir(exist_ok=True)
    (top / ".git/hooks/reference-transaction").write_text("#!/bin/sh\nexit 1\n")
    (top / ".git/hooks/reference-transaction").chmod(0o755)
    head, index = repository.head(), (top / ".git/index").read_bytes()

    made = commit(repository)

    assert (repository.head(), (top / ".git/index").read_bytes()) == (head, index)
    assert (top / "model.py").read_text() == "unstaged\n" and not (top / "kernels/mlp/new.py").exists()
    assert git(top, "rev-parse", BRANCH, f"{BRANCH}^").split() == [made, head]
    changes = git(top, "diff", "--name-status", "--no-renames", head, made)
    assert changes.split() == ["A", "kernels/mlp/new.py", "D", "kernels/mlp/old.py"]
    assert repository.read_file(made, "kernels/mlp/new.py") == b"fast\r\n"


def test_a_sparse_checkout_loses_no_files(repository):
    git(repository.top, "sparse-checkout", "set", "--sparse-index", "docs")
    files = git(repository.top, "ls-tree", "-r", "--name-only", commit(repository))
    assert files.split() == ["kernels/mlp/new.py", "kernels/mlp2/kernel.py", "model.py"]


def test_our_own_branch_is_replaced_even_after_its_base_was_amended(repository):
    commit(repository)
    git(repository.top, "commit", "--amend", "-m", "Start again")
    commit(repository, content=b"faster")
    assert git(repository.top, "rev-parse", f"{BRANCH}^") == repository.head()
    assert repository.unmerged_branches("autokernel/") == [BRANCH]


def test_a_branch_checked_out_in_another_worktree_is_not_moved(repository, tmp_path):
    commit(repository)
    git(repository.top, "worktree", "add", str(tmp_path / "review"), BRANCH)
    with pytest.raises(CannotRun, match="is checked out"):
        commit(repository)


@pytest.mark.parametrize("options", [[], ["--amend"]])
def test_a_persons_commit_is_kept_until_it_is_merged(repository, options):
    commit(repository)
    git(repository.top, "switch", BRANCH)
    git(repository.top, "commit", "--allow-empty", *options, "-m", "Tidy")
    git(repository.top, "switch", "main")
    with pytest.raises(CannotRun, match="not ours"):
        commit(repository)
    git(repository.top, "merge", BRANCH)
    assert repository.unmerged_branches("autokernel/") == []
    assert commit(repository, content=b"faster") == repository.resolve(BRANCH)


@pytest.mark.parametrize("path", ["../outside", "/absolute", ".git/config", "", "model.py/kernel.py"])
def test_paths_that_escape_or_displace_a_file_are_refused(repository, path):
    with pytest.raises(CannotRun):
        repository.commit_files(BRANCH, "HEAD", {path: b""}, "Add")
    assert repository.resolve(BRANCH) is None


def test_bad_names_are_refused(repository):
    with pytest.raises(CannotRun, match="not a valid branch name"):
        commit(repository, "autokernel/a..b")
    with pytest.raises(CannotRun, match="not a commit"):
        repository.commit_files(BRANCH, "nowhere", {}, "Add")
