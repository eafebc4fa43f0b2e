"""The data branch: real repositories, a loopback GitHub, and two real nights."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from github_server import github_server
from scratch_repository import clean_environment
from wasteful import make_project, set_program

from autokernel_ci.github.data_branch import BRANCH, DataBranch
from autokernel_ci.github.remote import Remote
from autokernel_ci.judge import policy
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.config import Project, load_project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import Experiment
from autokernel_ci.project.results import parse_results
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.process import Isolation
from autokernel_ci.search.journal import Journal


def git(folder, *arguments):
    identity = ("-c", "user.name=user", "-c", "user.email=user@example.invalid")
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode().strip()


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder = make_project(tmp_path / "seed")
    set_program(folder, "")
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Add a model")
    with github_server(tmp_path) as server:
        server.connect(folder)
        monkeypatch.delenv("GH_TOKEN", raising=False)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


class Runner:
    """A fresh checkout."""

    def __init__(self, server, name, *options):
        self.folder = server.bare.parents[2] / name
        git(self.folder.parent, "clone", *options, server.bare.as_uri(), name)
        git(self.folder, "remote", "set-url", "origin", server.clone_url)
        self.project, self.repository = load_project(self.folder), Repository.open(self.folder)

    @property
    def data_branch(self):
        return DataBranch(self.repository, self.project)

    def journal(self, site, code="first"):
        problem = SimpleNamespace(target=code, cases=[], run="eager", device=torch.device("cpu"))
        return Journal(self.project.scratch("sites", "cpu", site), problem)

    def work(self, site, *speedups, code="first"):
        """With no speedups, a run that stalls."""
        journal = self.journal(site, code)
        for speedup in [1.0] * (not journal.rows) + list(speedups):
            candidate = Candidate({"kernel.py": f"SPEEDUP = {speedup}".encode()})
            row = Experiment(
                experiment=len(journal.rows),
                tag="agent",
                kernel_type="custom",
                correctness="PASS",
                description=code,
                latency_us=100 / speedup,
                pct_peak=speedup,
                speedup_vs_pytorch=speedup,
                kept=speedup > 1,
                candidate=candidate.digest,
            )
            journal.add(row, candidate)
        journal.end_run(stalled=not speedups)

    def night(self, site, *speedups, code="first"):
        data_branch = self.data_branch
        data_branch.restore()
        self.work(site, *speedups, code=code)
        data_branch.save()
        return data_branch.push()

    def speedups(self, site, code="first"):
        return [row.speedup_vs_pytorch for row in self.journal(site, code).rows[1:]]

    def users_state(self):
        status = git(self.folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch")
        return status, git(self.folder, "diff"), (self.folder / ".git/index").read_bytes()

    def command(self, *arguments, status=0, env=None):
        argv = [sys.executable, "-m", "autokernel_ci", *arguments, "--json"]
        done = subprocess.run(
            argv, cwd=self.folder, env=clean_environment() | (env or {}), capture_output=True
        )
        assert done.returncode == status, done.stderr.decode()
        return json.loads(done.stdout)


def test_a_second_night_in_a_fresh_clone_carries_on_from_the_first(server):
    first = Runner(server, "first")
    config = (first.folder / "pyproject.toml").read_text().replace("compare-", "min-speedup = 1.5\ncompare-")
    (first.folder / "pyproject.toml").write_text(config)
    set_program(
        first.folder,
        """
        KERNEL.write_text(WRONG)
        bench("twice")
        KERNEL.write_text(FAST)
        bench("once")
        sys.exit("out of credit")
        """,
    )
    git(first.folder, "add", "pyproject.toml")
    before = first.users_state()
    report = first.command("nightly", "--minutes=4", "--device=cpu", status=2, env=server.env)
    assert "out of credit" in report["error"] and report["memory"]["pushed"] and report["improvements"]
    assert first.users_state() == before

    second = Runner(server, "second")
    (second.folder / "pyproject.toml").write_text(config)
    set_program(
        second.folder,
        """
        assert KERNEL.read_text() == FAST and "twice" in Path("site.md").read_text()
        KERNEL.write_text(WRONG)
        assert "judged before" in bench("twice, again")
        """,
    )
    report = second.command("nightly", "--minutes=4", "--device=cpu")
    assert not report["memory"]["pushed"] and git(second.folder, "rev-parse", f"{BRANCH}^") == server.tip(
        BRANCH
    )
    assert second.data_branch.push()
    (path,) = (p for p in server.git("ls-tree", "-r", "--name-only", BRANCH).split() if p.endswith(".tsv"))
    rows = parse_results(server.git("show", f"{BRANCH}:{path}").encode(), path)
    assert [row.tag for row in rows] == ["baseline", "agent", "agent", "confirm", "confirm"]
    assert (
        json.loads(server.git("show", f"{BRANCH}:{path.replace('results.tsv', 'state.json')}"))["stalls"] == 1
    )


def test_a_stalled_site_gets_less_time_until_its_code_changes(server):
    for name in "first", "second":
        Runner(server, name).night("norm")
    runner = Runner(server, "third", "--depth=1")
    assert runner.data_branch.restore() == ["cpu/norm"] and runner.data_branch.restore() == []
    assert runner.journal("norm").time_share == 0.25
    assert runner.journal("norm", "changed").time_share == 1


def test_a_runner_that_keeps_its_folder_catches_up_and_loses_nothing(server):
    kept, other = Runner(server, "kept"), Runner(server, "other")
    kept.night("norm", 2)
    other.night("norm", 3)
    kept.night("mlp", 4)
    assert kept.speedups("norm") == [2, 3] and kept.journal("norm").best.literals() == {"SPEEDUP": 3}
    other.night("norm", 5, code="changed")
    kept.work("mlp", 6)
    assert kept.data_branch.restore() == ["cpu/norm"]
    assert kept.speedups("norm", "changed") == [5] and kept.speedups("mlp") == [4, 6]
    assert kept.data_branch.save() == kept.data_branch.save()


def test_two_runners_race(server, monkeypatch):
    slow, quick = Runner(server, "slow"), Runner(server, "quick")
    for runner, speedups in (slow, {"a": 2, "won": 9, "lost": 2}), (quick, {"b": 3, "won": 3, "lost": 8}):
        for site, speedup in speedups.items():
            runner.work(site, speedup)
    commits, push = [slow.data_branch.save(), quick.data_branch.save()], Remote.push

    def overtaken(*arguments, **keywords):
        monkeypatch.setattr(Remote, "push", push)
        assert quick.data_branch.push()
        push(*arguments, **keywords)

    monkeypatch.setattr(Remote, "push", overtaken)
    assert slow.data_branch.push()
    assert set(commits) < set(server.git("rev-list", BRANCH).split())
    for runner in Runner(server, "next"), slow, quick:
        runner.data_branch.restore()
        assert [runner.speedups(site) for site in ("a", "b", "won", "lost")] == [[2], [3], [9], [8]]


def test_only_expected_paths_and_sizes_are_restored(server):
    writer = Runner(server, "writer")
    for site in "good", "large", "damaged", "greedy", "linked":
        writer.work(site, 2)
    repository, tip = writer.repository, writer.data_branch.save()
    entries = repository.entries(tip)
    state = {"version": 1, "key": "", "run_start": None, "stalls": -9}
    entries |= {
        "v1/cpu/good/sitecustomize.py": repository.store(b"print()"),
        "v1/cpu/large/kept/0123456789ab/kernel.py": repository.store(bytes(2**20 + 1)),
        "v1/cpu/damaged/results.tsv": repository.store(b"nonsense"),
        "v1/cpu/greedy/state.json": repository.store(json.dumps(state).encode()),
        "v1/cpu/linked/results.tsv": repository.store(b"../good/results.tsv")._replace(mode="120000"),
        "v2/future": repository.store(b""),
    }
    repository.move_branch(BRANCH, repository.commit_entries(entries, [tip], "Edit"), tip)
    writer.data_branch.push()
    reader = Runner(server, "reader")
    assert reader.data_branch.restore() == ["cpu/good"]
    restored = {path.name for path in (reader.folder / ".autokernel/sites").rglob("*.*")}
    assert restored == {"results.tsv", "state.json", "kernel.py", "values.json"}
    reader.night("damaged", 3)
    assert "v2/future" in reader.repository.entries(server.tip(BRANCH))


def test_without_a_sandbox_no_kernel_is_taken_from_the_branch(server, monkeypatch):
    Runner(server, "first").night("norm", 2)
    runner = Runner(server, "second")
    runner.project = Project(
        runner.folder, runner.project.config.model_copy(update={"require_isolation": True})
    )
    monkeypatch.setattr(policy, "isolation", lambda: Isolation("none"))
    runner.data_branch.restore()
    assert runner.speedups("norm") == [2] and runner.journal("norm").best is None
    runner.data_branch.save()
    assert "/kept/" in git(runner.folder, "ls-tree", "-r", "--name-only", BRANCH)


def test_a_failed_fetch_or_no_remote_stops_nothing_and_a_failed_push_is_reported(server, monkeypatch):
    Runner(server, "first").night("norm", 2)
    runner = Runner(server, "second")
    monkeypatch.setenv("GITHUB_TOKEN", "expired")
    with pytest.raises(CannotRun, match="Authentication failed"):
        runner.night("norm", 3)
    report = runner.command("publish", status=2, env=server.env | {"GITHUB_TOKEN": "expired"})
    assert f"could not push {BRANCH}" in report["error"]
    git(runner.folder, "remote", "remove", "origin")
    assert not runner.night("norm", 4) and runner.speedups("norm") == [2, 3, 4]
    assert git(runner.folder, "rev-list", "--count", BRANCH) == "3"


def test_a_users_branch_of_that_name_is_left_alone(server):
    runner = Runner(server, "first")
    git(runner.folder, "branch", BRANCH)
    with pytest.raises(CannotRun, match="shares history"):
        runner.night("norm", 2)
    with pytest.raises(CannotRun, match="shares history"):
        runner.data_branch.push()
    assert server.tip(BRANCH) is None and runner.repository.resolve(BRANCH) == runner.repository.head()


def test_two_projects_in_one_repository_keep_their_own(server):
    top, inner = Runner(server, "top"), Runner(server, "inner")
    inner.project = load_project(make_project(inner.folder / "vision"))
    top.night("norm", 2)
    inner.night("norm", 3)
    top.data_branch.restore()
    assert (top.speedups("norm"), inner.speedups("norm")) == ([2], [3])
