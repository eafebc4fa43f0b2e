"""Two nights and three pull requests: the workflows that `init` writes, run by `act` on the real commands."""

import json
import sys
from types import SimpleNamespace

import pytest
import wasteful
from act_runner import Act
from github_server import NAME, OWNER, READ_TOKEN, TOKEN, github_server
from workflow_tools import commit_all, git, init, new_repository

from autokernel_ci.setup.workflows import GATE, NIGHTLY

CONFIG = f"""
[tool.autokernel]
agent = "command"
agent-command = [{json.dumps(sys.executable)}, "agent.py"]
compare-compile = false
require-isolation = false
gate.threshold = 0.5
[tool.autokernel.workloads.tiny]
factory = "model.py:build"
"""
AGENT = f'open("kernel.py", "w").write({wasteful.FAST!r})'
MODEL = wasteful.MODEL.replace("nn.Linear(8, 64), ", "").replace("256, 8", "256, 64")  # one site, so one job
SLOW = MODEL.replace("Wasteful())", "Wasteful(), *(nn.Tanh() for _ in range(40)))")
NIGHT = dict.fromkeys(("plan", "matrix", "optimize", "verify", "publish"), "success")


@pytest.fixture(scope="module")
def github(tmp_path_factory):
    """After the first night, which an App published: the workflow's own token could only read."""
    folder = tmp_path_factory.mktemp("act")
    work = new_repository(folder / "work")
    for name, text in {"pyproject.toml": CONFIG, "model.py": MODEL, "agent.py": AGENT}.items():
        (work / name).write_text(text)
    init(work, "--device", "cpu", "--minutes", "5")
    commit = commit_all(work)
    with github_server(folder) as server:
        server.connect(work)
        act = Act(folder, server, work)
        secrets = {"GITHUB_TOKEN": READ_TOKEN, "AUTOKERNEL_APP_KEY": TOKEN}
        night = act.run(
            NIGHTLY, "schedule", commit, secrets=secrets, variables={"AUTOKERNEL_APP_CLIENT_ID": "1"}
        )
        assert night.results == NIGHT, night.log
        yield SimpleNamespace(server=server, act=act, work=work, night=night)


def kernel_pull(server):
    (pull,) = (pull for pull in server.pulls if pull.head.endswith("/tiny.Wasteful"))
    return pull


def gate(github, branch, files):
    """Opens a pull request that changes `files`, on a main that has the kernel, and runs its check."""
    server, work = github.server, github.work
    if kernel_pull(server).state == "open":
        server.merge(kernel_pull(server))
    git(work, "pull", "--quiet", server.bare, "main")
    git(work, "switch", "--quiet", "--create", branch)
    for name, text in files.items():
        (work / name).write_text(text)
    head = commit_all(work)
    git(work, "push", "--quiet", server.bare, branch)
    git(work, "switch", "--quiet", "main")
    pull = server.open(branch)
    merge = server.git("commit-tree", "-p", "main", "-p", head, "-m", "Merge", f"{head}^{{tree}}")
    server.git("update-ref", f"refs/pull/{pull.number}/merge", merge)
    described = {
        "number": pull.number,
        "head": {"ref": branch, "sha": head, "repo": {"full_name": f"{OWNER}/{NAME}"}},
        "base": {"ref": "main", "sha": server.tip("main")},
        "user": {"login": pull.author},
        "labels": [],
    }
    event = {"action": "opened", "number": pull.number, "pull_request": described}
    run = github.act.run(GATE, "pull_request", merge, event, secrets={"GITHUB_TOKEN": TOKEN})
    report = run.artifacts / "gate-gpu/gpu/gate.json"
    return pull, run, json.loads(report.read_text()) if report.exists() else None


def test_night_one_opens_a_pull_request_and_draws_the_dashboard(github):
    pull = kernel_pull(github.server)
    assert pull.state == "open" and "faster" in pull.title
    (kernel,) = github.server.git("ls-tree", "-r", "--name-only", pull.head, "kernels/sources").splitlines()
    assert github.server.git("show", f"{pull.head}:{kernel}") == wasteful.FAST.strip()
    assert github.server.tip("main") == git(github.work, "rev-parse", "HEAD")
    assert "tiny.Wasteful" in (github.night.artifacts / "dashboard/index.html").read_text()


def test_night_two_opens_no_duplicate_and_pushes_only_the_data_branch(github):
    server = github.server

    def state():
        return [(pull.head, pull.state, pull.body, server.tip(pull.head)) for pull in server.pulls]

    before, branches, data = state(), server.git("branch"), server.tip("autokernel-data")
    night = github.act.run(NIGHTLY, "workflow_dispatch", server.tip("main"), secrets={"GITHUB_TOKEN": TOKEN})
    assert night.results == NIGHT, night.log
    assert (state(), server.git("branch")) == (before, branches)
    assert data and server.git("rev-list", f"{data}..autokernel-data")


def test_after_the_merge_a_harmless_change_passes_the_gate(github):
    _, run, report = gate(github, "harmless", {"model.py": MODEL + "# A remark.\n"})
    assert run.results == dict.fromkeys(("changes", "measure", "comment", "verdict"), "success"), run.log
    assert report["verdict"] == "pass" and report["workloads"]


def test_a_change_to_the_docs_passes_with_no_gpu_runner(github):
    _, run, _ = gate(github, "docs", {"README.md": "Words."})
    assert run.results == {"changes": "success", "verdict": "success"}, run.log


def test_a_slow_change_fails_the_gate_and_gets_the_comment(github):
    pull, run, report = gate(github, "slow", {"model.py": SLOW})
    expected = {"changes": "success", "measure": "failure", "comment": "success", "verdict": "failure"}
    assert run.results == expected and report["verdict"] == "regression", run.log
    (comment,) = pull.comments
    assert "tiny" in comment.body and "regression" in comment.body
