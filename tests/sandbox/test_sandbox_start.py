"""Choosing a method, starting a program, and what works inside."""

import os
import shutil
import signal
import socket
import sys
import textwrap
from pathlib import Path

import pytest
from boxes import write

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox import process as sandbox
from autokernel_ci.sandbox.process import Sandbox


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
