"""A site's experiments on disk, written as they happen, so that a killed run loses none."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.problem import Problem
from autokernel_ci.project.devices import software_versions
from autokernel_ci.project.records import Experiment
from autokernel_ci.project.results import read_results, write_results
from autokernel_ci.project.stored import write_whole
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import KERNEL_FILE

VERSION = 1


class Journal:
    """`results.tsv`, the candidates that were kept or led a screening, and where the current run began.

    The folder is read once. After that it is only written, so an edit to it changes no verdict.
    """

    def __init__(self, folder: Path, problem: Problem) -> None:
        self.folder = folder
        self.results = folder / "results.tsv"
        facts = (
            problem.target,
            [(str(c), c.count) for c in problem.cases],
            problem.run,
            software_versions(problem.device),
        )
        self._key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        try:
            state = json.loads((folder / "state.json").read_bytes())
            if state["version"] > VERSION:
                raise CannotRun(f"{folder} has format {state['version']}; upgrade autokernel-ci to read it")
            same, run_start = (state["version"], state["key"]) == (VERSION, self._key), state["run_start"]
            self._stalls = max(int(state["stalls"]), 0) if same else 0
        except (OSError, ValueError, KeyError, TypeError):
            same, run_start, self._stalls = False, None, 0
        if not same and self.results.exists():  # its figures are for other code, cases or software
            self.results.replace(folder / "results.previous.tsv")
            shutil.rmtree(folder / "kept", ignore_errors=True)
        self.rows = read_results(self.results) if self.results.exists() else []
        self._run_start: int = run_start if same and isinstance(run_start, int) else len(self.rows)
        self._candidates: dict[str, Candidate] = {}
        for digest in {row.candidate for row in self.rows if row.kept or row.is_screening}:
            with contextlib.suppress(CannotRun, OSError, ValueError, TypeError):
                values = json.loads((self._kept(digest) / "values.json").read_bytes())
                candidate = Candidate.read(self._kept(digest) / KERNEL_FILE).with_values(values)
                if candidate.digest == digest:
                    self._candidates[digest] = candidate
        self._stored = set(self._candidates)
        self._write_state(self._run_start)

    @property
    def this_run(self) -> list[Experiment]:
        """Its experiments so far. A run that was killed is carried on by the next."""
        return self.rows[max(self._run_start, 1) :]

    @property
    def best_row(self) -> Experiment | None:
        """The last one kept that no later verdict has overturned.

        A crash in a final verdict may be the machine's doing, so the first counts only for its own run.
        """
        kept: dict[str, Experiment] = {}
        crashed: set[str] = set()
        for number, row in enumerate(self.rows[1:], 1):
            if row.kept:
                kept.pop(row.candidate, None)
                kept[row.candidate] = row
            elif row.tag == "confirm" and not row.is_untimed:
                is_crash = row.correctness in ("CRASH", "TIMEOUT")
                if not is_crash or number >= self._run_start or row.candidate in crashed:
                    kept.pop(row.candidate, None)
                crashed |= {row.candidate} if is_crash else set()
        return next((row for row in reversed(kept.values()) if row.candidate in self._candidates), None)

    @property
    def best(self) -> Candidate | None:
        return self._candidates[row.candidate] if (row := self.best_row) else None

    @property
    def challenger(self) -> Experiment | None:
        """The fastest candidate that has only been screened, if it looks faster than the best."""
        latest = {row.candidate: row for row in self.rows[1:] if not row.is_untimed}
        to_beat = _speedup(best) if (best := self.best_row) else 1
        rows = (row for row in latest.values() if row.is_screening and row.candidate in self._candidates)
        return max((row for row in rows if _speedup(row) > to_beat), key=_speedup, default=None)

    @property
    def best_speedup(self) -> float:
        """So far, by a screening or a verdict."""
        leader = self.challenger or self.best_row
        return _speedup(leader) if leader else 1

    def candidate(self, row: Experiment) -> Candidate:
        return self._candidates[row.candidate]

    def remember(self, row: Experiment, candidate: Candidate) -> None:
        """One that is kept, or that leads the screening, goes to disk too."""
        if row.kept or row.is_screening:
            is_ahead = row.kept or _speedup(row) > self.best_speedup
            if is_ahead and row.candidate not in self._stored:
                self._write_kept(row.candidate, candidate)
            self._candidates.setdefault(row.candidate, candidate)

    def add(self, row: Experiment, candidate: Candidate | None = None) -> None:
        if candidate is not None:
            self.remember(row, candidate)
        write_results(self.results, [*self.rows, row])
        self.rows.append(row)

    def rewrite(self) -> None:
        """Replace whatever the folder holds now with what is in memory."""
        if self.folder.is_symlink() or not self.folder.is_dir():
            self.folder.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        write_results(self.results, self.rows)
        self._write_state(self._run_start)
        for digest in self._stored:
            self._write_kept(digest, self._candidates[digest])

    @property
    def time_share(self) -> float:
        """Of its usual time. Each stalled run in a row halves it, until the site or software changes."""
        return 0.5 ** min(self._stalls, 3)

    def end_run(self, stalled: bool | None) -> None:
        """None: the run was cut short, and says nothing either way."""
        if stalled is not None:
            self._stalls = self._stalls + 1 if stalled else 0
        self._write_state(None)

    def _kept(self, digest: str) -> Path:
        return self.folder / "kept" / digest

    def _write_kept(self, digest: str, candidate: Candidate) -> None:
        files = {**candidate.files, "values.json": json.dumps(candidate.values).encode()}
        for stale in ("new", digest):
            shutil.rmtree(self._kept(stale), ignore_errors=True)
        write_folder(self._kept("new"), files).rename(self._kept(digest))
        self._stored.add(digest)

    def _write_state(self, run_start: int | None) -> None:
        state = {"version": VERSION, "key": self._key, "run_start": run_start, "stalls": self._stalls}
        write_whole(self.folder / "state.json", json.dumps(state).encode())


def _speedup(row: Experiment) -> float:
    return row.speedup_vs_pytorch or 0.0
