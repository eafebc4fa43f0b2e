"""What the loopback server holds, how its REST API answers, and what a person can do there."""

import itertools
import re
import subprocess
from dataclasses import dataclass, field
from urllib.parse import unquote, urlencode

import github_git
import github_payloads as payloads
from github_payloads import API, NAME, OWNER

TOKEN = "loopback-token-0123456789"
READ_TOKEN = "loopback-read-token-0123456789"
BOT, PERSON = "github-actions[bot]", "reviewer"
_PAGING = {"page", "per_page"}


@dataclass
class Comment:
    id: int
    body: str
    author: str


@dataclass
class Pull:
    number: int
    head: str
    base: str
    title: str
    body: str
    state: str = "open"
    merged_head: str | None = None  # the branch's commit when it was merged
    draft: bool = False
    author: str = BOT
    owner: str = OWNER  # of the branch; anyone else has a fork
    labels: list = field(default_factory=list)
    reviewers: list = field(default_factory=list)  # logins, and teams as "acme/slug"
    comments: list = field(default_factory=list)
    events: list = field(default_factory=list)  # (kind, actor, and a label or a reviewer)
    commit: str | None = None  # of refs/pull/N/head, which follows the branch until it is closed
    updated: int = 0  # larger for one that was closed later


@dataclass
class Fault:
    method: str
    status: int
    message: str
    headers: dict = field(default_factory=dict)
    after: bool = False  # the request takes effect, and only its answer is lost
    path: str = ""  # how the request's path ends


class Refusal(Exception):
    def __init__(self, status, message, detail=None):
        self.status = status
        self.payload = {"message": message, "documentation_url": "https://docs.github.com/rest"}
        self.payload |= {"errors": [{"code": "custom", "message": detail}]} if detail else {}


class GitHubServer:
    def __init__(self, folder, url):
        self.url = url
        self.bare = folder / "github" / OWNER / f"{NAME}.git"
        self.clone_url = f"{url}/{OWNER}/{NAME}.git"
        self.read_token = READ_TOKEN  # may fetch and GET, and nothing else
        self.env = {
            "GITHUB_API_URL": f"{url}/api/v3",
            "GITHUB_SERVER_URL": url,
            "GITHUB_REPOSITORY": f"{OWNER}/{NAME}",
            "GITHUB_TOKEN": TOKEN,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.login = BOT  # whose the tokens are
        self.collaborators = {PERSON, f"{OWNER}/kernels"}  # who can be asked to review
        self.actions_may_open_pulls = self.has_drafts = True
        self.signed_branches = []  # patterns of those on which a ruleset requires signatures
        self.classic_protection = False  # of main
        self.guards_workflows = False  # the token may not add a version of a workflow that no branch has
        self.before_push = None  # called once, after a client has read the refs and before its push lands
        self.pulls = []
        self.requests = []  # (method, path, Authorization header or None)
        self.traffic = []  # of the API: (method, path, query, JSON sent, status, JSON answered)
        self.faults = []
        self._comment_ids = itertools.count(1)
        self.bare.mkdir(parents=True)
        self.git("init", "--bare", "--initial-branch=main")
        github_git.install_hook(self.bare)

    def git(self, *arguments):
        """Run git in the bare repository."""
        return _git(self.bare, *arguments)

    def connect(self, work_tree):
        """Make this server the work tree's `origin`, with no stored credentials, and HEAD its main."""
        _git(work_tree, "push", str(self.bare), "HEAD:refs/heads/main")
        _git(work_tree, "remote", "add", "origin", self.clone_url)

    def fail(self, method, status, message, *, times=1, headers=None, after=False, path=""):
        """Answer the next API requests of this method, whose path ends so, with an error."""
        self.faults += [Fault(method, status, message, headers or {}, after, path)] * times

    def tip(self, branch):
        return self._tips().get(branch)

    def open(self, head, title="A change", *, author=PERSON, owner=OWNER):
        """Open a pull request as a person. Its branch need not exist."""
        self.pulls.append(Pull(len(self.pulls) + 1, head, "main", title, "", author=author, owner=owner))
        return self.pulls[-1]

    def merge(self, pull, *, squash=False, delete_branch=False):
        tree = self.git("merge-tree", "--write-tree", pull.base, pull.head)
        parents = ["-p", pull.base, *([] if squash else ["-p", pull.head])]
        commit = self.git("commit-tree", *parents, "-m", pull.title, tree)
        self.git("update-ref", f"refs/heads/{pull.base}", commit)
        pull.merged_head = self.tip(pull.head)
        self.close(pull, delete_branch=delete_branch)

    def squash_merge(self, pull):
        self.merge(pull, squash=True)

    def close(self, pull, *, delete_branch=False, by=PERSON):
        self._follow_branches()
        pull.state, pull.updated = "closed", 1 + max(other.updated for other in self.pulls)
        pull.events.append(("closed", by))
        if delete_branch:
            self.git("update-ref", "-d", f"refs/heads/{pull.head}")

    def reopen(self, pull, by=PERSON):
        pull.state = "open"
        pull.events.append(("reopened", by))

    def comment(self, pull, body, author=PERSON):
        pull.comments.append(Comment(next(self._comment_ids), body, author))
        return pull.comments[-1]

    def label(self, pull, name, by=PERSON):
        if name.lower() not in map(str.lower, pull.labels):
            pull.labels.append(name)
            pull.events.append(("labeled", by, name))

    def unlabel(self, pull, name):
        pull.labels.remove(name)
        pull.events.append(("unlabeled", PERSON, name))

    def remove_reviewer(self, pull, name):
        pull.reviewers.remove(name)
        pull.events.append(("review_request_removed", PERSON, name))

    def answer(self, method, path, query, sent):
        """The status, the JSON and the headers."""
        if (method, path) == ("GET", "/api/v3/user"):
            if self.login.endswith("[bot]"):
                raise Refusal(403, "Resource not accessible by integration")
            return 200, payloads.profile(self.url, self.login), {}
        if (method, path) == ("GET", API):
            return 200, payloads.repository(self.url, full=True), {}
        if (method, path) == ("GET", f"{API}/pulls"):
            return self._list(query)
        if (method, path) == ("POST", f"{API}/pulls"):
            return 201, self._describe([self._create(sent)], full=True)[0], {}
        if method == "GET" and (found := re.fullmatch(rf"{API}/rules/branches/([^/]+)", path)):
            rules = github_git.rules(unquote(found[1]), self.signed_branches)
            return 200, *self._page(rules, path, query)
        if (method, path) == ("GET", f"{API}/branches/main"):
            return 200, payloads.branch(self.url, self.tip("main"), self.classic_protection), {}
        if method == "POST" and (found := re.fullmatch(rf"{API}/git/(blob|tree|commit)s", path)):
            try:
                return 201, github_git.create(self, found[1], sent), {}
            except subprocess.CalledProcessError as error:
                raise Refusal(422, "Validation Failed", error.stderr.decode()) from None
        for pull in self.pulls:
            if found := re.fullmatch(rf"{API}/(pulls|issues)/{pull.number}(/\w+)?", path):
                return self._answer_for(pull, f"{method} {found[1]}{found[2] or ''}", path, query, sent)
            for comment in pull.comments:
                if (method, path) == ("PATCH", f"{API}/issues/comments/{comment.id}"):
                    _validate(sent, required={"body"})
                    comment.body = sent["body"]  # whoever may write may edit anyone's
                    return 200, payloads.comment(self.url, pull.number, comment), {}
        raise Refusal(404, "Not Found")

    def _answer_for(self, pull, operation, path, query, sent):
        match operation:
            case "GET pulls":
                return 200, self._describe([pull], full=True)[0], {}
            case "PATCH pulls":
                _validate(sent, optional={"title", "body", "state"})
                if sent.get("state", pull.state) != pull.state:
                    (self.close if pull.state == "open" else self.reopen)(pull, by=self.login)
                vars(pull).update(sent)
                return 200, self._describe([pull], full=True)[0], {}
            case "POST pulls/requested_reviewers":
                _validate(sent, optional={"reviewers", "team_reviewers"})
                names = [
                    *sent.get("reviewers", ()),
                    *(f"{OWNER}/{t}" for t in sent.get("team_reviewers", ())),
                ]
                if pull.author in names:
                    raise Refusal(422, "Review cannot be requested from pull request author.")
                if not set(names) <= self.collaborators:
                    raise Refusal(422, "Reviews may only be requested from collaborators.")
                pull.reviewers += [name for name in names if name not in pull.reviewers]
                pull.events += [("review_requested", self.login, name) for name in names]
                return 201, self._describe([pull])[0], {}
            case "POST issues/labels":
                _validate(sent, required={"labels"})
                for name in sent["labels"]:
                    self.label(pull, name, by=self.login)
                return 200, [payloads.label(self.url, name) for name in pull.labels], {}
            case "POST issues/comments":
                _validate(sent, required={"body"})
                comment = self.comment(pull, sent["body"], self.login)
                return 201, payloads.comment(self.url, pull.number, comment), {}
            case "GET issues/comments":
                comments, headers = self._page(pull.comments, path, query)
                return 200, [payloads.comment(self.url, pull.number, item) for item in comments], headers
            case "GET issues/events":
                events, headers = self._page(pull.events, path, query)
                return 200, [payloads.event(self.url, *event) for event in events], headers
        raise Refusal(404, "Not Found")

    def _list(self, query):
        head = query.get("head", "")  # GitHub ignores one that lacks the owner
        pulls = [
            pull
            for pull in reversed(self.pulls)
            if query.get("state", "open") in ("all", pull.state)
            and (":" not in head or head == f"{pull.owner}:{pull.head}")
        ]
        if "sort" in query:
            assert (query["sort"], query["direction"]) == ("updated", "desc"), "no other order is modelled"
            pulls.sort(key=lambda pull: -pull.updated)
        pulls, headers = self._page(pulls, f"{API}/pulls", query, {"state", "head", "sort", "direction"})
        return 200, self._describe(pulls), headers

    def _page(self, items, path, query, filters=frozenset()):
        _validate(query, optional=_PAGING | filters)
        page, size = int(query.get("page", 1)), min(int(query.get("per_page", 30)), 100)
        following = f'<{self.url}{path}?{urlencode(query | {"page": page + 1})}>; rel="next"'
        return items[(page - 1) * size : page * size], {"Link": following} if len(items) > page * size else {}

    def _create(self, sent):
        _validate(sent, required={"title", "head", "base"}, optional={"body", "draft"})
        head, base = sent["head"].removeprefix(f"{OWNER}:"), sent["base"]
        if self.login == BOT and not self.actions_may_open_pulls:
            raise Refusal(403, "GitHub Actions is not permitted to create or approve pull requests.")
        if sent.get("draft") and not self.has_drafts:
            raise Refusal(
                422, "Validation Failed", "Draft pull requests are not supported in this repository."
            )
        if not {head, base} <= set(self._tips()):
            raise Refusal(422, "Validation Failed", "head or base is invalid")
        if any((pull.owner, pull.head, pull.state) == (OWNER, head, "open") for pull in self.pulls):
            raise Refusal(422, "Validation Failed", f"A pull request already exists for {OWNER}:{head}.")
        if not self.git("rev-list", f"{base}..{head}"):
            raise Refusal(422, "Validation Failed", f"No commits between {base} and {head}")
        pull = self.open(head, sent["title"], author=self.login)
        pull.base, pull.body, pull.draft = base, sent.get("body", ""), sent.get("draft", False)
        return pull

    def _describe(self, pulls, full=False):
        tips = self._follow_branches() if pulls else {}
        heads = (pull.merged_head or pull.commit or tips[pull.base] for pull in pulls)
        return [payloads.pull(self.url, p, h, tips[p.base], full) for p, h in zip(pulls, heads, strict=True)]

    def _follow_branches(self):
        tips = self._tips()
        for pull in self.pulls:
            if (
                pull.state == "open"
                and pull.owner == OWNER
                and tips.get(pull.head, pull.commit) != pull.commit
            ):
                pull.commit = tips[pull.head]
                self.git("update-ref", f"refs/pull/{pull.number}/head", pull.commit)
        return tips

    def _tips(self):
        lines = self.git("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads")
        return dict(line.split() for line in lines.splitlines())


def _validate(sent, required=frozenset(), optional=frozenset()):
    if not required <= set(sent) <= required | optional:
        raise Refusal(422, "Validation Failed", f"unexpected or missing fields: {sorted(sent)}")
    if len(sent.get("title", "")) > 256 or len(sent.get("body", "")) > 65_536:
        raise Refusal(422, "Validation Failed", "title or body is too long")


def _git(folder, *arguments):
    command = ["git", "-c", "user.name=GitHub", "-c", "user.email=github@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()
