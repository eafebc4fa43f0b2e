"""`doctor`, in a repository that `init` set up, and against a repository's settings on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from workflow_tools import commit_all, git, init, new_repository, run_json

from autokernel_ci.github.remote import Address
from autokernel_ci.project.git import Repository
from autokernel_ci.setup.github_settings import RepositorySettings
from autokernel_ci.setup.installed import Advice, check_workflows
from autokernel_ci.setup.workflows import ACTION, CHECK, GATE

TOKEN, NAME = "loopback-token-0123456789", "acme/models"
PERMISSIONS, FORKS = "/actions/permissions/workflow", "/actions/permissions/fork-pr-contributor-approval"
RULE = {"type": "required_status_checks", "parameters": {"required_status_checks": [{"context": CHECK}]}}


def runners(status):
    return {"total_count": 1, "runners": [{"status": status, "labels": [{"name": "GPU"}]}]}


@pytest.fixture
def github():
    """A public repository with every setting right. A number in place of an answer is a status."""
    answers = {
        "": {"default_branch": "main", "private": False},
        PERMISSIONS: {"can_approve_pull_request_reviews": True},
        FORKS: {"approval_policy": "all_external_contributors"},
        "/actions/runners": runners("online"),
        "/rules/branches/main": [{"type": "deletion"}, RULE],
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(self.path.partition("?")[0].removeprefix(f"/api/v3/repos/{NAME}"), 404)
            answer = answer if self.headers["Authorization"] == f"token {TOKEN}" else 401
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"message": "No"} if isinstance(answer, int) else answer).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}"
        yield SimpleNamespace(answers=answers, address=Address(url, f"{url}/api/v3", NAME))
        http.shutdown()


def doctor(folder, status, env=None):
    checks = run_json(folder, "doctor", "--device", "cpu", status=status, env=env)["checks"]
    return {check["name"]: (check["status"], check["detail"]) for check in checks}


def test_what_init_writes_runs_and_passes(tmp_path, github):
    init(new_repository(tmp_path))
    commit_all(tmp_path)
    git(tmp_path, "remote", "add", "origin", f"{github.address.server}/{NAME}")
    checks = doctor(tmp_path, 0, {"GITHUB_TOKEN": TOKEN, "GITHUB_SERVER_URL": github.address.server})
    assert list(checks)[:7] == [
        *("device", "C++ compiler", "CUDA compiler", "isolation", "config", "git", "GitHub token")
    ]
    assert "ran one inference step" in checks["workload main"][1] and "required check" in checks
    assert {status for status, _ in list(checks.values())[4:]} == {"ok"}
    assert TOKEN not in str(checks) and git(tmp_path, "status", "--porcelain") == ""


def test_each_fault_is_named_and_none_hides_another(tmp_path):
    (new_repository(tmp_path) / "models.py").write_text(
        "def broken(device):\n    raise OSError('no weights')"
    )
    (tmp_path / "pyproject.toml").write_text(
        '[tool.autokernel]\nagent = "command"\nagent-command = ["absent-program"]\n'
        'workloads.a = { factory = "models.py:broken" }\n'
        'workloads.b = { factory = "models.py:broken", run = "cuda-graph" }\n'
    )
    commit_all(tmp_path)
    checks = doctor(tmp_path, 2, {"CXX": "absent-compiler"})
    for name, status, words in (
        ("C++ compiler", "error", "install g++"),
        ("workload a", "error", "no weights (models.py:2)"),
        ("workload b", "warning", "needs a GPU"),
        ("agent", "warning", "absent-program"),
        ("workflows", "warning", "autokernel-ci init"),
        ("GitHub token", "warning", "GITHUB_TOKEN"),
    ):
        assert checks[name][0] == status and words in checks[name][1]


def test_workflows_that_could_not_run(tmp_path):
    def advice(folder=tmp_path):
        with pytest.raises(Advice) as raised:
            check_workflows(Repository(tmp_path), folder)
        return str(raised.value)

    init(new_repository(tmp_path), "--source", "/opt/tool")
    assert f"Set `source` in {ACTION}" in advice() and f"Commit {GATE}" in advice()
    commit_all(tmp_path)
    assert "Commit" not in advice() and "working-directory to moved" in advice(tmp_path / "moved")
    (tmp_path / ACTION).unlink()
    assert f"need {ACTION}" in advice()


@pytest.mark.parametrize(
    ("changes", "check", "fix"),
    [
        ({PERMISSIONS: {"can_approve_pull_request_reviews": False}}, "pull_requests", "Turn on"),
        ({PERMISSIONS: 403}, "pull_requests", "administrator's token"),
        ({PERMISSIONS: 502}, "pull_requests", "answered 502"),
        ({FORKS: {"approval_policy": "first_time_contributors"}}, "forks", "Require approval"),
        ({"/rules/branches/main": []}, "required_check", f'Require "{CHECK}"'),
        ({"/actions/runners": runners("offline")}, "runners", "label gpu"),
        ({"/actions/variables/AUTOKERNEL_RUNNERS": {"value": '["gpu", "a100"]'}}, "runners", "label a100"),
        ({"/actions/variables/AUTOKERNEL_RUNNERS": {"value": '"gpu", "a100"'}}, "runners", "a JSON list"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(github, changes, check, fix):
    github.answers.update(changes)
    with pytest.raises(Advice, match=fix):
        getattr(RepositorySettings(github.address, TOKEN), check)(*[["gpu"]] * (check == "runners"))


def test_an_app_and_classic_branch_protection_will_do(github):
    github.answers[PERMISSIONS] = {"can_approve_pull_request_reviews": False}
    github.answers["/actions/variables/AUTOKERNEL_APP_CLIENT_ID"] = {"value": "Iv1"}
    github.answers["/rules/branches/main"] = 403
    github.answers["/branches/main"] = {"protection": {"required_status_checks": {"contexts": [CHECK]}}}
    settings = RepositorySettings(github.address, TOKEN)
    assert (settings.pull_requests(), settings.required_check()) == ("an App opens them", CHECK)


@pytest.mark.parametrize(("token", "fix"), [("stale", "has expired"), ("a\nb", "odd characters")])
def test_a_bad_token(github, token, fix):
    with pytest.raises(Advice, match=fix):
        RepositorySettings(github.address, token)
