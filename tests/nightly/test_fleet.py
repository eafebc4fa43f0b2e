"""A night as separate jobs, and what the publishing job makes of the files that reach it."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from github_server import github_server
from scratch_repository import MODEL, ScratchRepository, clean_environment
from two_sites import command, make_repository

from autokernel_ci.github.artifacts import read_artifacts
from autokernel_ci.github.data_branch import BRANCH, DataBranch
from autokernel_ci.project.config import load_project
from autokernel_ci.project.git import Repository
from autokernel_ci.runtime.errors import CannotRun

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from autokernel_ci.cli import main; main()"


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """The first job has both sites, as on a runner with two cards."""
    top = tmp_path_factory.mktemp("fleet")
    repository, files = make_repository(top / "work"), top / "files"
    plan = command(repository, "fleet", "plan", "--out", files, "--minutes", 5, "--device", "cpu")
    matrix = command(repository, "fleet", "matrix", files, env={"GITHUB_OUTPUT": str(top / "output")})
    edit(files / "gpu/plan.json", lambda plan: plan["assignments"][1].update(job=0))
    command(repository, "fleet", "optimize", files, "--job", 0, "--out", files)
    command(repository, "fleet", "verify", files, "--out", files)
    shutil.rmtree(repository.folder / ".autokernel")
    return SimpleNamespace(top=top, repository=repository, files=files, plan=plan, matrix=matrix)


@pytest.fixture
def files(night, tmp_path):
    return shutil.copytree(night.files, tmp_path / "files")


def artifacts(night, files):
    found = read_artifacts(Repository.open(night.repository.folder), files)
    failures = [*found.failures, *(failure for night in found.nights for failure in night.failures)]
    return found, {gain.site for night in found.nights for gain in night.improvements}, "\n".join(failures)


def test_the_plan_gives_the_costlier_site_more_time_and_each_a_job(night):
    first, second = night.plan["assignments"]
    assert (first["site"], second["site"], second["job"]) == ("tiny.Sine", "tiny.Cosine", 1)
    assert first["seconds"] > second["seconds"] and first["seconds"] + second["seconds"] <= 300.001
    assert [job["name"] for job in night.matrix["optimize"]] == ["tiny.Sine", "tiny.Cosine"]
    outputs = dict(line.split("=", 1) for line in (night.top / "output").read_text().splitlines())
    assert {key: json.loads(value) for key, value in outputs.items()} == night.matrix


def test_publishing_needs_no_torch_and_can_be_run_again(night, tmp_path):
    clone = tmp_path / "clone"
    subprocess.run(["git", "clone", "--quiet", night.repository.folder, clone], check=True)
    with github_server(tmp_path) as server:
        subprocess.run(["git", "remote", "remove", "origin"], cwd=clone, check=True)
        server.connect(clone)
        env = clean_environment() | server.env | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
        tips = []
        for action in "opened", "unchanged":
            argv = [sys.executable, "-c", WITHOUT_TORCH, "publish", "--from", night.files, "--json"]
            done = subprocess.run(argv, cwd=clone, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            assert [pull["action"] for pull in json.loads(done.stdout)["pull_requests"]] == [action] * 2
            tips.append([server.tip(branch) for branch in (BRANCH, *(pull.head for pull in server.pulls))])
        assert tips[0] == tips[1] and len(server.pulls) == 2
    assert "/pull/2" in (tmp_path / "summary").read_text()

    history = DataBranch(Repository.open(clone), load_project(clone)).history()
    (record,) = history.nights
    assert {site for _, site in history.experiments} == {"tiny.Sine", "tiny.Cosine"}
    figures, gain = record.workloads[0].figures, record.improvements[0]
    assert figures.inputs == "float32[256, 8]" and figures.step_us == figures.original_us
    # The original holds its last product while it makes the next, and 256 × 64 floats are 1/16 MiB.
    assert 2 / 16 < gain.peak_mb <= gain.original_peak_mb == figures.peak_mb < 5 / 16


def test_publishing_makes_one_branch_of_a_bundle(night, files, tmp_path):
    def bundle(record):
        joint = {"bundle": sites, "model_speedup": record["improvements"][0]["model_speedup"]}
        record["improvements"] = [gain | joint for gain in record["improvements"]]

    sites, clone = ["tiny.Cosine", "tiny.Sine"], tmp_path / "clone"
    edit(files / "gpu/night.json", bundle)
    subprocess.run(["git", "clone", "--quiet", night.repository.folder, clone], check=True)
    argv = [sys.executable, "-c", WITHOUT_TORCH, "publish", "--from", files, "--json"]
    done = subprocess.run(argv, cwd=clone, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["improvements"]
    assert entry["sites"] == sites and entry["branch"].endswith("/tiny.Cosine")
    paths = Repository.open(clone).entries(entry["branch"])
    assert [path.split("/")[-2] for path in paths if path.endswith("/binding.json")] == sites


def test_a_lost_job_loses_only_its_own_site(night, files):
    shutil.rmtree(files / "gpu/turns/tiny.Sine")
    result = command(night.repository, "fleet", "verify", files, "--out", files, status=2)
    assert result["proposals"] == ["tiny.Cosine"] and result["error"] == "tiny.Sine: its job was lost"
    assert artifacts(night, files)[1:] == ({"tiny.Cosine"}, "tiny.Sine: its job was lost")


def test_a_lost_verify_job_loses_no_experiment(night, files):
    (files / "gpu/night.json").unlink()
    found, sites, failures = artifacts(night, files)
    assert not sites and "verify job was lost" in failures
    assert all("results.tsv" in journal for journal in found.journals.values()) and len(found.journals) == 2
    assert [site.experiments for site in found.nights[0].workloads[0].sites[:2]] == [2, 2]


def test_files_that_no_step_writes_are_named_and_go_nowhere(night, files):
    for name in "proposals/tiny.Sine/conftest.py", "turns/tiny.Sine/journal/.gitattributes":
        (files / "gpu" / name).write_text("")
    found, sites, failures = artifacts(night, files)
    assert len(sites) == 2 and "conftest.py" in failures and ".gitattributes" in failures
    assert all(set(gain.files) == {"kernel.py", "binding.json"} for gain in found.nights[0].improvements)
    assert not any(".gitattributes" in journal for journal in found.journals.values())


def link(path):
    path.unlink()
    path.symlink_to(path.parents[2] / "plan.json")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (link, "not a plain file"),
        (lambda path: path.unlink(), "lacks kernel.py"),
        (lambda path: path.write_bytes(bytes(2 << 20)), "larger than 1 MiB"),
    ],
)
def test_a_damaged_proposal_costs_only_itself(night, files, damage, cause):
    damage(files / "gpu/proposals/tiny.Sine/kernel.py")
    _, sites, failures = artifacts(night, files)
    assert sites == {"tiny.Cosine"} and cause in failures


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("night", lambda night: [g.update(site="../../.github") for g in night["improvements"]], "site"),
        ("night", lambda night: [g.update(site="tiny.Linear") for g in night["improvements"]], "had no turn"),
        ("night", lambda night: [g.update(device="other") for g in night["improvements"]], "had no turn"),
        ("night", lambda night: night.update(commit="0" * 40), "another night"),
        ("night", lambda night: night.update(version=2), "upgrade autokernel-ci"),
        ("plan", lambda plan: plan["night"].update(commit="0" * 40), "not in this checkout's history"),
    ],
)
def test_records_that_do_not_fit_the_plan_propose_nothing(night, files, name, change, cause):
    edit(files / f"gpu/{name}.json", change)
    _, sites, failures = artifacts(night, files)
    assert not sites and cause in failures


def test_each_type_of_device_gets_its_own_proposals(night, files):
    shutil.copytree(files / "gpu", files / "twin")
    assert "give each GPU type one label" in artifacts(night, files)[2]
    for path in (files / "twin").glob("*.json"):
        path.write_text(path.read_text().replace(night.plan["device"], "other-card"))
    found, _, failures = artifacts(night, files)
    gains = {(gain.device, gain.site) for each in found.nights for gain in each.improvements}
    assert not failures and len(gains) == 4


def test_a_job_refuses_another_commit_or_device_than_its_plan_is_for(night, files, tmp_path):
    with pytest.raises(CannotRun, match="no plan job has finished"):
        artifacts(night, tmp_path)
    for change, cause in ({"commit": "0" * 40}, "is checked out"), ({"device": "other"}, "runner has none"):
        shutil.copy(night.files / "gpu/plan.json", files / "gpu")
        edit(files / "gpu/plan.json", lambda plan, change=change: plan["night"].update(change))
        words = ("fleet", "optimize", files, "--job", 0, "--site", "tiny.Sine", "--out", tmp_path / "out")
        assert cause in command(night.repository, *words, status=2)["error"]


@pytest.mark.gpu
def test_a_fleet_night_on_a_gpu(tmp_path):
    repository = ScratchRepository(tmp_path / "work", MODEL.replace("Feed(width), ", ""), device="cuda")
    files, env = tmp_path / "files", {"AUTOKERNEL_LOCK_DIR": str(tmp_path)}
    repository.json("fleet", "plan", "--minutes", 0.4, "--out", files, env=env)
    repository.json("fleet", "optimize", files, "--job", 0, "--out", files, env=env)
    repository.json("fleet", "verify", files, "--out", files, env=env)
    (gain,) = read_artifacts(Repository.open(repository.folder), files).nights[0].improvements
    assert gain.site == "chat.Norm" and "driver" in gain.versions and gain.peak_mb < gain.original_peak_mb
