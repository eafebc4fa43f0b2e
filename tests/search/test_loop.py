"""Keep or revert, the search and the scheduler, on a simulated device whose optimum is known."""

import math
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from judging import CPU
from simulated import MISFIT, SimulatedJudge, simulated_pool, simulated_problem
from torch import nn

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.profiling.sites import Profile
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.project.records import Cost
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.errors import NoWorker, OutOfTime
from autokernel_ci.search.agents.search import JUMPS, tune
from autokernel_ci.search.agents.space import Space
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import LONGEST_PLATEAU, PLATEAU, SHORTEST_PLATEAU, Attempt, Loop, Stop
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


WIDE = Candidate({"kernel.py": b"A = 0\nB = 0\nTUNABLES = {'A': %r, 'B': %r}" % (2 * ([*range(20)],))})


def judge_of(microseconds, floor_us=1.0, noise=0.001, slots=1):
    """`microseconds` takes a candidate's values."""
    problem, pool = simulated_problem(floor_us=floor_us), simulated_pool(slots)
    return SimulatedJudge(problem, pool, lambda call: microseconds(**call.candidate.values), noise)


def loop_of(judge, folder, seconds=60, potential=1.0):
    journal, deadline = Journal(folder, judge.problem), time.monotonic() + seconds
    loop = Loop(judge, journal, CardWatch(CPU), deadline, Cost(agent="search"), potential=potential)
    loop.owed_by = deadline
    loop.begin()
    return loop


def search(loop, *kernels):
    """Tunes, and has the leader judged. Returns why the tuning stopped."""
    try:
        tune([(kernel, f"starter{index}") for index, kernel in enumerate(kernels or [KERNEL])], loop)
        reason = "exhausted"
    except Stop as stop:
        reason = stop.reason
    loop.judge_challengers()
    return reason


def screenings(journal, label=""):
    return sum(row.is_screening and row.description.startswith(label) for row in journal.this_run)


def bowl(VARIANT, BLOCK, STAGES=1):
    if BLOCK * STAGES > 768:
        return MISFIT
    return 30 + 8 * abs(math.log2(BLOCK / 256)) + (6 * abs(STAGES - 3) if VARIANT == "piped" else 20)


@pytest.fixture(scope="module", params=[1, 8], ids=["one slot", "eight slots"])
def searched(tmp_path_factory, request):
    loop = loop_of(judge_of(bowl, slots=request.param), tmp_path_factory.mktemp("bowl"))
    search(loop)
    return loop.judge, loop.journal


def test_the_search_tries_each_variant_first_and_climbs_to_the_best_that_fits(searched):
    judge, journal = searched
    screened = [call.candidate.values for call in judge.calls if call.stage == "screen"]
    assert [values["VARIANT"] for values in screened[:2]] == ["plain", "piped"]
    assert journal.best.values == {"VARIANT": "piped", "BLOCK": 256, "STAGES": 3}
    assert len({str(values) for values in screened}) == len(screened)
    assert not any("STAGES" in values for values in screened if values["VARIANT"] == "plain")
    assert screenings(journal) == sum(bowl(**values) is not MISFIT for values in screened) < len(screened)


def test_only_the_leader_gets_the_judge_and_nothing_is_kept_before_that(searched):
    judge, journal = searched
    assert [call.candidate for call in judge.calls if call.stage == "judge"] == [journal.best]
    assert [row for row in journal.rows if row.kept] == [journal.rows[-1]]
    assert not journal.rows[-1].is_screening and journal.challenger is None


SHORTEST, BEHIND, LONGEST = (
    range(length + 1, length + 1 + JUMPS) for length in (SHORTEST_PLATEAU, PLATEAU, LONGEST_PLATEAU)
)


@pytest.mark.parametrize(
    ("microseconds", "device", "potential", "reason", "screened", "kept"),
    [
        pytest.param(99.5, {}, 0.001, "plateau", SHORTEST, False, id="too small a gain"),
        pytest.param(95, {"noise": 0.1}, 0.001, "plateau", SHORTEST, False, id="too unsure"),
        pytest.param(95, {}, 0.5, "plateau", LONGEST, True, id="much left to gain"),
        pytest.param(300, {}, 0.5, "plateau", BEHIND, False, id="far behind"),
        pytest.param(50, {"floor_us": 47}, 0.5, "ceiling", [1], True, id="at the ceiling"),
        pytest.param(99.5, {"floor_us": 500}, 0.001, "plateau", SHORTEST, False, id="a misread ceiling"),
    ],
)
def test_when_it_stops(tmp_path, microseconds, device, potential, reason, screened, kept):
    """A plateau begins after the first configuration, and a batch that is under way is finished."""
    loop = loop_of(judge_of(lambda **_: microseconds, **device), tmp_path, potential=potential)
    assert (search(loop, WIDE), loop.journal.best is not None) == (reason, kept)
    assert screenings(loop.journal) in screened


def test_with_no_time_nothing_is_screened(tmp_path):
    loop = loop_of(judge_of(lambda **_: 50), tmp_path, seconds=0)
    assert search(loop) == "time" and not loop.judge.calls


def test_each_kernel_has_a_plateau_of_its_own(tmp_path):
    loop = loop_of(judge_of(lambda **values: 50 if "A" in values else 80), tmp_path)
    assert search(loop, KERNEL, WIDE) == "plateau"
    assert screenings(loop.journal, "starter0") in BEHIND and screenings(loop.journal, "starter1") in LONGEST


@pytest.mark.parametrize("error", [NoWorker("it could not start"), OSError("the disk is full")])
def test_the_end_of_one_screening_or_tuner_does_not_hide_the_error_of_another(tmp_path, error):
    def microseconds(**values):
        raise error if "A" in values else OutOfTime

    loop = loop_of(judge_of(microseconds), tmp_path)
    with pytest.raises(type(error)):
        loop.screen([Attempt(KERNEL, "variant", ""), Attempt(WIDE.with_values({"A": 0}), "variant", "")])
    with pytest.raises(type(error)):
        search(loop, KERNEL, WIDE)


def test_a_search_is_cut_short_if_any_of_its_tuners_is(tmp_path):
    def microseconds(**values):
        if "A" in values:
            raise OutOfTime
        return 300

    assert search(loop_of(judge_of(microseconds), tmp_path), KERNEL, WIDE) == "time"


def test_the_leader_of_a_screening_survives_a_killed_run(tmp_path):
    killed = loop_of(judge_of(bowl), tmp_path)
    blocks = [KERNEL.with_values({"VARIANT": "plain", "BLOCK": size}) for size in (32, 256, 64)]
    killed.screen([Attempt(candidate, "explore", "") for candidate in blocks])
    resumed = loop_of(judge_of(bowl), tmp_path)
    assert resumed.journal.best is None and resumed.journal.this_run == killed.journal.this_run
    resumed.judge_challengers()
    assert resumed.journal.best == blocks[1]
    resumed.screen([Attempt(candidate, "explore", "") for candidate in blocks])
    assert [call.stage for call in resumed.judge.calls] == ["judge"]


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
    facts = {"time_us": 1.0, "roofline": line, "fused": 0, "target": SimpleNamespace(pattern=None)}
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


def turns(plan, seconds, most):
    return plan.turns(plan.profile.sites, time.monotonic() + seconds, most)


def test_sites_go_by_share_times_headroom_and_share_the_time_so():
    plan = scheduler()
    given = [(site.id, round(seconds)) for site, seconds in turns(plan, 430, 300)]
    assert given == [("norm", 180), ("mlp", 275), ("linear", 300)]
    assert "ceiling" in plan.skipped["head"] and "stack of layers" in plan.skipped["model"]


def test_a_site_inside_a_replaced_one_gets_no_turn():
    plan = scheduler()
    for chosen, _ in turns(plan, 600, 600):
        plan.replaced.add(chosen.id)
    assert plan.replaced == {"norm", "mlp"} and "only inside" in plan.skipped["linear"]


def test_a_kernel_that_is_fused_with_a_sites_neighbours_is_not_saved():
    plan = scheduler()
    norm = plan.profile.sites[-1]
    norm.fused = 0.75
    assert plan.potential(norm) == pytest.approx(0.2 * 0.15)
    norm.fused = 1
    assert plan.potential(norm) == 0
    assert norm not in plan.worth_a_turn(plan.profile.sites) and "fuses it" in plan.skipped["norm"]


def test_a_turn_too_short_for_a_sandbox_is_not_given():
    plan = scheduler()
    plan.least_seconds = 20
    assert not list(turns(plan, 13, 600))


def test_with_no_time_left_every_site_says_so():
    plan = scheduler()
    assert not list(turns(plan, 0, 600)) and "time ran out" in plan.skipped["norm"]
