"""Which starters a site gets, and that Triton and CUDA are both tried, on a simulated GPU and clock."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from judging import CPU

from autokernel_ci.judge.problem import family_problem
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.project import library
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.search.agents.search import SearchAgent, starters
from autokernel_ci.search.agents.workbench import Workbench
from autokernel_ci.search.extract import problem_files

VERDICT_SECONDS = 10  # by then the kernel has been compiled


def as_a_writer(loop):
    """As the `claude` agent begins, with a third of the time."""
    Workbench(loop).tune_starters()


@pytest.fixture
def turn(site_turn, monkeypatch):
    """Gives the backends in the order that they were screened, the winner's, and the time.

    The original takes 100 µs, and each backend has one time for all its tunings.
    """
    on_a_gpu = library.backends_for("cuda")
    monkeypatch.setattr(library, "backends_for", lambda device_type: on_a_gpu)

    def take(triton, cuda, seconds=(5, 5), box=60, night=600, agent=None):
        clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
        for module in ("site", "loop", "agents.workbench"):
            monkeypatch.setattr(f"autokernel_ci.search.{module}.time", clock)

        def outcome(call):
            index = on_a_gpu.index(call.candidate.backend)
            if call.stage != "rival":
                passed = seconds[index] if call.stage == "screen" else VERDICT_SECONDS
                clock.now = min(clock.now + passed, call.deadline)
                if clock.now == call.deadline:
                    raise OutOfTime
            return (triton, cuda)[index] or Verdict("CRASH", "no nvcc", 1)

        done = site_turn(outcome, agent, "fused_mlp", floor_us=10, search_by=box, confirm_by=night)
        rows = [row for row in done.journal.this_run if row.is_screening or row.correctness != "PASS"]
        return [row.description.split()[0] for row in rows], done.winner and done.winner.backend, clock.now

    return take


@pytest.mark.parametrize(
    ("triton", "cuda", "winner"),
    [(50, 40, "cuda"), (40, 50, "triton"), (11, 10, "cuda"), (300, 50, "cuda"), (50, None, "triton")],
    ids=["cuda is faster", "triton is faster", "triton is at the ceiling", "triton is far behind", "no nvcc"],
)
def test_both_are_tried_before_either_is_tuned_and_the_better_is_kept(turn, triton, cuda, winner):
    tried, kept, _ = turn(triton, cuda)
    assert (tried[:2], kept) == (["triton", "cuda"], winner)


@pytest.mark.parametrize(
    ("agent", "box", "verdicts"),
    [(None, 30, 1), (None, 10, 1), (as_a_writer, 60, 2)],
    ids=["30", "10", "claude"],
)
def test_a_short_time_box_stretches_for_the_second_backend_and_no_further(turn, agent, box, verdicts):
    assert turn(50, 40, (25, 25), box, agent=agent) == (
        ["triton", "cuda"],
        "cuda",
        50 + verdicts * VERDICT_SECONDS,
    )


def test_a_backend_that_hangs_does_not_starve_the_other(turn):
    assert turn(50, 40, (math.inf, 5)) == (["cuda"], "cuda", 65 + VERDICT_SECONDS)


def test_at_the_end_of_a_night_confirming_comes_first_and_the_next_night_tries_the_other(turn):
    assert turn(50, 40, (20, 30), box=30, night=60) == (["triton"], "triton", 45 + VERDICT_SECONDS)
    assert turn(50, 40, (20, 30), box=30)[:2] == (["cuda"], "cuda")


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
