"""Git through its plumbing: the user's branch, index and uncommitted work never change."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from autokernel_ci.runtime.errors import CannotRun

NAME = "autokernel-ci"
EMAIL = "bot@autokernel-ci.invalid"
TIMEOUT_SECONDS = 300

_IDENTITY = {
    "GIT_AUTHOR_NAME": NAME,
    "GIT_AUTHOR_EMAIL": EMAIL,
    "GIT_COMMITTER_NAME": NAME,
    "GIT_COMMITTER_EMAIL": EMAIL,
}
_OPTIONS = (
    "--no-optional-locks",
    "--literal-pathspecs",
    *("-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.fsmonitor=false"),
)
# A hook that runs us exports these, and they would override the folder that we name.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


class GitError(CannotRun):
    """A git command failed. The message holds what it printed."""


@dataclass(frozen=True)
class Repository:
    top: Path

    @classmethod
    def open(cls, folder: Path) -> Self:
        """The repository whose work tree holds `folder`."""
        if shutil.which("git") is None:
            raise CannotRun("git is not installed, or not on the PATH")
        if not folder.is_dir():
            raise CannotRun(f"{folder} is not a folder")
        try:
            repository = cls(Path(cls(folder).git("rev-parse", "--show-toplevel")).resolve())
        except GitError as error:
            if "not a git repository" not in str(error):
                raise
            raise CannotRun(f"{folder} is not in a git repository; run `git init` and commit") from error
        repository.head()
        return repository

    def git(self, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> str:
        """What a git command prints, less its last newline. Raises GitError if it fails."""
        return os.fsdecode(self._run(arguments, stdin, env)).removesuffix("\n")

    def head(self) -> str:
        commit = self.resolve("HEAD")
        if commit is None:
            raise CannotRun(f"the git repository at {self.top} has no commit yet; commit your files first")
        return commit

    def resolve(self, revision: str) -> str | None:
        """The commit that `revision` names, if there is one here."""
        try:
            return self.git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            return None

    def relative(self, path: Path) -> PurePosixPath:
        """`path` as git names it: from the top of the work tree."""
        if not path.resolve().is_relative_to(self.top):
            raise CannotRun(f"{path} is outside the git repository at {self.top}")
        return PurePosixPath(path.resolve().relative_to(self.top))

    def has_uncommitted_changes(self) -> bool:
        """Whether any tracked file differs from HEAD, staged or not."""
        return bool(self.git("status", "--porcelain", "--untracked-files=no"))

    def unmerged_branches(self, prefix: str) -> list[str]:
        """The local branches under `prefix` that HEAD does not contain."""
        refs = self.git("for-each-ref", "--no-merged=HEAD", "--format=%(refname)", f"refs/heads/{prefix}")
        return [ref.removeprefix("refs/heads/") for ref in refs.splitlines()]

    def contains(self, history: str, commit: str) -> bool:
        """Whether `commit` is `history` or one of its ancestors."""
        return not self.git("rev-list", "--max-count=1", commit, f"^{history}", "--")

    def is_ours(self, commit: str) -> bool:
        """Whether `commit_files` made this commit. Amending or rebasing it changes the committer."""
        emails = self.git("rev-list", "--max-count=1", "--format=%ae %ce", commit, "--").splitlines()[-1]
        return emails == f"{EMAIL} {EMAIL}"

    def read_file(self, commit: str, path: str) -> bytes | None:
        try:
            return self._run(("cat-file", "blob", f"{commit}:{path}"))
        except GitError:
            return None

    def commit_files(
        self, branch: str, base: str, files: Mapping[str, bytes], message: str, replace: Sequence[str] = ()
    ) -> str:
        """Point `branch` at one new commit on `base`, and return that commit.

        Paths are relative to the top of the work tree. The folders in `replace` are emptied first.
        """
        for path in (*files, *replace):
            if any(part.lower() in ("", ".", "..", ".git") for part in path.removesuffix("/").split("/")):
                raise CannotRun(f"{path!r} is not a path inside the repository")
        parent = self.resolve(base)
        if parent is None:
            raise CannotRun(f"{base!r} is not a commit in {self.top}")
        previous = self.check_movable(branch, parent)
        tree = self._write_tree(parent, files, replace)
        commit = self.git(
            "commit-tree", "--no-gpg-sign", "-p", parent, tree, stdin=message.encode(), env=_IDENTITY
        )
        # Naming the previous commit makes this fail if someone moved the branch meanwhile.
        self.git("update-ref", "-m", NAME, f"refs/heads/{branch}", commit, previous or "", env=_IDENTITY)
        return commit

    def check_movable(self, branch: str, base: str) -> str | None:
        """Raise CannotRun unless `commit_files` may move `branch`. Returns its commit, if it exists."""
        ref = f"refs/heads/{branch}"
        try:
            self.git("check-ref-format", ref)
        except GitError as error:
            raise CannotRun(f"{branch!r} is not a valid branch name") from error
        if f"branch {ref}" in self.git("worktree", "list", "--porcelain").splitlines():
            raise CannotRun(f"{branch} is checked out; switch to another branch so that it can be updated")
        tip = self.resolve(ref)
        # We commit only on a base that we are given, so anyone else's work on the branch is at its tip.
        if tip and not (self.is_ours(tip) or self.contains(base, tip) or self.contains("HEAD", tip)):
            raise CannotRun(f"{branch} holds unmerged commits that are not ours; merge, rename or delete it")
        return tip

    def _write_tree(self, parent: str, files: Mapping[str, bytes], replace: Sequence[str]) -> str:
        with tempfile.TemporaryDirectory(prefix="autokernel-index-") as folder:

            def stage(*arguments: str, stdin: bytes = b"") -> str:
                whole = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
                return self.git(*whole, *arguments, stdin=stdin, env={"GIT_INDEX_FILE": f"{folder}/index"})

            stage("read-tree", parent)
            if replace:
                stale = stage("ls-files", "-z", "--", *replace)
                stage("update-index", "--force-remove", "-z", "--stdin", stdin=os.fsencode(stale))
            for path, content in files.items():
                blob = self.git("hash-object", "-w", "--no-filters", "--stdin", stdin=content)
                stage("update-index", "--add", "--cacheinfo", "100644", blob, path)
            return stage("write-tree")

    def _run(
        self, arguments: Sequence[str], stdin: bytes = b"", env: Mapping[str, str] | None = None
    ) -> bytes:
        inherited = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
        try:
            done = subprocess.run(
                ["git", *_OPTIONS, *arguments],
                cwd=self.top,
                env={**inherited, "LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", **(env or {})},
                input=stdin,
                capture_output=True,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"git did not finish in {TIMEOUT_SECONDS} s") from None
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())
            raise GitError(f"git failed: {said or f'exit status {done.returncode}'}")
        return done.stdout
