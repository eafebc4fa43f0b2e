"""An agent's turn at a KernelBench problem. Most tests script the verdicts, and need no sandbox."""

import contextlib
import json
import math
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch
from messages_server import KEY, MessagesServer, Reply, call, says
from test_kernelbench import CPU, runner_in, task

from autokernel_ci.interop.kernelbench import evaluate, runner, solve
from autokernel_ci.interop.kernelbench.protocol import ProtocolVerdict
from autokernel_ci.interop.kernelbench.results import ProtocolResult, read_result, solution_path
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.records import SCREENED, Speedup
from autokernel_ci.sandbox.device_queue import DeviceQueue
from autokernel_ci.sandbox.slots import Slots
from autokernel_ci.search.budget import Budget, Tokens
from autokernel_ci.search.loop import IDEA, Attempt

TANH = task("x.tanh()")
RIGHT = ProtocolResult(correctness="PASS", reason="")


def kernel(speedup, own=True):
    """Its text holds its verdict. With a speedup of 0 it is wrong. Below 0, only a screening passes it."""
    return Candidate({"kernel.py": f"SPEEDUP = {speedup}\n{'import triton; triton.jit' * own}\n".encode()})


class ScriptedJudge(contextlib.AbstractContextManager):
    share_of_ceiling = 0.1  # that the original reaches

    def __init__(self, problem, *_):
        self.problem, self.slots = problem, Slots(DeviceQueue())

    def __exit__(self, *_):
        pass

    def wait_until_ready(self, deadline):
        pass

    def time_original(self, deadline):
        return self.problem.roofline.floor_us / self.share_of_ceiling

    def screening_slot(self, priority):
        return self.slots.take(0, priority)

    def screen(self, candidate, deadline):
        return Verdict("PASS", SCREENED, 0, speedup=self._speedup(abs(candidate.literals()["SPEEDUP"])))

    def judge(self, candidate, best, deadline):
        if (ratio := candidate.literals()["SPEEDUP"]) <= 0:
            return Verdict("FAIL", "it is wrong", 0)
        return Verdict("PASS", "", 0, speedup=self._speedup(ratio), over_best=self._speedup(ratio))

    def _speedup(self, ratio):
        us = self.time_original(math.inf)
        return Speedup(ratio=ratio, low=ratio, high=ratio, before_us=us, after_us=us / ratio, pairs=9)


@pytest.fixture
def take_turn(tmp_path, monkeypatch):
    """Runs an agent that tries each kernel, and calls or raises each other step."""
    monkeypatch.setattr(solve, "open_judge", ScriptedJudge)
    monkeypatch.setattr(runner, "evaluate", Mock(return_value=evaluate.Evaluation(RIGHT, RIGHT, True)))

    def take(*steps, problem=TANH):
        def run(loop):
            for step in steps:
                loop.experiment(step, IDEA, "") if isinstance(step, Candidate) else step(loop)

        one = runner_in(tmp_path, SimpleNamespace(name="own", obstacle=lambda *_: "", run=run))
        result, path = one.run(problem), solution_path(one.path(problem))
        return result, path.read_text().partition("\n")[0] if path.exists() else None

    return take


def test_the_fastest_right_kernel_comes_before_faster_plain_pytorch(take_turn):
    assert take_turn(kernel(0.5), kernel(3, own=False), kernel(0.7), kernel(0))[1] == "SPEEDUP = 0.7"


@pytest.mark.parametrize("speedups", [(2, -3), (0.7, -0.9, 0.5)])
def test_a_kernel_that_passes_only_its_screening_is_no_solution(take_turn, speedups):
    def screen(loop):
        loop.screen([Attempt(kernel(speedup), "variant", "") for speedup in speedups])

    assert take_turn(screen)[1] == f"SPEEDUP = {speedups[0]}"


def test_a_turn_with_no_right_kernel_says_why(take_turn):
    result, solution = take_turn(kernel(0))
    assert (result.status, solution) == ("unsolved", None) and "it is wrong" in result.note


def test_the_ceiling_ends_a_turn_only_once_there_is_a_kernel(take_turn, monkeypatch):
    monkeypatch.setattr(ScriptedJudge, "share_of_ceiling", 0.95)
    assert take_turn(kernel(0), kernel(0.9, own=False), kernel(0.5), kernel(0.7))[1] == "SPEEDUP = 0.5"


def test_a_plateau_ends_a_turn_near_the_ceiling_too(take_turn, monkeypatch):
    monkeypatch.setattr(ScriptedJudge, "share_of_ceiling", 0.95)
    monkeypatch.setattr("autokernel_ci.search.loop.IDEAS_PLATEAU", 1)
    result, solution = take_turn(kernel(0), kernel(0.5))
    assert solution is None and "plateau" in result.note


@pytest.mark.parametrize(("problem", "expected"), [(TANH, "SPEEDUP = 0.5"), (task("x.tanh() # new"), None)])
def test_a_killed_turn_keeps_a_slow_kernel_unless_the_problem_changes(take_turn, problem, expected):
    with pytest.raises(KeyboardInterrupt):
        take_turn(kernel(0.5), Mock(side_effect=KeyboardInterrupt))
    assert take_turn(problem=problem)[1] == expected


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_a_solution_whose_judging_broke_off_is_judged_with_no_new_turn(take_turn, tmp_path, fault):
    runner.evaluate.side_effect = fault
    with contextlib.suppress(KeyboardInterrupt):
        take_turn(kernel(2))
    (stored,) = map(read_result, tmp_path.rglob("*.result.json"))
    runner.evaluate.side_effect = None
    result, solution = take_turn(kernel(3))
    assert (stored.status, result.status, solution) == ("error", "judged", "SPEEDUP = 2")
    assert stored.cost and result.cost == stored.cost


def test_the_run_s_budget_ends_the_run_and_a_problem_s_only_its_turn(take_turn):
    def spend(limit):
        def step(loop):
            budget = Budget(Config.model_validate({limit: 50_000}))
            budget.charge(Tokens(uncached=50_000))
            loop.cost = budget.site_cost(loop.cost)
            budget.allowance(1, 10_000)

        return step

    with pytest.raises(solve.AgentCannotGoOn, match="night-tokens"):
        take_turn(kernel(2), spend("night-tokens"))
    assert take_turn(spend("site-tokens"))[1] == "SPEEDUP = 2"


def test_a_disturbed_card_is_noted(take_turn, monkeypatch):
    monkeypatch.setattr(runner.CardWatch, "notes", lambda _: ["The GPU was hot."])
    assert take_turn(kernel(2))[0].note == "The GPU was hot."


@pytest.mark.parametrize("when", ["starting", "judging"])
def test_the_protocol_s_verdict_stands_when_our_judge_runs_out_of_memory(tmp_path, monkeypatch, when):
    judge = MagicMock()
    (judge if when == "starting" else judge.return_value.judge).side_effect = torch.OutOfMemoryError
    protocol = Mock(judge=lambda *_: ProtocolVerdict(RIGHT, True))
    for name, value in {"Judge": judge, "WorkerPool": MagicMock(), "Protocol": lambda *_: protocol}.items():
        monkeypatch.setattr(evaluate, name, value)
    with evaluate.load_task(TANH, tmp_path, ()) as problem:
        found = evaluate.evaluate(problem, "", CPU, against_compile=False)
    assert (found.kernelbench, found.strict) == (RIGHT, None) and "our judge" in found.note


TRITON = """import torch
import triton
import triton.language as tl


@triton.jit
def relu(out, x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(out + at, tl.where(value < 0, 0.0, value), at < n)


def supports(module, x):
    return x.is_contiguous()


def kernel_fn(module, x):
    out = torch.empty_like(x)
    relu[(1,)](out, x, x.numel(), 128)
    return out
"""
PROGRAM = f"""import subprocess
assert "## KernelBench" in open("program.md").read() and "x.relu()" in open("site.md").read()
open("kernel.py", "w").write({TRITON!r})
subprocess.run(["./bench", "a kernel"], check=True)
"""


@pytest.mark.parametrize("name", ["claude", "command"])
def test_a_real_agent_s_triton_kernel_is_scored(tmp_path, monkeypatch, few_rounds, name):
    for variable in list(os.environ):
        if variable.startswith("ANTHROPIC_") or variable.lower().endswith("_proxy"):
            monkeypatch.delenv(variable)
    settings = {"agent-command": [sys.executable, "-c", PROGRAM], "require-isolation": False}
    with MessagesServer() as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        write = call("write_file", name="kernel.py", content=TRITON)
        server.script = [Reply([write, call("experiment", description="a kernel")]), says("Done.")]
        agent = solve.briefed_agent(Project(tmp_path, Config.model_validate(settings)), name)
        result = runner_in(tmp_path, agent).run(task("x.relu()"))
    assert (result.status, result.note, result.own_kernel) == ("judged", "", True)
    assert result.kernelbench.correctness == result.strict.correctness == "PASS"
    if name == "claude":
        assert "## KernelBench" in json.dumps(server.requests[0]["system"]) and result.cost.input_tokens
