"""A site's experiments on disk, written as they happen, so that a killed run loses none."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.problem import Problem
from autokernel_ci.project.devices import software_versions
from autokernel_ci.project.records import Experiment
from autokernel_ci.project.results import read_results, write_results
from autokernel_ci.runtime.binding import KERNEL_FILE

VERSION = 1


class Journal:
    """`results.tsv`, the candidates that were kept, and where the current run began."""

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
            same, run_start = (state["version"], state["key"]) == (VERSION, self._key), state["run_start"]
            self._stalls = int(state["stalls"]) if same else 0
        except (OSError, ValueError, KeyError, TypeError):
            same, run_start, self._stalls = False, None, 0
        if not same and self.results.exists():  # its figures are for other code, cases or software
            self.results.replace(folder / "results.previous.tsv")
            shutil.rmtree(folder / "kept", ignore_errors=True)
        self.rows = read_results(self.results) if self.results.exists() else []
        self._run_start: int = run_start if same and isinstance(run_start, int) else len(self.rows)
        self._write_state(self._run_start)

    @property
    def this_run(self) -> list[Experiment]:
        """Its experiments so far. A run that was killed is carried on by the next."""
        return self.rows[max(self._run_start, 1) :]

    @property
    def best_row(self) -> Experiment | None:
        """The last one kept that no later verdict has overturned."""
        kept: dict[str, Experiment] = {}
        for row in self.rows[1:]:
            if row.kept:
                kept.pop(row.candidate, None)
                kept[row.candidate] = row
            elif row.tag == "confirm":
                kept.pop(row.candidate, None)
        return next((row for row in reversed(kept.values()) if self._kept(row.candidate).is_dir()), None)

    @property
    def best(self) -> Candidate | None:
        if self.best_row is None:
            return None
        folder = self._kept(self.best_row.candidate)
        return Candidate.read(folder / KERNEL_FILE).with_values(
            json.loads((folder / "values.json").read_bytes())
        )

    def add(self, row: Experiment, candidate: Candidate | None = None) -> None:
        if row.kept and candidate is not None and not self._kept(row.candidate).is_dir():
            files = {**candidate.files, "values.json": json.dumps(candidate.values).encode()}
            shutil.rmtree(self._kept("new"), ignore_errors=True)
            write_folder(self._kept("new"), files).rename(self._kept(row.candidate))
        write_results(self.results, [*self.rows, row])
        self.rows.append(row)

    @property
    def time_share(self) -> float:
        """Of its usual time. Each stalled run in a row halves it, until the site or software changes."""
        return 0.5 ** min(self._stalls, 3)

    def end_run(self, stalled: bool) -> None:
        self._stalls = self._stalls + 1 if stalled else 0
        self._write_state(None)

    def _kept(self, digest: str) -> Path:
        return self.folder / "kept" / digest

    def _write_state(self, run_start: int | None) -> None:
        draft = self.folder / "state.json.new"
        state = {"version": VERSION, "key": self._key, "run_start": run_start, "stalls": self._stalls}
        draft.write_text(json.dumps(state))
        os.replace(draft, self.folder / "state.json")
