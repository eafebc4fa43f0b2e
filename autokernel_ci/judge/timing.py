"""Has a worker time a candidate, and checks what it reports."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from autokernel_ci.judge.clock import Clock
from autokernel_ci.judge.correctness.examiner import Examiner, read_outcome
from autokernel_ci.judge.correctness.outcome import CHANGED
from autokernel_ci.judge.correctness.subject import WINDOWS
from autokernel_ci.judge.correctness.trials import Trial
from autokernel_ci.measure import stats
from autokernel_ci.profiling.cases import Case
from autokernel_ci.project.records import UNTIMED, Speedup
from autokernel_ci.sandbox.errors import Rejected

MAX_ROUNDS = 40
SCREENING_ROUNDS = 3
MOST_REPEATS = 25  # of a side's call, in one round
MOST_REPLAYS = 200  # the same in a screening by CUDA graph, which has few rounds
ROUND_SECONDS = 0.015  # of each side's calls
TOTAL_SECONDS = 3.0  # after which no more rounds start, beyond the fewest that give an interval
PRECISION = 0.004
_CLEAR = 1.02  # a round this far from a bar is on one side of it
_SLACK_US = 100  # for each call on the judge's clock


class Untimed(Rejected):
    """The times fail a check. A busy machine does that as well as a false report, so nobody is blamed."""

    def __init__(self, reason: str) -> None:
        super().__init__("TIMEOUT", f"{UNTIMED}: {reason}")


@dataclass
class Timer:
    examiner: Examiner
    rng: random.Random
    graphs: bool

    def __post_init__(self) -> None:
        self._worker, self._problem = self.examiner.worker, self.examiner.oracle.subject.problem
        self._patience = 600 if self._problem.compiled else None

    def undisturbed(self, case: Case) -> float:
        """The original's best time, before the candidate is loaded."""
        with self._worker.alone():
            return min(self._round(["original"], self._trial(case), 5)["original"])

    def glance(self, cases: Sequence[Case]) -> Speedup:
        """For a screening: a few rounds, of which none is audited. Its interval is their range."""
        problem, sides = self._problem, ["original", "candidate"]
        by_device = self.graphs and problem.device.type == "cuda" and not problem.launch_bound
        rounds = {side: [0.0] * SCREENING_ROUNDS for side in sides}
        calls = sum(case.count for case in cases)
        if by_device and problem.compiled:  # it would replay the same kernels, and double the time to build
            self._worker.call("leave_uncompiled", "candidate")
        with nullcontext() if by_device else self._worker.alone():  # no compiler can slow a graph's replay
            repeats = self._repeats(cases, sides, MOST_REPLAYS if by_device else MOST_REPEATS)
            for case, count in zip(cases, repeats, strict=True):
                for number in range(SCREENING_ROUNDS):
                    for side, us in self._round(sides, self._trial(case), count).items():
                        rounds[side][number] += statistics.median(us) * case.count / calls
        if not by_device:  # a busy host can stall one side in most of so few rounds, but never speeds it up
            rounds = {side: [min(times)] for side, times in rounds.items()}
        return stats.rough_speedup(rounds["original"], rounds["candidate"])

    def warm_up(self, case: Case) -> int:
        """Both sides, with whatever they compile. Returns how many calls of a side fill a round."""
        return self._repeats([case], ["original", "candidate"], MOST_REPEATS)[0]

    def ratio_near(self, case: Case, bar: float, repeats: int) -> float:
        """The speedup, from only as many rounds as tell on which side of `bar` it lies. One is audited."""
        ratios: list[float] = []
        with self._worker.alone():
            while len(ratios) < stats.MIN_PAIRS:
                times = self._round(["original", "candidate"], trial := self._trial(case), repeats)
                ratios.append(statistics.median(times["original"]) / statistics.median(times["candidate"]))
                is_clear = min(ratios) > bar * _CLEAR or max(ratios) < bar / _CLEAR
                if len(ratios) >= SCREENING_ROUNDS and is_clear:
                    break
            replies = self._worker.call("timed_calls")
        self._audit_all(trial, replies)
        return statistics.median(ratios)

    def measure(self, cases: Sequence[Case], sides: list[str]) -> dict[str, list[float]]:
        """For each side, one time for each round: that of a mean call over the cases."""
        with self._worker.alone():
            return self._measure(cases, sides)

    def _repeats(self, cases: Sequence[Case], sides: list[str], most: int) -> list[int]:
        """For each case, how many calls of a side fill a round."""
        probes = [self._round(sides, self._trial(case), 1) for case in cases]
        slowest = [max(max(times) for times in probe.values()) for probe in probes]
        return [min(max(round(1e6 * ROUND_SECONDS / us), 1), most) for us in slowest]

    def _measure(self, cases: Sequence[Case], sides: list[str]) -> dict[str, list[float]]:
        repeats = self._repeats(cases, sides, MOST_REPEATS)
        calls = sum(case.count for case in cases)
        rounds: dict[str, list[float]] = {side: [] for side in sides}
        # For each case, a round at random and the round in which the candidate looks best.
        audits: dict[tuple[int, str], tuple[Trial, Any]] = {}
        chosen, records = self.rng.randrange(stats.MIN_PAIRS), [0.0] * len(cases)
        end = time.monotonic() + TOTAL_SECONDS
        for number in range(MAX_ROUNDS):
            total = dict.fromkeys(sides, 0.0)
            for index, (case, count) in enumerate(zip(cases, repeats, strict=True)):
                trial = self._trial(case)
                times = {side: statistics.median(us) for side, us in self._round(sides, trial, count).items()}
                for side in sides:
                    total[side] += times[side] * case.count / calls
                ratio = times["original"] / times["candidate"]
                if number == chosen or ratio > records[index]:  # asked only once the times are in
                    audits[index, "chosen" if number == chosen else "best"] = (
                        trial,
                        self._worker.call("timed_calls"),
                    )
                records[index] = max(records[index], ratio)
            for side in sides:
                rounds[side].append(total[side])
            if number + 1 >= stats.MIN_PAIRS and (time.monotonic() > end or _is_settled(rounds)):
                break
        for trial, replies in audits.values():
            self._audit_all(trial, replies)
        return rounds

    def _audit_all(self, trial: Trial, replies: Any) -> None:
        if not isinstance(replies, list) or not replies:
            raise Rejected("CRASH", "the worker sent something that is no result")
        for reply in replies:
            self._audit(trial, reply)

    def _audit(self, trial: Trial, reply: Any) -> None:
        got = read_outcome(reply)
        if type(reply.get("window")) is not int or not 0 <= reply["window"] < WINDOWS:
            raise Rejected("CRASH", "the worker sent something that is no result")
        trial = replace(trial, window=reply["window"])
        expected = self.examiner.oracle.expected(trial)
        values = expected.original.values
        if reply.get("changed_input") and f"input 0{CHANGED}" not in values:
            raise Rejected("FAIL", f"{trial}: it overwrites input 0")
        results = {name: value for name, value in values.items() if not name.endswith(CHANGED)}
        self.examiner.check(
            trial, got, replace(expected, original=replace(expected.original, values=results))
        )

    def cross_check(self, case: Case, undisturbed_us: float) -> float | None:
        """Holds the reported times to the judge's own clock. Returns the candidate's peak MiB."""
        with self._worker.alone():
            return self._cross_check(self._trial(case), undisturbed_us)

    def _cross_check(self, trial: Trial, undisturbed_us: float) -> float | None:
        times = self._round(["original", "candidate"], trial, 3)
        if min(times["original"]) > 1.5 * undisturbed_us:  # a busy machine would slow the judge down as well
            clock = Clock(self.examiner.oracle.subject, self.graphs)
            for _ in range(5):
                own = clock.round({"original": self.examiner.oracle.subject.original}, trial, 3)["original"]
                theirs = min(self._round(["original"], trial, 3)["original"])
                if theirs <= 1.5 * max(min(own), undisturbed_us):
                    break
            else:
                raise Untimed(f"beside it, the original slows from {undisturbed_us:.0f} to {theirs:.0f} µs")
        peak = self._worker.call("stage", replace(trial, window=0), seconds=self._patience)
        for attempt in range(10):  # a busy machine stretches some bursts, and a false report all of them
            time.sleep(0.03 * attempt)
            reported = statistics.median(times["candidate"])
            calls = min(math.ceil(2e4 / reported), 50)
            start = time.perf_counter()
            self._worker.call("burst", calls)
            seen = (1e6 * (time.perf_counter() - start) - 5e3) / calls
            if seen <= 2 * reported + _SLACK_US:
                return float(peak) if isinstance(peak, float) else None
            times = self._round(["candidate"], trial, 3)
        raise Untimed(f"the worker reports {reported:.0f} µs, and the judge's clock {seen:.0f} µs")

    def _trial(self, case: Case) -> Trial:
        return Trial("timing", case, seed=self.rng.getrandbits(48), note="a timed call")

    def _round(self, sides: list[str], trial: Trial, repeats: int) -> dict[str, list[float]]:
        try:
            reply = self._worker.call("round", sides, trial, repeats, seconds=self._patience)
        except Rejected as error:
            raise Rejected(error.correctness, f"{trial}: {error}", error.kind) from None
        for side in sides:
            times = reply.get(side) if isinstance(reply, dict) else None
            if not (
                isinstance(times, list)
                and times
                and all(type(t) is float and 0 < t < math.inf for t in times)
            ):
                raise Rejected("FAIL", "the worker reports times that no clock gives")
        return {side: reply[side] for side in sides}


def _is_settled(rounds: dict[str, list[float]]) -> bool:
    return all(stats.is_precise(over(rounds, side), PRECISION) for side in rounds if side != "candidate")


def over(rounds: dict[str, list[float]], side: str) -> Speedup:
    return stats.speedup(rounds[side], rounds["candidate"])
