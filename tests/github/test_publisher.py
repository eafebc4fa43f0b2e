import publishing
import pytest
from made_up_nights import improvement, speedup
from publishing import (
    BRANCH,
    ROOT,
    commit_to_main,
    fresh_clone,
    night,
    person_pushes,
    pull_status,
    run,
    writes,
)

from autokernel_ci.github.proposal import clearly_better
from autokernel_ci.github.pull_requests import PublishFailed
from autokernel_ci.runtime.errors import CannotRun

server, waits, repository = publishing.server, publishing.waits, publishing.repository
MLP, BLOCK = "autokernel/h100/mlp", "autokernel/h100/block"
BASELINES, UNBIND = "autokernel/baselines/h100", "autokernel/unbind/h100/old"
STALE = {BRANCH: "the model no longer calls it"}


def open_heads(server):
    return [pull.head for pull in server.pulls if pull.state == "open"]


def baseline_update(repository, cause, figure=1):
    message = f"Accept new figures\n\nA step takes {figure} ms.\n\nAutokernel-News: {cause}\n"
    files = {f"{ROOT}/baselines/h100.json": f"[{figure}]".encode()}
    repository.commit_files(BASELINES, "HEAD", files, message)


@pytest.mark.parametrize(
    ("new", "others", "better"),
    [
        ((100, 80), [(100, 90)], True),
        ((100, 89), [(100, 90)], False),  # the intervals meet
        ((50, 40), [(100, 90)], False),  # another kernel has halved the step
        ((200, 180), [(100, 90)], False),  # a slower runner
        ((100, 85), [(100, 90), (100, 90)], False),
        ((100, 75), [(100, 90), (100, 90)], True),
    ],
)
def test_what_counts_as_clearly_better(new, others, better):
    new, *others = (speedup(*times) for times in (new, *others))
    assert clearly_better(new, others) is better


def test_only_a_real_gain_or_a_conflict_is_pushed(repository, server):
    night(repository)
    run(repository)
    server.pulls[0].body += "\nA reviewer's note."
    commit_to_main(repository, server, "model.py", "main moves on")
    writes(server)
    for result in ({"after": 43_000}, {"after": 40_000, "source": 43_500}, {"after": 48_000}):
        night(repository, **result)  # within noise, the same kernel, a slower one
        assert run(repository) == ["unchanged"] and not writes(server)

    commit_to_main(repository, server, f"{ROOT}/kernels/h100/rmsnorm/binding.json", "{}")
    assert run(repository) == ["unchanged"]  # ours conflicts as well
    night(repository, after=48_000)
    assert run(repository) == ["updated"] and "1.07×" in server.pulls[0].title
    server.merge(server.pulls[0])


def test_the_cap_takes_the_best_gains_of_each_device(repository, server):
    night(repository, "block", after=49_000)
    night(repository, "mlp", after=40_000)
    night(repository, device="a100")
    baseline_update(repository, "a")
    server.fail("POST", 503, "Unavailable", times=3)
    with pytest.raises(PublishFailed, match="could not publish autokernel/h100/mlp"):
        run(repository, max_open=1)  # the best keeps its place
    assert run(repository, [BLOCK, MLP], max_open=1) == ["held back", "opened"]
    assert open_heads(server) == ["autokernel/a100/rmsnorm", BASELINES, MLP] and server.tip(BLOCK) is None

    assert run(repository, [BLOCK], {MLP: "it is wrong"}, max_open=1) == ["opened", "closed"]


def test_an_obsolete_pull_request_is_closed_once_and_blocks_nothing(repository, server):
    night(repository)
    run(repository)
    reason = {BRANCH: "@octocat broke it <img src=x>\ncloses #1"}
    server.fail("PATCH", 503, "Unavailable", times=3)
    with pytest.raises(PublishFailed):
        run(repository, None, reason)
    assert run(repository, None, reason) == ["closed"] and run(repository, None, reason) == []
    (comment,) = server.pulls[0].comments
    assert "broke it" in comment.body
    assert not [live for live in ("@octocat", "<img", "#1") if live in comment.body]

    assert run(repository) == []  # the local branch went with it
    night(repository)
    assert run(repository) == ["left closed"]  # the very result that was closed
    assert pull_status(repository, "rmsnorm").blocked == {}
    night(repository, after=43_400, source=43_500)
    assert run(repository) == ["opened"] and open_heads(server) == [BRANCH]


def test_a_new_kernel_takes_an_obsolete_ones_place_whatever_it_gains(repository, server):
    night(repository)
    run(repository)
    night(repository, after=48_000)
    assert run(repository, [BRANCH], STALE) == ["updated"]
    assert run(repository, [BRANCH], STALE) == ["unchanged"] and open_heads(server) == [BRANCH]


def test_a_person_has_the_last_word_on_closing(repository, server):
    night(repository, "mlp")
    night(repository)
    run(repository)
    person_pushes(server, MLP)
    stale = STALE | {MLP: "it is slower"}
    assert run(repository, [], stale) == ["closed", "left alone"]
    server.reopen(server.pulls[1])
    assert run(repository, [], stale) == ["left alone", "left alone"]
    server.close(server.pulls[1], delete_branch=True)
    night(repository, after=40_000)
    assert run(repository, [BRANCH]) == ["left closed"] and open_heads(server) == [MLP]


@pytest.mark.parametrize("named_by", ["the open one", "the new one"])
def test_overlapping_sites_share_one_pull_request(repository, server, named_by):
    inner, outer = (["block"], []) if named_by == "the open one" else ([], ["rmsnorm"])
    night(repository, overlaps=inner)
    night(repository, "block", after=44_000, overlaps=outer)
    assert run(repository) == ["held back", "opened"]  # in one night
    night(repository, "block", after=43_000, overlaps=outer)
    assert run(repository, [BLOCK]) == ["held back"] and server.tip(BLOCK) is None

    night(repository, "block", after=40_000, overlaps=outer)
    server.fail("PATCH", 503, "Unavailable", times=3)
    with pytest.raises(PublishFailed, match="block: opened"):
        run(repository, [BLOCK], max_open=1)
    assert run(repository, max_open=1) == ["unchanged", "closed"] and open_heads(server) == [BLOCK]
    assert "1.28× against 1.18×.\n\nSee #2." in server.pulls[0].comments[0].body


def test_an_overlapping_pull_request_with_a_persons_commit_is_not_displaced(repository, server):
    night(repository)
    run(repository)
    person_pushes(server, BRANCH)
    night(repository, "block", after=30_000, overlaps=["rmsnorm"])
    assert run(repository, [BLOCK]) == ["held back"] and open_heads(server) == [BRANCH]


def test_labels_and_reviewers_are_completed_later_but_never_put_back(repository, server, caplog):
    settings = {"labels": ["perf", "gpu"], "reviewers": ["newcomer", "reviewer", "acme/kernels"]}
    night(repository)
    server.fail("POST", 403, "Resource not accessible by integration", path="/labels")
    assert run(repository, draft=True, **settings) == ["opened"]
    (pull,) = server.pulls
    assert (pull.draft, pull.labels, pull.reviewers) == (True, [], ["reviewer", "acme/kernels"])
    assert "could not label" in caplog.text and "could not ask 'newcomer' to review" in caplog.text

    server.collaborators.add("newcomer")
    for name in list(pull.reviewers):
        server.remove_reviewer(pull, name)
    pull.events[:0] = [("subscribed", "reviewer")] * 100
    assert run(repository, [], **settings) == []
    assert (pull.labels, pull.reviewers) == (["perf", "gpu"], ["newcomer"])

    server.unlabel(pull, "gpu")
    writes(server)
    assert run(repository, **settings) == ["unchanged"] and not writes(server)


def test_a_repository_without_drafts_is_told_the_setting(repository, server):
    server.has_drafts = False
    night(repository)
    with pytest.raises(PublishFailed, match="draft = false"):
        run(repository, draft=True)


def test_a_maintenance_branch_is_pushed_only_for_cause_or_a_conflict(repository, server):
    baseline_update(repository, "a")
    assert run(repository) == ["opened"]
    (pull,) = server.pulls
    assert pull.title == "Accept new figures" and pull.body.startswith("A step takes 1 ms.\n\n<!--")
    writes(server)
    baseline_update(repository, "a", 2)
    assert run(repository) == ["unchanged"] and not writes(server)
    baseline_update(repository, "b", 3)
    assert run(repository) == ["updated"] and "3 ms" in pull.body
    commit_to_main(repository, server, f"{ROOT}/baselines/h100.json", "[0]")
    baseline_update(repository, "b", 4)
    assert run(repository) == ["updated"] and "4 ms" in pull.body
    server.squash_merge(pull)
    baseline_update(repository, "c", 4)
    assert run(repository) == ["already merged"]


def test_closing_a_maintenance_branch_holds_for_that_cause_only(repository, server):
    for cause in "ab":
        baseline_update(repository, cause)
        assert run(repository) == ["opened"]
        server.close(server.pulls[-1], delete_branch=True)
    runner = fresh_clone(server)
    baseline_update(runner, "a", 2)
    assert run(runner) == ["left closed"] and server.tip(BASELINES) is None


def test_a_maintenance_branch_that_we_closed_comes_back_with_its_cause(repository, server, monkeypatch):
    baseline_update(repository, "a")
    run(repository)
    assert run(repository, [], {BASELINES: "the figures are back"}) == ["closed"]
    assert run(repository) == []
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2040-01-01T00:00:00Z")
    baseline_update(repository, "a")
    assert run(repository) == ["opened"]


def test_a_maintenance_branch_that_deletes_is_published_and_needs_its_trailer(repository, server):
    folder = f"{ROOT}/kernels/h100/old"
    commit_to_main(repository, server, f"{folder}/binding.json", "{}")
    repository.commit_files(UNBIND, "HEAD", {}, "Unbind old\n", replace=[folder])
    with pytest.raises(PublishFailed, match="Autokernel-News trailer"):
        run(repository)
    repository.commit_files(UNBIND, "HEAD", {}, "Unbind old\n\nAutokernel-News: a\n", replace=[folder])
    assert run(repository) == ["opened"] and server.pulls[0].title == "Unbind old"


def test_the_status_is_read_with_a_read_only_token_among_many_pull_requests(repository, server, monkeypatch):
    for site in ("block", "mlp", "rmsnorm"):
        night(repository, site)
    night(repository, "head", device="a100")
    baseline_update(repository, "a")
    run(repository)
    server.close(next(pull for pull in server.pulls if pull.head == BLOCK), delete_branch=True)
    theirs = person_pushes(server, MLP)
    server.open("autokernel/h100/head", owner="fork")
    for number in range(120):
        server.open(f"feature-{number}")

    runner = fresh_clone(server)
    monkeypatch.setenv("GITHUB_TOKEN", server.read_token)
    writes(server)
    found = pull_status(runner, "block", "mlp", "head")
    assert list(found.blocked) == ["block", "mlp"] and found.room == 1 and not writes(server)
    assert "a person closed" in found.blocked["block"] and "a person's commit" in found.blocked["mlp"]
    assert found.open == {"mlp": improvement(site="mlp"), "rmsnorm": improvement()}
    assert found.commits == {"mlp": theirs, "rmsnorm": server.tip(BRANCH)}
    assert runner.read_file(found.commits["rmsnorm"], f"{ROOT}/kernels/h100/rmsnorm/binding.json")

    monkeypatch.setenv("GITHUB_TOKEN", server.env["GITHUB_TOKEN"])
    night(runner, "head")
    night(runner)
    assert run(runner, max_open=2) == ["held back", "unchanged"]


def test_a_pull_request_of_a_later_release_blocks_its_site_and_takes_room(repository, server, monkeypatch):
    night(repository)
    run(repository)
    files = {f"{ROOT}/reports/h100/rmsnorm/improvement.json": b'{"version": 2}'}
    repository.commit_files(BRANCH, "HEAD", files, "Later")
    repository.git("push", "--force", str(server.bare), BRANCH)
    found = pull_status(repository, max_open=1)
    assert "upgrade autokernel-ci" in found.blocked["rmsnorm"] and (found.open, found.room) == ({}, 0)

    monkeypatch.delenv("GITHUB_TOKEN")
    with pytest.raises(CannotRun, match="needs a token"):
        pull_status(repository)
