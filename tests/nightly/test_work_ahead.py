"""What real nights do on the whole job while they search, and what they leave out."""

import itertools
import json
import math
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from made_up_nights import improvement
from scratch_repository import CONFIG, MODEL, ScratchRepository, clean_environment

from autokernel_ci.judge.whole_job import job_judge
from autokernel_ci.judge.whole_job.sides import Sides
from autokernel_ci.nightly import whole_job
from autokernel_ci.nightly.findings import Findings
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.plans import RecipePlan
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.sandbox.pool import WorkerPool
from autokernel_ci.sandbox.slots import ROOMY, Slots

# Runs a night with so many slots, and prints the whole job's events as its last line.
NIGHT = """
import json, runpy, sys
from autokernel_ci.judge.whole_job import job_judge, verifier
from autokernel_ci.nightly import verification
from autokernel_ci.sandbox import pool

def watch(owner, name, words):
    def watched(*args, **kwargs):
        events.append(words(*args))
        return original(*args, **kwargs)
    original = getattr(owner, name)
    setattr(owner, name, watched)

events, slots = [], int(sys.argv.pop(1))
pool._capacity = lambda device: (slots, float("inf"))
watch(job_judge, "expected_outputs", lambda *_: "expected outputs")
watch(verifier.Verifier, "__init__", lambda *_: "worker")
watch(verifier.Verifier, "add", lambda _, name, *__: name)
watch(verification.Verification, "run", lambda _: "verification")
try:
    runpy.run_module("autokernel_ci", run_name="__main__")
finally:
    print(json.dumps(events), file=sys.stderr)
"""
NORMS = MODEL.replace("Feed(width), ", "")
# Dynamo still traces, and gives the device up while it does. Inductor would add minutes, and fuse the norms.
WITHOUT_INDUCTOR = """
def without_inductor(function, *, backend="inductor", compile=torch.compile, **options):
    return compile(function, backend="eager" if backend == "inductor" else backend, **options)

torch.compile = without_inductor
from autokernel_ci.profiling import compiled_step
compiled_step._inductor = None  # the profile falls back to eager times
"""
NO_SITE = """
import torch
def chat(device):
    return torch.nn.Conv1d(8, 8, 3), (torch.randn(32, 8, 256),)
"""


def night(folder, model, config, slots):
    repository = ScratchRepository(folder, model, config)
    argv = [sys.executable, "-c", NIGHT, str(slots), "nightly", "--minutes=8", "--device=cpu", "--json"]
    done = subprocess.run(
        argv, cwd=repository.folder, env=clean_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), json.loads(done.stderr.splitlines()[-1])


def plan_with(*sites):
    return SimpleNamespace(name="w", sites=[SimpleNamespace(id=id, share=0.1, overlaps=[]) for id in sites])


def test_with_no_kernel_to_verify_no_outputs_are_computed(tmp_path):
    result, events = night(tmp_path, NO_SITE, CONFIG, slots=8)
    assert events == ["verification", "worker", "base"] and result["workloads"][0]["figures"]


def test_a_compiled_job_is_built_with_its_winner_during_the_search_and_not_again(tmp_path):
    result, events = night(tmp_path, NORMS + WITHOUT_INDUCTOR, CONFIG + 'run = "compile"\n', slots=6)
    assert [gain["site"] for gain in result["improvements"]] == ["chat.Norm"], result["sites"]
    assert events == ["expected outputs", "worker", "base", "chat.Norm", "verification"]


@pytest.fixture
def ahead(tmp_path, monkeypatch):
    """A job that builds ahead, and what it has built. Its base waits until two other sides have begun."""

    def build(what):
        def built(_, bindings):
            events.append((what, *bindings))
            pool.queue.wait_until(lambda: bindings or len(events) >= 3)

        return built

    def start(deadline):
        job = whole_job.WholeJob(project, judge, RecipePlan(), deadline, compares=False)
        job.work_ahead()
        for site in "ab":
            job.expect(winner_at(site))
        return job, events

    events = []
    monkeypatch.setattr(Sides, "having", build("race"))
    monkeypatch.setattr(Sides, "fill_caches", build("caches"))
    monkeypatch.setattr(Sides, "verifier", SimpleNamespace(rest=lambda: None))
    monkeypatch.setattr(whole_job, "is_shipped", lambda _: True)
    monkeypatch.setattr(whole_job.Verification, "run", lambda _: Findings())
    monkeypatch.setattr(WorkerPool, "_new_server", lambda _: None)
    project = Project(tmp_path, Config.model_validate({"require-isolation": False}))
    with WorkerPool(tmp_path, torch.device("cpu")) as pool:
        pool.slots = Slots(pool.queue, ROOMY)
        judge = SimpleNamespace(
            pool=pool, run="compile", device="cpu", expect_if_possible=lambda: True, worker_bytes=0
        )
        yield start


def winner_at(site):
    return improvement(files={"kernel.py": b"", "binding.json": b"{}"}).model_copy(update={"site": site})


def test_sides_that_wait_for_the_one_worker_are_compiled_beside_it_first(ahead):
    job, events = ahead(math.inf)
    job.judge.pool.queue.wait_for_tasks()
    job.expect(winner_at("c"))
    job.judge.pool.queue.wait_for_tasks()
    assert events == [
        ("race",),
        ("caches", "a"),
        ("caches", "b"),
        ("race", "a"),
        ("race", "b"),
        ("race", "c"),
    ]


@pytest.mark.parametrize("has_time", [True, False])
def test_the_winners_are_compiled_together_too_but_not_in_the_time_for_timing(ahead, monkeypatch, has_time):
    monkeypatch.setattr(Sides, "seconds_to_build", lambda _, bindings: 500 * (len(bindings) > 1))
    job, events = ahead(time.monotonic() + (2000 if has_time else 1000))
    job.measure(plan_with(*"ab"), {site: winner_at(site) for site in "ab"}, None)
    built = [sites for what, *sites in events if what == "race"]
    assert ("caches", "a", "b") in events and built == [[], ["a"], ["b"], *[["a", "b"]] * has_time]


@pytest.mark.parametrize("is_shipped", [True, False])
def test_a_winner_that_we_did_not_ship_meets_the_whole_job_only_in_a_new_sandbox(
    tmp_path, monkeypatch, is_shipped
):
    def server(name):
        def worker(*_, **__):
            servers.append(name)
            raise OutOfTime

        return SimpleNamespace(worker=worker)

    for name in "load_workload", "expected_outputs":
        monkeypatch.setattr(job_judge, name, lambda *_, **__: None)
    monkeypatch.setattr(whole_job, "is_shipped", lambda _: is_shipped)
    names, servers = itertools.chain(["shared"], itertools.repeat("new")), []
    monkeypatch.setattr(WorkerPool, "_new_server", lambda _: server(next(names)))
    workload = {"factory": "w.py:w", "run": "compile"}
    project = Project(
        tmp_path, Config.model_validate({"require-isolation": False, "workloads": {"w": workload}})
    )
    winner = improvement(files={"kernel.py": b"", "binding.json": b"{}"})
    with WorkerPool(tmp_path, torch.device("cpu")) as pool:
        pool.slots = Slots(pool.queue, ROOMY)
        job = whole_job.WholeJob(
            project, job_judge.JobJudge(project, "w", pool), RecipePlan(), math.inf, compares=False
        )
        job.work_ahead()
        job.expect(winner)
        pool.queue.wait_for_tasks()
        job.measure(plan_with(winner.site), {winner.site: winner}, None)
    assert servers == ["shared", *(["shared", "shared"] if is_shipped else ["new"])]
