"""The remote `origin`: which GitHub repository it is, and git's traffic with it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from autokernel_ci.project.git import GitError, Repository
from autokernel_ci.runtime.errors import CannotRun

_TOKEN_VARIABLE = "AUTOKERNEL_GIT_TOKEN"
_CREDENTIAL_HELPER = f'!f() {{ echo username=x-access-token; echo "password=${_TOKEN_VARIABLE}"; }}; f'
_REMOTE_URL = re.compile(
    r"(?:\w+://)?(?:[^/]*@)?(?:ssh\.|www\.)?(?P<host>[^/:@]+)(?::\d+/|[:/])/?"
    r"(?P<name>[\w.-]+/[\w.-]+?)(?:\.git)?/?"
)
_UNSIGNED = re.compile(r"must have (verified|valid) signatures")
_WORKFLOW = re.compile(r"to create or update workflow|if workflow can be created or updated")


class NeedsSignature(CannotRun):
    """A rule of the repository refused a push."""


class StaleWorkflow(CannotRun):
    """To GitHub, a branch changes a workflow if no other branch has that version of the file any more."""


@dataclass(frozen=True)
class Address:
    server: str
    api: str
    name: str  # owner/repository


def find_token() -> str | None:
    tokens = (os.environ.get(name, "").strip() for name in ("GITHUB_TOKEN", "GH_TOKEN"))
    return next(filter(None, tokens), None)


def require_token(purpose: str) -> str:
    token = find_token()
    if token is None:
        raise CannotRun(f"{purpose} needs a token; set GITHUB_TOKEN or GH_TOKEN")
    if not re.fullmatch(r"[!-~]+", token):
        raise CannotRun("the token in GITHUB_TOKEN or GH_TOKEN holds spaces or odd characters")
    return token


def find_address(repository: Repository) -> Address:
    server, api = _server_urls()
    if (origin := repository.ask("remote", "get-url", "origin")) is None:
        raise CannotRun("there is no remote called origin; add it with `git remote add origin`")
    if name := os.environ.get("GITHUB_REPOSITORY", "").strip():
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            raise CannotRun("GITHUB_REPOSITORY must have the form owner/name")
        return Address(server, api, name)
    found = _REMOTE_URL.fullmatch(origin)
    if not found or found["host"].lower() != urlsplit(server).hostname:
        raise CannotRun(
            f"origin is not a repository on {server}; set GITHUB_REPOSITORY to owner/name, "
            "or GITHUB_SERVER_URL for GitHub Enterprise"
        )
    return Address(server, api, found["name"])


def _server_urls() -> tuple[str, str]:
    """The site and its API. Either implies the other, so an Enterprise token never goes to github.com."""
    server, api = (os.environ.get(f"GITHUB_{kind}_URL", "").strip().rstrip("/") for kind in ("SERVER", "API"))
    for kind, url in (("SERVER", server), ("API", api)):
        if url and not re.fullmatch(r"https?://[^\s@=?#/]+(/[^\s@=?#]*)?", url):
            raise CannotRun(f"GITHUB_{kind}_URL must be a plain https:// address")
    if not server:
        on_own_host = api.endswith("/api/v3")
        server = api.removesuffix("/api/v3") if on_own_host else api.replace("://api.", "://", 1)
    server = server or "https://github.com"
    hosted = server.endswith(("://github.com", ".ghe.com"))
    return server, api or (server.replace("://", "://api.", 1) if hosted else f"{server}/api/v3")


@dataclass(frozen=True)
class Remote:
    repository: Repository
    server: str
    token: str = field(repr=False)

    def fetch(self, branch: str) -> str | None:
        """The commit that `branch` is at on the remote, if it exists. No local ref changes."""
        return self.fetch_branches(branch).get(branch)

    def fetch_branches(self, *patterns: str) -> dict[str, str]:
        """The same for every branch that matches a pattern such as `autokernel/*`."""
        listed = self._git("ls-remote", "origin", *(f"refs/heads/{pattern}" for pattern in patterns))
        lines = (line.split("\t") for line in listed.splitlines())
        tips = {ref: commit for commit, ref in lines if ref.startswith("refs/heads/")}
        self.fetch_refs(tips)
        return {ref.removeprefix("refs/heads/"): commit for ref, commit in tips.items()}

    def fetch_refs(self, commits: Mapping[str, str]) -> None:
        """Fetch each of the remote's refs, unless the commit that it is known to be at is here."""
        wanted = "".join(f"{commit}\n" for commit in commits.values()).encode()
        found = self.repository.git("cat-file", "--batch-check", stdin=wanted).splitlines()
        if missing := [ref for ref, line in zip(commits, found, strict=True) if line.endswith(" missing")]:
            quietly = ("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-gc")
            self._git("fetch", *quietly, "--refmap=", "origin", *missing)

    def push(self, branch: str, commit: str, expected: str | None) -> None:
        """Move the remote's `branch` to `commit`, unless it has left `expected` meanwhile."""
        ref = f"refs/heads/{branch}"
        lease = f"--force-with-lease={ref}:{expected or ''}"
        try:
            alone = ("--no-follow-tags", "--no-signed", "--recurse-submodules=no")
            self._git("push", *alone, lease, "origin", f"{commit}:{ref}")
        except GitError as error:
            if "stale info" in str(error) or "cannot lock ref" in str(error):
                raise CannotRun("someone else pushed to it meanwhile, and their commit was kept") from error
            if _UNSIGNED.search(str(error)):
                raise NeedsSignature(f"a rule requires signatures that GitHub can verify: {error}") from error
            if _WORKFLOW.search(str(error)):
                raise StaleWorkflow(
                    "a workflow has changed on the default branch since the night began, and the token may "
                    f"not push its older version. The next night will propose it again ({error})"
                ) from error
            raise CannotRun(
                f"{error} (pushing needs `contents: write`, and no rule against updating this branch)"
            ) from error

    def _git(self, *arguments: str) -> str:
        # Git asks the helper only about the server's own host, after redirects too. The empty values
        # drop a checkout's stored header, and other helpers, which would save the token to disk.
        settings = (
            f"http.{self.server}/.extraHeader=",
            f"credential.{self.server}.helper=",
            f"credential.{self.server}.helper={_CREDENTIAL_HELPER}",
        )
        options = [word for setting in settings for word in ("-c", setting)]
        try:
            return self.repository.git(*options, *arguments, env={_TOKEN_VARIABLE: self.token})
        except GitError as error:
            raise GitError(str(error).replace(self.token, "***")) from None
