"""A recipe's pull request, and those of the kernels that carry the recipe."""

import publishing
import pytest
from git_commands import git
from made_up_nights import improvement, on_recipe, recipe_choice, recipe_gain
from made_up_nights import night as night_record
from publishing import ROOT, delivery_in, fresh_clone, kernel_files, night, pull_status, run, writes

from autokernel_ci.cli.night_report import tell_workload
from autokernel_ci.cli.nightly import _publish_from
from autokernel_ci.cli.running import Report
from autokernel_ci.github.artifacts import read_artifacts
from autokernel_ci.github.branches import read_recipe_text
from autokernel_ci.project.handoff import Handoff
from autokernel_ci.project.plans import NightPlan, WorkloadPlan
from autokernel_ci.project.records import Unbinding

server, waits, repository = publishing.server, publishing.waits, publishing.repository
SITE = "prefill.recipe"
RECIPE, A, B = (f"autokernel/h100/{site}" for site in (SITE, "a", "b"))
FILE = f"{ROOT}/kernels/h100/{SITE}/recipe.json"
GRAPHS = "cuda-graphs"


def kernel(site, *options, **figures):
    return improvement(site=site, files=kernel_files(site), **on_recipe(*options, **figures))


def commit(repository, *gains):
    delivery = delivery_in(repository)
    delivery.commit(gains, "HEAD")
    assert not delivery.failures


def opened(server):
    return [pull.head for pull in server.pulls if pull.state == "open"]


def hand_over(repository, folder, monkeypatch, **found):
    record, handoff = night_record(commit=repository.head(), **found), Handoff(folder, "gpu")
    monkeypatch.setattr(Handoff, "turns", lambda self, plan: (dict.fromkeys("ab"), []))
    workloads = [WorkloadPlan(name="prefill", sites=[])]
    handoff.write_plan(
        NightPlan(night=record, agent="search", workloads=workloads, assignments=[], setup_seconds=0)
    )
    handoff.write_night(record)


def test_a_night_from_another_job_opens_the_recipe_first(repository, server, tmp_path, monkeypatch):
    found = {"recipes": [recipe_gain()], "improvements": [kernel("a", after=10_240), kernel("b")]}
    hand_over(repository, tmp_path / "files", monkeypatch, **found)
    report, delivery = Report(), delivery_in(repository, **{"pull-requests": {"max-open": 2}})
    _publish_from(tmp_path / "files", delivery, report)

    assert opened(server) == [RECIPE, A] and report.data["pull_requests"][2]["action"] == "held back"
    reports = [f"{ROOT}/reports/h100/{SITE}/{name}" for name in ("improvement.json", "report.md")]
    assert server.git("diff", "--name-only", "main", RECIPE).splitlines() == [FILE, *reports]
    entries = [(e["kind"], e["speedup"], e["over_best_free"]) for e in report.data["improvements"]]
    assert entries == [("recipe", 2, 1), ("kernel", 5, 2.5), ("kernel", 2.5, 1.25)]
    assert report.data["improvements"][1]["interval"] == [4.99, 5.01]

    later = fresh_clone(server)
    status = pull_status(later, SITE, max_open=2)
    assert (status.room, status.blocked, status.obsolete, status.open[SITE]) == (0, {}, {}, recipe_gain())
    heads = (status.commits[SITE], status.commits["a"], "HEAD")
    texts = [read_recipe_text(later, later.top / ROOT, head, "h100", "prefill") for head in heads]
    assert texts == [recipe_choice().text, recipe_choice().text, None]


def test_the_json_keeps_the_key_of_the_advice():
    tell_workload(report := Report(), night_record().workloads[0])
    assert report.data["workloads"][0]["run_advice"] is None


@pytest.mark.parametrize(
    ("gain", "cause"),
    [
        (recipe_gain(recipe=recipe_choice(text="{")), "not valid JSON"),
        (recipe_gain(recipe=recipe_choice(text=" " * 2**20 + recipe_choice().text)), "larger than 1 MiB"),
        (recipe_gain(recipe=recipe_choice(device="a100")), "it is for 'prefill' on 'a100'"),
        (kernel(SITE), "the name of a recipe"),
        (recipe_gain(site="a"), "its site must be 'prefill.recipe'"),
        (kernel("a").model_copy(update={"recipe": recipe_choice(workload="chat")}), "it is for 'chat'"),
    ],
)
def test_a_recipe_that_is_damaged_or_for_another_job_gets_no_branch(repository, gain, cause):
    delivery = delivery_in(repository)
    delivery.commit([gain, kernel("b")], "HEAD")
    assert cause in delivery.failures[0]
    assert repository.unmerged_branches("autokernel/") == [B]


def test_another_job_cannot_bring_a_recipe_that_the_plan_has_no_place_for(repository, tmp_path, monkeypatch):
    chat = {"workload": "chat", "recipe": recipe_choice(workload="chat")}
    elsewhere = recipe_gain(device="a100", recipe=recipe_choice(device="a100"))
    recipes = [recipe_gain(site="chat.recipe", **chat), elsewhere, recipe_gain()]
    kernels = [kernel("a").model_copy(update=chat), kernel("b")]
    hand_over(repository, tmp_path, monkeypatch, recipes=recipes, improvements=kernels)
    (arrived,) = read_artifacts(repository, tmp_path).nights
    assert [gain.site for gain in arrived.gains] == [SITE, "b"]
    assert ["for no workload of this night" in failure for failure in arrived.failures] == [True] * 3


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize(
    "order", [(RECIPE, A, B), (A, RECIPE, B), (B, A, RECIPE)], ids=["first", "mid", "last"]
)
def test_a_night_s_branches_merge_in_any_order(repository, order, squash):
    commit(repository, recipe_gain(), kernel("a"), kernel("b"))
    for branch in order:
        git(repository.top, "merge", "--squash" if squash else "--no-ff", "--no-commit", branch)
        git(repository.top, "commit", "-m", "Merge")
        assert (repository.top / FILE).read_text() == recipe_choice().text
    assert len(list((repository.top / ROOT).glob("reports/h100/*/report.md"))) == 3


def test_a_kernel_on_a_merged_recipe_does_not_carry_it(repository):
    commit(repository, kernel("a", is_merged=True))
    assert repository.read_file(A, FILE) is None


def test_only_a_clearly_better_recipe_replaces_the_open_one_and_its_kernels_follow(repository, server):
    commit(repository, recipe_gain(), kernel("a"), kernel("b"))
    run(repository)
    writes(server)
    later = fresh_clone(server)
    commit(later, recipe_gain(GRAPHS, after=25_500), kernel("a", GRAPHS, after=10_000), kernel("c", GRAPHS))
    assert run(later, max_open=9) == ["held back", "held back", "unchanged"] and not writes(server)

    commit(later, recipe_gain(GRAPHS, after=22_000), kernel("a", GRAPHS, after=25_000))
    assert run(later) == ["updated", "opened", "updated", "closed"] and B not in opened(server)
    assert {server.git("show", f"{branch}:{FILE}") for branch in opened(server)} == {
        recipe_choice(GRAPHS).text.strip()
    }
    assert "carries another recipe" in server.pulls[2].comments[0].body


def test_a_kernel_on_a_recipe_replaces_one_that_gained_more_without_it(repository, server):
    night(repository, "a", after=30_000)
    run(repository)
    commit(repository, recipe_gain(), kernel("a", after=24_000))
    assert run(repository) == ["updated", "opened"] and "with a recipe and a kernel" in server.pulls[0].title


@pytest.mark.parametrize("closed_by_person", [False, True])
def test_a_recipe_that_a_kernel_brought_counts_as_merged(repository, server, closed_by_person):
    commit(repository, recipe_gain(), kernel("a"), kernel("b"))
    run(repository)
    server.squash_merge(server.pulls[1])
    if closed_by_person:
        server.close(server.pulls[0])
    status = pull_status(repository, SITE)
    assert not status.blocked and list(status.obsolete) == [SITE] * (not closed_by_person)
    action = "already merged" if closed_by_person else "closed"
    assert run(repository) == ["already merged", "unchanged", action] and opened(server) == [B]

    git(repository.top, "pull", str(server.bare), "main")
    commit(repository, recipe_gain(GRAPHS, after=12_000))
    assert run(repository, [RECIPE]) == ["opened", "closed"] and opened(server) == [RECIPE]


def test_closing_a_recipe_declines_it_and_closes_its_kernels_but_declines_none_of_them(repository, server):
    commit(repository, recipe_gain(), kernel("a"), kernel("b"))
    run(repository)
    server.close(server.pulls[0], delete_branch=True)
    status = pull_status(repository, SITE)
    assert list(status.blocked) == [SITE] and sorted(status.obsolete) == ["a", "b"]

    night(repository, "a", after=50_000)
    commit(repository, recipe_gain(GRAPHS, after=12_000), kernel("c", GRAPHS))
    assert run(repository) == ["updated", "closed", "left closed", "left closed"] and opened(server) == [A]
    assert not server.git("ls-tree", A, FILE) and "a person closed" in server.pulls[2].comments[0].body
    assert list(pull_status(repository, SITE, "a", "b").blocked) == [SITE]


def test_closing_a_kernel_does_not_decline_its_recipe_and_a_night_can_close_that(repository, server):
    commit(repository, recipe_gain(), kernel("a"))
    run(repository)
    server.close(server.pulls[1])
    delivery = delivery_in(repository)
    delivery.commit_maintenance(night_record(commit=repository.head(), obsolete={SITE: "it gains nothing"}))
    delivery.publish_own()
    assert not opened(server) and list(pull_status(repository, SITE, "a").blocked) == ["a"]


def test_a_merged_recipe_is_unbound(repository, server):
    commit(repository, recipe_gain())
    run(repository)
    server.squash_merge(server.pulls[0])
    git(repository.top, "pull", str(server.bare), "main")
    delivery, unbinding = delivery_in(repository), Unbinding(site=SITE, reason="it is slower")
    delivery.commit_maintenance(night_record(commit=repository.head(), unbindings=[unbinding]))
    delivery.publish_own()
    assert server.pulls[1].title == "Unbind the recipe for prefill.recipe on NVIDIA H100"
    server.squash_merge(server.pulls[1])
    assert not server.git("ls-tree", "-r", "main")
