"""The loopback server's git objects, and the rules by which it refuses a push."""

import base64
import os
import subprocess
import tempfile
from fnmatch import fnmatch

from github_payloads import API, TIME

# Pushes that do not come over HTTP have neither variable, as if an administrator made them.
HOOK = r"""#!/bin/sh
set -f
while read -r _ new ref; do
  for pattern in $SIGNED_BRANCHES; do
    case ${ref#refs/heads/} in $pattern)
      for commit in $(git rev-list "$new" --not --branches); do
        git cat-file commit "$commit" | grep -q '^gpgsig ' && continue
        echo "error: GH013: Repository rule violations found for $ref."
        echo "- Commits must have verified signatures."
        exit 1
      done
    esac
  done
  [ -n "$GUARDS_WORKFLOWS" ] || continue
  known=$(for tip in $(git rev-parse --branches); do git ls-tree -r "$tip" .github/workflows; done)
  if file=$(git ls-tree -r "$new" .github/workflows | grep -vxF "$known"); then
    echo "refusing to allow a GitHub App to create or update workflow \`${file##*	}\`" \
      'without `workflows` permission'
    exit 1
  fi
done
"""
SIGNATURE = "gpgsig -----BEGIN PGP SIGNATURE-----\n \n made up\n -----END PGP SIGNATURE-----\n"


def install_hook(bare):
    (hook := bare / "hooks" / "pre-receive").parent.mkdir(exist_ok=True)
    hook.write_text(HOOK)
    hook.chmod(0o755)


def rules(branch, signed_branches):
    return [{"type": "required_signatures"} for pattern in signed_branches if fnmatch(branch, pattern)]


def create(server, kind, sent):
    """The answer to a request for a blob, a tree or a commit."""
    with tempfile.TemporaryDirectory() as folder:

        def git(*arguments, stdin=b""):
            env = {
                "PATH": os.environ["PATH"],
                "GIT_DIR": str(server.bare),
                "GIT_INDEX_FILE": f"{folder}/index",
            }
            done = subprocess.run(["git", *arguments], env=env, input=stdin, check=True, capture_output=True)
            return done.stdout.decode().strip()

        url = f"{server.url}{API}/git/{kind}s"
        if kind == "commit":
            return _commit(git, sent, server.login, url)
        if kind == "tree":
            return {"sha": _tree(git, sent), "url": url, "truncated": False, "tree": []}
        assert sent["encoding"] == "base64"
        return {
            "sha": git("hash-object", "-w", "--stdin", stdin=base64.b64decode(sent["content"])),
            "url": url,
        }


def _tree(git, sent):
    git("read-tree", sent.get("base_tree", "--empty"))
    for entry in sent["tree"]:
        assert ("content" in entry) != ("sha" in entry)
        blob = (
            entry["sha"]
            if "sha" in entry
            else git("hash-object", "-w", "--stdin", stdin=entry["content"].encode())
        )
        line = f"{entry['mode'] if blob else 0} {blob or '0' * 40}\t{entry['path']}\0"
        git("update-index", "-z", "--index-info", stdin=line.encode())
    return git("write-tree")


def _commit(git, sent, login, url):
    """Signed only for a bot that names no author, committer or signature."""
    verified = login.endswith("[bot]") and not sent.keys() & {"author", "committer", "signature"}
    for name in sent["tree"], *sent["parents"]:
        git("cat-file", "-e", name)
    author = {"name": login, "email": f"1+{login}@users.noreply.github.com", "date": TIME}
    committer = {"name": "GitHub", "email": "noreply@github.com", "date": TIME}
    text = f"tree {sent['tree']}\n" + "".join(f"parent {parent}\n" for parent in sent["parents"])
    for role, who in ("author", author), ("committer", committer):
        text += f"{role} {who['name']} <{who['email']}> 1767225600 +0000\n"
    text += f"{SIGNATURE * verified}\n{sent['message'].rstrip()}"
    verification = {"verified": verified, "reason": "valid" if verified else "unsigned"}
    return {
        "sha": git("hash-object", "-w", "-t", "commit", "--stdin", stdin=text.encode()),
        "node_id": "C",
        "url": url,
        "html_url": url,
        "author": author,
        "committer": committer,
        "message": sent["message"],
        "tree": {"sha": sent["tree"], "url": url},
        "parents": [{"sha": parent, "url": url, "html_url": url} for parent in sent["parents"]],
        "verification": verification | dict.fromkeys(("signature", "payload", "verified_at")),
    }
