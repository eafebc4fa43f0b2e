"""A site's journal as files on the data branch."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, Field

from autokernel_ci.judge.candidate import MAX_BYTES
from autokernel_ci.project.git import PLAIN_FILE, Entry
from autokernel_ci.project.handoff import JOURNAL
from autokernel_ci.project.records import Experiment
from autokernel_ci.project.results import parse_results
from autokernel_ci.runtime.errors import CannotRun

LAYOUT = "v1"
MAX_RESULTS_BYTES = 16 << 20
MAX_SITE_BYTES = 64 << 20
MAX_SITE_FILES = 3000

_NAME = r"[\w-][\w.-]{0,199}"
# A project below the top of its repository has its own path in front.
_PATH = re.compile(rf"(?P<site>(?:.+/)?{LAYOUT}/{_NAME}/{_NAME})/(?P<file>{JOURNAL.pattern})", re.ASCII)
Entries = dict[str, Entry]


class _State(BaseModel, strict=True):
    version: int
    key: str
    run_start: int | None = Field(ge=0)
    stalls: int = Field(ge=0)


@dataclass(frozen=True)
class StoredJournal:
    files: dict[str, bytes]
    state: _State
    rows: list[Experiment]

    @classmethod
    def parse(cls, files: dict[str, bytes]) -> Self | None:
        """None if the files are too damaged for a night to carry on from them."""
        try:
            state = _State.model_validate_json(files["state.json"])
            rows = parse_results(files["results.tsv"], "results.tsv")
        except (KeyError, ValueError, CannotRun):
            return None
        if not rows or not rows[0].latency_us or any(row.latency_us and row.pct_peak is None for row in rows):
            return None
        return cls(files, state, rows)

    @property
    def best(self) -> float:
        """The highest speedup that was kept."""
        return max(row.speedup_vs_pytorch or 0 if row.kept else 0 for row in self.rows)

    @property
    def results(self) -> bytes:
        return self.files["results.tsv"]

    @property
    def progress(self) -> tuple[int, bool, int]:
        """Orders two states of one journal. It counts stalls too, since a stalled run may add no row."""
        return len(self.results), self.state.run_start is None, self.state.stalls


def fits(sizes: dict[str, int]) -> bool:
    within = (
        size <= (MAX_RESULTS_BYTES if name == "results.tsv" else MAX_BYTES) for name, size in sizes.items()
    )
    return all(within) and len(sizes) <= MAX_SITE_FILES and sum(sizes.values()) <= MAX_SITE_BYTES


def by_site(entries: Entries) -> dict[str, Entries]:
    """Only plain files with the names that a journal has."""
    sites: dict[str, Entries] = defaultdict(dict)
    for path, entry in entries.items():
        if entry.mode == PLAIN_FILE and (found := _PATH.fullmatch(path)):
            sites[found["site"]][found["file"]] = entry
    return dict(sites)


def with_site(entries: Entries, site: str, files: Entries) -> Entries:
    others = {path: entry for path, entry in entries.items() if not path.startswith(f"{site}/")}
    return others | {f"{site}/{name}": entry for name, entry in files.items()}
