"""The command agent, with real programs and real verdicts."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from wasteful import FAST, WRONG, make_project, set_program

import autokernel_ci
from autokernel_ci.cli.context import find_problem
from autokernel_ci.judge.site_judge import open_judge
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.config import Project, load_project
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.project.records import Cost
from autokernel_ci.project.results import read_results
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.process import Isolation
from autokernel_ci.search.agents import command, command_process
from autokernel_ci.search.agents.command import CommandAgent
from autokernel_ci.search.agents.command_process import MAX_LOG_BYTES
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import Loop, Stop, Tampered

CPU = torch.device("cpu")


def pids(folder):
    return (folder / "pids").read_text().split()


def survivors(folder):
    """By their command lines, since the program's own PIDs are those of its sandbox."""
    assert len(pids(folder)) == 2
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found += [pid] * (bytes(folder / "tools/agent.py") in Path("/proc", pid, "cmdline").read_bytes())
    return found


def wait_for(condition, seconds):
    until = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < until
        time.sleep(0.05)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project, path = load_project(make_project(tmp_path_factory.mktemp("project"))), list(sys.path)
    with open_judge(
        find_problem(project, "Wasteful", CPU), project.scratch("work"), project.visible()
    ) as judge:
        yield project, judge
    sys.path[:] = path
    del sys.modules["wasteful_model"]


@pytest.fixture
def turn(site, tmp_path, monkeypatch):
    """Runs a program, and returns why it stopped, the journal and the log."""
    project, judge = site
    deep = tmp_path / ("a long name " * 12)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))

    def run(source, seconds=90, argv=None):
        set_program(project.folder, source)
        config = project.config.model_copy(update={"agent_command": argv} if argv else {})
        journal = Journal(project.scratch("sites", tmp_path.name), judge.problem)
        loop = Loop(judge, journal, CardWatch(CPU), time.monotonic() + 90, Cost(agent="command"))
        loop.begin()
        loop.deadline = time.monotonic() + seconds
        with pytest.raises(Stop) as raised:
            CommandAgent(Project(project.folder, config)).run(loop)
        assert time.monotonic() < loop.deadline + 5 and not list(deep.glob("autokernel-agent-*"))
        return raised.value, journal, (journal.folder / command.LOG).read_text()

    return run


@pytest.fixture
def no_sandbox(monkeypatch):
    monkeypatch.setattr(command_process, "isolation", lambda: Isolation("none"))


def verdicts(journal):
    return [(row.correctness, row.kept) for row in read_results(journal.results)[1:]]


def test_a_program_gets_its_folder_and_real_verdicts(turn, monkeypatch, capfd):
    monkeypatch.setenv("GITHUB_TOKEN", "for-github-0123456789")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "for-the-agent-0123456789")
    stop, journal, log = turn("""
        key = os.environ["ANTHROPIC_API_KEY"]
        print("my key is", key)
        assert "GITHUB_TOKEN" not in os.environ and sys.stdin.read() == ""
        assert "./bench --tune" in Path("program.md").read_text()
        assert all("Wasteful" in Path(name).read_text() for name in ("site.md", "reference.py", "cases.json"))
        assert "usage" in bench("--nonsense") and "nothing to tune" in bench("--tune")
        KERNEL.write_text(FAST + "# " + key)
        assert "secret" in bench("leaks")
        KERNEL.write_text(WRONG)
        assert "#1 FAIL" in bench("twice, not", key) and "judged before" in bench("again")
        KERNEL.write_text(FAST)
        assert "#2 KEPT" in bench("once")
        assert "atan" in bench("--profile", "kernels")
        assert len(Path("results.tsv").read_text().splitlines()) == 4
        KERNEL.write_text("broken")
        Path("kernel.cpp").write_text("broken")
        bench("--restore")
        assert KERNEL.read_text() == FAST and not Path("kernel.cpp").exists()
    """)
    assert str(stop) == "finished"
    assert verdicts(journal) == [("FAIL", False), ("PASS", True)]
    assert "my key is ***" in log and "0123456789" not in log + journal.results.read_text()
    assert "my key" not in "".join(capfd.readouterr())


def test_a_failed_program_has_its_file_judged_and_its_last_words_shown(turn):
    stop, journal, log = turn("""
        KERNEL.write_text(FAST)
        print("chatter " * 500_000, flush=True)
        sys.exit("out of credit")
    """)
    assert stop.reason == "agent error" and re.search(
        r"(?s)status 1: .*out of credit\n.*agent-env", str(stop)
    )
    assert verdicts(journal) == [("PASS", True)] and len(log) == MAX_LOG_BYTES


def test_a_program_that_cannot_start_or_is_not_set(turn, site):
    stop, journal, _ = turn("", argv=["no-such-program"])
    assert "agent error: no-such-program could not start" in str(stop) and not verdicts(journal)
    unset = Project(site[0].folder, site[0].config.model_copy(update={"agent_command": None}))
    with pytest.raises(CannotRun, match="agent-command = "):
        CommandAgent(unset)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("os.mkfifo(KERNEL)", "not a regular file"),
        ("KERNEL.symlink_to('reference.py')", "not a regular file"),
        ("KERNEL.write_text(FAST + '#' * 2**20)", "larger than"),
        ("import shutil; shutil.rmtree(os.getcwd(), True)", "a kernel is kernel.py"),
    ],
)
def test_only_a_small_regular_file_is_a_kernel(turn, source, why):
    stop, journal, _ = turn(f"KERNEL.unlink(); {source}")
    assert why in str(stop) and not verdicts(journal)


def test_a_program_that_hangs_is_stopped_in_time_for_its_last_kernel(turn, site):
    stop, journal, _ = turn("KERNEL.write_text(WRONG); hang_with_a_daemon()", seconds=8)
    assert stop.reason == "time" and verdicts(journal) == [("FAIL", False)]
    assert not survivors(site[0].folder)


def test_edits_to_the_copies_and_to_the_journal_change_nothing(turn, site, tmp_path, no_sandbox):
    stop, journal, _ = turn(f"""
        KERNEL.write_text(FAST)
        bench("once")
        journal = PROJECT / ".autokernel/sites/{tmp_path.name}"
        def forge():
            for path in [*journal.glob("kept/*/kernel.py"), Path("reference.py"), Path("cases.json")]:
                path.write_text(WRONG)
            for path in journal / "results.tsv", Path("results.tsv"):
                path.write_text(path.read_text().replace("FAIL", "PASS").replace("false", "true"))
        forge()
        bench("--restore")
        assert KERNEL.read_text() == FAST
        KERNEL.write_text(WRONG)
        bench("twice")
        forge()
        (journal / "state.json").unlink(missing_ok=True)
        os.mkfifo(journal / "state.json")
        Path("bench").write_text("echo KEPT")
    """)
    assert str(stop) == "finished" and verdicts(journal) == [("PASS", True), ("FAIL", False)]
    assert Journal(journal.folder, site[1].problem).best.files == {"kernel.py": FAST.encode()}
    next(journal.folder.glob("kept/*/kernel.py")).write_text(WRONG)
    assert Journal(journal.folder, site[1].problem).best is None


@pytest.mark.parametrize(
    "name", ["wasteful_model.py", ".autokernel/work/*/site-*/problem.pt", "sitecustomize.py"]
)
def test_a_change_to_what_the_judge_reads_ends_the_turn(turn, site, name, no_sandbox):
    path = next(site[0].folder.glob(name), site[0].folder / name)
    size = path.stat().st_size if path.exists() else None
    try:
        stop, journal, _ = turn(f"""
            with open({str(path)!r}, "a") as file:
                file.write("# edited")
            KERNEL.write_text(FAST)
            bench("once")
        """)
    finally:
        path.unlink() if size is None else os.truncate(path, size)
    assert isinstance(stop, Tampered) and str(path) in str(stop) and not verdicts(journal)


def test_a_person_at_a_terminal_drives_the_same_loop(site, tmp_path, monkeypatch):
    project, judge = site
    monkeypatch.setattr(os, "isatty", lambda _: True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    agent = CommandAgent(Project(project.folder, project.config.model_copy(update={"agent_command": None})))
    journal = Journal(project.scratch("sites", tmp_path.name), judge.problem)
    loop = Loop(judge, journal, CardWatch(CPU), time.monotonic() + 90, Cost(agent="command"))
    loop.begin()

    def person():
        wait_for(lambda: list(tmp_path.glob("*/site.md")), 30)
        work = next(tmp_path.glob("*/site.md")).parent
        (work / "kernel.py").write_text(WRONG)
        assert b"#1 FAIL" in subprocess.check_output([work / "bench", "twice"])
        subprocess.check_output([work / "bench", "--done"])
        return work

    with ThreadPoolExecutor() as pool, pytest.raises(Stop, match="finished"):
        working = pool.submit(person)
        agent.run(loop)
    assert subprocess.run([working.result() / "bench"], capture_output=True, timeout=10).returncode == 2


@contextlib.contextmanager
def optimize(folder, env=None):
    argv = [sys.executable, "-m", "autokernel_ci", "optimize", "Wasteful", "--device=cpu", "--minutes=3"]
    env = os.environ | {"TMPDIR": str(folder.parent)} | (env or {})
    with subprocess.Popen([*argv, "--json"], cwd=folder, env=env, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def test_an_edited_judge_confirms_nothing(tmp_path):
    folder, copy = make_project(tmp_path / "project"), tmp_path / "site/autokernel_ci"
    shutil.copytree(Path(autokernel_ci.__file__).parent, copy)
    shutil.copytree(LIBRARY / "reference", copy.parent / "reference")
    shutil.copy(LIBRARY / "program.md", copy.parent)
    config = folder / "pyproject.toml"
    config.write_text(config.read_text().replace('"pids"', json.dumps(str(copy))))
    set_program(
        folder,
        f"""
        KERNEL.write_text(FAST)
        bench("once")
        Path({str(copy)!r}, "judge/site_worker.py").write_text("")
        KERNEL.write_text(WRONG)
        """,
    )
    with optimize(folder, {"PYTHONPATH": str(copy.parent)}) as process:
        report = json.load(process.stdout)
        assert process.wait() == 2
    assert report["stop_reason"] == "agent error" and "site_worker.py changed" in report["error"]
    assert (report["experiments"], report["speedup"]) == (1, None)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_harness(tmp_path, number):
    folder = make_project(tmp_path / "project")
    set_program(folder, "hang_with_a_daemon()")
    with optimize(folder) as process:
        wait_for(lambda: len(pids(folder)) == 2, 120)
        assert len(survivors(folder)) == 2
        process.send_signal(number)
        wait_for(lambda: not survivors(folder), 5)
