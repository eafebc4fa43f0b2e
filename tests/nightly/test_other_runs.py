"""When a change of `run` gains more than kernels do, the night measures it and says so."""

import json
import math
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from made_up_nights import improvement, night, speedup
from scratch_repository import ScratchRepository

from autokernel_ci.cli.night_report import tell_workload
from autokernel_ci.cli.running import Report
from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.judge.whole_job.verifier import Side
from autokernel_ci.nightly import conclusion, whole_job
from autokernel_ci.nightly.other_runs import OtherRuns, advise, worth_timing
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.plans import SiteFacts, Turn, WorkloadPlan
from autokernel_ci.project.records import Figures, Improvement, Night, RunAdvice, Winner
from autokernel_ci.reporting.documents import pull_request_text
from autokernel_ci.reporting.night import night_summary
from autokernel_ci.sandbox.device_queue import DeviceQueue
from autokernel_ci.sandbox.errors import NoWorker, OutOfTime, Rejected

BOTH = "compile+cuda-graph"
NOW = Figures(run="eager", inputs="", step_us=100, noise=0.01, original_us=100)
GRAPH = RunAdvice(run="cuda-graph", speedup=speedup(100, 25))
DEAD = Rejected("CRASH", "the worker was killed by SIGABRT")


class StandIn:
    """A judge and its verifier. `ways` gives each `run` a time, a fault in its outputs, or an exception."""

    name, device, latest = "w", "h100", ""

    def __init__(self, run, ways, most_workers=9):
        self.run, self.ways, self.most_workers = run, ways, most_workers
        self.events, self.times, self.alive = [], {}, False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.alive = False

    def verifier(self, deadline, checks=True):
        assert not self.alive, "two workers may not fit"
        if self.events.count("worker") == self.most_workers:
            raise NoWorker("the worker could not start")
        self.events.append("worker")
        self.alive = True
        return self

    def inputs(self):
        return ""

    def add(self, name, files, run=None):
        assert self.alive and not (run and files)
        self.events += [run] if run else []
        result = self.ways[run] if run else 80 if files else 100
        if isinstance(result, Exception):
            self.alive = False
            raise result
        self.times[name], fault = (1, result) if isinstance(result, str) else (result, "")
        return Side(name, Comparison(fault), {path.parent.name: 1 for path in files})

    def speedup(self, before, after, seconds):
        return speedup(self.times[before.name], self.times[after.name])

    def race(self, base, sides, seconds, question):
        return {side.name: self.speedup(base, side, seconds) for side in sides}

    def time(self, side, seconds):
        return self.times[side.name], 0.001

    def peak_mb(self, side):
        return 1.0


@pytest.fixture
def conclude(tmp_path, monkeypatch):
    """With `binding`, the night has a kernel, which takes a step from 100 µs to 80."""

    def conclude(judge, binding=None, accepted=None, compares=True):
        judge.pool = SimpleNamespace(
            folder=Path(tempfile.mkdtemp(dir=tmp_path)), queue=DeviceQueue(), is_trusted=True
        )
        monkeypatch.setattr(whole_job, "is_shipped", lambda _: True)
        monkeypatch.setattr(whole_job, "check_may_run", lambda *_: None)
        monkeypatch.setattr(whole_job, "gc", SimpleNamespace(collect=lambda: None))
        monkeypatch.setattr(conclusion, "isolation_notes", list)
        monkeypatch.setattr(conclusion, "drifts", lambda *_: [])
        baseline = accepted and SimpleNamespace(workloads={"w": accepted})
        monkeypatch.setattr(conclusion, "comparable_baseline", lambda *_: (baseline, []))
        config = Config.model_validate({"workloads": {"w": {"factory": "w.py:w", "run": judge.run}}})
        site = SiteFacts(id="w.Norm", time_us=1, **improvement().model_dump())
        plan = WorkloadPlan(name="w", sites=[site], idle=True)
        files = {"kernel.py": b"", "binding.json": b"{}"}
        winner = Winner(**improvement().model_dump() | {"site": site.id, "files": files} | (binding or {}))
        turns = {site.id: Turn(site=site.id, outcome="", winner=winner.model_copy(update={"notes": []}))}
        card = SimpleNamespace(notes=list, sample=lambda: None)
        job = whole_job.WholeJob(Project(tmp_path, config), judge, math.inf, compares)
        return conclusion.conclude(job, night(), card, plan, turns if binding else {})

    return conclude


MODULE = {"kind": "module"}


@pytest.mark.parametrize(
    ("run", "idle", "may_compile", "ways"),
    [
        ("eager", False, False, []),
        ("eager", False, True, ["compile"]),
        ("eager", True, False, ["cuda-graph"]),
        ("eager", True, True, ["cuda-graph", "compile", BOTH]),
        ("compile", False, True, ["eager"]),
        ("compile", True, True, ["eager", "cuda-graph", BOTH]),
        ("cuda-graph", False, True, [BOTH]),
        ("cuda-graph", True, False, []),
        (BOTH, False, False, ["cuda-graph"]),
    ],
)
def test_only_ways_that_could_win_are_timed(run, idle, may_compile, ways):
    assert worth_timing(run, idle, may_compile) == ways


def test_advice_needs_a_sure_lead_of_min_speedup():
    def advised(gain, together=None, now=NOW, way="compile"):
        return advise({way: gain}, now, together, 1.05) is not None

    kernels = speedup(100, 80)
    assert advised(speedup(100, 90)) and not advised(speedup(100, 97))
    assert advised(speedup(100, 70), kernels) and not advised(speedup(100, 78), kernels)
    assert not advised(speedup(100, 70), kernels.model_copy(update={"high": 1.5}))
    assert not advised(speedup(100, 70).model_copy(update={"low": 0.99}))
    assert not advised(speedup(100, 70), way="eager")
    assert not advised(speedup(100, 70), now=NOW.model_copy(update={"original_us": 70}))


@pytest.mark.parametrize("binding", [None, MODULE])
def test_the_best_way_is_advised_with_or_without_a_kernel(conclude, binding):
    judge = StandIn("eager", {"cuda-graph": 25, "compile": 60, BOTH: 20})
    done = conclude(judge, binding)
    assert judge.events == ["worker", "worker", "cuda-graph", "compile", BOTH]
    assert done.outcome.run_advice == RunAdvice(run=BOTH, speedup=speedup(100, 20))
    gains = [(p.run_advice, p.compile_speedup) for p in done.improvements]
    assert gains == [(done.outcome.run_advice, speedup(100, 60))] * bool(binding)


@pytest.mark.parametrize(
    ("ways", "events", "advised"),
    [
        ((DEAD, 60, DEAD), ["cuda-graph", "worker", "compile", BOTH], "compile"),
        (("wrong", 90, "wrong"), ["cuda-graph", "compile", BOTH], None),
        ((25, DEAD, 20), ["cuda-graph", "compile"], "cuda-graph"),
        ((25, "wrong", 20), ["cuda-graph", "compile"], "cuda-graph"),
        ((DEAD, OutOfTime(), OutOfTime()), ["cuda-graph", "worker", "compile"], None),
    ],
)
def test_a_way_that_fails_costs_nothing_else(conclude, ways, events, advised):
    judge = StandIn("eager", dict(zip(("cuda-graph", "compile", BOTH), ways, strict=True)))
    done = conclude(judge, MODULE)
    assert judge.events == ["worker", "worker", *events]
    assert (done.outcome.run_advice and done.outcome.run_advice.run) == advised
    assert len(done.improvements) == 1 and done.outcome.figures and not done.failures and not done.notes


def test_compile_is_shown_but_not_advised_if_its_outputs_are_not_eager_s(conclude):
    done = conclude(StandIn("eager", {"cuda-graph": 100, "compile": "other masks"}), MODULE)
    assert done.improvements[0].compile_speedup == speedup(100, 1) and not done.outcome.run_advice
    assert done.improvements[0].notes == [conclusion.DIFFERS]


@pytest.mark.parametrize("last", [OutOfTime(), DEAD])
def test_what_was_timed_stands_when_time_or_workers_run_out(conclude, last):
    done = conclude(StandIn("compile", {"eager": 40, "cuda-graph": last}, most_workers=2), MODULE)
    assert done.outcome.run_advice.run == "eager" and not done.failures
    assert done.improvements[0].eager_speedup == speedup(100, 40)


def test_drift_gets_its_second_opinion_first_and_accepting_a_baseline_times_no_other_way(conclude):
    judge = StandIn("cuda-graph", {BOTH: 50})
    accepted = NOW.model_copy(update={"run": judge.run, "step_us": 50})
    assert conclude(judge, accepted=accepted).outcome.run_advice
    assert judge.events == ["worker", "worker", "worker", BOTH]
    assert not conclude(StandIn("eager", {}), compares=False).outcome.run_advice


def test_a_graphed_workload_is_compared_with_compile_in_a_graph(conclude):
    (gain,) = conclude(StandIn("cuda-graph", {"eager": 400, BOTH: 90}), MODULE).improvements
    body = pull_request_text([gain], None)[1]
    assert "`torch.compile` alone, in a CUDA graph | 100 µs | 90.0 µs |" in body
    assert "in eager with no kernels | 100 µs | 400 µs |" in body and "run =" not in body


def test_the_last_line_says_what_a_binding_needs(conclude):
    def last_line(binding):
        judge = StandIn("compile", dict.fromkeys(("eager", "cuda-graph", BOTH), 100))
        body = pull_request_text([conclude(judge, binding).improvements[0]], None)[1]
        return next(line for line in body.splitlines() if line.startswith("Once merged"))

    assert last_line(MODULE).endswith("passed to `autokernel_ci.apply(model)`.")
    assert last_line({"kind": "region", "outputs": ["loss"]}).endswith(
        '`autokernel_ci.apply(model, outputs=["loss"])`, and only under `torch.compile`. '
        "The model's other outputs are dropped under `torch.compile`."
    )
    odd = last_line(MODULE | {"outputs": ["`<img>\n@octocat"]})
    assert "<img" not in odd and "@octocat" not in odd and odd.endswith("under `torch.compile`.")


@pytest.mark.parametrize("day", [0, 1], ids=["with a kernel", "with none"])
def test_every_report_gives_the_figure_and_the_line_to_set(day):
    workload = night(day).workloads[0].model_copy(update={"run_advice": GRAPH})
    report = Report()
    tell_workload(report, workload)
    told = ["\n".join(report.lines), night_summary([night(day, workloads=[workload])])]
    assert all(("beats this night's kernels" in text) == (day == 0) for text in told)
    for text in [*told, pull_request_text([improvement(run_advice=GRAPH)], None)[1]]:
        (line,) = (line for line in text.splitlines() if 'set `run = "cuda-graph"`.' in line)
        assert "4.00× (3.99× to 4.01×)" in line and "fixed shapes and addresses" in line
    data = report.data["workloads"][0]["run_advice"]
    assert data == {"run": "cuda-graph", "speedup": 4, "interval": [3.99, 4.01]}


def test_records_without_the_newer_keys_load():
    newer = {"run_advice", "compile_run", "kind", "outputs"}
    stored = night().model_dump_json(
        exclude={key: {"__all__": newer} for key in ("workloads", "improvements")}
    )
    assert "run_advice" not in stored and Night.model_validate_json(stored) == night()
    stored = improvement().model_dump_json(exclude=newer)
    assert Improvement.model_validate_json(stored) == improvement(experiments=[])
    assert not WorkloadPlan.model_validate_json('{"name": "w", "sites": []}').idle


LAUNCH_BOUND = """
import torch
from torch import nn


class Steps(nn.Module):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def forward(self, x):
        for _ in range(200):
            x = 0.5 * x + 1
        return x * x.isfinite().all().item() if self.waits else x


def decode(device):
    return Steps(waits=False), (torch.randn(4, 64, device=device),)


def waiting(device):
    return Steps(waits=True), (torch.randn(4, 64, device=device),)
"""


@pytest.mark.gpu
def test_a_launch_bound_step_is_told_to_use_a_graph_unless_it_cannot_be_captured(tmp_path):
    config = "[tool.autokernel]\ncompare-compile = false\n" + "".join(
        f'[tool.autokernel.workloads.{name}]\nfactory = "workloads.py:{name}"\n'
        for name in ("decode", "waiting")
    )
    repository = ScratchRepository(tmp_path / "repository", LAUNCH_BOUND, config, "cuda")
    out = tmp_path / "out"
    repository.run("fleet", "plan", "--out", out, "--agent", "search")
    printed, logged = repository.run("fleet", "verify", out, "--out", out, "--json")
    decode, waiting = json.loads(printed)["workloads"]
    assert decode["run_advice"]["run"] == "cuda-graph" and decode["run_advice"]["interval"][0] > 1.5
    assert waiting["run_advice"] is None and waiting["figures"]
    assert logged.count('timing run = "cuda-graph"') == 2


@pytest.mark.parametrize("is_ahead", [True, False])
def test_a_way_that_lacks_memory_beside_the_search_waits_for_the_end(is_ahead):
    judge = StandIn("eager", {"compile": Rejected("CRASH", "OutOfMemoryError: CUDA out of memory")})
    others = OtherRuns(judge, math.inf, ["compile"])
    others.measure([], is_ahead)
    assert others.waiting == ["compile"] * is_ahead and judge.events == ["worker", "compile"]
