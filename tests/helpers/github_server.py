"""A strict stand-in for GitHub on 127.0.0.1: pull requests and git over HTTP, on a real bare repository.

with github_server(tmp_path) as server:
    server.connect(work_tree)  # adds `origin` and pushes HEAD as main
    subprocess.run([...], env=os.environ | server.env)
    assert server.pulls[0].title == ...
    server.merge(server.pulls[0])  # as a person; github_api.py has the rest
"""

import base64
import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import github_contract
from github_api import BOT, PERSON, READ_TOKEN, TOKEN, GitHubServer, Pull, Refusal
from github_payloads import API, NAME, OWNER

__all__ = ["API", "BOT", "NAME", "OWNER", "PERSON", "READ_TOKEN", "TOKEN", "GitHubServer", "Pull"]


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

    def token(self):
        """Which of the two tokens the request has, if it has exactly one."""
        for token in (TOKEN, READ_TOKEN):
            basic = base64.b64encode(f"x-access-token:{token}".encode()).decode()
            forms = [f"Basic {basic}"] if ".git/" in self.path else [f"token {token}", f"Bearer {token}"]
            if self.headers.get_all("Authorization") in ([form] for form in forms):
                return token
        return None

    def serve_api(self, github, url, body):
        faults = (f for f in github.faults if f.method == self.command and url.path.endswith(f.path))
        fault, query, sent = next(faults, None), dict(parse_qsl(url.query)), json.loads(body or "null")
        headers = {}
        try:
            if not self.token():
                raise Refusal(401, "Bad credentials")
            if self.token() == READ_TOKEN and self.command != "GET":
                raise Refusal(403, "Resource not accessible by integration")
            if not fault or fault.after:
                with self.server.lock:
                    status, payload, headers = github.answer(self.command, url.path, query, sent or {})
            if fault:
                github.faults.remove(fault)
                headers = fault.headers
                raise Refusal(fault.status, fault.message)
        except Refusal as refusal:
            status, payload = refusal.status, refusal.payload
        github.traffic.append((self.command, url.path, query, sent, status, payload))
        return status, headers | {"Content-Type": "application/json"}, json.dumps(payload).encode()

    def serve_git(self, github, url, body):
        if not self.token():
            return 401, {"WWW-Authenticate": 'Basic realm="GitHub"'}, b""
        if self.token() == READ_TOKEN and "git-receive-pack" in self.path:
            return 403, {"Content-Type": "text/plain"}, b"Write access to repository not granted."
        if url.path.endswith("/git-receive-pack") and github.before_push:
            race, github.before_push = github.before_push, None
            race()
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(github.bare.parents[1]),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "SIGNED_BRANCHES": " ".join(github.signed_branches),
            "GUARDS_WORKFLOWS": "1" * github.guards_workflows,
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


@contextmanager
def github_server(folder):
    """Serve the private repository acme/models, kept under `folder`.

    At the end, every API request and answer is checked against GitHub's OpenAPI description.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as http:
        http.github = GitHubServer(folder, f"http://127.0.0.1:{http.server_port}")
        http.lock = threading.Lock()
        thread = threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield http.github
        finally:
            http.shutdown()
            thread.join()
    github_contract.check(http.github.traffic)
