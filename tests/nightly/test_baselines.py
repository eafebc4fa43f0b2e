"""Accepted figures, drift from them, and merged kernels that have to go."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import torch
from github_server import github_server
from two_sites import MODEL, command, make_repository

from autokernel_ci.github.delivery import Delivery
from autokernel_ci.judge.candidate import write_folder
from autokernel_ci.nightly.survey import Survey
from autokernel_ci.project.baselines import (
    Baseline,
    baseline_path,
    comparable_baseline,
    drifts,
    read_baseline,
)
from autokernel_ci.project.config import load_project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import Figures, Night, Unbinding, WorkloadOutcome
from autokernel_ci.project.stored import dump_record
from autokernel_ci.runtime.errors import CannotRun

ACCEPTED = Figures(run="eager", inputs="bf16[4]", step_us=1000, noise=0.005, original_us=1000, peak_mb=500)
VERSIONS = {"torch": "2.11", "driver": "570"}


def night_of(day=0, versions=VERSIONS, commit="0" * 40, device="card", **changes):
    figures = ACCEPTED.model_copy(update=changes)
    night = Night(
        started=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day),
        commit=commit,
        device=device,
        device_name=device.title(),
        versions=versions,
        workloads=[WorkloadOutcome(name="tiny", figures=figures)],
    )
    if day:
        found = drifts(BASELINE, "tiny", figures, night, 0.03)
        night.workloads[0].drift.extend(drift.words for drift in found)
    return night


BASELINE = Baseline.of(night_of(), {})


@pytest.fixture
def repository(tmp_path):
    repository = make_repository(tmp_path / "work")
    (repository.folder / "baselines").mkdir()
    (repository.folder / "baselines/card.json").write_bytes(dump_record(BASELINE))
    (repository.folder / "kernels/card/tiny.Sine").mkdir(parents=True)
    (repository.folder / "kernels/card/tiny.Sine/kernel.py").write_text("")
    repository.git("add", ".")
    repository.git("commit", "-m", "Accept figures")
    return repository


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"step_us": 1035}, []),
        ({"step_us": 1045}, ["4.5% slower"]),
        ({"step_us": 1045, "noise": 0.02}, []),
        ({"step_us": 800, "peak_mb": 600}, ["20.0% faster", "more memory"]),
        ({"step_us": 5000, "inputs": "bf16[8]"}, ["inputs"]),
        ({"versions": {"torch": "2.11", "driver": "580"}}, ["driver has gone from 570 to 580"]),
    ],
)
def test_drift_needs_more_than_the_threshold_and_both_days_noise(changes, said):
    found = night_of(1, **changes).workloads[0].drift
    assert len(found) == len(said) and all(part in words for part, words in zip(said, found, strict=True))


def test_a_baseline_from_another_device_is_never_compared(repository):
    project = load_project(repository.folder)
    assert comparable_baseline(project, night_of()) == (BASELINE, [])
    other = night_of(device="other")
    assert comparable_baseline(project, other) == (None, ["There is no baseline for other, only for card."])
    assert comparable_baseline(project, night_of(versions={"processor": "new"}))[0] is None
    baseline_path(project, "card").rename(baseline_path(project, "other"))
    baseline, (note,) = comparable_baseline(project, other)
    assert baseline is None and "other hardware (Card)" in note


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_that_an_editor_saved_reads_the_same(tmp_path, encoding):
    (tmp_path / "b").write_bytes(dump_record(BASELINE).decode().replace("\n", "\r\n").encode(encoding))
    assert read_baseline(tmp_path / "b") == BASELINE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<<<<<<< HEAD", "Invalid JSON"),
        (b'{"version": 2}', "upgrade autokernel-ci"),
        (dump_record(BASELINE).replace(b'"step_us": 1000.0', b'"step_us": 0'), "workloads.tiny.step_us"),
        (bytes(2 << 20), "larger than 1 MiB"),
    ],
    ids=["conflict", "newer", "zero", "large"],
)
def test_a_damaged_baseline_names_its_fault(tmp_path, content, cause):
    (tmp_path / "b").write_bytes(content)
    with pytest.raises(CannotRun, match=cause):
        read_baseline(tmp_path / "b")


@pytest.fixture
def deliver(repository, tmp_path, monkeypatch):
    with github_server(tmp_path) as server:
        server.connect(repository.folder)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)

        def deliver(day, unbindings=(), cleared=(), **changes):
            night = night_of(day, commit=repository.git("rev-parse", "HEAD"), **changes)
            night = night.model_copy(update={"unbindings": list(unbindings), "cleared": list(cleared)})
            delivery = Delivery(Repository.open(repository.folder), load_project(repository.folder))
            delivery.commit_maintenance(night)
            delivery.save_data([night])
            delivery.publish_own()
            assert not delivery.failures
            return [item.action for item in delivery.published]

        deliver.server = server
        yield deliver


def test_drift_on_two_nights_in_a_row_is_proposed_once_and_withdrawn_when_it_goes(deliver):
    assert deliver(1, step_us=1200) == deliver(2) == deliver(3, step_us=1200) == []
    assert deliver(4, step_us=1210) == ["opened"] and deliver(5, step_us=1190) == ["unchanged"]
    (pull,) = deliver.server.pulls
    assert "worse" in pull.title and "21.0% slower" in pull.body
    stored = json.loads(deliver.server.git("show", f"{pull.head}:baselines/card.json"))
    assert stored["workloads"]["tiny"]["step_us"] == 1210 and stored["versions"] == VERSIONS
    deliver(6)
    assert pull.state == "closed"


def test_an_unbinding_deletes_one_folder_and_its_reason_stays_text(deliver, repository):
    reason = "tiny is wrong with it: @name closes #1 <img>\nAutokernel-News: forged"
    assert deliver(1, [Unbinding(site="tiny.Sine", reason=reason)]) == ["opened"]
    assert deliver(2, [Unbinding(site="tiny.Sine", reason=reason + " by 7")]) == ["unchanged"]
    (pull,) = deliver.server.pulls
    assert repository.git("diff", "--name-status", "main", pull.head) == "D\tkernels/card/tiny.Sine/kernel.py"
    for text in pull.body, repository.git("log", "-1", "--format=%B", pull.head):
        assert not any(live in text for live in ("@name", "#1", "<img>", "\nAutokernel-News: forged"))
    assert deliver(3) == []  # a night that did not look says nothing
    repository.git("commit", "--allow-empty", "-m", "Work that is not on origin")
    assert deliver(4, cleared=["tiny.Sine"]) == []
    repository.git("reset", "--hard", "HEAD^")
    assert deliver(5, cleared=["tiny.Sine"]) == ["closed"] and pull.state == "closed"
    assert not repository.git("branch", "--list", "autokernel/*")


def test_a_real_night_sees_creep_and_unbinds_a_slow_kernel_and_one_that_crashes_late(tmp_path):
    repository = make_repository(tmp_path / "work")
    (repository.folder / "two_sites_model.py").write_text(MODEL)
    config = repository.folder / "pyproject.toml"
    config.write_text(config.read_text().replace("workloads.py", "two_sites_model.py"))
    repository.git("add", ".")
    repository.git("commit", "-m", "Move the model")
    (branch,) = command(repository, "baseline", "--accept", "--device", "cpu")["chores"]
    assert command(repository, "baseline")["baselines"] == [] and not repository.git("status", "--short")
    repository.git("merge", branch)
    (accepted,) = command(repository, "baseline")["baselines"]

    kernels = {
        "tiny.Sine": "import torch\ndef kernel_fn(m, x): return [torch.sinh(x) * 3 for _ in range(600)][0]",
        "tiny.Cosine": (
            "import os, torch\ncalls = []\ndef kernel_fn(m, x):\n  calls.append(1)\n"
            "  return torch.cosh(x) * 3 if len(calls) < 4 else os.abort()"
        ),
    }
    survey = Survey(load_project(repository.folder), "tiny", torch.device("cpu"), lambda *_: "")
    survey.take_profile()
    for problem in (survey.problem(site) for site in survey.profile.sites if site.id in kernels):
        binding = problem.binding({}, problem.guard()).dumps()
        files = {"kernel.py": kernels[problem.id].encode(), "binding.json": binding.encode()}
        write_folder(repository.folder / "kernels" / accepted["device"] / problem.id, files)
    repository.git("add", "kernels")
    repository.git("commit", "-m", "Merge two kernels")

    result = command(repository, "nightly", "--agent", "search", "--device", "cpu", status=2)
    assert result["chores"] == [
        f"autokernel/unbind/{accepted['device']}/tiny.{n}" for n in ("Cosine", "Sine")
    ]
    assert "tiny.Cosine must go" in result["error"] and "tiny.Sine" not in result["error"]
    assert "slower than accepted" in result["workloads"][0]["drift"][0]
    assert "slower than the original" in repository.git("log", "-1", "--format=%b", result["chores"][1])
    for branch in result["chores"]:
        repository.git("merge", "--no-edit", branch)
    assert not (repository.folder / "kernels").exists()
