"""Each guarantee of the box, beside a control that shows the same check failing without it.

Every secret here is a decoy, and every socket one that the test opened.
"""

import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import pytest

from autokernel_ci.judge import sandbox
from autokernel_ci.judge.sandbox import Sandbox
from autokernel_ci.runtime.errors import CannotRun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

MIB = 2**20
PRELUDE = """
import json, os, sys, time

def attempt(action, *args):
    try:
        action(*args)
    except OSError:
        return False
    return True

def readable(path):
    return attempt(lambda: open(path).read())

def writable(path):
    return attempt(lambda: open(path, "a").close())

def report(value):
    print(json.dumps(value), flush=True)
"""

probe = functools.cache(sandbox.probe)


def available(method):
    if method != "none" and probe(method):
        pytest.skip(f"{method}: {probe(method)}")
    return method


@pytest.fixture(params=["bubblewrap", "unshare"])
def isolated(request):
    return available(request.param)


@pytest.fixture(params=["bubblewrap", "unshare", "none"])
def method(request):
    return available(request.param)


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project/model.py").parent


@pytest.fixture
def start(project, monkeypatch):
    """Starts Python code in a box, with the scratch folder inside the read-only project."""
    monkeypatch.setattr(sandbox, "POLL_SECONDS", 0.02)
    boxes = []

    def start(method, code, *args, flags=("-S",), **options):
        argv = [sys.executable, *flags, "-c", PRELUDE + textwrap.dedent(code), *map(str, args)]
        options = {"cwd": project, "scratch": project / "scratch", "read_only": [project]} | options
        boxes.append(Sandbox(argv, method=method, **options))
        return boxes[-1]

    yield start
    for box in boxes:
        box.kill()


@pytest.fixture
def run(start):
    """Runs Python code in a box to its end, and returns what it reported."""

    def run(*args, **options):
        box = start(*args, **options)
        status, output = box.wait(120), box.output()
        assert status == 0, output
        return json.loads(output.splitlines()[-1])

    return run


def write(path, text="decoy"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


def processes_with(marker):
    def has_marker(path):
        try:
            return marker.encode() in path.read_bytes()
        except OSError:
            return False

    return [int(path.parent.name) for path in Path("/proc").glob("[0-9]*/cmdline") if has_marker(path)]


def test_isolation_picks_the_first_method_that_starts(monkeypatch):
    choose = sandbox.isolation.__wrapped__
    monkeypatch.setattr(sandbox, "probe", lambda method: "")
    assert choose() == sandbox.Isolation("bubblewrap", "")
    monkeypatch.setattr(sandbox, "probe", lambda method: "refused" if method == "bubblewrap" else "")
    assert choose() == sandbox.Isolation("unshare", "")
    monkeypatch.setattr(sandbox, "probe", lambda method: "refused")
    assert choose().method == "none"
    assert "bubblewrap: refused; unshare: refused" in choose().problem


def test_the_probe_reports_a_bubblewrap_that_is_installed_but_broken(tmp_path, monkeypatch):
    write(tmp_path / "bwrap", "#!/bin/sh\necho 'no permission for a namespace' >&2; exit 1").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sandbox.probe("bubblewrap") == "no permission for a namespace"


def test_status_output_and_descriptors(start, method, capfd):
    ours, theirs = socket.socketpair()
    code = """
        fd = int(sys.argv[1])
        print("out", flush=True); print("err", file=sys.stderr)
        os.write(fd, b"hello"); os.read(fd, 1); os.close(fd)
        time.sleep(30)
    """
    with ours:
        with theirs:
            box = start(method, code, theirs.fileno(), pass_fds=[theirs.fileno()])
        ours.settimeout(10)
        assert ours.recv(5) == b"hello"
        assert (box.output(), box.output()) == ("out\nerr\n", "")
        ours.send(b"!")
        assert ours.recv(1) == b""  # no helper process holds a copy
    assert box.returncode is None
    box.kill()
    assert (box.returncode, box.violation()) == (-signal.SIGKILL, None)
    assert start(method, "sys.exit(3)").wait(10) == 3
    assert start(method, "os.kill(os.getpid(), 11)").wait(10) == -signal.SIGSEGV
    assert capfd.readouterr() == ("", "")


def test_bad_input_is_named(isolated, start, project, tmp_path):
    with pytest.raises(CannotRun, match="no-such-program"):
        Sandbox(["no-such-program"], cwd=project, scratch=tmp_path / "s", read_only=[], method=isolated)
    with pytest.raises(CannotRun, match="weights does not exist"):
        start(isolated, "", read_only=[tmp_path / "weights"])
    with pytest.raises(CannotRun, match="as a whole"):
        start(isolated, "", read_only=[Path("/")])


def test_the_environment_is_an_allow_list(run, method, project, monkeypatch):
    dropped = {
        "DECOY": "x",
        "CUDA_DECOY_TOKEN": "x",
        "NVIDIA_API_KEY": "x",
        "CUDA_MIRROR": "x://me:pw@decoy/",
    }
    kept = {"CUDA_MODULE_LOADING": "LAZY", "OMP_NUM_THREADS": "1", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    for name, value in (dropped | kept | {"TRITON_CACHE_DIR": "/decoy"}).items():
        monkeypatch.setenv(name, value)
    env = run(method, "report(dict(os.environ))", env={"EXTRA": "1"})
    assert not dropped.keys() & env.keys()
    assert (kept | {"EXTRA": "1"}).items() <= env.items()
    for name in (
        "HOME",
        "TMPDIR",
        "XDG_CACHE_HOME",
        "TRITON_CACHE_DIR",
        "TVM_FFI_CACHE_DIR",
        "AUTOKERNEL_CACHE",
    ):
        assert Path(env[name]).is_dir() and Path(env[name]).is_relative_to(project / "scratch")


def test_other_processes_are_out_of_sight(run, isolated):
    code = "report(attempt(lambda: open(f'/proc/{sys.argv[1]}/environ').read().index('DECOY=')))"
    with subprocess.Popen([shutil.which("cat")], stdin=subprocess.PIPE, env={"DECOY": "x"}) as other:
        assert run("none", code, other.pid)
        assert not run(isolated, code, other.pid)


def test_only_listed_files_are_visible(run, isolated, project, tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}:{home}/bin:{home}/gcc/bin:{os.environ['PATH']}")
    write(home / "gcc/bin/g++").chmod(0o755)
    shown = [project / "model.py", write(home / "lib/module.py"), write(home / "gcc/include/vector")]
    shown += [write(project / "private/public/file"), write(tmp_path / "disk 2/weights/file")]
    (tmp_path / "link").symlink_to("disk 2")
    (tmp_path / "weights").symlink_to(tmp_path / "link/weights")
    shown.append(tmp_path / "weights/file")
    secret = [home / "notes", home / "bin/script", home / "lib/.netrc", tmp_path / "disk 2/other"]
    secret += [project / name for name in (".git/config", ".env", "conf/real", "private/file", "conf/hidden")]
    for path in secret:
        write(path)
    (project / ".env.local").symlink_to("conf/real")
    monkeypatch.setattr(sys, "path", [*sys.path, str(home), str(home / "lib")])
    options = {
        "read_only": [project, project / "private/public", tmp_path / "weights"],
        "hidden": [project / "private", project / "conf/hidden", project / "absent"],
    }
    code = "report([path for path in sys.argv[1:] if readable(path)])"
    assert run("none", code, *shown, *secret, **options) == list(map(str, shown + secret))
    assert run(isolated, code, *shown, *secret, **options) == list(map(str, shown))


def test_only_scratch_keeps_what_is_written(run, isolated, project, tmp_path):
    (project / ".git").mkdir()
    kept = project / "hidden/scratch/file"
    refused = [project / "model.py", project / "new", project / ".git/new", project / "hidden/new"]
    options = {"scratch": kept.parent, "hidden": [project / "hidden"]}
    code = "report([writable(path) for path in sys.argv[1:]])"
    with tempfile.TemporaryDirectory(dir="/tmp") as a, tempfile.TemporaryDirectory(dir="/dev/shm") as b:
        private = [Path(a, "file"), Path(b, "file")]
        make = f"for folder in {[a, b]}: os.makedirs(folder, exist_ok=True)\n"
        assert run(isolated, make + code, kept, *private, *refused, **options) == [True] * 3 + [False] * 4
        assert kept.exists() and not any(path.exists() for path in private)
        assert all(run("none", make + code, kept, *private, *refused, **options))
        assert all(path.exists() for path in private)


def test_every_mount_from_the_host_is_read_only(run, isolated, project):
    code = """
        points = [line.split()[4] for line in open("/proc/self/mountinfo")]
        points = [p for p in points if os.path.isdir(p)]
        report(sorted({p for p in points if not os.statvfs(p).f_flag & os.ST_RDONLY}))
    """
    expected = sorted(["/dev/shm", "/proc", "/tmp", str(project / "scratch")])
    assert run(isolated, code) == expected
    assert run("none", code) != expected
    code = "report([os.path.exists('/run'), bool(os.statvfs('/proc/sys').f_flag & os.ST_RDONLY)])"
    assert run(isolated, code) == [False, True]


def test_links_left_in_scratch_are_not_followed(run, isolated, project, tmp_path):
    outside = write(tmp_path / "outside/file").parent
    scratch = project / "scratch"
    scratch.mkdir()
    for name in "cache", "data":
        (scratch / name).symlink_to(outside)
    assert not run(isolated, "report(readable('scratch/data/file'))")
    assert run("none", "report(readable('scratch/data/file'))")
    assert os.listdir(outside) == ["file"]
    with pytest.raises(CannotRun, match="link in the scratch folder"):
        run(isolated, "", read_only=[scratch / "data"])


def test_downloads_are_found_where_they_are_shown(run, isolated, project, tmp_path, monkeypatch):
    hub = write(tmp_path / "hf/hub/weights").parent
    write(tmp_path / "hf/token")
    monkeypatch.setenv("HF_HOME", str(hub.parent))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    code = (
        "hub = os.getenv('HF_HUB_CACHE'); report([readable(f'{hub}/{n}') for n in ('weights', '../token')])"
    )
    assert run(isolated, code) == [False, False]
    assert run(isolated, code, read_only=[hub.parent]) == [True, False]
    assert run("none", code, read_only=[hub.parent]) == [True, True]


def test_listeners_outside_cannot_be_reached(run, isolated, project, tmp_path, monkeypatch):
    code = """
        import socket
        port, *names = json.loads(sys.argv[1])
        reached = [attempt(socket.socket().connect, ("127.0.0.1", port))]
        report(reached + [attempt(socket.socket(socket.AF_UNIX).connect, name) for name in names])
    """
    monkeypatch.chdir(project)  # a socket's path has at most 107 bytes
    names = [f"\0{uuid.uuid4()}", "../outside.sock", "inside.sock"]
    servers = [socket.create_server(("127.0.0.1", 0))]
    servers += [socket.create_server(name, family=socket.AF_UNIX) for name in names]
    try:
        targets = json.dumps([servers[0].getsockname()[1], *names])
        assert run("none", code, targets) == [True] * 4
        assert run(isolated, code, targets) == [False] * 4
    finally:
        for server in servers:
            server.close()


def test_no_privilege_is_left_to_lift_a_mask(run, isolated, project):
    write(project / ".git/config")
    code = """
        import ctypes
        libc = ctypes.CDLL(None)
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        report({
            "capabilities": [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd")],
            "no_new_privs": int(status.get("NoNewPrivs", 1)),
            "unmounted": libc.umount2(b".git", 2) == 0,
            "user_namespace": libc.unshare(0x10000000) == 0,
            "read": readable(".git/config"),
        })
    """
    assert run(isolated, code) == {
        "capabilities": [0, 0, 0],
        "no_new_privs": 1,
        "unmounted": False,
        "user_namespace": False,
        "read": False,
    }
    control = run("none", code)
    assert control["read"] and any(control["capabilities"])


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
        for path in [*package.glob("judge/sandbox*.py"), package / "runtime/errors.py"]:
            write(Path(name, path.relative_to(package.parent)), path.read_text())
        for path in [Path(name), *Path(name).rglob("*")]:
            path.chmod(0o777)
        yield Path(name)


JUDGE = """
import os, sys
from pathlib import Path
from autokernel_ci.judge.sandbox import Sandbox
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


def grow_until_killed(start, method, setup, step, **options):
    """Take one step, which must be within the cap, and then three more. Returns the violation."""
    wait, proceed = os.pipe()
    code = f"{setup}\ndef step(): {step}\nstep(); report('ready'); os.read({wait}, 1)\n"
    box = start(method, code + "step(); step(); step(); time.sleep(30)", pass_fds=[wait], **options)
    try:
        assert eventually(lambda: "ready" in box.output())
        assert box.wait(0.25) is None, box.violation()
        os.write(proceed, b"!")
        assert box.wait(10) == -signal.SIGKILL
    finally:
        os.close(wait)
        os.close(proceed)
    return box.violation()


def test_the_cap_on_memory(start, method):
    step = f"held.append(b'x' * {20 * MIB})"
    assert "of memory" in grow_until_killed(start, method, "held = []", step, memory_bytes=64 * MIB)


def test_temporary_files_count_as_memory(start, isolated):
    step = f"open('/dev/shm/file', 'ab').write(b'x' * {16 * MIB})"
    assert "of memory" in grow_until_killed(start, isolated, "", step, memory_bytes=64 * MIB)


def test_pages_shared_by_fork_count_once(start, method):
    setup = f"""
held = b'x' * {32 * MIB}
for _ in range(4):
    if os.fork() == 0:
        time.sleep(30); os._exit(0)
more = []
"""
    step = f"more.append(b'x' * {20 * MIB})"
    assert "of memory" in grow_until_killed(start, method, setup, step, memory_bytes=100 * MIB)


def test_the_cap_on_processes(start, method, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_PROCESSES", 7)
    step = "[os.posix_spawnp('sleep', ['sleep', '30'], os.environ) for _ in range(2)]"
    assert "7 processes" in grow_until_killed(start, method, "", step)


def test_the_cap_on_scratch(start, method, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SCRATCH_BYTES", 2 * MIB)
    step = f"file.write(os.urandom({MIB})); file.flush(); os.fsync(file)"
    assert "scratch folder" in grow_until_killed(start, method, "file = open('scratch/file', 'wb')", step)


def test_the_cap_on_output_starts_again_at_each_read(start, method, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_OUTPUT_BYTES", MIB)
    ours, theirs = socket.socketpair()
    code = f"""
        while True:
            print("x" * {MIB // 2} + "end", flush=True)
            os.write({theirs.fileno()}, b"!"); os.read({theirs.fileno()}, 1)
    """
    with ours, theirs:
        box = start(method, code, pass_fds=[theirs.fileno()])
        ours.settimeout(10)
        for _ in range(4):
            ours.recv(1)
            output = box.output()
            assert output.startswith("[...] x") and output.endswith("end\n")
            assert len(output) < 2 * sandbox.TAIL_BYTES and box.violation() is None
            ours.send(b"!")
        ours.send(b"!!")
        assert box.wait(10) == -signal.SIGKILL
    assert "of output" in box.violation()


def test_the_default_memory_cap_follows_the_tightest_cgroup(monkeypatch):
    files = {"/proc/self/cgroup": "0::/jobs/one\n", "/sys/fs/cgroup/jobs/one/memory.max": "max\n"}
    monkeypatch.setattr(sandbox, "_read", lambda path: files.get(os.path.normpath(path), ""))
    assert sandbox.default_memory_bytes() > 300 * MIB
    files["/sys/fs/cgroup/jobs/memory.max"] = f"{300 * MIB}\n"
    assert sandbox.default_memory_bytes() == pytest.approx(200 * MIB)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_installed_packages_and_the_compiler_work_inside(run, isolated, project):
    write(project / "answer.c", "#include <stdlib.h>\nint answer(void) { return abs(-42); }")
    code = """
        import ctypes, importlib.util, multiprocessing, subprocess
        subprocess.run("cc -shared -fPIC answer.c -o scratch/answer.so".split(), check=True)
        multiprocessing.Lock()
        found = [importlib.util.find_spec(name) is not None for name in ("torch", "autokernel_ci", "absent")]
        report([ctypes.CDLL("scratch/answer.so").answer(), *found])
    """
    env = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    assert run(isolated, code, flags=["-P"], env=env) == [42, True, True, False]


@pytest.mark.gpu
def test_cuda_and_triton_work_inside(run, isolated, project):
    kernel = """
        import triton
        import triton.language as tl

        @triton.jit
        def double(x, y, BLOCK: tl.constexpr):
            offsets = tl.arange(0, BLOCK)
            tl.store(y + offsets, 2 * tl.load(x + offsets))
    """
    write(project / "doubling.py", textwrap.dedent(kernel))
    code = """
        import torch
        from doubling import double
        x = torch.arange(128.0, device="cuda")
        y = torch.zeros_like(x)
        double[(1,)](x, y, BLOCK=128)
        report([y.sum().item(), (x[None] @ torch.ones(128, 8, device="cuda"))[0, 0].item()])
    """
    assert run(isolated, code, flags=[]) == [16256, 8128]
    assert list((project / "scratch/cache/triton").rglob("*.cubin"))


@pytest.mark.gpu
def test_a_machine_with_a_gpu_can_isolate():
    assert sandbox.isolation().problem == ""
