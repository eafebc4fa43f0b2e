"""KernelBench, on tiny problems of our own."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from forked_command import run_forked
from torch import nn

from autokernel_ci.interop.kernelbench import matching, meta_problem, runner
from autokernel_ci.interop.kernelbench.evaluate import evaluate, load_task
from autokernel_ci.interop.kernelbench.matching import match_family
from autokernel_ci.interop.kernelbench.model_new import model_new
from autokernel_ci.interop.kernelbench.models import build, draw_inputs
from autokernel_ci.interop.kernelbench.results import read_results, solution_path
from autokernel_ci.interop.kernelbench.scores import scores
from autokernel_ci.interop.kernelbench.site import as_site
from autokernel_ci.interop.kernelbench.solution_kernel import counterparts
from autokernel_ci.interop.kernelbench.solve import briefed_agent
from autokernel_ci.interop.kernelbench.tasks import Task, find_tasks, gather_tasks, shard_of
from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.profiling.cases import NotReplayable
from autokernel_ci.project.config import Config, Project
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.agents.search import SearchAgent
from autokernel_ci.search.extract import plain_kernel

CPU = torch.device("cpu")
CONFIG = Config.model_validate({"compare-compile": False})
PROBLEM = """import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x, y=None):
        return {forward}

def get_inputs():
    return [torch.rand(shape) for shape in {shapes}]

def get_init_inputs():
    return []
"""


def task(forward, shapes=((8, 16),), init="pass"):
    return Task("1_tiny", PROBLEM.format(forward=forward, shapes=shapes, init=init), 1, 1, 4)


def runner_in(folder, agent, device=CPU):
    return runner.TaskRunner(Project(folder, CONFIG), [], agent, device, 1, folder / "out")


def test_a_solution_for_positive_inputs_passes_their_protocol_and_fails_ours(tmp_path):
    solution = task("x.clone()").code.replace("Model", "ModelNew")
    with load_task(task("x.relu()"), tmp_path, ()) as problem:
        found = evaluate(problem, solution, CPU, against_compile=False)
    assert (found.kernelbench.correctness, found.strict.correctness) == ("PASS", "FAIL")
    assert found.kernelbench.speedup and found.own_kernel is False
    assert "kernelbench_solution" not in sys.modules


def test_a_run_scores_the_file_that_it_writes_and_is_not_repeated(tmp_path, few_rounds):
    """The file's weights have other names than the problem's, and batch norm changes its own."""
    kernel = Candidate(
        {"kernel.py": b"def kernel_fn(module, x):\n    return module.norm(module.linear(x))\n"}
    )
    turns = []
    agent = SimpleNamespace(
        name="own",
        obstacle=lambda *_: "",
        run=lambda loop: turns.append(loop.experiment(kernel, "agent", "")),
    )
    problem = task(
        "self.norm(self.linear(x))", init="self.linear, self.norm = nn.Linear(16, 4), nn.BatchNorm1d(4)"
    )
    run = runner_in(tmp_path, agent)
    result = run.run(problem)
    assert (result.status, result.kernelbench.correctness, result.strict.correctness) == (
        "judged",
        "PASS",
        "PASS",
    )
    assert "class ModelNew" in solution_path(run.path(problem)).read_text()
    assert run.run(problem) == result and len(turns) == 1
    (score,) = scores(read_results([run.out]))
    assert (score.fast_p["strict"]["eager"]["0"], score.no_kernel_fast_p["strict"]["eager"]["0"]) == (0, 0.01)


def test_search_skips_a_huge_problem_of_no_family_with_no_sandbox(tmp_path, monkeypatch):
    monkeypatch.delattr(runner, "solve")
    result = runner_in(tmp_path, SearchAgent()).run(task("x.tanh()", [(1 << 20, 1 << 20)]))
    assert result.status == "skipped" and "no family" in result.note


@pytest.mark.parametrize(
    ("forward", "shapes", "family"),
    [
        ("x.T @ y.T", [(30, 20), (40, 30)], "matmul"),
        ("x @ y", [(6, 20, 30), (30, 40)], "matmul"),
        ("x.sum(1, keepdim=True)", [(6, 20, 30)], "reduce"),
        ("self.linear(x)", [(6, 20, 30)], "matmul"),
    ],
)
def test_a_match_is_written_as_a_model_that_gives_the_same(tmp_path, forward, shapes, family):
    init = "self.linear = nn.Linear(30, 40)" if "linear" in forward else "pass"
    with load_task(task(forward, shapes, init), tmp_path, ()) as problem:
        found, adapter = match_family(problem.meta)
        module, written = problem.meta.module, {"__name__": "solution"}
        source = model_new(problem.meta.task, Candidate({"kernel.py": plain_kernel(found)}), adapter)
        exec(source, written)
        inputs = module.get_inputs()
        new, old = (build(module, kind, CPU) for kind in (written["ModelNew"], module.Model))
        torch.testing.assert_close(new(*inputs), old(*inputs))
    assert found == family and "autokernel_ci" not in source


@pytest.mark.parametrize(("width", "shape"), [(8192, (8, 8192)), (128, (128, 128, 128))])
def test_a_problem_that_cannot_be_shrunk_is_not_run_to_find_its_family(tmp_path, monkeypatch, width, shape):
    monkeypatch.delattr(matching, "build")
    linear = task("self.linear(x)", [shape], f"self.linear = nn.Linear({width}, {width})")
    with load_task(linear, tmp_path, ()) as problem:
        assert match_family(problem.meta) is None


def test_weights_are_paired_by_value_and_then_by_name():
    matrix, ones = torch.rand(3, 4), torch.ones(4)
    theirs = {"fc.weight": matrix, "norm.running_var": ones, "norm.weight": ones}
    own = {"w": matrix.t().contiguous(), "bn_weight": ones, "var": ones, "table": torch.rand(4)}
    assert counterparts(own, theirs) == {
        "w": ("fc.weight", True),
        "bn_weight": ("norm.weight", False),
        "var": ("norm.running_var", False),
    }


def test_dropout_is_turned_off_and_other_randomness_is_refused(tmp_path):
    with load_task(task("self.drop(x)", init="self.drop = nn.Dropout()"), tmp_path, ()) as problem:
        site = as_site(problem.meta, CPU, None)
    assert isinstance(site.module, nn.Module) and not site.module.training
    with (
        load_task(task("x + torch.rand(1)"), tmp_path, ()) as problem,
        pytest.raises(NotReplayable, match="random"),
    ):
        as_site(problem.meta, CPU, None)


def test_a_large_problem_gets_a_smaller_batch_or_a_refusal(tmp_path, monkeypatch):
    with load_task(task("x.tanh()", [(1024, 1 << 20)]), tmp_path, ()) as problem:
        monkeypatch.setattr(meta_problem, "_memory", lambda device: 80 << 30)
        assert problem.meta.rows_that_fit(CPU) == 512
        monkeypatch.setattr(meta_problem, "_memory", lambda device: 8 << 30)
        with pytest.raises(CannotRun, match="too large for cpu"):
            problem.meta.rows_that_fit(CPU)


def test_a_smaller_batch_keeps_a_vector_that_runs_along_the_rows(tmp_path):
    for shapes, cut in {((16, 16), (16,)): [(4, 16), (16,)], ((16, 8), (16,)): [(4, 8), (4,)]}.items():
        with load_task(task("x", shapes), tmp_path, ()) as problem:
            assert [x.shape for x in draw_inputs(problem.meta.module, 0, CPU, 4)] == cut


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("class Model: ...", "defines no get_init_inputs"),
        ("def (", "SyntaxError"),
        ("import not_installed_here", "imports not_installed_here"),
        ("model_name = 'some/model'\nraise OSError", "could not get the model some/model"),
    ],
)
def test_a_bad_problem_names_its_fault(tmp_path, code, words):
    with pytest.raises(CannotRun, match=words), load_task(Task("bad", code), tmp_path, ()):
        pass


def test_a_checkout_is_read_in_order_and_dealt_into_shards(tmp_path):
    folder = tmp_path / "KernelBench" / "level2"
    folder.mkdir(parents=True)
    for number in (10, 2, 1):
        (folder / f"{number}_p.py").write_bytes(b"\xef\xbb\xbfa = 1\r\n")
    tasks = find_tasks("2", tmp_path)
    assert [[task.number for task in shard_of(tasks, f"{i}/2")] for i in (1, 2)] == [[1, 10], [2]]
    expected = [Task("10_p", "a = 1\n", 2, 10, 3)]
    assert find_tasks("2/10", tmp_path) == find_tasks(str(folder / "10_p.py"), None) == expected
    for target, words in {"2/3": "no problem 3", "3": "no problems in", "x.py": "no problem file"}.items():
        with pytest.raises(CannotRun, match=words):
            find_tasks(target, tmp_path)
    with pytest.raises(CannotRun, match="--shard"):
        shard_of(tasks, "0/2")


def test_problems_are_gathered_once_and_may_not_share_a_name(tmp_path):
    first, second = (write_folder(tmp_path / name, {"p.py": name.encode()}) / "p.py" for name in "ab")
    assert gather_tasks([str(first), str(first)], None) == [Task("p", "a")]
    with pytest.raises(CannotRun, match="two different problems are named p"):
        gather_tasks([str(first), str(second)], None)


def test_a_file_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    (tmp_path / "p.py").touch()
    monkeypatch.setattr(Path, "read_bytes", Mock(side_effect=PermissionError(13, "Permission denied")))
    with pytest.raises(CannotRun, match=r"p\.py: Permission denied"):
        find_tasks(str(tmp_path / "p.py"), None)


def test_a_bad_out_is_refused_before_any_turn(tmp_path):
    (tmp_path / "p.py").write_text(task("x").code)
    done = run_forked(["kernelbench", "run", "p.py", "--out", "p.py/results"], tmp_path, os.environ)
    assert done.returncode == 2 and "--out takes a folder" in done.stderr
    assert not (tmp_path / ".autokernel").exists()


def test_an_agent_gets_the_users_program_and_the_addendum(tmp_path):
    (tmp_path / "program.md").write_text("Our own rules.")
    config = Config.model_validate({"agent-command": ["true"], "require-isolation": False})
    told = briefed_agent(Project(tmp_path, config), "command")._instructions
    assert told.startswith("Our own rules.") and "## KernelBench" in told


@pytest.mark.gpu
def test_search_solves_a_softmax_with_a_kernel_of_its_own(tmp_path):
    run = runner_in(tmp_path, SearchAgent(), torch.device("cuda", 0))
    result = run.run(task("x.softmax(1)", [(1024, 4096)]))
    assert result.own_kernel and result.strict and result.strict.correctness == "PASS", result
    assert result.kernelbench.speedup and result.strict.speedup
