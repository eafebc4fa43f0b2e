"""Reads the repository's settings on GitHub, for `doctor`. It changes nothing."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from github import GithubException

from autokernel_ci.github.api import open_client
from autokernel_ci.github.remote import Address
from autokernel_ci.runtime.errors import describe
from autokernel_ci.setup.installed import Advice, parse_labels
from autokernel_ci.setup.workflows import CHECK

TIMEOUT_SECONDS = 10
MAX_PAGES = 10
ALLOW = '"Allow GitHub Actions to create and approve pull requests" under Settings > Actions > General'


class _Hidden(Exception):
    """The setting is absent, or the token may not read it."""


class RepositorySettings:
    """Each check returns what it found, or raises Advice."""

    def __init__(self, address: Address, token: str) -> None:
        if not re.fullmatch(r"[!-~]+", token):
            raise Advice("it holds spaces or odd characters. Set GITHUB_TOKEN again")
        self._address, self._token = address, token
        self._client = open_client(address, token, TIMEOUT_SECONDS)
        try:
            self._repository = self._get("")
        except _Hidden:
            raise Advice(
                f"it cannot see {address.name}. Give it access, or check the remote origin"
            ) from None

    def pull_requests(self) -> str:
        if self.variable("AUTOKERNEL_APP_CLIENT_ID"):
            return "an App opens them"
        try:
            allowed = self._get("/actions/permissions/workflow").get("can_approve_pull_request_reviews")
        except _Hidden:
            raise _unknown(f"that {ALLOW} is on") from None
        if not allowed:
            raise Advice(f"Actions may not open them. Turn on {ALLOW}")
        return "Actions may open them"

    def runners(self, labels: Sequence[str]) -> str:
        if (chosen := self.variable("AUTOKERNEL_RUNNERS")) and not (labels := parse_labels(chosen)):
            raise Advice(
                'the variable AUTOKERNEL_RUNNERS breaks both workflows. Make it a JSON list, such as ["gpu"]'
            )
        if not labels:
            raise Advice("no nightly workflow names any. Run `autokernel-ci init`")
        runners: list[Any] = []
        try:
            for page in range(1, MAX_PAGES + 1):
                runners += self._get("/actions/runners", per_page=100, page=page)["runners"]
                if len(runners) < 100 * page:
                    break
        except _Hidden:
            raise _unknown(f"for {', '.join(labels)} under Settings > Actions > Runners") from None
        online = {
            label["name"].lower() for one in runners if one["status"] == "online" for label in one["labels"]
        }
        if missing := [label for label in labels if label.lower() not in online]:
            raise Advice(
                f"none of this repository's is online with the label {' or '.join(missing)}. Unless the "
                "organisation has one, or starts one for each job, add it under Settings > Actions > Runners"
            )
        return f"online: {', '.join(labels)}"

    def forks(self) -> str:
        if self._repository.get("private"):
            return "the repository is private"
        fix = "approval for all external contributors under Settings > Actions > General"
        try:
            policy = self._get("/actions/permissions/fork-pr-contributor-approval").get("approval_policy")
        except _Hidden:
            raise _unknown(f"that runs need {fix}") from None
        if policy != "all_external_contributors":
            raise Advice(f"a stranger's pull request can run code on your runners. Require {fix}")
        return "their runs wait for approval"

    def required_check(self) -> str:
        branch, required = quote(self._repository["default_branch"], safe=""), []
        with suppress(_Hidden):
            for rule in self._get(f"/rules/branches/{branch}", per_page=100):
                if rule["type"] == "required_status_checks":
                    required += [check["context"] for check in rule["parameters"]["required_status_checks"]]
        with suppress(_Hidden):
            protection = self._get(f"/branches/{branch}").get("protection", {})
            required += protection.get("required_status_checks", {}).get("contexts", [])
        if CHECK not in required:
            raise Advice(f'a slow change can be merged. Require "{CHECK}" under Settings > Rules > Rulesets')
        return CHECK

    def variable(self, name: str) -> str:
        with suppress(_Hidden):
            return self._get(f"/actions/variables/{name}")["value"]
        return ""

    def _get(self, path: str, **query: int) -> Any:
        url = f"/repos/{self._address.name}{path}"
        try:
            return self._client.requester.requestJsonAndCheck("GET", url, query)[1]
        except GithubException as error:
            if error.status == 401:
                raise Advice(
                    "GitHub refused it: it is wrong or has expired. Set GITHUB_TOKEN again"
                ) from None
            if error.status in (403, 404) and "rate limit" not in str(error).lower():
                raise _Hidden from None
            raise Advice(f"GitHub answered {error.status}. Run doctor again later") from None
        except (OSError, RuntimeError, ValueError) as error:
            cause = describe(error, 200).replace(self._token, "***")
            raise Advice(
                f"no usable answer from {self._address.api}. Check GITHUB_API_URL ({cause})"
            ) from None


def _unknown(what: str) -> Advice:
    return Advice(f"reading this needs an administrator's token. Check {what}")
