import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autokernel_ci.measure import card
from autokernel_ci.measure.card import CardWatch, device_lock
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.process import Sandbox

GPU, OTHER_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
STRANGER = 2**22 + 1  # above every real PID

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def cards(monkeypatch):
    """Two pretend cards, by index, with a lock folder of their own."""
    uuids = ["aaaa", "bbbb"]
    monkeypatch.setattr(card, "card_uuid", lambda device: uuids[device.index])
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setenv("AUTOKERNEL_LOCK_DIR", f"{folder}/locks")
        yield uuids


@contextlib.contextmanager
def held_by_another_process(device, user=None):
    """Yields the holder's PID, and ends it with SIGKILL."""
    held, announce = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            if user is not None:
                os.setuid(user)
            with device_lock(device, 0):
                os.write(announce, b"!")
                time.sleep(30)
        finally:
            os._exit(1)
    os.close(announce)
    try:
        assert os.read(held, 1) == b"!"
        yield pid
    finally:
        os.close(held)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def is_free(device):
    try:
        with device_lock(device, 0):
            return True
    except CannotRun:
        return False


def test_the_lock_names_its_holder_and_ends_with_it(cards):
    with held_by_another_process(GPU) as pid:
        before = time.monotonic()
        with pytest.raises(CannotRun, match=f"cuda:0 is in use by process {pid} "), device_lock(GPU, 0.2):
            pass
        assert time.monotonic() - before >= 0.2
    assert is_free(GPU)


def test_the_lock_follows_the_card_and_not_its_index(cards):
    with held_by_another_process(GPU):
        assert (is_free(GPU), is_free(OTHER_GPU), is_free(torch.device("cpu"))) == (False, True, True)
        cards.reverse()
        assert (is_free(GPU), is_free(OTHER_GPU)) == (True, False)


def test_the_lock_nests_and_is_released_after_an_error(cards):
    with pytest.raises(ZeroDivisionError), device_lock(GPU, 0), device_lock(GPU, 0):
        raise ZeroDivisionError
    with held_by_another_process(GPU):
        assert not is_free(GPU)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as two users")
def test_the_lock_holds_across_users(cards):
    assert is_free(OTHER_GPU)  # imports what the lock needs while this interpreter's files are readable
    for user in 65534, 65533:
        with held_by_another_process(GPU, user):
            assert not is_free(GPU)
        assert is_free(GPU)


def test_a_lock_folder_that_cannot_be_made_is_named(cards, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOKERNEL_LOCK_DIR", str(tmp_path / "file/locks"))
    with pytest.raises(CannotRun, match="AUTOKERNEL_LOCK_DIR"), device_lock(GPU, 0):
        pass


class FakeNvml:
    class NVMLError(Exception):
        pass

    def __init__(self):
        self.pids, self.leaving, self.reasons, self.hot_ns, self.working = [os.getpid()], [], 0, 10**12, True

    def nvmlInit(self):
        self.answer(None)

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self.answer({"GPU-aaaa": "handle"}.get(uuid))

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        pids, self.leaving = self.pids + self.leaving, []
        return self.answer([SimpleNamespace(pid=pid) for pid in pids])

    def nvmlDeviceGetCurrentClocksThrottleReasons(self, handle):
        return self.answer(self.reasons)

    def nvmlDeviceGetViolationStatus(self, handle, policy):
        return self.answer(SimpleNamespace(violationTime=self.hot_ns))

    def answer(self, value):
        if not self.working:
            raise self.NVMLError
        return value


@pytest.fixture
def nvml(cards, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", fake := FakeNvml())
    monkeypatch.setattr(card, "CONFIRM_SECONDS", 0)
    monkeypatch.setattr(card, "_in_host_pid_namespace", lambda: True)
    return fake


@pytest.fixture
def child():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


def notes(device=GPU):
    watch = CardWatch(device)
    watch.sample()
    return " ".join(watch.notes())


def test_a_stranger_is_reported_and_a_descendant_is_not(nvml, child):
    nvml.pids.append(child)
    assert notes() == ""
    nvml.pids.append(STRANGER)
    assert "Another process was using the GPU" in notes()
    nvml.pids.append(STRANGER + 1)
    assert "2 other processes" in notes()


def test_a_tenant_is_remembered_but_a_dying_process_is_not_one(nvml):
    watch = CardWatch(GPU)
    nvml.leaving = [STRANGER]
    watch.sample()
    assert watch.notes() == []
    nvml.pids.append(STRANGER)
    watch.sample()
    nvml.pids.pop()
    watch.sample()
    assert len(watch.notes()) == 1


@pytest.mark.parametrize("judge_on_card", [False, True])
def test_host_pids_in_a_container_are_counted(nvml, child, monkeypatch, judge_on_card):
    monkeypatch.setattr(card, "_in_host_pid_namespace", lambda: False)
    monkeypatch.setattr(card, "_has_context", lambda device: judge_on_card)
    monkeypatch.setattr(card, "_may_use_cuda", lambda pid: pid == child)
    nvml.pids = [STRANGER, STRANGER + 1][: 1 + judge_on_card]
    assert notes() == ""
    nvml.pids.append(STRANGER + 2)
    assert "Another process" in notes()


@pytest.mark.parametrize(
    ("reasons", "cause"),
    [
        (0x1, None),
        (0x4, None),
        (0x24, "heat"),
        (0x48, "heat"),
        (0x88, "its power supply"),
        (0x8, "a hardware"),
    ],
)
def test_throttling_is_reported_but_the_power_cap_is_not(nvml, reasons, cause):
    nvml.reasons = reasons
    assert f"throttled by {cause}" in notes() if cause else notes() == ""


def test_heat_between_samples_is_reported(nvml):
    watch = CardWatch(GPU)
    watch.sample()
    assert watch.notes() == []
    nvml.hot_ns += 2 * 10**9
    watch.sample()
    assert watch.notes() == ["The GPU was throttled by heat for 2.0 s of the run."]


def test_silence_on_the_cpu_and_without_nvml(nvml, monkeypatch):
    nvml.reasons = 0x20
    assert notes() != ""
    assert notes(torch.device("cpu")) == ""
    watch = CardWatch(GPU)
    nvml.working = False
    watch.sample()
    assert (watch.notes(), notes()) == ([], "")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert notes() == ""


@pytest.mark.gpu
def test_the_lock_excludes_a_second_process_on_a_real_card(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_LOCK_DIR", str(tmp_path))
    code = "from autokernel_ci.measure.card import *\nwith device_lock(torch.device('cuda'), 0): pass"
    second = {"args": [sys.executable, "-c", code], "cwd": Path(card.__file__).parents[2], "text": True}
    with device_lock(GPU, 0):
        assert f"in use by process {os.getpid()} " in subprocess.run(**second, capture_output=True).stderr
    subprocess.run(**second, check=True)


@pytest.mark.gpu
def test_a_second_process_on_a_real_card_is_reported_and_our_own_are_not(tmp_path):
    occupy = "import os, torch; torch.ones(1, device='cuda'); os.write({0}, b'!'); os.read({1}, 1)"
    (occupied, announce), (stay, leave) = os.pipe(), os.pipe()
    code, fds = occupy.format(announce, stay), [announce, stay]

    def wait_until_occupied():
        assert select.select([occupied], [], [], 90)[0] and os.read(occupied, 1)

    torch.ones(1, device=GPU)
    try:
        argv = [sys.executable, "-c", code]
        with Sandbox(argv, cwd=tmp_path, scratch=tmp_path, read_only=[], pass_fds=fds):
            wait_until_occupied()
            assert "using the GPU" not in notes()
            orphan = f"import os\nif os.fork() == 0:\n    {code}"  # no descendant of ours
            subprocess.run([sys.executable, "-c", orphan], pass_fds=fds, check=True)
            wait_until_occupied()
            assert "Another process was using the GPU" in notes()
    finally:
        for fd in occupied, announce, stay, leave:
            os.close(fd)
