import os
import subprocess
import sys

import pytest
import torch

from autokernel_ci.measure.cores import cores, idle_cores
from autokernel_ci.sandbox import pool


def test_a_core_that_another_program_keeps_busy_is_not_idle():
    own = cores()
    os.sched_setaffinity(0, own[:1])
    try:
        with subprocess.Popen(
            [sys.executable, "-Sc", "print(flush=True)\nwhile 1: pass"], stdout=subprocess.PIPE
        ) as busy:
            busy.stdout.readline()
            idle = idle_cores()
            busy.kill()
    finally:
        os.sched_setaffinity(0, own)
    assert idle < 0.5


@pytest.mark.parametrize(("idle", "spin"), [(1.9, None), (1.0, pool.SHORT_SPIN)])
def test_workers_spin_briefly_only_when_their_threads_lack_cores(tmp_path, monkeypatch, idle, spin):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(pool, "idle_cores", lambda: idle)
    with (
        pool.WorkerPool(tmp_path, torch.device("cpu")) as workers,
        workers.server.worker("os:environ.copy") as worker,
    ):
        assert worker.call("get", "GOMP_SPINCOUNT") == spin
