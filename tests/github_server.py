"""A strict stand-in for GitHub on 127.0.0.1: pull requests and git over HTTP, on a real bare repository.

with github_server(tmp_path) as server:
    server.connect(work_tree)  # adds `origin` and pushes HEAD as main
    subprocess.run([...], env=os.environ | server.env)
    assert server.pulls[0].title == ...
"""

import base64
import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

OWNER, NAME = "acme", "models"
TOKEN = "loopback-token-0123456789"
API = f"/api/v3/repos/{OWNER}/{NAME}"


@dataclass
class Pull:
    number: int
    head: str
    base: str
    title: str
    body: str
    state: str = "open"
    merged_head: str | None = None  # the branch's commit when it was merged


@dataclass
class Fault:
    method: str
    status: int
    message: str
    headers: dict = field(default_factory=dict)
    after: bool = False  # the request takes effect, and only its answer is lost


class Refusal(Exception):
    def __init__(self, status, message, detail=None):
        self.status = status
        self.payload = {"message": message} | ({"errors": [{"message": detail}]} if detail else {})


class GitHubServer:
    def __init__(self, folder, url):
        self.url = url
        self.bare = folder / "github" / OWNER / f"{NAME}.git"
        self.clone_url = f"{url}/{OWNER}/{NAME}.git"
        self.env = {
            "GITHUB_API_URL": f"{url}/api/v3",
            "GITHUB_SERVER_URL": url,
            "GITHUB_REPOSITORY": f"{OWNER}/{NAME}",
            "GITHUB_TOKEN": TOKEN,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.pulls = []
        self.requests = []  # (method, path, Authorization header or None)
        self.faults = []
        self.bare.mkdir(parents=True)
        self.git("init", "--bare", "--initial-branch=main")

    def git(self, *arguments):
        """Run git in the bare repository."""
        return _git(self.bare, *arguments)

    def connect(self, work_tree):
        """Make this server the work tree's `origin`, with no stored credentials, and HEAD its main."""
        _git(work_tree, "push", str(self.bare), "HEAD:refs/heads/main")
        _git(work_tree, "remote", "add", "origin", self.clone_url)

    def fail(self, method, status, message, *, times=1, headers=None, after=False):
        """Answer the next API requests of this method with an error."""
        self.faults += [Fault(method, status, message, headers or {}, after)] * times

    def squash_merge(self, pull):
        tree = self.git("merge-tree", "--write-tree", pull.base, pull.head)
        commit = self.git("commit-tree", "-p", pull.base, "-m", pull.title, tree)
        self.git("update-ref", f"refs/heads/{pull.base}", commit)
        pull.state, pull.merged_head = "closed", self.tip(pull.head)

    def tip(self, branch):
        return self.git("for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}") or None

    def answer(self, method, path, query, sent):
        if (method, path) == ("GET", API):
            names = {"name": NAME, "full_name": f"{OWNER}/{NAME}", "owner": {"login": OWNER}}
            links = {"url": self.url + API, "html_url": f"{self.url}/{OWNER}/{NAME}"}
            return 200, names | links | {"default_branch": "main"}, {}
        if (method, path) == ("GET", f"{API}/pulls"):
            return self._list(query)
        if (method, path) == ("POST", f"{API}/pulls"):
            return 201, self._describe(self._create(sent)), {}
        for pull in self.pulls:
            if (method, path) == ("PATCH", f"{API}/pulls/{pull.number}"):
                _validate(sent, required=set(), optional={"title", "body", "state"})
                vars(pull).update(sent)
                return 200, self._describe(pull), {}
        raise Refusal(404, "Not Found")

    def _list(self, query):
        _validate(query, required=set(), optional={"state", "head", "page", "per_page"})
        head = query.get("head", "")  # GitHub ignores one that lacks the owner
        pulls = [
            pull
            for pull in reversed(self.pulls)
            if query.get("state", "open") in ("all", pull.state)
            and (":" not in head or head == f"{OWNER}:{pull.head}")
        ]
        page, size = int(query.get("page", 1)), min(int(query.get("per_page", 30)), 100)
        following = f'<{self.url}{API}/pulls?{urlencode(query | {"page": page + 1})}>; rel="next"'
        headers = {"Link": following} if len(pulls) > page * size else {}
        return 200, [self._describe(pull) for pull in pulls[(page - 1) * size : page * size]], headers

    def _create(self, sent):
        _validate(sent, required={"title", "head", "base"}, optional={"body"})
        head, base = sent["head"].removeprefix(f"{OWNER}:"), sent["base"]
        if not (self.tip(head) and self.tip(base)):
            raise Refusal(422, "Validation Failed", "head or base is invalid")
        if any(pull.head == head and pull.state == "open" for pull in self.pulls):
            raise Refusal(422, "Validation Failed", f"A pull request already exists for {OWNER}:{head}.")
        if not self.git("rev-list", f"{base}..{head}"):
            raise Refusal(422, "Validation Failed", f"No commits between {base} and {head}")
        self.pulls.append(Pull(len(self.pulls) + 1, head, base, sent["title"], sent.get("body", "")))
        return self.pulls[-1]

    def _describe(self, pull):
        return {
            "number": pull.number,
            "url": f"{self.url}{API}/pulls/{pull.number}",
            "html_url": f"{self.url}/{OWNER}/{NAME}/pull/{pull.number}",
            "state": pull.state,
            "title": pull.title,
            "body": pull.body,
            "merged_at": "2026-01-01T00:00:00Z" if pull.merged_head else None,
            "head": {"ref": pull.head, "sha": pull.merged_head or self.tip(pull.head)},
            "base": {"ref": pull.base},
        }


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        github, url = self.server.github, urlsplit(self.path)
        github.requests.append((self.command, url.path, self.headers["Authorization"]))
        serve = self.serve_git if re.match(r"/[^/]+/[^/]+\.git/", url.path) else self.serve_api
        status, headers, content = serve(github, url, self.read_body())
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = handle_request

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def serve_api(self, github, url, body):
        fault = next((fault for fault in github.faults if fault.method == self.command), None)
        try:
            if self.headers.get_all("Authorization") not in ([f"token {TOKEN}"], [f"Bearer {TOKEN}"]):
                raise Refusal(401, "Bad credentials")
            if not fault or fault.after:
                query, sent = dict(parse_qsl(url.query)), json.loads(body or "{}")
                status, payload, headers = github.answer(self.command, url.path, query, sent)
            if fault:
                github.faults.remove(fault)
                status, payload, headers = fault.status, {"message": fault.message}, fault.headers
        except Refusal as refusal:
            status, payload, headers = refusal.status, refusal.payload, {}
        return status, headers | {"Content-Type": "application/json"}, json.dumps(payload).encode()

    def serve_git(self, github, url, body):
        expected = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
        if self.headers.get_all("Authorization") != [expected]:
            return 401, {"WWW-Authenticate": 'Basic realm="GitHub"'}, b""
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(github.bare.parents[1]),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "REMOTE_USER": "x-access-token",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, content

    def log_message(self, *arguments):
        pass


def _validate(sent, required, optional):
    if not required <= set(sent) <= required | optional:
        raise Refusal(422, "Validation Failed", f"unexpected or missing fields: {sorted(sent)}")
    if len(sent.get("title", "")) > 256 or len(sent.get("body", "")) > 65_536:
        raise Refusal(422, "Validation Failed", "title or body is too long")


def _git(folder, *arguments):
    command = ["git", "-c", "user.name=GitHub", "-c", "user.email=github@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@contextmanager
def github_server(folder):
    """Serve the private repository acme/models, kept under `folder`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as http:
        http.github = GitHubServer(folder, f"http://127.0.0.1:{http.server_port}")
        thread = threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield http.github
        finally:
            http.shutdown()
            thread.join()
