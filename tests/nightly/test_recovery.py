"""A run that is stopped or killed loses no finished experiment, and leaves no process."""

import contextlib
import os
import random
import signal
import time
import uuid
from pathlib import Path

import pytest
from scratch_repository import ScratchRepository

from autokernel_ci.project.results import read_results


def results(repository):
    return [
        row
        for path in repository.folder.glob(".autokernel/sites/*/*/results.tsv")
        for row in read_results(path)
    ]


def wait_until(condition, seconds):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)
    return condition()


class Run:
    """Its processes, in the sandbox too, are known by a mark in their environment."""

    def __init__(self, repository, words=("optimize", "chat.Norm")):
        self.mark = f"OMP_MARK_{uuid.uuid4().hex}"
        self.process = repository.start(*words, "--minutes", 10, env={self.mark: "1"})

    def processes(self):
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):  # glob raises if a process ends under it
            with contextlib.suppress(OSError):
                found += [pid] * (self.mark.encode() in Path("/proc", pid, "environ").read_bytes())
        return found

    def end(self, how):
        os.kill(self.process.pid, how)
        assert wait_until(lambda: not self.processes(), 7)
        return self.process.communicate()[1]


def test_a_run_killed_at_random_moments_resumes_with_every_row(tmp_path):
    repository, rng, seen = ScratchRepository(tmp_path, forked=True), random.Random(0), []
    for _ in range(int(os.environ.get("KILLS", 2))):
        run = Run(repository)
        assert wait_until(lambda: len(run.processes()) > 3, 120)  # noqa: B023
        time.sleep(rng.uniform(0, 12))
        run.end(signal.SIGKILL)
        assert results(repository)[: len(seen)] == seen
        seen = results(repository)
    outcome = repository.json("optimize", "chat.Norm", "--minutes", 10)
    rows = results(repository)
    assert rows[: len(seen)] == seen and [row.experiment for row in rows] == list(range(len(rows)))
    tried = [(row.candidate, row.is_screening) for row in rows[1:] if row.tag != "confirm"]
    assert len(tried) == len(set(tried)) and outcome["speedup"] > 1
    assert not list((tmp_path / ".autokernel/work").iterdir()), "a killed run's working files are cleared"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_at_once(tmp_path, how):
    repository = ScratchRepository(tmp_path)
    run = Run(repository)
    assert wait_until(lambda: results(repository), 120) and len(run.processes()) > 1
    run.end(how)
    assert run.process.returncode == 2 and results(repository)[0].tag == "baseline"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_night_that_is_stopped_among_its_sites_screenings_blames_no_kernel_and_is_carried_on(tmp_path, how):
    repository = ScratchRepository(tmp_path, forked=True)
    run = Run(repository, ["nightly"])
    assert wait_until(lambda: sum(row.is_screening for row in results(repository)) >= 3, 120)
    logged, seen = run.end(how), results(repository)
    assert all(row.correctness == "PASS" for row in seen) and "Traceback" not in logged
    assert ("stopped by a signal" in logged) == (how == signal.SIGTERM)
    gains = repository.json("nightly", "--minutes", 10)["improvements"]
    assert {site for gain in gains for site in gain["sites"]} == {"chat.Norm", "chat.Feed"}
    rows = results(repository)
    screened = [row.candidate for row in rows if row.is_screening]
    assert all(row in rows for row in seen) and len(screened) == len(set(screened))


def test_the_time_box_ends_an_experiment_that_is_under_way(tmp_path):
    repository = ScratchRepository(tmp_path, forked=True)
    hangs = tmp_path / "hangs"
    hangs.write_text("#!/bin/sh\nsleep 1000\n")
    hangs.chmod(0o755)
    outcome = repository.json("optimize", "chat.Norm", "--minutes", 0.25, env={"CXX": str(hangs)})
    assert (outcome["stop_reason"], outcome["experiments"]) == ("time", 0)
