import functools
import subprocess
import time

import publishing
import pytest
from git_commands import git
from github_server import TOKEN, github_server
from publishing import BRANCH, fresh_clone, night, person_pushes, run, writes

from autokernel_ci.github.pull_requests import PublishFailed, publish
from autokernel_ci.github.remote import Address, Remote, find_address, find_token
from autokernel_ci.project.git import Repository
from autokernel_ci.runtime.errors import CannotRun

server, waits, repository = publishing.server, publishing.waits, publishing.repository


def test_a_nights_branches_merge_together_and_replace_only_their_own_folders(repository):
    first, second = night(repository), night(repository, "rmsnorm.q")
    assert first.name == BRANCH and "1.18× faster" in first.report.read_text()
    assert first.report.with_name("pull_request.md").read_text().startswith("# Make prefill")
    for branch in (second, first):
        git(repository.top, "merge", "--no-edit", branch.name)
    (repository.top / "fast path/kernels/h100/rmsnorm/old.py").write_text("pass")
    git(repository.top, "add", ".")
    git(repository.top, "commit", "-m", "Leave a file")

    night(repository, after=40_000)
    assert git(repository.top, "diff", "--name-status", "--no-renames", "HEAD", BRANCH).splitlines() == [
        "M\tfast path/kernels/h100/rmsnorm/binding.json",
        "D\tfast path/kernels/h100/rmsnorm/old.py",
        "A\tfast path/kernels/sources/custom-9c6fb295b8ef235f/kernel.py",
        "M\tfast path/reports/h100/rmsnorm/improvement.json",
        "M\tfast path/reports/h100/rmsnorm/report.md",
    ]


@pytest.mark.parametrize("changes", [{"site": ".."}, {"site": "a/b"}, {"file": "../other/kernel.py"}])
def test_a_branch_cannot_write_outside_its_folders(repository, changes):
    with pytest.raises(CannotRun):
        night(repository, **changes)
    assert run(repository) == []


def test_a_pull_request_is_opened_once_and_then_updated_in_place(repository, server):
    night(repository)
    (published,) = publish(repository, repository.top / "fast path")
    (pull,) = server.pulls
    assert (published.action, published.url) == ("opened", f"{server.url}/acme/models/pull/1")
    assert (pull.head, pull.base, server.tip(BRANCH)) == (BRANCH, "main", repository.resolve(BRANCH))
    assert f"/blob/{server.tip(BRANCH)}/fast%20path/reports/h100/rmsnorm/roofline.svg?raw=true" in pull.body

    writes(server)
    assert run(repository) == ["unchanged"] and not writes(server)

    night(repository, after=40_000)
    assert run(repository) == ["updated"]
    assert server.pulls == [pull] and "1.28×" in pull.title and server.tip(BRANCH) in pull.body


def test_a_shallow_checkout_publishes_after_main_has_moved(repository, server, tmp_path):
    person_pushes(server, "main")
    git(tmp_path, "clone", "--depth=1", server.bare.as_uri(), "runner")
    runner = Repository.open(tmp_path / "runner")
    git(runner.top, "remote", "set-url", "origin", server.clone_url)
    git(runner.top, "config", f"http.{server.url}/.extraheader", "AUTHORIZATION: basic c3RhbGU=")
    night(runner)
    person_pushes(server, "main")
    assert run(runner) == ["opened"]


def test_a_closed_pull_request_stays_closed(repository, server):
    night(repository)
    run(repository)
    server.pulls[0].state, pushed = "closed", server.tip(BRANCH)
    night(repository, after=40_000)
    assert run(repository) == ["left closed"]
    assert len(server.pulls) == 1 and server.tip(BRANCH) == pushed


def test_after_a_squash_merge_only_a_new_gain_opens_another(repository, server):
    night(repository)
    run(repository)
    server.squash_merge(server.pulls[0])
    assert run(repository) == ["already merged"]
    git(repository.top, "pull", str(server.bare), "main")
    night(repository, after=40_000, source=43_500)
    assert run(repository) == ["already merged"]
    night(repository, after=40_000)
    assert run(repository) == ["opened"] and len(server.pulls) == 2


def test_a_persons_commit_is_never_overwritten(repository, server):
    night(repository)
    run(repository)
    theirs = person_pushes(server, BRANCH)
    night(repository, after=40_000)
    assert run(repository) == ["left alone"]
    assert server.tip(BRANCH) == theirs and "1.18×" in server.pulls[0].title


def test_a_push_that_races_ours_wins(repository, server):
    night(repository)
    run(repository)
    seen, theirs = server.tip(BRANCH), []
    server.before_push = lambda: theirs.append(person_pushes(server, BRANCH))
    night(repository, after=40_000)
    assert run(repository) == ["left alone"]
    with pytest.raises(CannotRun, match="someone else pushed"):  # and one that came just before
        Remote(repository, server.url, TOKEN).push(BRANCH, repository.resolve(BRANCH), expected=seen)
    assert [server.tip(BRANCH)] == theirs and "1.18×" in server.pulls[0].title


def test_unpushed_commits_are_not_dragged_along(repository, server):
    git(repository.top, "commit", "--allow-empty", "-m", "Private")
    night(repository)
    with pytest.raises(CannotRun, match="not on origin's main"):
        run(repository)
    assert server.tip(BRANCH) is None


def test_one_failure_does_not_stop_the_rest_and_can_be_retried(repository, server):
    night(repository, "mlp")
    night(repository)
    server.fail("POST", 403, "GitHub Actions is not permitted to create or approve pull requests.")
    with pytest.raises(PublishFailed, match=r"h100/mlp.*Allow GitHub Actions to create") as failure:
        run(repository)
    assert [item.branch for item in failure.value.published] == [BRANCH]
    assert run(repository) == ["opened", "unchanged"]


def test_where_actions_may_not_open_pull_requests_another_runner_can_finish(repository, server):
    server.actions_may_open_pulls = False
    night(repository)
    with pytest.raises(PublishFailed, match="Allow GitHub Actions to create"):
        run(repository)
    pushed, server.actions_may_open_pulls = server.tip(BRANCH), True

    person_pushes(server, "main")
    runner = fresh_clone(server)
    night(runner)
    writes(server)
    assert run(runner) == ["opened"] and writes(server) == ["POST pulls"]
    assert runner.resolve(BRANCH) != pushed and pushed in server.pulls[0].body


def test_a_failure_between_the_push_and_the_edit_is_mended(repository, server):
    night(repository)
    run(repository)
    night(repository, after=40_000)
    server.fail("PATCH", 503, "Unavailable", times=3)
    with pytest.raises(PublishFailed, match="Nothing is lost"):
        run(repository)
    writes(server)
    assert run(repository) == ["updated"] and writes(server) == ["PATCH 1"]
    assert "1.28×" in server.pulls[0].title


def test_a_read_only_token_changes_nothing_and_the_fix_is_named(repository, server, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", server.read_token)
    night(repository)
    with pytest.raises(PublishFailed, match="contents: write"):
        run(repository)
    assert Remote(repository, server.url, server.read_token).fetch(BRANCH) is None and not server.pulls


def test_a_lost_answer_opens_no_duplicate(repository, server):
    night(repository)
    server.fail("POST", 502, "Server Error", after=True)
    assert run(repository, labels=["perf"]) == ["opened"]
    assert [pull.labels for pull in server.pulls] == [["perf"]]


def test_both_rate_limits_are_waited_out_when_that_is_short(repository, server, waits):
    night(repository)
    hourly = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time()) + 80)}
    server.fail("GET", 403, "API rate limit exceeded for installation", headers=hourly, path="/pulls")
    server.fail("POST", 403, "You have exceeded a secondary rate limit", headers={"Retry-After": "30"})
    assert run(repository) == ["opened"]
    assert len(waits) == 2 and 4 < waits[0] <= 80 and waits[1] == 30


@pytest.mark.parametrize(
    ("status", "headers", "message", "expected_waits"),
    [
        (502, {}, "answered 502.*again", [1, 4]),
        (429, {"Retry-After": "100"}, "again in 2 min", [100]),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "9999999999"}, "again in", []),
        (403, {}, "pull-requests: write", []),
        (401, {}, "expired", []),
        (404, {}, "acme/models exists", []),
    ],
)
def test_failures_are_bounded_and_name_the_fix(
    repository, server, waits, status, headers, message, expected_waits
):
    server.fail("GET", status, f"Refused {TOKEN}", times=20, headers=headers)
    with pytest.raises(CannotRun, match=message) as failure:
        run(repository, [BRANCH])
    assert waits == expected_waits and TOKEN not in str(failure.value)


def test_the_token_reaches_no_command_line_and_no_file(repository, tmp_path, monkeypatch):
    def record(start, command, **options):
        commands.append(" ".join(command))
        return start(command, **options)

    commands = []
    git(repository.top, "config", "credential.helper", f"store --file={tmp_path}/credentials")
    monkeypatch.setenv("GIT_TRACE", str(tmp_path / "trace"))
    monkeypatch.setattr(subprocess, "run", functools.partial(record, subprocess.run))
    night(repository)
    assert run(repository) == ["opened"]
    assert any("--force-with-lease" in command for command in commands) and TOKEN not in "".join(commands)
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]


def test_the_token_is_not_offered_to_another_server(repository, tmp_path):
    night(repository)
    with github_server(tmp_path / "other") as other:
        git(repository.top, "remote", "set-url", "origin", other.clone_url)
        with pytest.raises(CannotRun):
            run(repository)
    assert {authorization for _, _, authorization in other.requests} == {None}


def test_what_is_missing_is_named(repository, monkeypatch):
    git(repository.top, "branch", "autokernel/h100/empty")
    with pytest.raises(CannotRun, match=r"(?s)not a branch name.*no such local.*improvement.json is not on"):
        run(repository, ["main", BRANCH, "autokernel/h100/empty"])
    git(repository.top, "remote", "remove", "origin")
    with pytest.raises(CannotRun, match="no remote called origin"):
        run(repository, [BRANCH])
    monkeypatch.setenv("GITHUB_TOKEN", "")
    with pytest.raises(CannotRun, match="needs a token"):
        run(repository, [BRANCH])
    monkeypatch.setenv("GH_TOKEN", "second\n")
    assert find_token() == "second"


def test_the_repository_is_read_from_the_remotes_url(repository, server, monkeypatch):
    monkeypatch.delenv("GITHUB_REPOSITORY")
    monkeypatch.delenv("GITHUB_SERVER_URL")
    expected = Address(server.url, f"{server.url}/api/v3", "acme/models")
    for url in (server.clone_url, "git@127.0.0.1:acme/models.git", "ssh://git@127.0.0.1:22/acme/models/"):
        git(repository.top, "remote", "set-url", "origin", url)
        assert find_address(repository) == expected
    git(repository.top, "remote", "set-url", "origin", str(server.bare))
    with pytest.raises(CannotRun, match="set GITHUB_REPOSITORY"):
        find_address(repository)


@pytest.mark.parametrize("given", ["SERVER", "API"])
def test_one_enterprise_address_implies_the_other(repository, server, monkeypatch, given):
    name, other = f"GITHUB_{given}_URL", "GITHUB_API_URL" if given == "SERVER" else "GITHUB_SERVER_URL"
    monkeypatch.delenv(other)
    for site, api in (
        ("https://git.acme.example", "https://git.acme.example/api/v3"),
        ("https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("https://github.com", "https://api.github.com"),
        (server.url, server.env["GITHUB_API_URL"]),
    ):
        monkeypatch.setenv(name, (site if given == "SERVER" else api) + "/")
        assert find_address(repository) == Address(site, api, "acme/models")

    night(repository)  # the loopback server is laid out as Enterprise Server is
    assert run(repository) == ["opened"]
    assert f"({server.url}/acme/models/blob/" in server.pulls[0].body
