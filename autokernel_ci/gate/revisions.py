"""The two commits that the gate compares, their configs, and what differs between them."""

import logging
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from autokernel_ci.project.config import Config, NotConfigured, load_project, parse_config
from autokernel_ci.project.git import GitError, Repository
from autokernel_ci.runtime.errors import CannotRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Revisions:
    repository: Repository
    project: PurePosixPath  # its folder, from the top of the repository
    base: str
    head: str
    changed: list[str]  # from the top of the repository
    base_config: Config  # the defaults if the base has none
    base_problem: str  # why the base's config cannot be read
    adds_config: bool  # neither the base nor its branch has one

    @classmethod
    def find(cls, folder: Path, ref: str) -> "Revisions":
        repository = Repository.open(folder)
        project, head = repository.relative(folder), repository.head()
        base = _merge_base(repository, ref, head)
        config, problem, adds_config = Config.model_validate({}), "", False
        try:
            config = _config_at(repository, base, project)
        except NotConfigured:
            tip = repository.resolve(ref) or base  # a branch from before the config does not get to add one
            adds_config = not _has_config(repository, tip, project)
        except CannotRun as error:
            problem = str(error)
        changed = sorted(repository.changed_paths(base, head))
        return cls(repository, project, base, head, changed, config, problem, adds_config)

    def trusted(self) -> tuple[str, Config]:
        """The commit and config that say what code may reach: the base's, unless the base has no config."""
        return (self.head, self.head_config()) if self.adds_config else (self.base, self.base_config)

    def head_config(self) -> Config:
        try:
            return _config_at(self.repository, self.head, self.project)
        except NotConfigured:
            load_project(self.repository.top / self.project)  # says what is wrong if the tree has none either
            raise NotConfigured(
                f"commit {self.head[:12]} has no config. The gate reads commits, so commit pyproject.toml"
            ) from None

    def following_renames(self) -> tuple["Revisions", dict[str, str]]:
        """Gives the base's workloads the names that they have at HEAD. Also returns each one's old name."""
        before, after = dict(self.base_config.workloads), self.head_config().workloads
        renamed = {}
        for new in [name for name in after if name not in before]:
            gone = (name for name in before if name not in after)
            if old := next((n for n in gone if before[n].model_dump() == after[new].model_dump()), None):
                before[new], renamed[new] = before.pop(old), old
        return replace(self, base_config=self.base_config.model_copy(update={"workloads": before})), renamed

    @property
    def needs_measuring(self) -> bool:
        """Two equal trees are measured, which shows a machine's noise."""
        return not self.changed or not all(map(self._is_ignored, self.changed))

    def _is_ignored(self, path: str) -> bool:
        names = {path, path.removeprefix(f"{self.project}/")}
        factories = (entry.factory or "" for entry in self.base_config.workloads.values())
        if any(str(self.project / factory.rpartition(":")[0]) == path for factory in factories):
            return False
        patterns = [pattern + "*" * pattern.endswith("/") for pattern in self.base_config.gate.ignore]
        patterns += [pattern.removeprefix("**/") for pattern in patterns]
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _config_at(repository: Repository, commit: str, project: PurePosixPath) -> Config:
    content = repository.read_file(commit, str(project / "pyproject.toml"))
    if content is None:
        raise NotConfigured
    return parse_config(content)


def _has_config(repository: Repository, commit: str, project: PurePosixPath) -> bool:
    try:
        _config_at(repository, commit, project)
    except CannotRun as error:
        return not isinstance(error, NotConfigured)
    return True


def _merge_base(repository: Repository, ref: str, head: str) -> str:
    tip = repository.resolve(ref)
    if tip and (base := repository.merge_base(tip, head)):
        return base
    if repository.is_shallow():
        header = repository.git("cat-file", "commit", head).partition("\n\n")[0]
        if tip and f"parent {tip}" in header.splitlines():  # a shallow clone hides this from merge-base
            return tip
        tip = _fetch_history(repository, ref, tip)
    if tip is None:
        hint = f"; did you mean origin/{ref}?" if repository.resolve(f"origin/{ref}") else ""
        raise CannotRun(f"--base {ref!r} is not a commit in this repository{hint}")
    if base := repository.merge_base(tip, head):
        return base
    raise CannotRun(f"--base {ref!r} and HEAD have no history in common")


def _fetch_history(repository: Repository, ref: str, tip: str | None) -> str | None:
    """Returns the commit that `ref` names afterwards."""
    log.info("the clone is shallow: fetching its history from origin")
    is_relative = "~" in ref or "^" in ref
    wanted = [] if tip or is_relative else [ref.removeprefix("refs/remotes/").removeprefix("origin/")]
    try:
        if any(name.startswith(("-", "+")) or ":" in name for name in wanted):
            return None  # git would read it as an option, or as a ref to write to
        repository.git("fetch", "--quiet", "--no-tags", "--unshallow", "origin", *wanted)
    except GitError as error:
        raise CannotRun(
            f"this clone is too shallow to hold the merge base with {ref!r}, and fetching more failed "
            f"({error}). Give actions/checkout `fetch-depth: 0`, or run `git fetch --unshallow`"
        ) from error
    return repository.resolve("FETCH_HEAD") if wanted else tip or repository.resolve(ref)
