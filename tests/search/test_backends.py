"""Which starters a site gets, and that Triton and CUDA are both tried, on a simulated GPU and clock."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from judging import CPU
from scratch_repository import CONFIG

from autokernel_ci.judge.problem import family_problem
from autokernel_ci.judge.site_judge import Verdict
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project import library
from autokernel_ci.project.config import load_project
from autokernel_ci.project.records import Roofline, Speedup
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.search.agents.search import SearchAgent, starters
from autokernel_ci.search.agents.workbench import Workbench
from autokernel_ci.search.extract import problem_files
from autokernel_ci.search.site import optimise_site

FLOOR_US = 10
# As the `claude` agent begins, with a third of the time.
WRITER = SimpleNamespace(name="claude", run=lambda loop: Workbench(loop).tune_starters())


class SimulatedGpu:
    """A judge and its clock. The original takes 100 µs, and each backend has one time for all its tunings."""

    def __init__(self, problem, microseconds, seconds):
        self.problem, self.microseconds, self.seconds, self.now = problem, microseconds, seconds, 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def time_original(self, deadline):
        return 100.0

    def judge(self, candidate, best, deadline):
        seconds = self.seconds[candidate.backend]
        self.now = min(self.now + seconds, deadline)
        if self.now == deadline:
            raise OutOfTime
        after = self.microseconds[candidate.backend]
        if after is None:
            return Verdict("CRASH", "no nvcc", 1)
        speedup, gain = (
            Speedup(ratio=us / after, low=us / after, high=us / after, before_us=us, after_us=after, pairs=10)
            for us in (100, self.microseconds[best.backend] if best else 100)
        )
        guard = self.problem.guard()
        return Verdict("PASS", "", 1, speedup=speedup, over_best=gain, guard=guard, seconds={"all": seconds})

    confirm = judge


@pytest.fixture
def turn(tmp_path, monkeypatch):
    """A site's turn. Gives the backends in the order that they were judged, the winner's, and the time."""
    (tmp_path / "pyproject.toml").write_text(CONFIG)
    on_a_gpu = library.backends_for("cuda")
    monkeypatch.setattr(library, "backends_for", lambda device_type: on_a_gpu)

    def take(triton, cuda, seconds=(5, 5), box=60, night=600, agent=None):
        line = Roofline(flops=0, bytes=FLOOR_US, peak_flops=1, peak_bytes=1e6)
        problem = replace(family_problem("fused_mlp", CPU), roofline=line)
        gpu = SimulatedGpu(
            problem, {"triton": triton, "cuda": cuda}, dict(zip(on_a_gpu, seconds, strict=True))
        )
        monkeypatch.setattr("autokernel_ci.search.site.Judge", lambda *args: gpu)
        clock = SimpleNamespace(monotonic=lambda: gpu.now)
        for module in ("site", "loop", "agents.workbench"):
            monkeypatch.setattr(f"autokernel_ci.search.{module}.time", clock)
        project = load_project(tmp_path)
        result = optimise_site(project, problem, agent or SearchAgent(), CardWatch(CPU), box, night, True)
        tried = [row.description.split()[0] for row in result.journal.this_run if row.tag != "confirm"]
        result.end()
        return tried, result.winner and result.winner.candidate.backend, gpu.now

    return take


@pytest.mark.parametrize(
    ("triton", "cuda", "winner"),
    [(50, 40, "cuda"), (40, 50, "triton"), (11, 10, "cuda"), (300, 50, "cuda"), (50, None, "triton")],
    ids=["cuda is faster", "triton is faster", "triton is at the ceiling", "triton is far behind", "no nvcc"],
)
def test_both_are_tried_before_either_is_tuned_and_the_better_is_kept(turn, triton, cuda, winner):
    tried, kept, _ = turn(triton, cuda)
    assert (tried[:2], kept) == (["triton", "cuda"], winner)


@pytest.mark.parametrize(("agent", "box"), [(None, 30), (None, 10), (WRITER, 60)], ids=["30", "10", "claude"])
def test_a_short_time_box_stretches_for_the_second_backend_and_no_further(turn, agent, box):
    assert turn(50, 40, (25, 25), box, agent=agent) == (["triton", "cuda"], "cuda", 75)


def test_a_backend_that_hangs_does_not_starve_the_other(turn):
    assert turn(50, 40, (math.inf, 5)) == (["cuda"], "cuda", 70)


def test_at_the_end_of_a_night_confirming_comes_first_and_the_next_night_tries_the_other(turn):
    assert turn(50, 40, (20, 20), box=30, night=55) == (["triton"], "triton", 40)
    assert turn(50, 40, (20, 20), box=30)[:2] == (["cuda"], "cuda")


def test_with_no_time_neither_is_tried(turn):
    assert turn(50, 40, box=0) == ([], None, 0)


@pytest.mark.parametrize(
    ("family", "trains", "backends"),
    [("rmsnorm", False, ["triton", "cuda"]), ("rmsnorm", True, ["triton"]), ("matmul", True, [])],
)
def test_a_train_site_gets_only_starters_with_a_backward(family, trains, backends):
    problem = replace(family_problem(family, CPU, trains), device=SimpleNamespace(type="cuda"))
    found = starters(SimpleNamespace(judge=SimpleNamespace(problem=problem)))
    assert [starter.backend for starter, _ in found] == backends
    assert ("needs a backward" in SearchAgent().obstacle(family, "cuda", trains)) == (not backends)
    for backend in ("triton", "cuda"):
        extracted = problem_files(problem, backend)["kernel.py"]
        assert (extracted == library.starter_path(family, backend).read_bytes()) == (backend in backends)


@pytest.mark.parametrize(
    ("source", "counts"),
    [("BACKWARD = True", True), ("BACKWARD = False", False), ("BACKWARD_TILE = 1", False)],
)
def test_a_backward_must_be_declared_true(tmp_path, monkeypatch, source, counts):
    monkeypatch.setattr(library, "LIBRARY", tmp_path)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "softmax.py").write_text(source)
    assert bool(library.starter_path("softmax", "triton", backward=True)) == counts


def test_a_cuda_starter_is_extracted_as_one_source_with_its_headers_in_it():
    files = problem_files(family_problem("matmul", CPU), "cuda")
    assert files.keys() == {"kernel.py", "kernel.cu", "reference.py", "cases.json"}
    assert b'#include "' not in files["kernel.cu"] and files["kernel.cu"].count(b"#define EXPORT") == 1
