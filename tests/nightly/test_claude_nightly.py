"""`nightly` with the `claude` agent, as a user runs it, against a loopback server."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from forked_command import run_forked
from messages_server import KEY, MODEL, Failure, MessagesServer, Reply, call, says

from autokernel_ci.project.results import parse_results

CONFIG = """
[tool.autokernel]
compare-compile = false
prices = { input = 4.0, output = 20.0 }
[tool.autokernel.workloads.tiny]
factory = "tiny.py:build"
"""
WORKLOAD = """
import torch


class Wasteful(torch.nn.Module):
    def forward(self, x):
        return torch.cat([torch.tanh(row) + row for row in x.split(1)])


def build(device):
    return Wasteful().to(device), (torch.randn(96, 64, device=device),)
"""
LAUNCHER = """
from autokernel_ci import load_native

library = load_native(__file__)


def kernel_fn(module, x):
    return x
"""
WRONG = """
import os
import torch


def kernel_fn(module, x):
    assert not any("ANTHROPIC" in name or "sk-ant" in value for name, value in os.environ.items())
    return torch.tanh(x) - x
"""


def git(folder, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *args], cwd=folder, check=True, capture_output=True).stdout


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "pyproject.toml").write_text(CONFIG)
    (tmp_path / "tiny.py").write_text(WORKLOAD)
    for command in (["init"], ["add", "."], ["commit", "-m", "A model"]):
        git(tmp_path, *command)
    return tmp_path


def nightly(repository, server, key, *options):
    """Whatever happens, the key is in no output, file or git object."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ANTHROPIC_", "GITHUB_", "GH_")) and not name.lower().endswith("_proxy")
    }
    env |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": key, "OMP_NUM_THREADS": "1"}
    done = run_forked(["nightly", "--minutes", 5, "--device", "cpu", *options], repository, env, timeout=330)
    files = [path.read_bytes() for path in repository.rglob("*") if path.is_file()]
    objects = git(repository, "cat-file", "--batch-all-objects", "--batch")
    assert not any(key.encode() in data for data in [*files, objects, (done.stdout + done.stderr).encode()])
    return done


def write(name, content):
    return call("write_file", name=name, content=content)


def edit(old, new):
    return call("edit_file", name="kernel.py", old=old, new=new)


def experiment(description):
    return call("experiment", description=description)


CONVERSATION = [
    Reply([write("kernel.py", LAUNCHER), write("kernel.cpp", "int f() { return oops; }"), experiment("C++")]),
    Reply([write("kernel.cpp", ""), write("kernel.py", WRONG), experiment("all rows at once")]),
    Reply([edit("torch.tanh(x) - x", "[module.forward(x) for _ in range(3)][0]"), experiment("thrice")]),
    Reply(
        [
            edit("[module.forward(x) for _ in range(3)][0]", f"torch.tanh(x) + x  # {KEY}"),
            experiment(f"the right sign, {KEY}"),
        ]
    ),
]


def test_a_conversation_through_three_bad_kernels_ends_in_a_branch(repository):
    with MessagesServer() as server:
        server.script = [*CONVERSATION, says("One pass is left.")]
        done = nightly(repository, server, KEY, "--json")
    assert done.returncode == 0 and not server.rejected, done.stderr
    answers = [server.results(index)[-1]["content"] for index in (1, 2, 3)]
    assert "CRASH" in answers[0] and "oops" in answers[0]
    assert "FAIL" in answers[1] and "REVERTED" in answers[2]

    (improvement,) = json.loads(done.stdout)["improvements"]
    assert improvement["speedup"] > 2
    branch, folder = improvement["branch"], improvement["branch"].removeprefix("autokernel/")
    assert b"torch.tanh(x) + x" in git(repository, "show", branch, "--", "kernels/sources")
    rows = parse_results(git(repository, "show", f"{branch}:reports/{folder}/results.tsv"), "results.tsv")
    verdicts = [(row.correctness, row.kept) for row in rows[1:]]
    assert verdicts == [("CRASH", False), ("FAIL", False), ("PASS", False), ("PASS", True), ("PASS", True)]

    body = Path(improvement["report"]).with_name("pull_request.md").read_text()
    output = 200 * len(server.usage)
    prompt = sum(count or 0 for usage in server.usage for count in usage.values()) - output
    assert f"{prompt:,} input tokens" in body and f"{output:,} output tokens of `{MODEL}`" in body
    assert "$0." in body


def test_a_bad_key_is_not_a_night_that_found_nothing(repository):
    with MessagesServer() as server:
        done = nightly(repository, server, "sk-ant-made-up-and-revoked")
    assert done.returncode == 2 and len(server.rejected) == 1
    assert "401" in done.stderr and "Set ANTHROPIC_API_KEY" in done.stderr
    assert "the search was cut short" in done.stdout and "nothing made" not in done.stdout


def test_work_from_before_a_spend_limit_still_becomes_a_branch(repository):
    with MessagesServer() as server:
        server.script = [
            Reply([write("kernel.py", WRONG.replace("- x", "+ x")), experiment("all rows at once")]),
            Failure(429, "rate_limit_error", f"{KEY} is spent", "enforced_spend_limit_reached"),
        ]
        done = nightly(repository, server, KEY, "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 2 and "Raise the spend limit" in result["error"], done.stderr
    assert result["improvements"][0]["branch"].encode() in git(repository, "branch")
