"""Git through its plumbing: the user's branch, index and uncommitted work never change."""

import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from autokernel_ci.runtime.errors import CannotRun

NAME = "autokernel-ci"
EMAIL = "bot@autokernel-ci.invalid"
TIMEOUT_SECONDS = 300
PLAIN_FILE, LINK, SUBMODULE = "100644", "120000", "160000"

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
# git-crypt and transcrypt: git holds these files encrypted, and the work tree holds them in the clear.
_NOT_ENCRYPTED = [f":(exclude,attr:filter={name})" for name in ("git-crypt", "crypt")]


class GitError(CannotRun):
    """A git command failed. The message holds what it printed."""


class Entry(NamedTuple):
    """A file in a commit."""

    mode: str
    blob: str
    size: int


@dataclass(frozen=True)
class Repository:
    top: Path
    timeout: float = TIMEOUT_SECONDS  # for each command

    @classmethod
    def open(cls, folder: Path) -> Self:
        """The repository whose work tree holds `folder`."""
        if shutil.which("git") is None:
            raise CannotRun("git is not installed, or not on the PATH")
        if not folder.is_dir():
            raise CannotRun(f"{folder} is not a folder")
        if (top := top_of(folder)) is None:
            raise CannotRun(f"{folder} is not in a git repository; run `git init` and commit")
        (repository := cls(top)).head()
        return repository

    def git(self, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> str:
        """What a git command prints, less its last newline. Raises GitError if it fails."""
        return os.fsdecode(self._run(arguments, stdin, env)).removesuffix("\n")

    def ask(self, *arguments: str) -> str | None:
        """The same for a question that git answers with "no" by failing. That gives None."""
        try:
            return self.git(*arguments)
        except GitError:
            return None

    def head(self) -> str:
        commit = self.resolve("HEAD")
        if commit is None:
            raise CannotRun(f"the git repository at {self.top} has no commit yet; commit your files first")
        return commit

    def resolve(self, revision: str) -> str | None:
        """The commit that `revision` names, if there is one here."""
        return self.object_id(f"{revision}^{{commit}}")

    def object_id(self, name: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", name)

    def is_shallow(self) -> bool:
        return self.git("rev-parse", "--is-shallow-repository") == "true"

    def changed_paths(self, one: str, other: str) -> set[str]:
        """Those that differ between two commits, submodules included."""
        every_path = ("-r", "-z", "--name-only", "--no-renames", "--ignore-submodules=none")
        return set(self.git("diff-tree", *every_path, one, other).split("\0")) - {""}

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

    def merge_base(self, one: str, other: str) -> str | None:
        return self.ask("merge-base", one, other)

    def is_ours(self, commit: str) -> bool:
        """Whether `commit_files` made this commit. Amending or rebasing it changes the committer."""
        emails = self.git("rev-list", "--max-count=1", "--format=%ae %ce", commit, "--").splitlines()[-1]
        return emails == f"{EMAIL} {EMAIL}"

    def read_file(self, commit: str, path: str) -> bytes | None:
        try:
            return self._run(("cat-file", "blob", f"{commit}:{path}"))
        except GitError:
            return None

    def entries(self, commit: str) -> dict[str, Entry]:
        found = {}
        for line in filter(None, self.git("ls-tree", "-r", "-l", "-z", "--full-tree", commit).split("\0")):
            facts, _, path = line.partition("\t")
            mode, _, blob, size = facts.split()
            found[path] = Entry(mode, blob, int(size) if size.isdigit() else 0)
        return found

    def contents(self, entries: Mapping[str, Entry]) -> dict[str, bytes]:
        blobs = "".join(f"{entry.blob}\n" for entry in entries.values())
        output, files = io.BytesIO(self._run(("cat-file", "--batch"), blobs.encode())), {}
        for name, entry in entries.items():
            output.readline()
            files[name] = output.read(entry.size + 1)[:-1]
        return files

    def ever_held(self, history: str, path: str, content: bytes) -> bool:
        """Whether `path` had this content in `history` or one of its ancestors."""
        commits = self.git("rev-list", "--full-history", history, "--", path).split()
        wanted = "".join(f"{commit}:{path}\n" for commit in commits)
        blobs = self.git("cat-file", "--batch-check=%(objectname)", stdin=os.fsencode(wanted)).splitlines()
        return self.git("hash-object", "--no-filters", "--stdin", stdin=content) in blobs

    def store(self, content: bytes) -> Entry:
        blob = self.git("hash-object", "-w", "--no-filters", "--stdin", stdin=content)
        return Entry(PLAIN_FILE, blob, len(content))

    def commit_entries(self, entries: Mapping[str, Entry], parents: Sequence[str], message: str) -> str:
        """A new commit of exactly these files. No ref moves."""
        lines = "".join(f"{entry.mode} {entry.blob}\t{path}\0" for path, entry in entries.items())
        with self.own_index() as stage:
            stage("update-index", "-z", "--index-info", stdin=os.fsencode(lines))
            return self._commit_tree(stage("write-tree"), parents, message)

    def move_branch(self, branch: str, commit: str, previous: str | None) -> None:
        """Raises GitError if someone has moved it from `previous` meanwhile."""
        self._check_not_checked_out(branch)
        self.git("update-ref", "-m", NAME, f"refs/heads/{branch}", commit, previous or "", env=_IDENTITY)

    def drop_own_branch(self, branch: str) -> None:
        """Deletes it, unless it is checked out or holds anyone else's commit."""
        tip = self.resolve(f"refs/heads/{branch}")
        if tip and self.is_ours(tip):
            with suppress(CannotRun):
                self._check_not_checked_out(branch)
                self.git("update-ref", "-d", f"refs/heads/{branch}", tip)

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
        commit = self._commit_tree(self._write_tree(parent, files, replace), [parent], message)
        self.move_branch(branch, commit, previous)
        return commit

    def check_movable(self, branch: str, base: str) -> str | None:
        """Raise CannotRun unless `commit_files` may move `branch`. Returns its commit, if it exists."""
        ref = f"refs/heads/{branch}"
        if self.ask("check-ref-format", ref) is None:
            raise CannotRun(f"{branch!r} is not a valid branch name")
        self._check_not_checked_out(branch)
        tip = self.resolve(ref)
        # We commit only on a base that we are given, so anyone else's work on the branch is at its tip.
        if tip and not (self.is_ours(tip) or self.contains(base, tip) or self.contains("HEAD", tip)):
            raise CannotRun(f"{branch} holds unmerged commits that are not ours; merge, rename or delete it")
        return tip

    def _check_not_checked_out(self, branch: str) -> None:
        if f"branch refs/heads/{branch}" in self.git("worktree", "list", "--porcelain").splitlines():
            raise CannotRun(f"{branch} is checked out; switch to another branch so that it can be updated")

    def _commit_tree(self, tree: str, parents: Sequence[str], message: str) -> str:
        options = [word for parent in parents for word in ("-p", parent)]
        return self.git("commit-tree", "--no-gpg-sign", *options, tree, stdin=message.encode(), env=_IDENTITY)

    @contextmanager
    def own_index(self) -> Iterator[Callable[..., str]]:
        """Runs git commands on an index that starts empty and is not the user's."""
        with tempfile.TemporaryDirectory(prefix="autokernel-index-") as folder:

            def stage(*arguments: str, stdin: bytes = b"") -> str:
                whole = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
                return self.git(*whole, *arguments, stdin=stdin, env={"GIT_INDEX_FILE": f"{folder}/index"})

            yield stage

    def _write_tree(self, parent: str, files: Mapping[str, bytes], replace: Sequence[str]) -> str:
        with self.own_index() as stage:
            stage("read-tree", parent)
            if replace:
                stale = stage("ls-files", "-z", "--", *replace)
                stage("update-index", "--force-remove", "-z", "--stdin", stdin=os.fsencode(stale))
            for path, content in files.items():
                stage("update-index", "--add", "--cacheinfo", PLAIN_FILE, self.store(content).blob, path)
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
                timeout=self.timeout,
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"git did not finish in {self.timeout:.0f} s") from None
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())
            raise GitError(f"git failed: {said or f'exit status {done.returncode}'}")
        return done.stdout


def top_of(folder: Path) -> Path | None:
    """The top of its work tree as git sees it, or None if it is in no repository."""
    try:
        return Path(Repository(folder).git("rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        if "not a git repository" not in str(error):
            raise
        return None


def work_tree_of(folder: Path) -> Path | None:
    return next((path for path in (folder, *folder.parents) if os.path.exists(path / ".git")), None)


def tracked_files(folder: Path) -> list[str]:
    """The absolute paths under `folder` that git or a submodule tracks. Empty if git cannot say."""
    try:
        listing = Repository(folder).git("--no-literal-pathspecs", "ls-files", "-sz", ".", *_NOT_ENCRYPTED)
    except (GitError, OSError):
        return []
    files = []
    for line in filter(None, listing.split("\0")):
        path = f"{folder}/" + line.partition("\t")[2]
        if not line.startswith(SUBMODULE):
            files.append(path)
        elif not path.endswith("/") and os.path.exists(f"{path}/.git"):
            files += tracked_files(Path(path))
    return files
