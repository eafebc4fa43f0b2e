"""GitHub's REST API through PyGithub, with bounded retries and errors that name the fix."""

import time
from collections.abc import Callable
from typing import TypeVar

from github import Auth, Github, GithubException, RateLimitExceededException
from github.PullRequest import PullRequest

from autokernel_ci.publish.remote import Address
from autokernel_ci.runtime.errors import CannotRun, describe

T = TypeVar("T")

PAUSES = (1.0, 4.0)  # seconds before the second and the third attempt
WAIT_BUDGET = 120.0  # seconds of waiting in one run, over all requests
TIMEOUT_SECONDS = 20


class GitHub:
    def __init__(self, address: Address, token: str) -> None:
        self._address = address
        self._token = token
        self._wait_left = WAIT_BUDGET
        # PyGithub's own retries repeat a POST blindly and sleep until a rate limit resets.
        client = Github(
            auth=Auth.Token(token),
            base_url=address.api,
            timeout=TIMEOUT_SECONDS,
            per_page=100,
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=None,
        )
        self._repository = self._request(lambda: client.get_repo(address.name))
        self.default_branch = self._repository.default_branch
        self.url = self._repository.html_url

    def latest_pull(self, branch: str) -> PullRequest | None:
        """The branch's open pull request or, failing that, its newest."""
        return self._request(lambda: self._latest_pull(branch))

    def open_pull(self, branch: str, title: str, body: str) -> PullRequest:
        def create() -> PullRequest:
            try:
                return self._repository.create_pull(self.default_branch, branch, title=title, body=body)
            except GithubException as error:
                # An attempt whose answer was lost, or another runner, may have opened it.
                if "already exists" in _message(error) and (pull := self._latest_pull(branch)):
                    return pull
                raise

        return self._request(create)

    def edit_pull(self, pull: PullRequest, title: str, body: str) -> None:
        self._request(lambda: pull.edit(title=title, body=body))

    def _latest_pull(self, branch: str) -> PullRequest | None:
        pulls = self._repository.get_pulls(state="all", head=f"{self._repository.owner.login}:{branch}")
        return max(pulls, key=lambda pull: (pull.state == "open", pull.number), default=None)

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
            fix = f"Run `autokernel-ci publish` again in {max(1, round(wait / 60))} min"
        elif "not permitted to create or approve" in message:
            fix = (
                'Turn on "Allow GitHub Actions to create and approve pull requests" '
                "under Settings, Actions, General, or use an App's token"
            )
        elif error.status == 401:
            fix = "The token in GITHUB_TOKEN or GH_TOKEN is wrong or has expired"
        elif error.status == 403:
            fix = "Give the token `contents: write` and `pull-requests: write`"
        elif error.status == 404:
            fix = f"Check that {self._address.name} exists and that the token may see it"
        else:
            fix = "Nothing is lost; run `autokernel-ci publish` again"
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
