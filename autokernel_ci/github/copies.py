"""Copies of our commits that GitHub will accept: on a newer base, or with a signature.

A signed copy has the signer as its author, so a trailer marks it as ours. The trailer holds a digest of
the copy's tree, parents and message, and no longer matches once a person has amended or rebased it.
"""

import base64
import hashlib
import re
from collections.abc import Sequence
from typing import Any

from autokernel_ci.github.api import GitHub
from autokernel_ci.github.remote import Remote
from autokernel_ci.project.git import PLAIN_FILE, GitError, Repository
from autokernel_ci.runtime.errors import CannotRun

TRAILER = "Autokernel-Copy"
_TRAILER = re.compile(rf"\s+{TRAILER}: (?P<original>[0-9a-f]+) (?P<digest>[0-9a-f]+)\s*\Z")


def is_ours(repository: Repository, commit: str) -> bool:
    """Whether it is a commit that we made, or an unchanged copy of one."""
    if repository.is_ours(commit):
        return True
    found = _TRAILER.search(_read(repository, commit)[1])
    tree, *parents = repository.git("rev-parse", f"{commit}^{{tree}}", f"{commit}^@").split()
    return bool(found and found["digest"] == _digest(tree, parents, message_of(repository, commit)))


def is_signed(repository: Repository, commit: str) -> bool:
    return "\ngpgsig" in _read(repository, commit)[0]


def message_of(repository: Repository, commit: str) -> str:
    """Without a copy's trailer."""
    return _TRAILER.sub("", _read(repository, commit)[1]).strip()


def original_of(repository: Repository, commit: str) -> str:
    """The commit that the night made. It need not be in this clone."""
    found = _TRAILER.search(_read(repository, commit)[1])
    return found["original"] if found else commit


def rebased(repository: Repository, commit: str, base: str) -> str:
    """The same change, on `base`."""
    changed, after = repository.changed_paths(f"{commit}^", commit), repository.entries(commit)
    entries = {path: entry for path, entry in repository.entries(base).items() if path not in changed}
    entries |= {path: after[path] for path in changed & after.keys()}
    moved = repository.commit_entries(entries, [base], "")  # only for its tree, which the trailer covers
    return repository.commit_entries(
        entries, [base], _message(repository, commit, f"{moved}^{{tree}}", [base])
    )


def signed(github: GitHub, remote: Remote, commit: str, parent: str | None) -> str:
    """A signed commit with the same files, on a `parent` that origin has. No ref moves."""
    repository, parents = remote.repository, [parent] if parent else []
    tree = repository.git("rev-parse", f"{commit}^{{tree}}")
    message = _message(repository, commit, tree, parents)
    if not github.is_app():  # GitHub signs only for Actions and for Apps
        return _signed_with_own_key(repository, tree, parents, message)
    base = parent and repository.git("rev-parse", f"{parent}^{{tree}}")
    if tree != base and github.create_tree(base, _changes(github, repository, commit, parent)) != tree:
        raise CannotRun("GitHub did not store the files as they were sent, so nothing was pushed")
    copy, is_verified = github.create_commit(message, tree, parents)
    if not is_verified:
        raise CannotRun("signed commits are required, and this GitHub server does not sign an App's commits")
    remote.fetch_refs({copy: copy})
    return copy


def _signed_with_own_key(repository: Repository, tree: str, parents: Sequence[str], message: str) -> str:
    needed = "signed commits are required, and GitHub does not sign for a person's token"
    if repository.git("config", "--type=bool", "--default=false", "commit.gpgsign") != "true":
        raise CannotRun(
            f"{needed}. Publish with the token of Actions or of an App, or give git your signing key "
            "and set commit.gpgsign"
        )
    options = [word for parent in parents for word in ("-p", parent)]
    try:
        return repository.git("commit-tree", "--gpg-sign", *options, tree, stdin=message.encode())
    except GitError as error:
        raise CannotRun(f"{needed}. With your own key, {error}") from error


def _changes(github: GitHub, repository: Repository, commit: str, parent: str | None) -> list[dict[str, Any]]:
    """As GitHub's API for trees takes them. Text goes inline, since each blob would cost a request."""
    before, after = repository.entries(parent) if parent else {}, repository.entries(commit)
    new = {path: entry for path, entry in after.items() if before.get(path) != entry}
    changes = [{"path": path, "mode": PLAIN_FILE, "sha": None} for path in before.keys() - after.keys()]
    for path, content in repository.contents(new).items():
        try:
            held = {"content": content.decode()}
        except UnicodeDecodeError:
            held = {"sha": github.create_blob(base64.b64encode(content).decode())}
        changes.append({"path": path, "mode": new[path].mode, **held})
    return [change | {"type": "blob"} for change in changes]


def _read(repository: Repository, commit: str) -> tuple[str, str]:
    """Its headers and its message."""
    headers, _, message = repository.git("cat-file", "commit", commit).partition("\n\n")
    return headers, message


def _message(repository: Repository, commit: str, tree: str, parents: Sequence[str]) -> str:
    """For a copy of `commit` with this tree and these parents."""
    text = message_of(repository, commit)
    digest = _digest(repository.git("rev-parse", tree), parents, text)
    return f"{text}\n\n{TRAILER}: {original_of(repository, commit)} {digest}\n"


def _digest(tree: str, parents: Sequence[str], message: str) -> str:
    return hashlib.sha256(repr([tree, *parents, message.split()]).encode()).hexdigest()[:16]
