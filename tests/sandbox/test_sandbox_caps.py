"""The caps on memory, processes, scratch space and output."""

import os
import signal
import socket

import pytest
from boxes import MIB, eventually

from autokernel_ci.sandbox import caps as sandbox_caps
from autokernel_ci.sandbox import process as sandbox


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
    monkeypatch.setattr(sandbox_caps, "MAX_PROCESSES", 7)
    step = "[os.posix_spawnp('sleep', ['sleep', '30'], os.environ) for _ in range(2)]"
    assert "7 processes" in grow_until_killed(start, method, "", step)


def test_the_cap_on_scratch(start, method, monkeypatch):
    monkeypatch.setattr(sandbox_caps, "MAX_SCRATCH_BYTES", 2 * MIB)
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
    monkeypatch.setattr(sandbox_caps, "read_proc", lambda path: files.get(os.path.normpath(path), ""))
    assert sandbox_caps.default_memory_bytes() > 300 * MIB
    files["/sys/fs/cgroup/jobs/memory.max"] = f"{300 * MIB}\n"
    assert sandbox_caps.default_memory_bytes() == pytest.approx(200 * MIB)
