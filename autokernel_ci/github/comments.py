"""One comment of ours on a pull request, edited in place, and the pull request's labels."""

from autokernel_ci.github.api import GitHub
from autokernel_ci.github.remote import find_address, require_token
from autokernel_ci.project.git import Repository
from autokernel_ci.runtime.errors import CannotRun

MAX_COMMENT = 65_536  # GitHub's limit, in characters


def upsert_comment(repository: Repository, number: int, marker: str, body: str, create: bool) -> str | None:
    """Make our comment that holds `marker` say `body`, and return its address.

    If there is none, one is posted only with `create`. A person's comment is never edited.
    `marker` is one line, such as an HTML comment, and is put first if `body` lacks it.
    """
    if not marker.strip() or len(marker.splitlines()) > 1:
        raise CannotRun("a comment's marker must be one line of text")
    body = body if marker in body else f"{marker}\n{body}"
    if len(body) > MAX_COMMENT:
        raise CannotRun(f"the comment has {len(body):,} characters, and GitHub takes {MAX_COMMENT:,}")
    github = _connect(repository, "commenting", "`pull-requests: write`")
    return github.upsert_comment(github.pull(number), marker, body, create)


def pull_labels(repository: Repository, number: int) -> list[str]:
    """As they are now: the event that started a workflow holds those of its own time."""
    github = _connect(repository, "reading labels", "`pull-requests: read`")
    return [label.name for label in github.pull(number).labels]


def _connect(repository: Repository, purpose: str, permissions: str) -> GitHub:
    token = require_token(purpose)
    return GitHub(find_address(repository), token, permissions)
