"""Real workers that share one device: they compile side by side, and stand still for a timing."""

import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch
from boxes import eventually
from test_sandbox_processes import processes_with

from autokernel_ci.sandbox.errors import OutOfTime, Rejected
from autokernel_ci.sandbox.pool import WorkerPool

HELPERS = Path(__file__).parents[1] / "helpers"
WORKER = "slow_builds:SlowBuilds"


def open_pool(folder):
    return WorkerPool(folder, torch.device("cpu"), [HELPERS], ["slow_builds"])


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with open_pool(tmp_path_factory.mktemp("pool")) as pool:
        yield pool


class Build:
    """Under way in a worker and a thread of its own, until `finish`."""

    def __init__(self, pool, server=None, seconds=60, method="build"):
        server, self.name, self._queue = server or pool.server, uuid.uuid4().hex, pool.queue
        self.worker = server.worker(WORKER)
        self._done, self._ticks = pool.folder / self.name, server._scratch / self.name
        arguments = (method, str(self._done), str(self._ticks))
        self.task = pool.queue.start(lambda: self.worker.call(*arguments, seconds=seconds))
        with pool.queue.released():
            assert eventually(self._ticks.exists, 30)

    def ticks(self):
        return self._ticks.stat().st_size

    def is_running(self, seconds=10):
        before = self.ticks()
        return eventually(lambda: self.ticks() > before, seconds)

    def finish(self):
        self._done.touch()
        with self.worker:
            return self._queue.results([self.task])[0]


def test_other_workers_run_and_compile_while_one_compiles(pool):
    first, second = Build(pool), Build(pool, method="trace")
    with pool.server.worker(WORKER) as third:
        assert third.call("echo", 7) == 7
    assert first.is_running() and second.is_running()
    assert second.finish() == 0 and first.is_running() and first.finish() == 0


def test_triton_still_compiles_in_the_private_functions_that_give_the_device_up():
    triton = pytest.importorskip("triton")
    assert callable(triton.JITFunction._do_compile) and callable(sys.modules["triton.runtime.build"]._build)


def test_a_worker_keeps_the_device_for_anything_else(pool):
    build = Build(pool, seconds=1.5, method="keep_device")
    assert build.task.done()  # or this thread would not have the device back
    with pytest.raises(Rejected, match="no answer within"):
        build.finish()


def test_a_compiler_that_hangs_runs_out_of_time_and_ends_with_its_worker(pool):
    build = Build(pool, seconds=1.5)
    with build.worker, pytest.raises(Rejected, match="no answer within"):
        pool.queue.results([build.task])
    assert not processes_with(build.name)


def test_compilers_stand_still_during_a_timing_which_costs_them_no_time(pool):
    with pool.server.worker(WORKER) as timed:
        other_server = pool.unused_server()
        builds = [Build(pool, other_server, seconds=4), Build(pool, seconds=4)]
        with timed.alone():
            time.sleep(0.3)  # a signal takes a moment
            ticks = [build.ticks() for build in builds]
            time.sleep(5)
            assert timed.call("echo", 7) == 7 and [build.ticks() for build in builds] == ticks
    assert all(build.is_running() for build in builds)
    assert [build.finish() for build in builds] == [0, 0]
    other_server.close()


def test_the_others_go_on_while_a_timed_worker_compiles_and_after_it_fails(pool):
    def finish_the_timed_worker_s_build():
        try:
            return other.is_running()
        finally:
            done.touch()

    other, done = Build(pool), pool.folder / "done"
    with pool.server.worker(WORKER) as timed, pytest.raises(Rejected, match="AttributeError"), timed.alone():
        meanwhile = pool.queue.start(finish_the_timed_worker_s_build)
        timed.call("build", str(done), os.devnull)
        time.sleep(0.3)
        assert meanwhile.result(0) and not other.is_running(0.3)
        timed.call("absent")
    assert other.is_running() and other.finish() == 0


def test_closing_ends_the_tasks_under_way_and_blames_no_kernel(tmp_path):
    def waits_for_a_slot():
        with pool.slots.take(float("inf"), 0):
            pool.server.worker(WORKER)

    with open_pool(tmp_path) as pool:
        build = Build(pool)
        tasks = [build.task, *(pool.queue.start(waits_for_a_slot) for _ in range(2))]
        tasks.append(pool.queue.start(pool.unused_server))
    assert all(isinstance(task.exception(0), OutOfTime) for task in tasks)
    assert not processes_with(build.name) and not pool.folder.exists()


PAUSES = """
import signal, sys, time
from pathlib import Path
from autokernel_ci.sandbox.process import Sandbox
code = "import os, time; os.fork(); open('scratch/started', 'w'); time.sleep(30)"
argv = [sys.executable, "-S", "-c", code, sys.stdin.readline()]
box = Sandbox(argv, cwd=Path.cwd(), scratch=Path("scratch"), read_only=[Path.cwd()], method=sys.argv[1])
while not Path("scratch/started").exists():
    time.sleep(0.01)
box.signal(signal.SIGSTOP)
print("paused", flush=True)
time.sleep(30)
"""


def test_a_paused_sandbox_dies_with_a_killed_judge(method, tmp_path):
    marker, pipes = uuid.uuid4().hex, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PAUSES, method], cwd=tmp_path, **pipes) as judge:
        try:
            print(marker, file=judge.stdin, flush=True)
            assert judge.stdout.readline() == "paused\n" and len(processes_with(marker)) >= 2
        finally:
            judge.send_signal(signal.SIGKILL)
    assert eventually(lambda: not processes_with(marker), seconds=5)
