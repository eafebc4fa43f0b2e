import publishing
import pytest
from github_server import BOT
from publishing import writes

from autokernel_ci.github.comments import pull_labels, upsert_comment
from autokernel_ci.runtime.errors import CannotRun

server, waits, repository = publishing.server, publishing.waits, publishing.repository
MARKER = "<!-- gate -->"


@pytest.mark.parametrize("login", [BOT, "machine-user"])
def test_our_one_comment_is_edited_in_place(repository, server, login):
    server.login, pull = login, server.open("feature")
    server.comment(pull, f"{MARKER}\nA copy")
    server.comment(pull, f"> {MARKER}\n\nA reply", author=login)
    for _ in range(100):
        server.comment(pull, "Looks good")
    before = [comment.body for comment in pull.comments]

    assert upsert_comment(repository, 1, MARKER, "Fine", create=False) is None and not writes(server)
    url = upsert_comment(repository, 1, MARKER, "Slower", create=True)
    assert url.endswith("/pull/1#issuecomment-103") and writes(server) == ["POST comments"]
    assert upsert_comment(repository, 1, MARKER, "Slower\n", create=True) == url and not writes(server)
    assert upsert_comment(repository, 1, MARKER, f"Fine\n{MARKER}", create=False) == url
    assert [comment.body for comment in pull.comments] == [*before, f"Fine\n{MARKER}"]


def test_a_lost_answer_posts_no_second_comment(repository, server):
    pull = server.open("feature")
    server.fail("POST", 502, "Server Error", after=True)
    assert upsert_comment(repository, 1, MARKER, "Slower", create=True) and len(pull.comments) == 1


def test_a_read_only_token_reads_labels_and_cannot_comment(repository, server, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", server.read_token)
    server.label(server.open("feature", owner="fork"), "accept-slowdown")
    assert pull_labels(repository, 1) == ["accept-slowdown"]
    with pytest.raises(CannotRun, match="Give the token `pull-requests: write`"):
        upsert_comment(repository, 1, MARKER, "Slower", create=True)


def test_bad_input_is_named(repository, server):
    with pytest.raises(CannotRun, match="no pull request 7"):
        pull_labels(repository, 7)
    with pytest.raises(CannotRun, match="GitHub takes 65,536"):
        upsert_comment(repository, 7, MARKER, "x" * 65_536, create=True)
    with pytest.raises(CannotRun, match="one line"):
        upsert_comment(repository, 7, "", "Slower", create=True)
