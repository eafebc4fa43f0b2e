"""The data branch: an orphan branch that holds each site's journal and each night's record.

A site's files are restored, saved and merged together, and never in part.
"""

import logging
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from autokernel_ci.github.api import GitHub
from autokernel_ci.github.copies import signed
from autokernel_ci.github.history import FOLDER, NIGHT_PATH, History, night_path, read_nights
from autokernel_ci.github.journals import (
    LAYOUT,
    MAX_SITE_BYTES,
    Entries,
    StoredJournal,
    by_site,
    fits,
    with_site,
)
from autokernel_ci.github.remote import NeedsSignature, Remote, find_address, find_token
from autokernel_ci.judge.policy import drop_refused
from autokernel_ci.project.config import SCRATCH, Project
from autokernel_ci.project.git import GitError, Repository
from autokernel_ci.project.handoff import JOURNAL
from autokernel_ci.project.records import Night
from autokernel_ci.runtime.errors import CannotRun

BRANCH = "autokernel-data"  # outside autokernel/, which is for pull requests
MAX_RESTORED_BYTES = 1 << 30
FETCH_SECONDS = 30.0
ATTEMPTS = 5
README = f"""# autokernel-ci's experiments and nights

`{LAYOUT}/<device>/<site>/` holds a site's experiments (`results.tsv`), the kernels that were kept
(`kept/`), and what they were measured on (`state.json`). Each night starts from here.
`{FOLDER}/<device>/` holds what each night found, for `autokernel-ci report`.

Do not merge this branch. To forget a site, delete its folder here and under `{SCRATCH}/sites/`.
"""

_REF, _TRACKING_REF = f"refs/heads/{BRANCH}", f"refs/remotes/origin/{BRANCH}"
log = logging.getLogger(__name__)


class DataBranch:
    def __init__(self, repository: Repository, project: Project) -> None:
        self._repository, self._project = repository, project
        self._prefix = f"{repository.relative(project.folder) / LAYOUT}/"
        self._top = self._prefix.removesuffix(f"{LAYOUT}/")
        self._scratch = project.folder / SCRATCH / "sites"
        self._fetched: str | None = None

    def restore(self, deadline: float = math.inf, only: str | None = None) -> list[str]:
        """Brings the scratch folder up to date, and returns those sites. It moves no ref and never fails.

        `only` is one <device>/<site>: the others' folders may be in use.
        """
        self.fetch(min(max((deadline - time.monotonic()) / 10, 2), FETCH_SECONDS))
        restored: list[str] = []
        try:
            tip, room = self._tip(), MAX_RESTORED_BYTES
            for site, entries in self._own_sites(self._entries(tip)).items():
                if only not in (None, site):
                    continue
                room -= min(sum(entry.size for entry in entries.values()), MAX_SITE_BYTES)
                stored, local = self._stored(entries) if room >= 0 else None, self._local(site)
                if stored is None:
                    log.info("ignored %s on %s: it is damaged or too large", self._prefix + site, BRANCH)
                elif local is None or self._is_behind(local, stored, site, tip):
                    self._write(site, stored)
                    restored.append(site)
        except (CannotRun, OSError) as error:
            log.info("could not restore from %s: %s", BRANCH, error)
        if restored:
            log.info("restored earlier experiments from %s: %s", BRANCH, ", ".join(restored))
        return restored

    def history(self) -> History:
        """All that origin's branch and the local one hold. It moves no ref."""
        self.fetch()
        entries, experiments = self._entries(self._tip()), {}
        for site, files in self._own_sites(entries).items():
            if journal := self._stored(files):
                device, name = site.split("/")
                experiments[device, name] = journal.rows
        return History(read_nights(self._repository, entries, self._top), experiments)

    def night_before(self, night: Night) -> Night | None:
        """The latest earlier night on the same device."""
        own, entries = self._top + night_path(night), self._entries(self._tip())
        earlier = [path for path in entries if path < own and path.startswith(own.rpartition("/")[0] + "/")]
        found = read_nights(
            self._repository, {path: entries[path] for path in sorted(earlier)[-1:]}, self._top
        )
        return found[0] if found else None

    def save(self, nights: Sequence[Night] = (), journals: Mapping[str, dict[str, bytes]] = {}) -> str | None:
        """Commits these, and each journal that has changed. Returns the branch's commit, if it has one.

        `journals` holds other jobs' files, by <device>/<site>. They replace the scratch folder's.
        """
        for attempt in range(1, ATTEMPTS + 1):
            previous = self._repository.resolve(_REF)
            commit = self._commit_changes(self._tip(), nights, journals)
            try:
                if commit and commit != previous:
                    self._repository.move_branch(BRANCH, commit, previous)
                break
            except GitError:  # a night on another device may share this repository
                if attempt == ATTEMPTS:
                    raise
        return commit

    def push(self) -> bool:
        """Whether origin now has the local branch. False without a token, a remote or a branch."""
        remote = self._remote(self._repository)
        if remote is None or not self._repository.resolve(_REF):
            return False
        theirs = remote.fetch(BRANCH)
        for attempt in range(1, ATTEMPTS + 1):
            ours = self._repository.resolve(_REF)
            commit = self._merge(ours, theirs)
            assert commit is not None
            self._check_orphan(commit)
            if commit != ours:
                self._repository.move_branch(BRANCH, commit, ours)
            try:
                if commit != theirs:
                    self._push(remote, commit, theirs)
                break
            except CannotRun:
                expected, theirs = theirs, remote.fetch(BRANCH)
                if theirs == expected or attempt == ATTEMPTS:
                    raise
        return True

    def _push(self, remote: Remote, commit: str, theirs: str | None) -> None:
        """Where a rule wants signatures, one signed commit takes the place of all that origin lacks."""
        try:
            remote.push(BRANCH, commit, expected=theirs)
        except NeedsSignature:
            copy = signed(GitHub(find_address(self._repository), remote.token), remote, commit, theirs)
            remote.push(BRANCH, copy, expected=theirs)
            self._repository.move_branch(BRANCH, copy, commit)

    def fetch(self, patience: float = FETCH_SECONDS) -> None:
        """Learns what origin's branch holds, if there is a token."""
        try:
            if remote := self._remote(replace(self._repository, timeout=patience)):
                self._fetched = remote.fetch(BRANCH)
        except CannotRun as error:
            log.info("could not fetch %s, so earlier nights may be missing: %s", BRANCH, error)

    def _remote(self, repository: Repository) -> Remote | None:
        if token := find_token():
            with suppress(CannotRun):
                return Remote(repository, find_address(repository).server, token)
        return None

    def _tip(self) -> str | None:
        """The local branch merged with origin's. A fresh checkout has only the latter."""
        tip = self._merge(
            self._repository.resolve(_REF), self._fetched or self._repository.resolve(_TRACKING_REF)
        )
        if tip:
            self._check_orphan(tip)
        return tip

    def _check_orphan(self, commit: str) -> None:
        if self._repository.merge_base(commit, "HEAD"):
            raise CannotRun(
                f"{BRANCH} shares history with your code, so it is left alone; rename or delete it"
            )

    def _merge(self, ours: str | None, theirs: str | None) -> str | None:
        if ours is None or theirs is None:
            return ours or theirs
        base = self._repository.merge_base(ours, theirs)
        if base in (ours, theirs):
            return theirs if base == ours else ours
        entries = self._entries(theirs)
        before, here, there = by_site(self._entries(base)), by_site(self._entries(ours)), by_site(entries)
        for site in before.keys() | here.keys():
            old, mine, other = before.get(site, {}), here.get(site, {}), there.get(site, {})
            if mine != old and (other == old or self._is_better(mine, other)):
                entries = with_site(entries, site, mine)
        nights = {path: entry for path, entry in self._entries(ours).items() if NIGHT_PATH.fullmatch(path)}
        entries = {path: nights[path] for path in nights.keys() - self._entries(base).keys()} | entries
        return self._repository.commit_entries(entries, [theirs, ours], "Merge two runners' experiments")

    def _is_better(self, ours: Entries, theirs: Entries) -> bool:
        """Which of two journals of one site a merge keeps. The other stays in the branch's history."""
        mine, other = self._stored(ours), self._stored(theirs)
        if mine is None or other is None or mine.state.key != other.state.key:
            return mine is not None
        return (mine.best, mine.progress) > (other.best, other.progress)

    def _commit_changes(
        self, tip: str | None, nights: Sequence[Night], journals: Mapping[str, dict[str, bytes]]
    ) -> str | None:
        entries, saved = self._entries(tip), []
        sites = self._own_sites(entries)
        here = {folder.relative_to(self._scratch).as_posix() for folder in self._scratch.glob("*/*")}
        for site in sorted(here | journals.keys()):
            local = StoredJournal.parse(journals[site]) if site in journals else self._local(site)
            stored = self._stored(sites.get(site, {}))
            if local and stored and local.state.key == stored.state.key:
                # A machine with no sandbox does not restore every kept kernel, and must not drop them.
                kept = {file: content for file, content in stored.files.items() if file.startswith("kept/")}
                local = StoredJournal.parse(kept | local.files) or local
            if local and not (stored and (local == stored or self._is_behind(local, stored, site, tip))):
                files = {file: self._repository.store(content) for file, content in local.files.items()}
                entries = with_site(entries, self._prefix + site, files)
                saved.append(site)
        for night in nights:
            if (path := self._top + night_path(night)) not in entries:
                entries[path] = self._repository.store(f"{night.model_dump_json(indent=1)}\n".encode())
                saved.append(path)
        if not saved:
            return tip
        entries = {"README.md": self._repository.store(README.encode())} | entries
        message = "\n".join(["Record a night's experiments", "", *saved])
        return self._repository.commit_entries(entries, [tip] if tip else [], message)

    def _is_behind(self, local: StoredJournal, stored: StoredJournal, site: str, tip: str | None) -> bool:
        """Whether the branch holds all that `local` does, or held it once and has moved on."""
        if stored.results.startswith(local.results):
            return stored.progress > local.progress
        if tip is None or local.results.startswith(stored.results):
            return False
        return self._repository.ever_held(tip, f"{self._prefix}{site}/results.tsv", local.results)

    def _entries(self, commit: str | None) -> Entries:
        return self._repository.entries(commit) if commit else {}

    def _stored(self, entries: Entries) -> StoredJournal | None:
        if not entries or not fits({name: entry.size for name, entry in entries.items()}):
            return None
        return StoredJournal.parse(self._repository.contents(entries))

    def _own_sites(self, entries: Entries) -> dict[str, Entries]:
        """This project's journals, by <device>/<site>. The branch may hold other projects' too."""
        return {
            site: files
            for path, files in by_site(entries).items()
            if (site := path.removeprefix(self._prefix)).count("/") == 1
        }

    def _local(self, site: str) -> StoredJournal | None:
        folder = self._scratch / site
        found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
        paths = {
            name: path
            for name, path in found.items()
            if JOURNAL.fullmatch(name) and path.is_file() and not path.is_symlink()
        }
        with suppress(OSError):
            if fits({name: path.stat().st_size for name, path in paths.items()}):
                return StoredJournal.parse({name: path.read_bytes() for name, path in paths.items()})
        return None

    def _write(self, site: str, journal: StoredJournal) -> None:
        folder = self._scratch / site
        draft = self._project.scratch("sites", folder.parent.name) / f".{folder.name}"
        shutil.rmtree(draft, ignore_errors=True)
        for name, content in journal.files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        drop_refused(self._project, draft)  # nobody has reviewed these
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
