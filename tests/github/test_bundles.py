"""Kernels that were proved together share one branch and one pull request, under every rule."""

from types import SimpleNamespace

import publishing
import pytest
from git_commands import git
from made_up_nights import bundle as bundle_record
from made_up_nights import night as night_record
from made_up_nights import speedup
from publishing import (
    ROOT,
    commit_to_main,
    delivery_in,
    fresh_clone,
    kernel_files,
    night,
    person_pushes,
    pull_status,
    run,
    writes,
)

from autokernel_ci.cli.night_report import tell_delivery
from autokernel_ci.cli.running import Report
from autokernel_ci.github.artifacts import read_artifacts
from autokernel_ci.nightly.review import Reviews
from autokernel_ci.project.handoff import Handoff
from autokernel_ci.project.plans import NightPlan
from autokernel_ci.project.records import Unbinding

server, waits, repository = publishing.server, publishing.waits, publishing.repository
A, B, C = (f"autokernel/h100/{site}" for site in "abc")


def members(sites, after=48_000, source="first", **changes):
    """A step goes from 51,200 µs to `after`, with a kernel for each letter of `sites`."""
    found = bundle_record(*sites, model_speedup=speedup(51_200, after), **changes)
    return [gain.model_copy(update={"files": kernel_files(f"{gain.site} {source}")}) for gain in found]


def bundle(repository, sites, *arguments, **changes):
    delivery = delivery_in(repository)
    delivery.commit(members(sites, *arguments, **changes), "HEAD")
    assert not delivery.failures


def held(server, branch):
    """The sites whose reports the branch adds."""
    paths = server.git("diff", "--name-only", f"main...{branch}").splitlines()
    return "".join(path.split("/")[-2] for path in paths if path.endswith("improvement.json"))


def opened(server):
    return [held(server, pull.head) for pull in server.pulls if pull.state == "open"]


def test_a_bundle_is_one_commit_one_pull_request_and_one_entry(repository, server, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    (b, a), delivery, report = members("ba"), delivery_in(repository), Report()
    alone = members("c")[0].model_copy(update={"bundle": []})
    delivery.commit([a, alone, b], "HEAD")
    delivery.publish_own()
    delivery.summarise([night_record(improvements=[a, alone, b])])
    tell_delivery(report, delivery, [])

    assert not delivery.failures and [pull.head for pull in server.pulls] == [B, C]
    assert opened(server) == ["ab", "c"] and server.git("rev-list", "--count", f"main..{B}") == "1"
    assert server.pulls[0].title.endswith("1.07× faster on NVIDIA H100 with 2 kernels proved together: b, a")
    for site in "ab":
        path = f"reports/h100/{site}/report.md"
        assert f"/blob/{server.tip(B)}/fast%20path/{path})" in server.pulls[0].body
        assert "not proved alone" in server.git("show", f"{B}:{ROOT}/{path}")
        assert server.git("ls-tree", B, f"{ROOT}/kernels/h100/{site}/binding.json")
    entries = [(entry["branch"], entry["site"], entry["sites"]) for entry in report.data["improvements"]]
    assert entries == [(B, "b", ["b", "a"]), (C, "c", ["c"])]
    summary = (tmp_path / "summary").read_text()
    assert summary.startswith("## Nightly kernels: 2 improvements")
    (row,) = (line for line in summary.splitlines() if "proved together" in line)
    assert row.startswith("| `b` + `a`,") and "/pull/1)" in row


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (members("abc")[:2], "proved for a, b, c, but the kernels here are for a, b"),
        (members("ab")[1:], "the kernels here are for b"),
        ([members("ab")[0], members("ab", 40_000)[1]], "do not come from one measurement"),
    ],
)
def test_part_of_a_bundle_gets_no_branch(repository, found, cause):
    delivery = delivery_in(repository)
    delivery.commit(found, "HEAD")
    assert cause in delivery.failures[0] and not repository.unmerged_branches("autokernel/")


def test_a_bundle_takes_one_place_and_all_its_sites_are_open(repository, server):
    bundle(repository, "abc")
    night(repository, "d", after=49_000)
    night(repository, "e", after=50_000)
    assert run(repository, max_open=2) == ["opened", "opened", "held back"]
    status = pull_status(fresh_clone(server), max_open=3)
    assert (sorted(status.open), status.room, status.blocked) == (list("abcd"), 1, {})
    assert status.open["c"].site == "c" and status.commits["c"] == server.tip(A)


def test_a_bundle_whose_workload_is_gone_frees_one_place(repository, server):
    bundle(repository, "abc")
    run(repository)
    reviews = Reviews(repository, delivery_in(repository).project, "h100")
    assert reviews.read([]).room == 3 and sorted(reviews.orphans) == list("abc")


def test_with_more_open_than_the_limit_closing_one_makes_no_room(repository, server):
    bundle(repository, "ab")
    night(repository, "c")
    run(repository)
    assert pull_status(repository, max_open=1).room == -1


def test_finding_the_same_bundle_again_changes_nothing(repository, server):
    bundle(repository, "ab")
    run(repository)
    writes(server)
    later = fresh_clone(server)
    for sites, branch in (("ab", A), ("ba", B)):
        bundle(later, sites, 40_000)  # the same kernels, on a night when they measure better
        assert run(later, [branch]) == ["unchanged"] and not writes(server)
    bundle(later, "abc", 47_900)  # one more, within the noise
    assert run(later, [A]) == ["unchanged"] and not writes(server)


def test_of_two_that_share_a_site_only_the_clearly_better_is_open(repository, server):
    bundle(repository, "ab")
    run(repository)
    night(repository, "b", after=47_900)
    bundle(repository, "cb", 47_900, "second")
    assert run(repository, [B, C]) == ["held back", "held back"] and opened(server) == ["ab"]

    bundle(repository, "cb", 44_000, "second")
    assert run(repository, [C], max_open=1) == ["opened", "closed"] and opened(server) == ["bc"]
    assert "the bundle for c, b covers the same code and gains more" in server.pulls[0].comments[0].body
    night(repository, "b", after=40_000)
    assert run(repository, [B]) == ["opened", "closed"] and opened(server) == ["b"]


def test_a_site_inside_any_member_overlaps_the_bundle(repository, server):
    bundle(repository, "ab")
    night(repository, "c", after=49_000, overlaps=["b"])
    assert run(repository) == ["opened", "held back"]


def test_an_open_pull_request_grows_only_if_it_beats_itself_and_those_that_it_takes_in(repository, server):
    night(repository, "a", after=48_000)
    night(repository, "b", after=48_000)
    run(repository)
    bundle(repository, "ab", 46_000)
    assert run(repository, [A]) == ["unchanged"] and opened(server) == ["a", "b"]
    bundle(repository, "ab", 42_000)
    assert run(repository, [A]) == ["updated", "closed"] and opened(server) == ["ab"]
    assert "2 kernels proved together" in server.pulls[0].title


def test_a_bundle_does_not_take_the_site_of_a_pull_request_that_cannot_be_read(repository, server):
    night(repository, "b")
    run(repository)
    repository.commit_files(B, "HEAD", {f"{ROOT}/reports/h100/b/improvement.json": b'{"version": 2}'}, "New")
    repository.git("push", "--force", str(server.bare), B)
    bundle(repository, "ab", 30_000)
    assert run(repository, [A]) == ["held back"]


def test_closing_a_bundle_declines_every_member(repository, server):
    bundle(repository, "ab")
    night(repository, "c", after=50_000)
    run(repository)
    server.close(server.pulls[0], delete_branch=True)
    later = fresh_clone(server)
    night(later, "b", after=30_000)
    bundle(later, "cb", 30_000)
    bundle(later, "db", 30_000)
    assert run(later) == ["left closed", "unchanged", "left closed"] and opened(server) == ["c"]
    assert sorted(pull_status(later, "b").blocked) == ["a", "b"]

    for number in range(100):  # it is then found only through its first site
        server.close(server.open(f"feature-{number}"))
    assert sorted(pull_status(later, "a", "b").blocked) == ["a", "b"]


def test_a_persons_commit_blocks_every_member_and_keeps_the_bundle_open(repository, server):
    bundle(repository, "ab")
    run(repository)
    person_pushes(server, A)
    assert sorted(pull_status(repository).blocked) == ["a", "b"]
    night(repository, "b", after=30_000)
    assert run(repository, [B], {B: "it is wrong"}) == ["held back", "left alone"]


def test_an_obsolete_member_closes_the_bundle_and_declines_nothing(repository, server):
    bundle(repository, "ab")
    run(repository)
    assert run(repository, [], {B: "the model no longer has this site"}) == ["closed"]
    assert "at b, the model no longer has this site" in server.pulls[0].comments[0].body
    assert not pull_status(repository, "a", "b").blocked and run(repository) == []


def test_an_obsolete_bundle_gives_its_sites_to_that_nights_results(repository, server):
    bundle(repository, "ab", 40_000)
    run(repository)
    night(repository, "a", after=50_000)
    bundle(repository, "cb", 48_000, "second")
    for actions in (["updated", "opened"], ["unchanged", "unchanged"]):
        assert run(repository, [A, C], {B: "it is wrong"}) == actions and opened(server) == ["a", "bc"]


def test_an_obsolete_bundle_is_closed_even_if_its_replacement_must_wait(repository, server):
    bundle(repository, "ab")
    night(repository, "c", after=30_000)
    run(repository)
    bundle(repository, "ac")
    assert run(repository, [A], {B: "it is wrong"}) == ["closed"] and opened(server) == ["c"]


def test_a_bundle_that_conflicts_gives_way_to_a_result_that_does_not(repository, server):
    bundle(repository, "ab", 40_000)
    run(repository)
    commit_to_main(repository, server, f"{ROOT}/kernels/h100/b/binding.json", "by hand")
    night(repository, "b", after=48_000)
    assert run(repository, [B]) == ["opened", "closed"]
    assert "does not conflict" in server.pulls[0].comments[0].body


def test_one_member_of_a_merged_bundle_is_unbound_and_the_bundle_does_not_come_back(repository, server):
    bundle(repository, "ab")
    run(repository)
    server.squash_merge(server.pulls[0])
    git(repository.top, "pull", str(server.bare), "main")
    delivery, unbinding = delivery_in(repository), Unbinding(site="a", reason="it is wrong")
    delivery.commit_maintenance(night_record(commit=repository.head(), unbindings=[unbinding]))
    delivery.publish_own()
    server.squash_merge(server.pulls[1])
    for kind in ("kernels", "reports"):
        assert server.git("ls-tree", "--name-only", f"main:{ROOT}/{kind}/h100") == "b"

    git(repository.top, "pull", str(server.bare), "main")
    bundle(repository, "ab")
    assert run(repository, [A]) == ["already merged"]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_bundle_from_another_job_arrives_whole_or_not_at_all(repository, tmp_path, monkeypatch, damaged):
    found = [*members("ab"), members("c")[0].model_copy(update={"bundle": []})]
    record, handoff = night_record(commit=repository.head(), improvements=found), Handoff(tmp_path, "gpu")
    turns = dict.fromkeys("abc", SimpleNamespace(turn=None))
    monkeypatch.setattr(Handoff, "turns", lambda self, plan: (turns, []))
    handoff.write_plan(NightPlan(night=record, agent="search", workloads=[], assignments=[], setup_seconds=0))
    handoff.write_night(record)
    if damaged:
        (handoff.folder / "proposals/b/kernel.py").unlink()
    (arrived,) = read_artifacts(repository, tmp_path).nights
    assert arrived.improvements == found[2 * damaged :]
    assert ["lacks kernel.py" in failure for failure in arrived.failures] == [True] * damaged
