"""Merged kernels share their sources, which are named by content."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from binding_helpers import kernel_source, plain_llama, profiled, run, store, unstore
from git_commands import git
from made_up_nights import improvement
from torch.testing import assert_close

from autokernel_ci import BindingWarning, apply, hits
from autokernel_ci.github.branches import create_branch
from autokernel_ci.github.maintenance import unbind_branch
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.nightly.review import Reviews
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.library import LIBRARY, starter_path
from autokernel_ci.project.records import Night, Unbinding
from autokernel_ci.reporting import documents
from autokernel_ci.runtime.binding import read_binding
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.store import binding_files, source_files, stored_files

STARTER = starter_path("rmsnorm", "cpu")


@pytest.fixture(scope="module")
def found():
    return profiled(*plain_llama())


def hits_under(root):
    model, inputs = plain_llama()
    expected = run(model, inputs)
    assert_close(run(apply(model, root=root), inputs), expected)
    return hits(model)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    for plot in ("roofline_image", "progress_image"):  # slow to draw
        monkeypatch.setattr(documents, plot, lambda subject: b"<svg/>")
    git(tmp_path, "init", "-b", "main", "work")
    git(tmp_path / "work", "commit", "--allow-empty", "-m", "Start")
    return Repository.open(tmp_path / "work")


@pytest.fixture
def propose(repository, found, tmp_path):
    """Makes the branch for a copy of the norm's binding under another site's name."""
    path = found.bind(tmp_path / "flat", "RMSNorm", starter=STARTER)

    def propose(site, edit=lambda files: files):
        binding = replace(read_binding(path), site=site)
        files = edit(Candidate.read(STARTER).with_binding(binding))
        gain = improvement(site=site, device=binding.device, files=files)
        return create_branch(repository, repository.top, "HEAD", [gain], tmp_path / "out").name

    return propose


def with_crlf(files):
    return {name: content.replace(b"\n", b"\r\n") for name, content in files.items()}


def added(repository, branch):
    return git(repository.top, "diff", "--name-only", "HEAD", branch, "--", "kernels").splitlines()


@pytest.mark.parametrize("how", ["merge", "squash", "rebase"])
def test_two_open_branches_that_add_the_same_source_both_merge(how, repository, propose):
    for branch in [propose("w.first"), propose("w.second", with_crlf)]:
        if how == "rebase":
            git(repository.top, "cherry-pick", branch)
        elif how == "squash":
            git(repository.top, "merge", "--squash", branch)
            git(repository.top, "commit", "-m", "Squash")
        else:
            git(repository.top, "merge", "--no-edit", branch)
    stored = sorted(path.name for path in repository.top.glob("kernels/sources/*/*"))
    assert stored == ["kernel.cpp", "kernel.py"]
    assert hits_under(repository.top) == {"w.first": 5, "w.second": 0}


def test_a_branch_adds_only_the_files_that_are_new(repository, propose):
    git(repository.top, "merge", propose("w.first"))
    (binding,) = added(repository, propose("w.second"))
    assert binding.endswith("w.second/binding.json")
    edited = propose("w.third", lambda files: files | {"kernel.py": files["kernel.py"] + b"# another\n"})
    assert [path.rpartition("/")[2] for path in added(repository, edited)] == ["binding.json", "kernel.py"]
    git(repository.top, "merge", edited)
    shutil.rmtree(next(repository.top.glob("kernels/*/w.first")))
    assert hits_under(repository.top) == {"w.third": 5}


def test_unbinding_leaves_the_source_that_an_open_branch_counts_on(repository, propose):
    git(repository.top, "merge", propose("w.first"))
    second = propose("w.second")
    device = second.split("/")[1]
    night = Night(
        started=datetime.now(UTC), commit=repository.head(), device=device, device_name="CPU", versions={}
    )
    project, unbinding = Project(repository.top, Config()), Unbinding(site="w.first", reason="it is slower")
    for branch in unbind_branch(repository, project, night, unbinding), second:
        git(repository.top, "merge", "--no-edit", branch)
    assert hits_under(repository.top) == {"w.second": 5}


def test_a_checkout_with_crlf_runs_and_reads_as_the_same_kernel(repository, propose, tmp_path):
    git(repository.top, "merge", propose("w.first"))
    git(tmp_path, "clone", "--config", "core.autocrlf=true", "work", "windows")
    (binding,) = binding_files(tmp_path / "windows/kernels")
    assert all(b"\r\n" in path.read_bytes() for path in source_files(binding).values())
    assert hits_under(tmp_path / "windows") == {"w.first": 5}
    assert Candidate.read(binding.parent) == Candidate.read(STARTER)


def test_the_kernel_of_an_open_pull_request_is_read_in_either_form(repository, propose):
    device = (branch := propose("w.first")).split("/")[1]
    reviews = Reviews(repository, Project(repository.top, Config()), device)
    git(repository.top, "merge", branch)
    (binding,) = binding_files(repository.top / "kernels")

    def committed_kernel():
        git(repository.top, "add", ".")
        git(repository.top, "commit", "--allow-empty", "-m", "Edit")
        return reviews._kernel("w.first", repository.head())

    assert committed_kernel() == (Candidate.read(STARTER), read_binding(binding))
    source = source_files(binding)["kernel.cpp"]
    source.write_text("int edited;")
    assert committed_kernel() is None
    git(repository.top, "checkout", branch, "--", str(source))
    unstore(binding)
    assert committed_kernel() == (Candidate.read(STARTER), read_binding(binding))


def append(path, text):
    path.write_text(path.read_text() + text)


def list_as_sources(binding, *paths):
    binding.write_text(json.dumps(json.loads(binding.read_text()) | {"sources": paths}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda binding, launcher, native: append(launcher, "\n"), "kernel.py, has been edited"),
        (lambda binding, launcher, native: append(native, "// note"), "kernel.cpp, has been edited"),
        (lambda binding, launcher, native: native.unlink(), "kernel.cpp, is missing"),
        (lambda binding, launcher, native: shutil.copy(launcher, binding.parent), "beside it too"),
        (lambda binding, launcher, native: list_as_sources(binding), "must be a stored kernel.py"),
        (lambda binding, launcher, native: list_as_sources(binding, str(launcher)), "must be a stored"),
    ],
)
def test_a_damaged_source_does_not_run(damage, cause, found, tmp_path):
    binding = found.bind(tmp_path, "GatedMLP")
    store(binding)
    binding = found.bind(tmp_path, "RMSNorm", starter=STARTER)
    damage(binding, *store(binding))
    with pytest.warns(BindingWarning, match=f"w.RMSNorm: it did not load.*{cause}"):
        assert hits_under(tmp_path) == {"w.GatedMLP": 2}
    if not binding.with_name("kernel.py").exists():
        with pytest.raises(CannotRun, match=cause):
            Candidate.read(binding.parent)


def test_a_binding_cannot_choose_where_its_sources_are_committed():
    binding = {"version": 3, "family": "../../.github", "sources": ["../../x/kernel.py"]}
    files = stored_files("cpu/site", {"kernel.py": b"", "binding.json": json.dumps(binding).encode()})
    source = "sources/custom-e3b0c44298fc1c14/kernel.py"
    assert list(files) == ["cpu/site/binding.json", source]
    assert json.loads(files["cpu/site/binding.json"])["sources"] == [source]


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_binding_runs_as_it_lies_and_means_the_same_once_stored(version, found, tmp_path):
    path = found.bind(tmp_path, "RMSNorm", source=kernel_source("rmsnorm"), traced=version == 2)
    current, document = read_binding(path), json.loads(path.read_text()) | {"version": version}
    if version == 1:
        del document["traces"]
    path.write_text(json.dumps(document))
    assert read_binding(path) == current and hits_under(tmp_path) == {"w.RMSNorm": 5}
    store(path)
    assert read_binding(path) == current and hits_under(tmp_path) == {"w.RMSNorm": 5}


def test_this_repository_stores_each_source_once_and_intact():
    kernels = LIBRARY / "kernels"
    used = {path for binding in binding_files(kernels) for path in source_files(binding).values()}
    assert used == set(kernels.glob("sources/*/kernel.*"))
    assert len({path.read_bytes() for path in used}) == len(used) > 1
