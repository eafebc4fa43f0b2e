"""Gets a job's contenders ready, checks them and times them in turns."""

import logging
import os
import random
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from autokernel_ci.measure.stats import MIN_PAIRS
from benchmarks.model_plan import Plan
from benchmarks.model_process import Failed, Process
from benchmarks.model_ways import is_peer

MAX_ROUNDS = 100
FIRST_ROUNDS = 3  # in which every contender takes part
FAR_BEHIND = 1.5  # times the fastest free way's time
log = logging.getLogger(__name__)


@dataclass
class Entry:
    """How one contender did. It has either times or a failure."""

    times: list[float] = field(default_factory=list)  # µs, one for each round
    peak: int = 0
    sites: list[str] = field(default_factory=list)
    error: float | None = None  # of its outputs, relative. Generated text has none
    failure: Failed | None = None


def far_behind(entries: Mapping[str, Entry]) -> set[str]:
    """The free ways that cannot be the fastest. They have the longest turns, and take no more."""
    peers = {way: entry.times for way, entry in entries.items() if entry.times and is_peer(way)}
    best = min(map(max, peers.values()), default=0)
    return {way for way, times in peers.items() if min(times) > FAR_BEHIND * best}


class Race:
    def __init__(self, plan: Plan, device: str, limit: float, compile_threads: int, stack: ExitStack) -> None:
        """`limit` is the seconds that any one stage may take a contender. `stack` ends the processes."""

        def start(way: str) -> Process:
            process = Process(limit, plan.project, plan.name, way, device, compile_threads)
            stack.callback(process.close)
            return process

        self.name, self.entries = plan.name, {way: Entry() for way in plan.ways}
        self._expected = Path(stack.enter_context(tempfile.TemporaryDirectory()), "expected.pt")
        self._oracle, self._generates = start("eager"), False
        self._alive = {way: start(way) for way in plan.ways}

    def load(self) -> None:
        """One at a time, as loading takes an eager step, and that may take much of the card."""
        try:
            self._generates = self._oracle.call("load")
            if not self._generates:
                self._oracle.call("write_expected", self._expected)
                self._oracle.close()
        except Failed as failure:
            for way in list(self._alive):
                self._drop(way, Failed("failed", f"there is nothing to check against: {failure.reason}"))
        for way, process in list(self._alive.items()):
            with self._stage(way, "loaded"):
                process.call("load")

    def start_compiling(self) -> None:
        for process in self._alive.values():
            process.send("compile")

    def finish_compiling(self) -> None:
        for way, process in list(self._alive.items()):
            with self._stage(way, "has nothing left to compile"):
                process.receive()

    def run(self, seconds: float) -> None:
        for way, process in list(self._alive.items()):
            with self._stage(way, "is right"):
                self.entries[way].peak, self.entries[way].sites = process.call("warm_up")
                self._check(way)
        self._take_turns(seconds)
        for way, process in list(self._alive.items()):
            with self._stage(way, f"is still right after {len(self.entries[way].times)} rounds"):
                self._check(way)
            process.close()
        self._oracle.close()

    def _take_turns(self, seconds: float) -> None:
        end, resting = time.monotonic() + seconds, set[str]()
        for index in range(MAX_ROUNDS):
            if index == FIRST_ROUNDS:
                resting = far_behind(self.entries)
            if index >= MIN_PAIRS and time.monotonic() > end:
                break
            ways = [way for way in self._alive if way not in resting]
            for way in random.sample(ways, len(ways)):
                with self._stage(way):
                    self.entries[way].times.append(self._alive[way].call("turn"))

    def _check(self, way: str) -> None:
        if self._generates:
            fault = self._oracle.call("token_fault", self._alive[way].call("generate"))
        else:
            fault, self.entries[way].error = self._alive[way].call("fault", self._expected)
        if fault:
            raise Failed("wrong", f"its outputs are not eager's: {fault}")

    @contextmanager
    def _stage(self, way: str, done: str = "") -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self._drop(way, failure)
        else:
            if done:
                log.info("%s: %s %s", self.name, way, done)

    def _drop(self, way: str, failure: Failed) -> None:
        log.warning("%s: %s is out: %s", self.name, way, failure.reason)
        self._alive.pop(way).close()
        self.entries[way] = Entry(failure=failure)


def run_races(plans: Sequence[Plan], device: str, limit: float, seconds: float) -> Iterator[Race]:
    """All compile at once. Nothing else runs while one is timed."""
    compile_threads = max(len(os.sched_getaffinity(0)) // sum(len(plan.ways) for plan in plans), 1)
    with ExitStack() as stack:
        races = [Race(plan, device, limit, compile_threads, stack) for plan in plans]
        for stage in Race.load, Race.start_compiling, Race.finish_compiling:
            for race in races:
                stage(race)
        for race in races:
            race.run(seconds)
            yield race
