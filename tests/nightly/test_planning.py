"""Which sites get time, on which card, and which of the winners are proposed."""

import itertools
import json
import random
import sys
from dataclasses import replace

import pytest
import torch

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.nightly.fleet import MAX_JOBS, assign, run_on_cards, with_share_of_budget
from autokernel_ci.nightly.overlaps import best_disjoint
from autokernel_ci.nightly.review import Review
from autokernel_ci.nightly.survey import Survey
from autokernel_ci.profiling.ceilings import forget_ceilings
from autokernel_ci.project.config import Config, Project, load_project

MODEL = """
import torch
from torch import nn

class Inner(nn.Module):
    def forward(self, x):
        return sum(x.sin() for _ in range(20))

class Other(nn.Module):
    def forward(self, x):
        return sum(x.cos() for _ in range(20))

class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return self.inner(x).tanh()

def build(device):
    return nn.Sequential(Outer(), Other()), (torch.randn(256, 64),)
"""


@pytest.mark.parametrize("seed", range(30))
def test_assignments_keep_to_the_time_and_put_one_site_on_a_card(seed):
    rng = random.Random(seed)
    priorities = {f"w.s{index}": rng.random() ** 3 + 1e-6 for index in range(rng.choice([0, 1, 5, 200]))}
    seconds, most, cards = rng.choice([20, 300, 1e5]), rng.choice([30, 600]), rng.choice([1, 2, 8])
    found = assign(priorities, seconds, most, cards)
    assert [a.site for a in found] == sorted(priorities, key=priorities.get, reverse=True)[: len(found)]
    assert bool(found) == bool(priorities) and sum(a.seconds for a in found) <= seconds + 1e-6
    assert all(min(60, most, seconds) - 1e-6 <= a.seconds <= most and a.job < MAX_JOBS for a in found)
    assert all(len(list(own)) <= cards for _, own in itertools.groupby(found, lambda a: a.job))


def test_a_site_gets_its_part_of_the_nights_budgets(tmp_path):
    keys = {"night-tokens": 1000, "night-dollars": 8, "prices": {"input": 1, "output": 1}}
    config = with_share_of_budget(Project(tmp_path, Config.model_validate(keys)), 0.25).config
    assert (config.night_tokens, config.night_dollars) == (250, 2)


def test_cards_work_side_by_side_and_each_on_one_site_at_a_time(tmp_path):
    program = f"""
import os, sys, time
os.chdir({str(tmp_path)!r})
site, card = sys.argv[1:]
open(card + ".held", "x").close()
open(card + ".seen", "w").close()
end = time.monotonic() + 60
while not (os.path.exists("0.seen") and os.path.exists("1.seen")):
    assert time.monotonic() < end
os.remove(card + ".held")
sys.exit(3 * (site == "b"))
"""
    statuses = run_on_cards(
        "abcde", "01", lambda site, card: [sys.executable, "-S", "-c", program, site, card]
    )
    assert statuses == {"a": 0, "b": 3, "c": 0, "d": 0, "e": 0}


@pytest.mark.parametrize(("parent", "kept"), [(1.15, {"norm", "mlp", "head"}), (1.4, {"block", "head"})])
def test_a_parent_is_proposed_only_if_it_saves_more_than_its_children_together(parent, kept):
    ratios = {"block": parent, "norm": 1.1, "mlp": 1.1, "head": 1.02}
    overlaps = {"block": ["norm", "mlp", "unproposed"], "norm": ["block"], "mlp": ["block"]}
    assert set(best_disjoint(ratios, overlaps)) == kept


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    (folder / "nested_model.py").write_text(MODEL)
    (folder / "pyproject.toml").write_text('[tool.autokernel.workloads.w]\nfactory = "nested_model.py:build"')

    def survey(**review):
        made = Survey(
            load_project(folder), "w", torch.device("cpu"), lambda *_: "", lambda _: Review(**review)
        )
        made.take_profile()
        made.turns = {site.id for site in made.scheduler.worth_a_turn(made.profile.sites)}
        return made

    # Beside other work, two threads stall for many times this model's step, which decides its sites' shares.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    forget_ceilings()
    yield survey
    torch.set_num_threads(threads)
    forget_ceilings()


def proposed(survey, name):
    (problem,) = (survey.problem(site) for site in survey.profile.sites if site.id == name)
    return Candidate({"kernel.py": b""}), problem.binding({}, problem.guard())


def test_no_time_goes_to_a_site_whose_result_could_not_be_published(survey):
    free = survey()
    assert free.turns == {"w.Outer", "w.Inner", "w.Other"}
    assert survey(blocked={"w.Other": "closed"}).turns == {"w.Outer", "w.Inner"}
    inner = {"w.Inner": proposed(free, "w.Inner")}
    overlapped = survey(open=inner)
    assert overlapped.turns == {"w.Inner", "w.Other"} and not overlapped.obsolete
    assert "overlaps w.Inner" in overlapped.plan().skipped["w.Outer"]
    full = survey(open=inner, room=0)
    assert full.turns == {"w.Inner"} and "max-open = 3" in full.plan().skipped["w.Other"]


def test_a_pull_request_that_no_longer_fits_the_model_is_obsolete_and_frees_its_room(survey):
    kernel, binding = proposed(survey(), "w.Inner")
    stale = kernel, replace(binding, traces=(("older code",),))
    made = survey(open={"w.Inner": stale, "w.Gone": None, "other.Site": None}, room=0)
    assert set(made.obsolete) == {"w.Inner", "w.Gone"} and len(made.turns) == 3
    assert "no longer engages" in json.dumps(made.obsolete)


def test_an_obsolete_bundle_frees_one_place_however_many_sites_it_has(survey):
    sites = ["w.Gone", "w.AlsoGone"]
    bundle = {"open": dict.fromkeys(sites), "bundles": dict.fromkeys(sites, sites)}
    assert len(survey(**bundle, room=0).turns) == 3
    over_the_limit = survey(**bundle, room=-1)
    assert set(over_the_limit.obsolete) == set(sites) and not over_the_limit.turns


def test_the_other_members_of_an_obsolete_bundle_stand_in_no_site_s_way(survey):
    kernels = {"w.Inner": proposed(survey(), "w.Inner"), "w.Gone": None}
    made = survey(open=kernels, bundles=dict.fromkeys(kernels, tuple(kernels)), room=0)
    assert set(made.obsolete) == {"w.Gone"} and made.turns == {"w.Outer", "w.Inner", "w.Other"}


def test_an_obsolete_pull_request_with_a_person_s_commit_keeps_its_place(survey):
    assert not survey(open={"w.Gone": None}, blocked={"w.Gone": "a person's commit"}, room=0).turns
