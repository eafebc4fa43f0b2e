"""Keep or revert, the search and the scheduler, on a simulated device whose optimum is known."""

import math
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from judging import CPU
from torch import nn

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import family_problem
from autokernel_ci.judge.site_judge import Verdict
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.profiling.sites import Profile
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.project.records import Cost, Roofline, Speedup
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.agents.search import tune
from autokernel_ci.search.agents.space import Space
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import PLATEAU, Loop, Stop
from autokernel_ci.search.scheduler import Scheduler

KERNEL = Candidate(
    {
        "kernel.py": b"""
VARIANT = "plain"
BLOCK = 64
STAGES = 1  # of the pipeline
TUNABLES = {"BLOCK": [32, 64, 128, 256, 512], "STAGES": [1, 2, 3, 4]}
VARIANTS = {"plain": [], "piped": ["STAGES"]}
"""
    }
)


class SimulatedJudge:
    def __init__(self, microseconds, floor_us=1.0, noise=0.001):
        line = Roofline(flops=0, bytes=floor_us, peak_flops=1, peak_bytes=1e6)
        self.problem = replace(family_problem("rmsnorm", CPU), roofline=line)
        self.microseconds, self.noise, self.judged = microseconds, noise, []

    def time_original(self, deadline):
        return 100.0

    def judge(self, candidate, best, deadline):
        self.judged.append(candidate.values)
        after = self.microseconds(**candidate.values)
        if after is None:
            return Verdict("CRASH", "too large", 1, fits=False)
        rival = self.microseconds(**best.values) if best else 100
        return Verdict(
            "PASS", "", 1, speedup=self._speedup(100, after), over_best=self._speedup(rival, after)
        )

    def _speedup(self, before, after):
        ratio = before / after
        low, high = ratio - self.noise, ratio + self.noise
        return Speedup(ratio=ratio, low=low, high=high, before_us=before, after_us=after, pairs=10)


def search(judge, folder, seconds=60):
    loop = Loop(
        judge,
        Journal(folder, judge.problem),
        CardWatch(CPU),
        time.monotonic() + seconds,
        Cost(agent="search"),
    )
    try:
        loop.begin()
        tune([(KERNEL, "starter")], loop)
    except Stop as stop:
        return loop.journal, stop.reason
    return loop.journal, "exhausted"


def bowl(VARIANT, BLOCK, STAGES=1):
    if BLOCK * STAGES > 768:
        return None
    return 30 + 8 * abs(math.log2(BLOCK / 256)) + (6 * abs(STAGES - 3) if VARIANT == "piped" else 20)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    judge = SimulatedJudge(bowl)
    return judge, search(judge, tmp_path_factory.mktemp("bowl"))[0]


def test_the_search_tries_each_variant_first_and_climbs_to_the_best_that_fits(searched):
    judge, journal = searched
    assert [values["VARIANT"] for values in judge.judged[:2]] == ["plain", "piped"]
    assert journal.best.values == {"VARIANT": "piped", "BLOCK": 256, "STAGES": 3}
    assert len({str(values) for values in judge.judged}) == len(judge.judged)
    assert not any("STAGES" in values for values in judge.judged if values["VARIANT"] == "plain")
    assert (
        len(journal.rows) - 1
        == sum(bowl(**values) is not None for values in judge.judged)
        < len(judge.judged)
    )


@pytest.mark.parametrize(
    ("judge", "seconds", "reason", "experiments", "kept"),
    [
        (lambda: SimulatedJudge(lambda **_: 99.5), 60, "plateau", PLATEAU, False),  # too small a gain
        (lambda: SimulatedJudge(lambda **_: 95, noise=0.1), 60, "plateau", PLATEAU, False),  # or too unsure
        (lambda: SimulatedJudge(lambda **_: 300), 60, "plateau", 3, False),
        (lambda: SimulatedJudge(lambda **_: 50, floor_us=47), 60, "ceiling", 1, True),
        (lambda: SimulatedJudge(lambda **_: 99.5, floor_us=500), 60, "plateau", PLATEAU, False),  # misread
        (lambda: SimulatedJudge(lambda **_: 50), 0, "time", 0, False),
    ],
)
def test_when_it_stops(tmp_path, judge, seconds, reason, experiments, kept):
    journal, stopped = search(judge(), tmp_path, seconds)
    assert (stopped, len(journal.this_run), journal.best is not None) == (reason, experiments, kept)


def test_a_journal_of_other_cases_is_set_aside(searched, tmp_path):
    judge, journal = searched
    shutil.copytree(journal.folder, tmp_path, dirs_exist_ok=True)
    assert Journal(tmp_path, judge.problem).rows == journal.rows
    changed = Journal(tmp_path, replace(judge.problem, cases=judge.problem.cases[1:]))
    assert changed.rows == [] and changed.best is None and (tmp_path / "results.previous.tsv").exists()


def test_a_journal_of_a_newer_format_is_left_alone(searched, tmp_path):
    judge, journal = searched
    shutil.copytree(journal.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "state.json").write_text('{"version": 2}')
    with pytest.raises(CannotRun, match="upgrade"):
        Journal(tmp_path, judge.problem)
    assert (tmp_path / "results.tsv").exists()


def test_the_same_code_has_one_digest():
    tuned = KERNEL.with_values({"BLOCK": 128, "STAGES": 2})
    assert b"STAGES = 2  # of the pipeline" in tuned.inlined().files["kernel.py"]
    assert tuned.inlined().digest == tuned.digest != KERNEL.digest == KERNEL.with_values({"BLOCK": 64}).digest
    assert (
        Candidate(
            {"kernel.py": b"\xef\xbb\xbf# note" + KERNEL.files["kernel.py"].replace(b"\n", b"\r\n")}
        ).digest
        == KERNEL.digest
    )


def test_every_starter_declares_a_sound_space():
    for folder in ("kernels", "cuda", "cpu"):
        for path in (LIBRARY / folder).glob("*.py"):
            assert Space.of(Candidate.read(path)).size > 1, path
    with pytest.raises(CannotRun, match="must be numbers"):
        Space.of(Candidate({"kernel.py": b"TILE = [1, 2]\nTUNABLES = {'TILE': [[1, 2]]}"}))
    with pytest.raises(CannotRun, match="BLOCK needs a top-level default"):
        Space.of(Candidate({"kernel.py": b"BLOCK = 3\nTUNABLES = {'BLOCK': [1, 2]}"}))


def site(name, headroom, family="some", original=torch.relu):
    line = SimpleNamespace(floor_us=1 - headroom)
    facts = {"time_us": 1.0, "roofline": line, "fusible": False, "target": SimpleNamespace(pattern=None)}
    return SimpleNamespace(id=name, family=family, original=original, **facts)


def scheduler():
    layers = nn.Sequential(*(nn.Sequential(nn.ReLU()) for _ in range(2)))
    sites = [
        site("model", 0.5, None, layers),
        site("head", 0.01),
        site("mlp", 0.4),
        site("linear", 0.3),
        site("norm", 0.9),
    ]
    cost = {("head",): 0.4, ("model", "mlp"): 0.1, ("model", "mlp", "linear"): 0.3, ("model", "norm"): 0.2}
    return Scheduler(Profile("w", 1, 1, False, sites, cost), lambda site: "", 1.01)


def test_sites_go_by_share_times_headroom_and_share_the_time_so():
    plan = scheduler()
    turns = [(site.id, round(seconds)) for site, seconds in plan.turns(lambda: 430, 300)]
    assert turns == [("norm", 180), ("mlp", 275), ("linear", 300)]
    assert "ceiling" in plan.skipped["head"] and "stack of layers" in plan.skipped["model"]


def test_a_site_inside_a_replaced_one_gets_no_turn():
    plan = scheduler()
    for chosen, _ in plan.turns(lambda: 600, 600):
        plan.replaced.add(chosen.id)
    assert plan.replaced == {"norm", "mlp"} and "only inside" in plan.skipped["linear"]


def test_what_the_compiler_fuses_is_not_taken_at_its_eager_time():
    plan = scheduler()
    norm = plan.profile.sites[-1]
    norm.fusible = True
    assert plan.potential(norm) == pytest.approx(0.2 * 0.15)
    norm.roofline.floor_us = 0.01
    assert norm not in plan.worth_a_turn(plan.profile.sites) and "fuses it" in plan.skipped["norm"]


def test_a_turn_too_short_for_a_sandbox_is_not_given():
    plan = scheduler()
    plan.least_seconds = 20
    assert not list(plan.turns(lambda: 13, 600))


def test_with_no_time_left_every_site_says_so():
    plan = scheduler()
    assert not list(plan.turns(lambda: 0, 600)) and "time ran out" in plan.skipped["norm"]
