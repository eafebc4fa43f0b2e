"""Real nights, from a model to pull requests and back into the model."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from binding_helpers import unstore
from github_server import github_server
from scratch_repository import CONFIG, MODEL, ScratchRepository

from autokernel_ci.project.results import parse_results

USE_IT = """
import sys, torch, autokernel_ci, workloads
model, (x,) = workloads.chat(torch.device("cpu"))
with torch.no_grad():
    before = model(x)
    torch.testing.assert_close(autokernel_ci.apply(model)(x), before, atol=1e-4, rtol=1e-4)
assert autokernel_ci.hits(model) == {"chat.Norm": 4, "chat.Feed": 1}
assert not {"pandas", "anthropic", "github"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    repository = ScratchRepository(folder / "work", forked=True)
    (repository.folder / "notes.txt").write_text("staged")
    repository.git("add", "notes.txt")
    status = repository.git("status", "--porcelain", "--branch")
    with github_server(folder) as server:
        server.connect(repository.folder)
        result = repository.json("nightly", "--minutes", 8, env=server.env)
        assert repository.git("status", "--porcelain", "--branch") == status
        repository.git("reset", "--hard")
        branches = [improvement["branch"] for improvement in result["improvements"]]
        yield SimpleNamespace(repository=repository, server=server, result=result, branches=branches)


def test_each_gain_is_a_pull_request(night):
    assert {improvement["site"] for improvement in night.result["improvements"]} == {"chat.Norm", "chat.Feed"}
    assert sorted(pull.head for pull in night.server.pulls) == sorted(night.branches)
    for improvement in night.result["improvements"]:
        (pull,) = (pull for pull in night.server.pulls if pull.head == improvement["branch"])
        assert 1 < improvement["interval"][0] <= improvement["speedup"] <= improvement["interval"][1]
        assert f"{improvement['speedup']:.2f}"[:3] in pull.title and improvement["site"] in pull.title
        assert "With all that this night found" in pull.body
        assert night.server.tip(pull.head) == night.repository.git("rev-parse", pull.head)
        assert Path(improvement["report"]).with_name("pull_request.md").is_file()


def test_a_branch_holds_its_own_kernel_binding_and_report(night):
    for branch in night.branches:
        own = branch.removeprefix("autokernel/")
        launcher, native = json.loads(night.repository.git("show", f"{branch}:kernels/{own}/binding.json"))[
            "sources"
        ]
        assert set(night.repository.git("diff", "--name-only", "main", branch).splitlines()) == {
            *(f"kernels/{path}" for path in (f"{own}/binding.json", launcher, native)),
            *(
                f"reports/{own}/{name}"
                for name in ("report.md", "roofline.svg", "progress.svg", "results.tsv", "improvement.json")
            ),
        }
        rows = parse_results(
            night.repository.git("show", f"{branch}:reports/{own}/results.tsv").encode(), branch
        )
        assert (rows[0].tag, rows[0].speedup_vs_pytorch) == ("baseline", 1)
        assert (rows[-1].tag, rows[-1].kept) == ("confirm", True)


def test_branches_merge_in_any_order_and_the_model_is_then_faster(night):
    repository, trees = night.repository, set()
    for name, order in ("forwards", night.branches), ("backwards", night.branches[::-1]):
        repository.git("switch", "--create", name, "main")
        for branch in order:
            repository.git("merge", "--no-edit", branch)
        trees.add(repository.git("rev-parse", "HEAD^{tree}"))
    assert len(trees) == 1
    subprocess.run(
        [sys.executable, "-B", "-W", "error::UserWarning", "-c", USE_IT], cwd=repository.folder, check=True
    )
    verdict = repository.json("verify")
    assert verdict["correct"] and verdict["interval"][0] > 1

    (binding,) = repository.folder.glob("kernels/*/chat.Norm/binding.json")
    kernel = unstore(binding)
    kernel.write_text(kernel.read_text() + "\ndef kernel_fn(x, weight, eps): return x * weight")
    verdict = repository.json("verify", status=1)
    assert not verdict["correct"] and "chat.Norm: it differs from the original" in verdict["reason"]


def test_a_merged_kernel_that_no_longer_engages_gets_a_new_binding(night):
    repository = night.repository
    repository.git("clean", "--force", "kernels")
    repository.git(
        "switch", "--discard-changes", "--create", "flattened", max(night.branches)
    )  # that of Norm
    model = MODEL.replace("randn(8, rows,", "randn(8 * rows,").replace("Feed(width), ", "")
    (repository.folder / "workloads.py").write_text(model)
    repository.git("commit", "--all", "-m", "Flatten the batch")
    assert "none of its kernels ran" in repository.json("verify", status=1)["reason"]
    (improvement,) = repository.json("nightly", "--minutes", 8)["improvements"]
    assert improvement["site"] == "chat.Norm"


def test_a_night_that_finds_nothing_says_why_for_each_site(tmp_path):
    model = (
        "import torch\nfrom torch import nn\n"
        "def chat(device):\n"
        "    print('::error::from the model')\n"
        "    return nn.Sequential(nn.Conv1d(8, 8, 3), nn.Linear(254, 64)), (torch.randn(32, 8, 256),)"
    )
    repository = ScratchRepository(tmp_path, model, forked=True)
    result = repository.json("nightly", "--minutes", 1)
    outcomes = {site["id"]: site["outcome"] for site in result["sites"]}
    assert result["improvements"] == [] and repository.git("branch", "--list", "autokernel/*") == ""
    assert "no family" in outcomes["chat.Conv1d"] and "no matmul starter" in outcomes["chat.Linear"]


@pytest.mark.gpu
@pytest.mark.parametrize("run", ["eager", "cuda-graph"])
def test_a_night_on_a_gpu(tmp_path, run):
    config = CONFIG + f'run = "{run}"\n'
    norms = MODEL.replace("Feed(width), ", "")
    repository = ScratchRepository(tmp_path / "work", norms, config, device="cuda")
    result = repository.json("nightly", "--minutes", 5, env={"AUTOKERNEL_LOCK_DIR": str(tmp_path)})
    assert "chat.Norm" in {improvement["site"] for improvement in result["improvements"]}, result
