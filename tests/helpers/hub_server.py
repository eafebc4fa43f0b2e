"""The part of the Hugging Face Hub that an upload uses, on loopback. It rejects all else."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml

TOKEN = "hf_test"
REPO = "someone/norm"


class Refused(Exception):
    pass


def require(condition, status=400, message="bad request"):
    if not condition:
        raise Refused(status, message)


class Hub:
    """One kernel repository. `commits` maps an id to its files, and `branches` a name to an id."""

    def __init__(self):
        self.commits, self.branches, self.blobs, self.private = {}, {}, {}, None
        self.may_create = self.may_write = True  # the account, and its token
        self.server = HTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def files(self, revision):
        commit = self.branches.get(revision, revision)
        require(commit in self.commits, 404, "no such revision")
        return self.commits[commit]

    def commit(self, branch, files):
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def answer(self, method, path, headers, body):
        if method == "PUT" and path.startswith("/storage/"):
            require(hashlib.sha256(body).hexdigest() == path.removeprefix("/storage/"))
            self.blobs[path.removeprefix("/storage/")] = body
            return {}
        require(headers.get("Authorization") == f"Bearer {TOKEN}", 401, "Invalid credentials")
        if (method, path) == ("POST", "/api/repos/create"):
            return self._create(json.loads(body))
        if (method, path) == ("POST", "/api/validate-yaml"):
            front = yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
            require(front["license"] in ("mit", "unknown"))
            return {}
        require(self.branches, 404, "no such repository")
        if (method, path) == ("POST", f"/kernels/{REPO}.git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for blob in objects:
                blob["actions"] = {"upload": {"href": f"{self.url}/storage/{blob['oid']}"}}
            return {"transfer": "basic", "objects": objects}
        if (method, path) == ("GET", f"/api/kernels/{REPO}"):
            return {"id": REPO, "private": self.private}
        require(method == "GET" or self.may_write, 403, "Forbidden")
        route = re.fullmatch(rf"/api/kernels/{REPO}/(\w+)(?:/(\w+))?", path)
        require(route, 404, f"no route {path}")
        match method, *route.groups():
            case "GET", "refs", None:
                heads = self.branches.items()
                refs = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": c} for name, c in heads]
                return {"branches": refs, "tags": [], "converts": []}
            case "GET", "tree", revision:
                return [{"type": "file", "path": name, "size": 1, "oid": ""} for name in self.files(revision)]
            case "POST", "preupload", branch if branch in self.branches:
                files = json.loads(body)["files"]
                for file in files:
                    is_binary = b"\0" in base64.b64decode(file["sample"])
                    file.update(uploadMode="lfs" if is_binary else "regular", shouldIgnore=False)
                return {"files": files}
            case "POST", "commit", branch if branch in self.branches:
                return self._commit(branch, map(json.loads, body.splitlines()))
            case "POST", "branch", branch:
                require(branch not in self.branches, 409)
                start = json.loads(body)["startingPoint"]
                require(start in self.commits, 404)
                self.branches[branch] = start
                return {}
        raise Refused(404, f"no route {method} {path}")

    def _create(self, request):
        require((f"{request['organization']}/{request['name']}", request["type"]) == (REPO, "kernel"), 403)
        require(self.may_create and self.may_write, 403, "Forbidden")
        require(not self.branches, 409, "You already created this repo")
        self.private = request["visibility"] == "private"
        self.commit("main", {".gitattributes": b""})
        return {"url": f"{self.url}/kernels/{REPO}"}

    def _commit(self, branch, lines):
        files = dict(self.files(branch))
        for line in lines:
            value = line["value"]
            if line["key"] == "header":
                require(value["summary"] and value["parentCommit"] == self.branches[branch], 412)
            elif line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
                require(b"\0" not in files[value["path"]], 400, "binary files go through LFS")
            elif line["key"] == "lfsFile":
                require(value["oid"] in self.blobs)
                files[value["path"]] = self.blobs[value["oid"]]
            else:
                require(line["key"] == "deletedFile" and files.pop(value["path"], None) is not None, 404)
        commit = self.commit(branch, files)
        return {"commitOid": commit, "commitUrl": f"{self.url}/kernels/{REPO}/commit/{commit}"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, body = self.server.hub, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, answer = 200, hub.answer(self.command, self.path.split("?")[0], self.headers, body)
        except Refused as refusal:
            status, answer = refusal.args[0], {"error": refusal.args[1]}
            if status == 409:
                answer["url"] = f"{hub.url}/kernels/{REPO}"
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *args):
        pass
