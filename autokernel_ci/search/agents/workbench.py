"""All that an agent which writes kernels can do at a site. Each answer is short text for it to read."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping

from autokernel_ci.judge.candidate import MAX_BYTES, Candidate
from autokernel_ci.judge.inspection.inspector import VIEWS
from autokernel_ci.project.library import backends_for
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.runtime.store import SOURCE_FILES
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.search.agents import briefing, search
from autokernel_ci.search.extract import problem_files
from autokernel_ci.search.loop import IDEA, Loop, Stop

TUNE_SECONDS = 90.0
Files = Mapping[str, bytes]


class Workbench:
    """Its methods raise Stop when the agent's turn is over. Bad input gets an answer that says so."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    @property
    def seconds_left(self) -> float:
        return max(self.loop.deadline - time.monotonic(), 0.0)

    def tune_starters(self) -> None:
        """What tuning alone can give costs no tokens, so it comes first, in a third of the time."""
        with self._tuning(self.seconds_left / 3):
            search.tune_starters(self.loop)
        self.loop.check_limits(IDEA)

    def brief(self) -> str:
        """As of now, so that it can also start a fresh conversation."""
        return briefing.site_brief(self.loop.judge.problem, self.loop.journal)

    def best_files(self) -> dict[str, bytes]:
        """The best kernel so far, with its tuned values written in. Before there is one, a starter."""
        if best := self.loop.journal.best:
            return dict(best.inlined().files)
        problem = self.loop.judge.problem
        files = problem_files(problem, backends_for(problem.device.type)[0])
        return {name: content for name, content in files.items() if name in SOURCE_FILES}

    def experiment(self, files: Files, description: str) -> str:
        if fault := _fault(files):
            return fault
        candidate = Candidate(dict(files))
        if row := self.loop.earlier(candidate):
            return f"Not run: this code was judged before. {briefing.describe_row(row)}"
        label = " ".join(description.split())[:200] or "no description"
        row = self.loop.experiment(candidate, IDEA, f"{candidate.backend}: {label}")
        if row is None:
            return self._signed("It needs more shared memory or registers than the device has.")
        return self._signed("\n".join([briefing.describe_row(row), *filter(None, row.resources.split("; "))]))

    def tune(self, files: Files, description: str) -> str:
        """Hands the file's TUNABLES to the search agent."""
        if fault := _fault(files):
            return fault
        candidate, before = Candidate(dict(files)), len(self.loop.journal.rows)
        if not candidate.literals().get("TUNABLES") and not candidate.literals().get("VARIANTS"):
            return "There is nothing to tune: declare a literal TUNABLES dict at the top level of kernel.py."
        label = f"{candidate.backend}: {' '.join(description.split())[:120]}"
        try:
            self.loop.experiment(candidate, IDEA, label)
            with self._tuning(TUNE_SECONDS):
                search.tune([(candidate, f"{label},")], self.loop)
        except CannotRun as error:
            return str(error)
        rows = self.loop.journal.rows[before:]
        lines = [
            f"{row.description.removeprefix(label).lstrip(', ')} {briefing.describe_row(row, 600)}"
            for row in rows
        ]
        return self._signed(
            "\n".join(line.strip() for line in lines[-30:]) or "No new configuration was left to try."
        )

    def profile(self, files: Files, what: str) -> str:
        if what not in VIEWS:
            return f"The views are {', '.join(VIEWS)}."
        try:
            return _fault(files) or self.loop.judge.inspect(Candidate(dict(files)), what, self.loop.deadline)
        except OutOfTime:
            raise Stop("time") from None

    def _signed(self, text: str) -> str:
        best = self.loop.journal.best_row
        leader = f"#{best.experiment}" if best else "the original"
        return f"{text}\nBest so far: {leader}. {self.seconds_left:.0f} s left."

    @contextlib.contextmanager
    def _tuning(self, seconds: float) -> Iterator[None]:
        """A plateau, or the end of these seconds, ends the tuning and not the agent's turn."""
        self.loop.last_start = time.monotonic() + seconds
        try:
            with contextlib.suppress(Stop):
                yield
            with contextlib.suppress(Stop):
                self.loop.judge_challengers()
        finally:
            self.loop.last_start = math.inf


def _fault(files: Files) -> str:
    if KERNEL_FILE not in files or files.keys() - set(SOURCE_FILES) or len(files) > 2:
        return "A kernel is kernel.py, with at most one of kernel.cu and kernel.cpp beside it."
    if any(len(content) > MAX_BYTES for content in files.values()):
        return f"A file may hold at most {MAX_BYTES >> 20} MiB."
    return ""
