"""A night that could try nothing fails and names the cause first. One with nothing to try does not."""

import errno
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from forked_command import run_forked
from made_up_nights import night
from scratch_repository import MODEL, ScratchRepository, clean_environment
from simulated import simulated_turns
from two_sites import command

from autokernel_ci.cli.running import cause_of
from autokernel_ci.nightly.conclusion import _why_no_verdict
from autokernel_ci.nightly.verification import Findings
from autokernel_ci.project.nothing_tried import failed_if_nothing_tried
from autokernel_ci.project.plans import NO_TIME, Turn, WorkloadPlan
from autokernel_ci.project.records import UNCHECKED, UNTIMED, Cost, Experiment
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.loop import Stop

NORMS = MODEL.replace("Feed(width), ", "")
NO_COMPILER = "nothing could be tried: no C++ compiler named absent-compiler"


def row(tag, correctness, reason="", speedup=None):
    facts = {"experiment": 1, "kernel_type": "custom", "description": "", "speedup_vs_pytorch": speedup}
    return Experiment(tag=tag, correctness=correctness, reason=reason, **facts)


SLOWER = row("variant", "PASS", speedup=0.9)
UNBUILT = row("agent", "CRASH", "loading: BuildError: kernel.cpp did not compile")
NO_NVCC = row("variant", "CRASH", "loading: BuildError: no nvcc: install the CUDA toolkit")


@pytest.fixture
def take(tmp_path, monkeypatch):
    """A turn whose search stops for this reason, or raises it, with these rows from tonight and before."""

    def take(stop, rows=(), earlier=()):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        turn_in(folder, Stop("finished"), earlier)
        return turn_in(folder, stop if isinstance(stop, Exception) else Stop(stop), rows)

    def turn_in(folder, ending, rows):
        def run(loop):
            for item in rows:
                loop.journal.add(item.model_copy(update={"experiment": len(loop.journal.rows)}))
            raise ending

        return simulated_turns(folder, monkeypatch, None, {"w.Site": (None, 0.5)}, run).finished["w.Site"]

    return take


def failures(*turns, skipped=()):
    start = night().model_copy(update={"failures": [turn.failure for turn in turns if turn.failure]})
    plan = WorkloadPlan(name="w", sites=[], skipped=dict(skipped))
    return failed_if_nothing_tried(start, [plan], {str(i): turn for i, turn in enumerate(turns)}).failures


@pytest.mark.parametrize(
    ("stop", "rows", "earlier", "cause"),
    [
        ("refusal", [], [], "the model refused"),
        ("refusal", [row("merged", "PASS", speedup=2)], [SLOWER], "the model refused"),
        ("tokens", [], [], "tokens"),
        ("money", [], [], "money"),
        ("agent error", [], [], "agent error"),
        ("time", [], [], "time ran out"),
        ("exhausted", [NO_NVCC], [], "no nvcc"),
        ("exhausted", [row("confirm", "CRASH", NO_NVCC.reason)], [SLOWER], "no nvcc"),
        ("finished", [], [row("agent", "CRASH", NO_NVCC.reason)], "no nvcc"),
        ("finished", [row("agent", "CRASH", "OSError: No space left on device")], [], "a disk ran out"),
        ("exhausted", [row("variant", "CRASH", "ImportError: triton")], [], "no kernel could be checked"),
        ("plateau", [row("variant", "TIMEOUT")], [SLOWER], "no kernel could be checked"),
        ("finished", [row("agent", "TIMEOUT", f"{UNTIMED}: it is busy")], [], "no kernel could be checked"),
        ("finished", [row("agent", "FAIL", f"{UNCHECKED}: too noisy")], [], "no kernel could be checked"),
        (CannotRun("it does not run by itself"), [], [], "it does not run by itself"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), [], [], "a disk ran out"),
    ],
)
def test_a_night_whose_only_turn_was_hindered_has_one_failure(take, stop, rows, earlier, cause):
    (failure,) = failures(take(stop, rows, earlier))
    assert failure.startswith(f"nothing could be tried: {cause}")


@pytest.mark.parametrize(
    ("stop", "rows", "earlier"),
    [
        ("plateau", [NO_NVCC, SLOWER], []),
        ("refusal", [row("agent", "PASS", speedup=0.5)], []),
        ("time", [row("agent", "FAIL", "the outputs differ")], []),
        ("finished", [UNBUILT], []),
        ("finished", [], []),
        ("exhausted", [], [SLOWER]),
        ("ceiling", [row("merged", "PASS", speedup=2)], []),
    ],
)
def test_a_turn_that_tried_something_or_had_nothing_to_try_is_no_failure(take, stop, rows, earlier):
    assert not failures(take(stop, rows, earlier))


def test_a_build_error_is_the_machines_if_the_compiler_builds_nothing(take, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    assert "the C++ compiler false does not work" in failures(take("finished", [UNBUILT]))[0]


def test_work_at_another_site_excuses_all_but_a_fault_of_the_machine(take):
    worked, done = take("plateau", [SLOWER]), take("exhausted", [], [SLOWER])
    assert not failures(worked, take("tokens"), skipped={"w.Late": NO_TIME})
    assert failures(worked, take("exhausted", [NO_NVCC])) == ["w.Site: no nvcc: install the CUDA toolkit"]
    assert "refused" in failures(done, take("refusal"))[0]
    assert "raise --minutes" in failures(done, skipped={"w.Late": NO_TIME})[0]
    assert not failures(skipped={"w.Small": "it runs at the device's ceiling already"})


def test_tuned_kernels_do_not_hide_a_model_that_refuses_at_every_site(take):
    refused, tuned = take("refusal", [SLOWER]), take("plateau", [SLOWER])
    (failure,) = failures(refused, tuned)
    assert failure.startswith("the model refused at every site")
    answered = tuned.model_copy(update={"cost": Cost(agent="claude", input_tokens=9)})
    assert not failures(refused, answered)


@pytest.mark.parametrize("full", [{"f_bavail": 3}, {"f_favail": 0}, {}], ids=["bytes", "files", "neither"])
def test_an_obscure_error_on_a_full_disk_is_put_down_to_the_disk(take, monkeypatch, full):
    disk = {
        "f_blocks": 1 << 20,
        "f_bfree": 1 << 19,
        "f_bavail": 1 << 19,
        "f_frsize": 4096,
        "f_files": 100,
        "f_favail": 50,
    }
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(**disk | full))
    error = RuntimeError("basic_ios::clear")
    for words in take(error).failure, cause_of(error):
        assert ("no space is left" in words, "basic_ios" in words) == (bool(full), not full)


def test_winners_that_never_met_the_whole_model_are_a_failure():
    turns = {"w.A": Turn.model_construct(winner=True)}
    broke_off = Findings(unfinished="the worker died", refused={"w.A": "on the whole model: the worker died"})
    assert _why_no_verdict(broke_off, turns) and not _why_no_verdict(broke_off, {})
    assert not _why_no_verdict(Findings(unfinished="time ran out", refused={"w.A": "it is slower"}), turns)


@pytest.mark.parametrize("second", ["could not be timed: busy", "faster alone, but not the whole model"])
def test_winners_that_could_all_be_neither_checked_nor_timed_are_a_failure(second):
    turns, first = dict.fromkeys("ab", Turn.model_construct(winner=True)), "could not check: ties"
    cause = _why_no_verdict(Findings(refused={"a": first, "b": second}), turns)
    assert cause == (first if "timed" in second else "")


def test_a_night_with_no_compiler(tmp_path):
    repository, page = ScratchRepository(tmp_path / "work", NORMS, forked=True), tmp_path / "page"
    env = {"CXX": "absent-compiler", "GITHUB_STEP_SUMMARY": str(page)}
    out, err = repository.run("nightly", "--minutes", 5, status=2, env=env)
    assert out.startswith(NO_COMPILER) and f"error: {NO_COMPILER}" in err and "nothing made" not in out
    assert page.read_text().startswith(f"## Nightly kernels: {NO_COMPILER}")
    assert page.read_text().count("## Nightly kernels") == 1
    (state,) = repository.folder.glob(".autokernel/sites/*/*/state.json")
    assert '"stalls": 0' in state.read_text()


def test_a_night_with_no_time_and_one_whose_workload_is_broken_are_on_record(tmp_path):
    repository = ScratchRepository(tmp_path, NORMS, forked=True)
    error = repository.json("nightly", "--minutes", 0.01, status=2)["error"]
    assert error.startswith("nothing could be tried: time ran out")
    assert command(repository, "report", "--summary")["summary"].startswith(f"## Nightly kernels: {error}")
    (tmp_path / "workloads.py").write_text("def chat(device):\n    raise OSError('no weights')")
    repository.json("nightly", status=2)
    assert "no weights" in command(repository, "report", "--summary")["summary"]


def test_a_fleet_night_with_no_compiler(tmp_path):
    repository, files = ScratchRepository(tmp_path / "work", NORMS), tmp_path / "files"
    command(repository, "fleet", "plan", "--out", files, "--minutes", 5, "--device", "cpu")
    for index, step in enumerate(
        (
            ("fleet", "optimize", files, "--job", 0, "--out", files),
            ("fleet", "verify", files, "--out", files, "--minutes", 0.01),
            ("publish", "--from", files),
        )
    ):
        env = {"CXX": "absent-compiler", "GITHUB_STEP_SUMMARY": str(page := tmp_path / f"page{index}")}
        assert command(repository, *step, status=2, env=env)["error"].startswith(NO_COMPILER)
        assert page.read_text().startswith(f"## Nightly kernels: {NO_COMPILER}")


def test_a_night_that_cannot_start_says_why_on_the_runs_page(tmp_path):
    repository, page = ScratchRepository(tmp_path / "work"), tmp_path / "page"
    env = clean_environment() | {"GITHUB_STEP_SUMMARY": str(page)}
    assert run_forked(["nightly", "--device", "cuda:99"], repository.folder, env).returncode == 2
    assert page.read_text().startswith("## Nightly kernels: there is no device cuda:99")
