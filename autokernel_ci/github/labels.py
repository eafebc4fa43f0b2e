"""Labels and reviewers. Each is added once, so what a person takes off stays off."""

import logging
from collections.abc import Callable
from functools import partial

from github.PullRequest import PullRequest

from autokernel_ci.github.api import GitHub
from autokernel_ci.project.config import PullRequests
from autokernel_ci.runtime.errors import CannotRun

log = logging.getLogger(__name__)


def add_labels_and_reviewers(github: GitHub, pull: PullRequest, settings: PullRequests) -> None:
    """Add what the pull request has never had. A failure is a warning, and the next call tries again."""

    def attempt(what: str, call: Callable[[], None]) -> None:
        try:
            call()
        except CannotRun as error:
            log.warning("could not %s %s: %s", what, pull.html_url, error)

    def add_missing() -> None:
        labels = {label.name.lower() for label in pull.labels}
        users = {pull.user.login.lower()} if pull.user else set()  # an author cannot review
        teams = set()
        for event in github.events(pull):
            if label := event.get("label"):
                labels.add(label["name"].lower())
            if user := event.get("requested_reviewer"):
                users.add(user["login"].lower())
            if team := event.get("requested_team"):
                teams.add(team["slug"].lower())

        if missing := [name for name in settings.labels if name.lower() not in labels]:
            attempt("label", partial(github.add_labels, pull, missing))
        # One at a time: GitHub refuses a whole request for one name that it does not know.
        for reviewer in dict.fromkeys(name.removeprefix("@") for name in settings.reviewers):
            _, slash, name = reviewer.lower().rpartition("/")
            if name not in (teams if slash else users):
                attempt(f"ask {reviewer!r} to review", partial(github.request_review, pull, reviewer))

    if settings.labels or settings.reviewers:
        attempt("check the labels and reviewers of", add_missing)
