"""GitHub's REST API through PyGithub, with bounded retries and errors that name the fix."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote

from github import Auth, Github, GithubException, RateLimitExceededException, UnknownObjectException
from github.NamedUser import NamedUser
from github.Organization import Organization
from github.PullRequest import PullRequest

from autokernel_ci.github.remote import Address
from autokernel_ci.runtime.errors import CannotRun, describe

T = TypeVar("T")

PAUSES = (1.0, 4.0)  # seconds before the second and the third attempt
WAIT_BUDGET = 120.0  # seconds of waiting in one run, over all requests
TIMEOUT_SECONDS = 20
PAGE = 100
TO_PUBLISH = "`contents: write` and `pull-requests: write`"


def open_client(address: Address, token: str, timeout: int) -> Github:
    """With no retries: PyGithub's own repeat a POST blindly, and sleep until a rate limit resets."""
    return Github(
        auth=Auth.Token(token),
        base_url=address.api,
        timeout=timeout,
        per_page=PAGE,
        retry=None,
        seconds_between_requests=None,
        seconds_between_writes=None,
    )


class GitHub:
    def __init__(self, address: Address, token: str, permissions: str = TO_PUBLISH) -> None:
        self._address = address
        self._token = token
        self._permissions = permissions  # to name when GitHub refuses
        self._wait_left = WAIT_BUDGET
        self._client = open_client(address, token, TIMEOUT_SECONDS)
        self._repository = self._request(lambda: self._client.get_repo(address.name))
        self.default_branch = self._repository.default_branch
        self.url = self._repository.html_url

    def open_pulls(self) -> list[PullRequest]:
        """Only those whose branch is in this repository, since a fork may name its branches as we do."""
        return self._request(lambda: self._own(self._repository.get_pulls(state="open")))

    def recently_closed(self) -> list[PullRequest]:
        """One page of closed pull requests, the last updated first. A repository may have thousands."""
        pulls = self._repository.get_pulls(state="closed", sort="updated", direction="desc")
        return self._request(lambda: self._own(pulls.get_page(0)))

    def pulls_of(self, branch: str) -> list[PullRequest]:
        """The branch's pull requests: an open one first, then from the newest to the oldest."""
        return self._request(lambda: self._pulls_of(branch))

    def pull(self, number: int) -> PullRequest:
        def read() -> PullRequest:
            try:
                return self._repository.get_pull(number)
            except UnknownObjectException:
                raise CannotRun(f"{self._address.name} has no pull request {number}") from None

        return self._request(read)

    def open_pull(self, branch: str, title: str, body: str, draft: bool = False) -> PullRequest:
        def create() -> PullRequest:
            try:
                return self._repository.create_pull(
                    self.default_branch, branch, title=title, body=body, draft=draft
                )
            except GithubException as error:
                # An attempt whose answer was lost, or another runner, may have opened it.
                if "already exists" in _message(error) and (pulls := self._pulls_of(branch)):
                    return pulls[0]
                raise

        return self._request(create)

    def edit_pull(self, pull: PullRequest, title: str, body: str) -> None:
        self._request(lambda: pull.edit(title=title, body=body))

    def close_pull(self, pull: PullRequest, body: str) -> None:
        self._request(lambda: pull.edit(state="closed", body=body))

    def add_labels(self, pull: PullRequest, labels: Sequence[str]) -> None:
        self._post(f"{pull.issue_url}/labels", {"labels": list(labels)})

    def request_review(self, pull: PullRequest, reviewer: str) -> None:
        """`reviewer` is a login, or a team as `organisation/team`."""
        _, slash, name = reviewer.rpartition("/")
        names = {"team_reviewers" if slash else "reviewers": [name]}
        self._request(lambda: pull.create_review_request(**names))

    def events(self, pull: PullRequest) -> list[dict[str, Any]]:
        """What has happened to it, as JSON: PyGithub's class leaves out the team of a review request."""
        return self._request(lambda: self._all_pages(f"{pull.issue_url}/events"))

    def upsert_comment(self, pull: PullRequest, marker: str, body: str, create: bool) -> str | None:
        """Make our comment that holds `marker` say `body`, which holds it too. Returns its address."""

        # An attempt starts by looking, so one whose answer was lost leaves no second comment.
        def upsert() -> str | None:
            for comment in pull.get_issue_comments():
                lines = (line for line in (comment.body or "").splitlines() if not line.startswith(">"))
                if any(marker in line for line in lines) and self._is_us(comment.user):
                    if comment.body.replace("\r\n", "\n").strip() != body.replace("\r\n", "\n").strip():
                        comment.edit(body)
                    return comment.html_url
            return pull.create_issue_comment(body).html_url if create else None

        return self._request(upsert)

    def is_app(self) -> bool:
        """Whether the token is that of Actions or of an App."""
        return self._request(lambda: self._login is None)

    def requires_signatures(self, branch: str) -> bool:
        """Whether a ruleset does, on this branch. It need not exist yet."""
        url = f"{self._repository.url}/rules/branches/{quote(branch, safe='')}"
        rules = self._setting(lambda: self._all_pages(url)) or []
        return any(rule["type"] == "required_signatures" for rule in rules)

    def has_classic_protection(self, branch: str) -> bool:
        """Only an administrator can read whether that protection requires signatures."""
        url = f"{self._repository.url}/branches/{quote(branch, safe='')}"
        found = self._setting(lambda: self._client.requester.requestJsonAndCheck("GET", url)[1]) or {}
        return bool(found.get("protection", {}).get("enabled"))

    def create_blob(self, encoded: str) -> str:
        return self._create("blobs", {"content": encoded, "encoding": "base64"})["sha"]

    def create_tree(self, base: str | None, changes: Sequence[dict[str, Any]]) -> str:
        return self._create("trees", {"tree": list(changes)} | ({"base_tree": base} if base else {}))["sha"]

    def create_commit(self, message: str, tree: str, parents: Sequence[str]) -> tuple[str, bool]:
        """The commit, and whether GitHub signed it. It would not if we named an author or a committer."""
        made = self._create("commits", {"message": message, "tree": tree, "parents": list(parents)})
        return made["sha"], made["verification"]["verified"]

    def _create(self, kind: str, sent: dict[str, Any]) -> Any:
        """A git object that no ref reaches yet, so that a second attempt does no harm."""
        return self._post(f"{self._repository.url}/git/{kind}", sent)

    def _post(self, url: str, sent: dict[str, Any]) -> Any:
        return self._request(lambda: self._client.requester.requestJsonAndCheck("POST", url, input=sent))[1]

    def _all_pages(self, url: str) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        for page in itertools.count(1):
            query = {"per_page": PAGE, "page": page}
            headers, found = self._client.requester.requestJsonAndCheck("GET", url, query)
            items += found
            if 'rel="next"' not in headers.get("link", ""):
                break
        return items

    def _setting(self, get: Callable[[], T]) -> T | None:
        """None where the plan or the server has no such setting."""

        def read() -> T | None:
            try:
                return get()
            except GithubException as error:
                if error.status in (403, 404) and _rate_limit_wait(error) is None:
                    return None
                raise

        return self._request(read)

    def _is_us(self, user: NamedUser | Organization | None) -> bool:
        if user is None:
            return False
        return user.type == "Bot" if self._login is None else user.login == self._login

    @cached_property
    def _login(self) -> str | None:
        """Whose token it is. None for that of Actions or of an App, which may not ask."""
        try:
            return self._client.get_user().login
        except GithubException as error:
            if error.status == 403 and _rate_limit_wait(error) is None:
                return None
            raise

    def _pulls_of(self, branch: str) -> list[PullRequest]:
        pulls = self._repository.get_pulls(state="all", head=f"{self._repository.owner.login}:{branch}")
        return sorted(self._own(pulls), key=lambda pull: (pull.state == "open", pull.number), reverse=True)

    def _own(self, pulls: Iterable[PullRequest]) -> list[PullRequest]:
        """Leaves out forks' pull requests. A deleted fork's `repo` is null."""
        return [pull for pull in pulls if pull.head.repo and pull.head.repo.id == self._repository.id]

    def _request(self, call: Callable[[], T]) -> T:
        pauses = iter(PAUSES)
        while True:
            try:
                return call()
            # The errors of `requests` are OSErrors. PyGithub refuses a redirect with RuntimeError.
            except (GithubException, OSError, RuntimeError, ValueError) as error:
                wait = _wait_before_retry(error, next(pauses, None))
                if wait is None or wait > self._wait_left:
                    raise CannotRun(self._explain(error).replace(self._token, "***")) from None
                self._wait_left -= wait
                time.sleep(wait)

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, GithubException):
            return f"no usable answer from {self._address.api}; check GITHUB_API_URL ({describe(error, 200)})"
        message = _message(error)
        if (wait := _rate_limit_wait(error)) is not None:
            fix = f"That is a rate limit; run the command again in {max(1, round(wait / 60))} min"
        elif "not permitted to create or approve" in message:
            fix = (
                'Turn on "Allow GitHub Actions to create and approve pull requests" '
                "under Settings, Actions, General, or use an App's token"
            )
        elif "Draft pull requests are not supported" in message:
            fix = "Set `draft = false` under [tool.autokernel.pull-requests]"
        elif error.status == 401:
            fix = "The token in GITHUB_TOKEN or GH_TOKEN is wrong or has expired"
        elif error.status == 403:
            fix = f"Give the token {self._permissions}"
        elif error.status == 404:
            fix = f"Check that {self._address.name} exists and that the token may see it"
        elif error.status == 422:
            fix = "Nothing is lost; mend that and run the command again"
        else:
            fix = "Nothing is lost; run the command again"
        return f"GitHub answered {error.status}: {message.rstrip('.')}. {fix}"


def _message(error: GithubException) -> str:
    data = error.data if isinstance(error.data, dict) else {}
    details = (item.get("message") if isinstance(item, dict) else item for item in data.get("errors") or ())
    text = ": ".join(str(part) for part in (data.get("message"), *details) if part)
    return " ".join(text.split())[:300] or "no message"


def _rate_limit_wait(error: GithubException) -> float | None:
    """Seconds until a rate limit ends, or None if the error is not one."""
    headers = {name.lower(): str(value) for name, value in (error.headers or {}).items()}
    if error.status not in (403, 429):
        return None
    if headers.get("retry-after", "").isdigit():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdigit():
        return max(0.0, float(headers["x-ratelimit-reset"]) - time.time())
    return 60.0 if error.status == 429 or isinstance(error, RateLimitExceededException) else None


def _wait_before_retry(error: Exception, pause: float | None) -> float | None:
    """Seconds to wait, or None if attempts have run out or another would not help."""
    if pause is None:
        return None
    if not isinstance(error, GithubException):
        return pause if isinstance(error, OSError) else None
    if (wait := _rate_limit_wait(error)) is not None:
        return max(wait, pause)
    return pause if error.status >= 500 else None
