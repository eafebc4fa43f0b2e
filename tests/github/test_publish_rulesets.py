"""Publishing where GitHub requires signed commits, and after a workflow has changed during the night."""

import shutil
import subprocess

import publishing
import pytest
from git_commands import git
from github_server import PERSON
from made_up_nights import night as night_record
from publishing import (
    BRANCH,
    ROOT,
    commit_to_main,
    fresh_clone,
    night,
    person_pushes,
    pull_status,
    run,
    writes,
)

from autokernel_ci.github.data_branch import BRANCH as DATA
from autokernel_ci.github.data_branch import DataBranch
from autokernel_ci.project.config import Config, Project
from autokernel_ci.runtime.errors import CannotRun

server, waits, repository = publishing.server, publishing.waits, publishing.repository
WORKFLOW, BASELINES = ".github/workflows/ci.yml", "autokernel/baselines/h100"


def is_signed(server, branch=BRANCH):
    return "\ngpgsig " in server.git("cat-file", "commit", branch)


def same_files(repository, server, branch=BRANCH):
    return server.git("rev-parse", f"{branch}^{{tree}}") == repository.git("rev-parse", f"{branch}^{{tree}}")


@pytest.mark.parametrize("rule", ["main", "autokernel/*", "*", "classic", "none"])
def test_a_commit_is_signed_where_a_rule_may_require_it(repository, server, rule):
    server.signed_branches, server.classic_protection = [rule], rule == "classic"
    night(repository)
    assert run(repository) == ["opened"] and is_signed(server) == (rule != "none")
    assert same_files(repository, server) and server.git("rev-parse", f"{BRANCH}^") == server.tip("main")
    assert f"/blob/{server.tip(BRANCH)}/" in server.pulls[0].body
    writes(server)
    assert run(repository) == ["unchanged"] and not writes(server)


def test_a_signed_pull_request_stays_ours_until_a_person_commits(repository, server):
    server.signed_branches = ["*"]
    night(repository)
    run(repository)
    later = fresh_clone(server)
    assert not pull_status(later).blocked and "rmsnorm" in pull_status(later).open
    night(later, after=30_000, file="kernel.cu")
    assert run(later) == ["updated"] and is_signed(server) and same_files(later, server)

    signed, message = server.tip(BRANCH), server.git("log", "-1", "--format=%B", BRANCH)
    amended = server.git("commit-tree", "-p", "main", "-m", message, "main^{tree}")
    server.git("update-ref", f"refs/heads/{BRANCH}", amended)
    assert "a person's commit" in pull_status(later).blocked["rmsnorm"]
    server.git("update-ref", f"refs/heads/{BRANCH}", signed)
    theirs = person_pushes(server, BRANCH)
    night(later, after=20_000)
    assert (
        run(later) == ["left alone"] and server.tip(BRANCH) == theirs and "rmsnorm" in pull_status(later).open
    )


def test_a_new_rule_gets_an_open_pull_request_signed_and_then_it_can_be_merged(repository, server):
    night(repository)
    run(repository)
    server.signed_branches = ["main"]
    assert run(repository) == ["updated"] and is_signed(server) and len(server.pulls) == 1
    server.merge(server.pulls[0])
    assert run(repository) == ["already merged"]


def test_a_signed_maintenance_branch_removes_files_and_stays_closed_once_obsolete(repository, server):
    commit_to_main(repository, server, "old/kernel.py", "pass")
    server.signed_branches, files = ["*"], {"bytes": b"\xff\x00", "empty": b""}
    commit = repository.commit_files(BASELINES, "HEAD", files, "Title\n\nAutokernel-News: 1\n", ["old"])
    assert (
        run(repository) == ["opened"]
        and is_signed(server, BASELINES)
        and same_files(repository, server, BASELINES)
    )
    assert "Autokernel" not in server.pulls[0].body and run(repository) == ["unchanged"]
    assert run(repository, [], {BASELINES: "it is over"}) == ["closed"]
    repository.move_branch(BASELINES, commit, None)
    assert run(repository) == ["left closed"]


def test_the_data_branch_is_signed_too(repository, server):
    server.signed_branches = ["*"]
    for day, clone in enumerate((repository, fresh_clone(server), repository)):
        data_branch = DataBranch(clone, Project(clone.top, Config()))
        data_branch.save([night_record(day)])
        assert data_branch.push() and is_signed(server, DATA) and clone.resolve(DATA) == server.tip(DATA)
    assert len(data_branch.history().nights) == 3


def test_a_persons_token_signs_with_their_key_or_names_the_fix(repository, server, tmp_path):
    server.signed_branches, server.login = ["main"], PERSON
    night(repository)
    with pytest.raises(CannotRun, match="GitHub does not sign for a person's token"):
        run(repository)
    assert not server.tip(BRANCH)
    keygen = shutil.which("ssh-keygen") or pytest.skip("needs ssh-keygen")
    subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    settings = {"gpg.format": "ssh", "user.signingkey": f"{tmp_path}/key", "commit.gpgsign": "true"}
    for name, value in (settings | {"user.name": PERSON, "user.email": "person@example.invalid"}).items():
        git(repository.top, "config", name, value)
    assert run(repository) == ["opened"] and is_signed(server) and not pull_status(repository).blocked


def test_a_plan_with_no_rulesets_publishes_as_usual(repository, server):
    server.fail(
        "GET", 403, "Upgrade to GitHub Pro or make this repository public", path="rules/branches/main"
    )
    night(repository)
    assert run(repository) == ["opened"] and server.tip(BRANCH) == repository.resolve(BRANCH)


@pytest.fixture
def overtaken(repository, server):
    """A night has made its branch. The function then changes a file on the default branch."""
    commit_to_main(repository, server, WORKFLOW, "on: push")
    night(repository)
    server.guards_workflows, other = True, fresh_clone(server, "other")
    return lambda path: commit_to_main(other, server, path, "edited")


@pytest.mark.parametrize("rule", ["none", "*"])
def test_a_workflow_edited_during_the_night_does_not_block_the_push(repository, server, overtaken, rule):
    server.signed_branches = [rule]
    overtaken(WORKFLOW)
    assert run(repository) == ["opened"] and is_signed(server) == (rule == "*")
    assert server.git("rev-parse", f"{BRANCH}^") == server.tip("main")
    assert server.git("diff", "main", BRANCH) == repository.git("diff", "main", BRANCH).strip()
    assert f"/blob/{server.tip(BRANCH)}/" in server.pulls[0].body and run(repository) == ["unchanged"]


def test_any_other_edit_leaves_the_branch_on_the_commit_that_was_measured(repository, server, overtaken):
    overtaken("model.py")
    assert run(repository) == ["opened"] and server.tip(BRANCH) == repository.resolve(BRANCH)


def test_an_edit_to_the_kernel_as_well_is_not_undone_and_the_error_names_the_workflow(
    repository, server, overtaken
):
    overtaken(WORKFLOW)
    overtaken(f"{ROOT}/kernels/h100/rmsnorm/binding.json")
    with pytest.raises(
        CannotRun, match=rf"a workflow has changed on the default branch.*{WORKFLOW}"
    ) as raised:
        run(repository)
    assert "contents: write" not in str(raised.value) and not server.tip(BRANCH)
