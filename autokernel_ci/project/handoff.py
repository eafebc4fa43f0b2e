"""The folder through which a night's jobs pass their work. What is read from it is data, from anyone.

<label>/plan.json
<label>/turns/<site>/       turn.json, kernel/, journal/
<label>/night.json
<label>/proposals/<site>/   results.tsv, and the kernel with its binding
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from autokernel_ci.project.plans import LOST, NightPlan, Turn
from autokernel_ci.project.records import Improvement, Night
from autokernel_ci.project.results import format_results, parse_results
from autokernel_ci.project.stored import Model, dump_record, parse_record, read_limited, write_whole
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE

MAX_KERNEL_BYTES = 1 << 20
MAX_FILE_BYTES = 16 << 20
MAX_FOLDER_BYTES = 64 << 20
LABEL = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
KERNEL = re.compile(r"kernel\.(?:py|cu|cpp)|binding\.json")
JOURNAL = re.compile(r"results\.tsv|state\.json|kept/[0-9a-f]{12}/(?:kernel\.(?:py|cu|cpp)|values\.json)")
_SITE = r"\w[\w.-]{0,199}"
_EXPECTED = re.compile(
    rf"plan\.json|night\.json|proposals/{_SITE}/(?:results\.tsv|{KERNEL.pattern})"
    rf"|turns/{_SITE}/(?:turn\.json|kernel/(?:{KERNEL.pattern})|journal/(?:{JOURNAL.pattern}))",
    re.ASCII,
)


@dataclass(frozen=True)
class Handoff:
    """One runner label's part of the folder."""

    top: Path
    label: str

    def __post_init__(self) -> None:
        if not LABEL.fullmatch(self.label):
            raise CannotRun(f"the runner label {self.label!r} must be up to 64 letters, digits, ., - and _")

    @classmethod
    def all_in(cls, top: Path) -> list[Self]:
        """Those that have a plan."""
        labels = sorted(path.parent.name for path in top.glob("*/plan.json"))
        return [cls(top, label) for label in labels if LABEL.fullmatch(label)]

    @property
    def folder(self) -> Path:
        return self.top / self.label

    def write_plan(self, plan: NightPlan) -> None:
        self._write("", {"plan.json": dump_record(plan)})

    def plan(self) -> NightPlan:
        if (plan := self._record(NightPlan, "plan.json")) is None:
            raise CannotRun(f"there is no {self.folder / 'plan.json'}; run `fleet plan` first")
        return plan

    def write_journal(self, site: str, folder: Path) -> None:
        shutil.rmtree(self.folder / "turns" / site, ignore_errors=True)
        names = [name for name in _files_under(folder) if JOURNAL.fullmatch(name)]
        self._write(f"turns/{site}/journal", {name: (folder / name).read_bytes() for name in names})

    def journal(self, site: str) -> dict[str, bytes]:
        return self._files(f"turns/{site}/journal", JOURNAL)

    def write_turn(self, turn: Turn) -> None:
        """After its journal. `turn.json` goes last, so that a turn is there whole or not at all."""
        self._write(f"turns/{turn.site}/kernel", turn.winner.files if turn.winner else {})
        self._write(f"turns/{turn.site}", {"turn.json": dump_record(turn)})

    def turn(self, site: str) -> Turn | None:
        turn = self._record(Turn, f"turns/{site}/turn.json")
        if turn is not None and turn.site != site:
            raise CannotRun(f"{self.folder}/turns/{site}/turn.json is for {turn.site}")
        if turn is None or turn.winner is None:
            return turn
        results = f"turns/{site}/journal/results.tsv"
        stored = {
            "site": site,
            "experiments": parse_results(self._read(results), results),
            "files": self._kernel(f"turns/{site}/kernel"),
        }
        return turn.model_copy(update={"winner": turn.winner.model_copy(update=stored)})

    def turns(self, plan: NightPlan) -> tuple[dict[str, Turn], list[str]]:
        """Those that arrived whole, and what became of the others."""
        arrived, lost = {}, []
        for site in (assignment.site for assignment in plan.assignments):
            try:
                if (turn := self.turn(site)) is None:
                    raise CannotRun(LOST)
                arrived[site] = turn
            except CannotRun as error:
                lost.append(f"{site}: {error}")
        return arrived, lost

    def write_night(self, night: Night) -> None:
        """`night.json` goes last, so that each improvement in it has its files."""
        shutil.rmtree(self.folder / "proposals", ignore_errors=True)
        for improvement in night.improvements:
            results = {"results.tsv": format_results(improvement.experiments).encode()}
            self._write(f"proposals/{improvement.site}", improvement.files | results)
        self._write("", {"night.json": dump_record(night)})

    def night(self) -> Night | None:
        """Its improvements lack their files and experiments; `with_files` reads those."""
        return self._record(Night, "night.json")

    def with_files(self, improvement: Improvement) -> Improvement:
        folder = f"proposals/{improvement.site}"
        results = parse_results(self._read(f"{folder}/results.tsv"), f"{folder}/results.tsv")
        return improvement.model_copy(update={"files": self._kernel(folder), "experiments": results})

    def unexpected(self) -> list[str]:
        """Files that no step writes, and that nothing reads."""
        return [name for name in _files_under(self.folder) if not _EXPECTED.fullmatch(name)]

    def _kernel(self, folder: str) -> dict[str, bytes]:
        files = self._files(folder, KERNEL, MAX_KERNEL_BYTES)
        if missing := {KERNEL_FILE, BINDING_FILE} - files.keys():
            raise CannotRun(f"{self.folder / folder} lacks {min(missing)}")
        return files

    def _files(self, folder: str, pattern: re.Pattern[str], limit: int = MAX_FILE_BYTES) -> dict[str, bytes]:
        files, room = {}, MAX_FOLDER_BYTES
        for name in filter(pattern.fullmatch, _files_under(self.folder / folder)):
            files[name] = self._read(f"{folder}/{name}", limit)
            if (room := room - len(files[name])) < 0:
                raise CannotRun(f"{self.folder / folder} is larger than {MAX_FOLDER_BYTES >> 20} MiB")
        return files

    def _record(self, kind: type[Model], name: str) -> Model | None:
        if not os.path.lexists(self.folder / name):
            return None
        return parse_record(kind, self._read(name), str(self.folder / name))

    def _read(self, name: str, limit: int = MAX_FILE_BYTES) -> bytes:
        path = self.folder / name
        if not path.is_file() or path.resolve() != self.top.resolve() / self.label / name:
            raise CannotRun(f"{path} is missing, or is not a plain file")
        return read_limited(path, limit)

    def _write(self, folder: str, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            path = self.folder / folder / name
            try:
                write_whole(path, content)
            except OSError as error:
                raise CannotRun(f"cannot write {path}: {error.strerror}") from error


def _files_under(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from sorted(Path(parent, name).relative_to(folder).as_posix() for name in names)
