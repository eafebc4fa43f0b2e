"""The check against GitHub's description, which every use of the loopback server ends with, can fail."""

import io
import runpy
import shutil
import urllib.request
from pathlib import Path

import github_contract
import github_payloads as payloads
import pytest
from github import Auth, Github
from github_server import API, TOKEN, Pull, github_server

URL = "http://127.0.0.1"
PULL = payloads.pull(URL, Pull(1, "topic", "main", "Title", "Text"), "a" * 40, "b" * 40, full=True)
CREATE = {
    "method": "POST",
    "path": f"{API}/pulls",
    "query": {},
    "sent": {"title": "Title", "head": "topic", "base": "main"},
    "status": 201,
    "answer": PULL,
}


@pytest.fixture
def described():
    if not github_contract.is_installed():
        pytest.skip(github_contract.MISSING)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"method": "PUT"}, "no such operation"),
        ({"query": {"draft": "true"}}, "unknown parameter draft"),
        (
            {"method": "GET", "query": {"state": "merged"}, "sent": None, "status": 200, "answer": []},
            "one of",
        ),
        ({"sent": {"head": "topic"}}, "'base' is a required property"),
        ({"sent": CREATE["sent"] | {"labels": []}}, "unknown field labels"),
        ({"sent": CREATE["sent"] | {"draft": "yes"}}, "$.draft"),
        ({"status": 200}, "never answers 200"),
        ({"status": 422, "answer": {"message": "Failed"}}, "documentation_url"),
        ({"answer": PULL | {"title": None}}, "$.title"),
        ({"answer": PULL | {"labels": [{"name": "perf"}]}}, "$.labels[0]"),
        ({"answer": PULL | {"base": PULL["base"] | {"repo": {}}}}, "$.base.repo"),
    ],
)
def test_what_github_would_not_say_or_take_is_found(described, change, problem):
    assert not list(github_contract.problems(**CREATE))
    assert problem in "\n".join(github_contract.problems(**CREATE | change))


def test_the_server_checks_its_own_traffic(described, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(payloads, "repository", lambda url, full: {"name": "models"})
    with (
        pytest.raises(AssertionError, match="'default_branch' is a required"),
        github_server(tmp_path) as server,
    ):
        Github(auth=Auth.Token(TOKEN), base_url=server.env["GITHUB_API_URL"]).get_repo("acme/models")


def test_a_missing_description_is_a_warning_and_in_ci_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(github_contract, "DESCRIPTION", tmp_path / "absent.json")
    monkeypatch.delenv("CI", raising=False)
    with pytest.warns(UserWarning, match="not installed"):
        github_contract.check([tuple(CREATE.values())])
    monkeypatch.setenv("CI", "true")
    with pytest.raises(AssertionError, match="not installed"):
        github_contract.check([tuple(CREATE.values())])


def test_without_npm_the_configured_registry_is_used_and_the_checksum_holds(tmp_path, monkeypatch):
    def answer(url, timeout):
        asked.append(url)
        return io.BytesIO(b"another package")

    asked, script = [], tmp_path / "scripts" / "github_openapi.py"
    script.parent.mkdir()
    shutil.copy(Path(__file__).parents[2] / "scripts" / script.name, script)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("NPM_CONFIG_REGISTRY", raising=False)
    monkeypatch.setenv("npm_config_registry", "https://npm.example/mirror/")
    monkeypatch.setattr(urllib.request, "urlopen", answer)
    with pytest.raises(SystemExit, match="pinned checksum"):
        runpy.run_path(str(script), run_name="__main__")
    assert asked[0].startswith("https://npm.example/mirror/@octokit/openapi/-/openapi-")
    assert not (tmp_path / ".venv").exists()
