"""Gets a workload's contenders ready, checks them and times them in turns."""

import logging
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from autokernel_ci.measure.stats import MIN_PAIRS
from autokernel_ci.project.config import Project
from autokernel_ci.project.runs import replays, without_graph
from benchmarks.model_contender import OURS
from benchmarks.model_process import Failed, Process

MAX_ROUNDS = 100
log = logging.getLogger(__name__)


@dataclass
class Entry:
    """How one contender did. It has either times or a failure."""

    times: list[float] = field(default_factory=list)  # µs, one for each round
    peak: int = 0
    sites: list[str] = field(default_factory=list)
    uncaptured: str = ""  # why it ran without the CUDA graph that the workload asks for
    failure: Failed | None = None


class Race:
    def __init__(
        self,
        project: Project,
        workload: str,
        names: Sequence[str],
        device: str,
        limit: float,
        stack: ExitStack,
    ) -> None:
        """`limit` is the seconds that any one stage may take a contender. `stack` ends the processes."""
        self.workload, self.entries = workload, {name: Entry() for name in names}
        config = project.config.workloads[workload]
        self._graphs = replays(config.run) and device != "cpu"
        if replays(config.run) and not self._graphs:
            project = Project(project.folder, project.config.model_copy(deep=True))
            project.config.workloads[workload] = config.model_copy(update={"run": without_graph(config.run)})
        self._project, self._device, self._limit, self._stack = project, device, limit, stack
        self._expected = Path(stack.enter_context(tempfile.TemporaryDirectory()), "expected.pt")
        self._oracle = self._start("eager")
        self._alive = {name: self._start(name) for name in names}

    def load(self) -> None:
        """One at a time, as loading takes an eager step, and that may take much of the card."""
        try:
            self._oracle.call("write_expected", self._expected)
        except Failed as failure:
            for name in list(self._alive):
                self._drop(name, Failed("failed", f"there is nothing to check against: {failure.reason}"))
        self._oracle.close()
        for name, process in list(self._alive.items()):
            with self._stage(name, "loaded"):
                process.call("load")

    def start_compiling(self) -> None:
        for process in self._alive.values():
            process.send("compile")

    def finish_compiling(self) -> None:
        for name, process in list(self._alive.items()):
            with self._stage(name, "has nothing left to compile"):
                process.receive()

    def run(self, seconds: float) -> None:
        for name in list(self._alive):
            with self._stage(name, "is right"):
                self._get_ready(name)
        end = time.monotonic() + seconds
        for index in range(MAX_ROUNDS):
            if index >= MIN_PAIRS and time.monotonic() > end:
                break
            for name in random.sample(list(self._alive), len(self._alive)):
                with self._stage(name):
                    self.entries[name].times.append(self._alive[name].call("turn"))
        for name, process in list(self._alive.items()):
            with self._stage(name, f"is still right after {len(self.entries[name].times)} rounds"):
                process.call("check", self._expected)
            process.close()

    def _get_ready(self, name: str) -> None:
        entry, process = self.entries[name], self._alive[name]
        entry.peak, entry.sites = process.call("warm_up")
        if name == OURS and not entry.sites:
            log.warning("%s: no binding engages", self.workload)
        if self._graphs:
            try:
                entry.uncaptured = "" if process.call("capture") else "it is slower in a CUDA graph"
            except Failed as failure:  # which can leave CUDA unusable, so a new process goes on
                log.warning("%s: %s cannot be captured: %s", self.workload, name, failure.reason)
                entry.uncaptured = f"it cannot be captured in a CUDA graph: {failure.reason}"
                process = self._alive[name] = self._start(name)
                process.call("load")
        process.call("check", self._expected)

    def _start(self, name: str) -> Process:
        process = Process(self._project, self.workload, name, self._device, self._limit)
        self._stack.callback(process.close)
        return process

    @contextmanager
    def _stage(self, name: str, done: str = "") -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self._drop(name, failure)
        else:
            if done:
                log.info("%s: %s %s", self.workload, name, done)

    def _drop(self, name: str, failure: Failed) -> None:
        log.warning("%s: %s is out: %s", self.workload, name, failure.reason)
        self._alive.pop(name).close()
        self.entries[name] = Entry(failure=failure)


def run_races(
    project: Project,
    workloads: Sequence[str],
    names: Sequence[str],
    device: str,
    limit: float,
    seconds: float,
) -> Iterator[Race]:
    """All compile at once. Nothing else runs while one is timed."""
    with ExitStack() as stack:
        races = [Race(project, workload, names, device, limit, stack) for workload in workloads]
        for stage in Race.load, Race.start_compiling, Race.finish_compiling:
            for race in races:
                stage(race)
        for race in races:
            race.run(seconds)
            yield race
