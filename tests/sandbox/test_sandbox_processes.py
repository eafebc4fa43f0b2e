"""Nothing outlives the box, and it needs no root."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import pytest
from boxes import PRELUDE, eventually, write

from autokernel_ci.sandbox import process as sandbox


def processes_with(marker):
    def has_marker(path):
        try:
            return marker.encode() in path.read_bytes()
        except OSError:
            return False

    pids = filter(str.isdigit, os.listdir("/proc"))  # glob raises if a process ends under it
    return [int(pid) for pid in pids if has_marker(Path("/proc", pid, "cmdline"))]


DAEMON = """
    import signal
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            open("scratch/daemon", "w").close()
            time.sleep(30)
        os._exit(0)
    while not os.path.exists("scratch/exit"): time.sleep(0.01)
"""


@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_daemons_end_with_the_box(start, method, project, ending):
    marker = uuid.uuid4().hex
    box = start(method, DAEMON, marker)
    assert eventually((project / "scratch/daemon").exists)
    assert len(processes_with(marker)) >= 2
    if ending == "kill":
        before = time.monotonic()
        box.kill()
        assert time.monotonic() - before < 1
    else:
        write(project / "scratch/exit")
        assert box.wait(10) == 0
    assert not processes_with(marker)
    box.kill()


@pytest.fixture
def standalone():
    """A folder from which any user's Python imports the sandbox without importing torch."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        package = Path(sandbox.__file__).parents[1]
        for path in [
            *package.glob("sandbox/*.py"),
            *package.glob("project/*.py"),
            *package.glob("runtime/*.py"),
        ]:
            write(Path(name, path.relative_to(package.parent)), path.read_text())
        for path in [Path(name), *Path(name).rglob("*")]:
            path.chmod(0o777)
        yield Path(name)


JUDGE = """
import os, sys
from pathlib import Path
from autokernel_ci.sandbox.process import Sandbox
argv = [sys.executable, "-S", "-c", os.environ["CODE"], os.environ["MARKER"]]
box = Sandbox(argv, cwd=Path.cwd(), scratch=Path("scratch"), read_only=[Path.cwd()], method=sys.argv[1])
box.wait(30)
print(box.output())
"""


def test_the_box_dies_with_a_killed_judge(method, standalone):
    marker = uuid.uuid4().hex
    env = os.environ | {"CODE": PRELUDE + textwrap.dedent(DAEMON), "MARKER": marker, "PYTHONPATH": ""}
    argv = [sys.executable, "-S", "-c", JUDGE, method]
    with subprocess.Popen(argv, cwd=standalone, env=env, start_new_session=True) as judge:
        try:
            assert eventually((standalone / "scratch/daemon").exists)
            assert len(processes_with(marker)) >= 2
        finally:
            os.killpg(judge.pid, signal.SIGKILL)
    assert eventually(lambda: not processes_with(marker), seconds=2)


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs as an ordinary user")
def test_an_ordinary_user_gets_the_same_box(isolated, standalone):
    python, user = "/usr/bin/python3", {"user": 65534, "group": 65534, "extra_groups": []}
    check = f"{python} -c 'from typing import Self' && unshare -Urmpf --mount-proc true"
    if subprocess.run(check, shell=True, cwd="/", capture_output=True, **user).returncode:
        pytest.skip("needs a recent system Python and unprivileged user namespaces")
    write(standalone / ".env").chmod(0o644)
    code = PRELUDE + "report([os.getuid(), writable('scratch/file'), readable('.env'), writable('file')])"

    def run(method):
        env = {"PATH": os.defpath, "CODE": code, "MARKER": ""}
        return json.loads(
            subprocess.check_output([python, "-c", JUDGE, method], cwd=standalone, env=env, **user)
        )

    assert run(isolated) == [65534, True, False, False]
    assert run("none") == [65534, True, True, True]
