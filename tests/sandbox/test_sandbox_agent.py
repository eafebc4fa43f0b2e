"""An agent program has the network and its own login, and no other secret."""

import json
import os
import socket
import sys
import time

import pytest
from boxes import PRELUDE, write

from autokernel_ci.project.config import Config, Project
from autokernel_ci.sandbox.process import Isolation
from autokernel_ci.search.agents import command_process
from autokernel_ci.search.agents.command_access import AgentAccess
from autokernel_ci.search.agents.command_process import Program, located


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{tmp_path}/home/.local/bin:{os.environ['PATH']}")
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    (tmp_path / "home/.local/bin").mkdir(parents=True)
    return tmp_path / "home"


def install(home, name, code):
    """As npm does it: a link to a script that needs the files beside it."""
    package = home / ".npm-global/lib/node_modules" / name
    write(package / "main.py", PRELUDE + code)
    write(package / "cli", f"#!{sys.executable} -S\nimport main").chmod(0o755)
    (home / ".local/bin" / name).symlink_to(package / "cli")


@pytest.fixture
def agent(project, tmp_path, monkeypatch):
    """Runs a command to its end. Returns its log, and how it failed."""

    def agent(method, command, after_start=lambda: None, **config):
        monkeypatch.setattr(command_process, "isolation", lambda: Isolation(method))
        argv = located(command, project, ())
        access = AgentAccess(Project(project, Config.model_validate(config)), argv)
        after_start()
        program = Program(argv, write(tmp_path / "work/kernel.py").parent, access, tmp_path / "log")
        until = time.monotonic() + 60
        while program.running and time.monotonic() < until:
            program.listen(0.02)
        failure = program.end()
        program.save_log(always=True)
        return (tmp_path / "log").read_text(), failure

    return agent


@pytest.mark.parametrize(
    ("name", "command"), [("goose", ["goose", "--go"]), ("claude", ["sh", "tools/run.sh"])]
)
def test_files(agent, isolated, home, project, name, command):
    own = [
        home / f".{name}/auth",
        home / f".{name}.json",
        home / f".config/{name}/auth",
        home / "listed/auth",
    ]
    shown = [*own, write(project / "pyproject.toml"), write(project / "samples/x")]
    secret = [
        home / ".aws/credentials",
        home / ".codex/auth",
        project / "secrets.yaml",
        project / "tools/.env",
    ]
    paths = [str(write(path)) for path in shown + secret]
    write(project / "tools/run.sh", 'claude -p "$(cat kernel.py)"')
    install(home, name, f"report([[p for p in {paths} if can(p)] for can in (readable, writable)])")
    config = {"agent-paths": ["~/listed"], "read-only": ["samples"]}
    assert json.loads(agent("none", command, **config)[0]) == [paths, paths]
    read, written = json.loads(agent(isolated, command, **config)[0])
    assert read == list(map(str, shown)) and written == list(map(str, own))


def test_variables_network_and_terminals(agent, isolated, home, monkeypatch):
    kept = dict.fromkeys(["GOOSE_KEY", "OPENAI_API_KEY", "HTTPS_PROXY", "LISTED_A"], "short")
    dropped = dict.fromkeys(["DATABASE_URL", "AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "LISTED_COPY"], "decoy")
    for name, value in (kept | dropped).items():
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()}); os.openpty()\n"
        install(home, "goose", code + "open(os.path.expanduser('~/new'), 'w'); report(list(os.environ))")
        log, failure = agent(
            isolated,
            ["goose"],
            after_start=lambda: monkeypatch.setenv("OPENAI_FROM_DOTENV", "decoy"),
            **{"agent-env": ["LISTED_*"]},
        )
    assert not failure and not (home / "new").exists()
    assert set(json.loads(log)) & {*kept, *dropped, "OPENAI_FROM_DOTENV"} == set(kept)


def test_the_name_of_an_unknown_program_opens_no_login(agent, isolated, home, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "decoy")
    login = write(home / ".aws/credentials")
    install(home, "aws", f"report([os.path.exists({str(login)!r}), 'AWS_SECRET_ACCESS_KEY' in os.environ])")
    assert agent(isolated, ["aws"])[0].strip() == "[false, false]"
    assert agent(isolated, ["aws"], **{"agent-paths": ["~/.aws"]})[0].strip() == "[true, false]"


def test_its_own_login_is_cut_from_what_it_writes(agent, isolated, home):
    write(home / ".my-agent/auth.json", '{"model": "a-long-model-name", "accessToken": "decoy-0123456789"}')
    write(home / ".my-agent/session", "decoy-9876543210\n")
    write(home / ".my-agent/template", "key = module.k_proj(x)")
    log, _ = agent(isolated, ["sh", "-c", "cat ~/.my-agent/*"], **{"agent-paths": ["~/.my-agent"]})
    assert log == '{"model": "a-long-model-name", "accessToken": "***"}***\nkey = module.k_proj(x)'


def test_a_failure_names_the_hidden_file_and_the_key(agent, isolated, home, project):
    write(project / "tools/helpers.py", "")
    write(project / "tools/drive.py", "import helpers")
    command = [sys.executable, "-S", "tools/drive.py"]
    assert agent(isolated, command)[1].endswith('agent-paths = ["tools/helpers.py"]')
    assert agent(isolated, command, **{"agent-paths": ["tools/helpers.py"]}) == ("", "")
