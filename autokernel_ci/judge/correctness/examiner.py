"""Takes a loaded candidate through trials, and judges each against the oracle."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autokernel_ci.judge.correctness.compare import Expected, compare, difference
from autokernel_ci.judge.correctness.magnitudes import range_fault
from autokernel_ci.judge.correctness.masked_gradients import without_artefacts
from autokernel_ci.judge.correctness.oracle import Oracle
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.correctness.trials import Trial, partial_changes
from autokernel_ci.profiling.families import family_named
from autokernel_ci.sandbox.errors import Rejected
from autokernel_ci.sandbox.workers import Worker

_TOO_LARGE = ("OutOfResources", "out of resource")


class DoesNotFit(Exception):
    """These values need more shared memory or registers than the device has."""


@dataclass
class Examiner:
    worker: Worker
    oracle: Oracle
    ran: list[Trial] = field(default_factory=list)
    unchecked: list[Trial] = field(default_factory=list)  # those that ran, but that any result would pass
    declined: list[Trial] = field(default_factory=list)  # the original ran, so these prove nothing
    _last: tuple[Trial, Outcome] | None = None

    def examine(self, trial: Trial, compiled: bool = False) -> bool:
        """Whether the kernel took the call. Raises Rejected if it got it wrong."""
        try:
            reply = self.worker.call("run", trial, compiled, seconds=600 if compiled else None)
        except Rejected as error:
            raise Rejected(error.correctness, f"{trial}: {error}", error.kind) from None
        if "structure" in trial.changes:
            return False
        got, raised = read_outcome(reply), reply.get("raised")
        if raised and any(words in str(raised) for words in _TOO_LARGE):
            raise DoesNotFit(raised)
        if raised and got.error is None and not trial.case.optional:
            raise Rejected("CRASH", f"{trial}: it raises {raised}")
        # Compiled code counts a call only while it is traced, which an earlier call may have done.
        is_traced = compiled and (bool(trial.changes) or self.oracle.subject.problem.compiled)
        if not (reply.get("ran") or is_traced) and (
            got.error is None or self.oracle.original(trial).error is not None
        ):
            self.declined.append(trial)
            return trial.whole is not None and self.examine(replace(trial, case=trial.whole, whole=None))
        repeated = self._last if self._last and self._last[0] is trial else None
        expected = self.oracle.expected(trial)
        if expected.original.error is None and not expected.original.values:
            return False  # on a GPU, torch 2.11's attention returns None for an empty batch
        try:
            self.check(trial, got, expected)
        except Rejected:
            if not self._takes_another_branch(trial):
                raise
            self.declined.append(trial)
            return False
        if repeated and (change := difference(repeated[1], got)):
            own = max(difference(expected.original, self.oracle.original(trial)) for _ in range(3))
            if change > 2 * own:
                raise Rejected(
                    "FAIL", f"{trial}: two runs differ by {change:.2g}, and the original's by {own:.2g}"
                )
        self._last = trial, got
        self.ran.append(trial)
        if compiled and not trial.changes:  # tracing may have frozen the weights into the graph
            for later in partial_changes(replace(trial, sampled=True), ("others", "element")):
                self.examine(later, compiled)
        return True

    def _takes_another_branch(self, trial: Trial) -> bool:
        """At such sizes `apply` runs the original, whatever the kernel would give."""
        problem = self.oracle.subject.problem
        is_resized = all(trial.case.sizes != case.sizes for case in problem.cases)
        return bool(problem.traces) and is_resized and problem.branches(trial.case)

    def check(self, trial: Trial, got: Outcome, expected: Expected) -> None:
        problem = self.oracle.subject.problem
        if not problem.is_site:
            got = _with_loss_rounded(got, expected.original)
        if problem.family and family_named(problem.family).skips_masked:
            got = without_artefacts(got, expected)
        if trial.magnified:
            fault = range_fault(got, expected, trial.magnified[1])
        else:
            comparison = compare(got, expected)
            fault = comparison.fault
            self.unchecked += [trial] * bool(comparison.vacuous)
        strided = [
            name for name in expected.original.dense if name not in got.dense and "gradient" not in name
        ]
        if not fault and strided and trial.fill == "real" and problem.is_site:
            fault = f"{strided[0]} is not contiguous, and the model may view the original's as if it were"
        if fault and not (trial.relaid and self._as_the_original(trial, got)):
            raise Rejected("FAIL", f"{trial}: {fault}")

    def _as_the_original(self, trial: Trial, got: Outcome) -> bool:
        """Torch itself raises on some layouts, or misreads them. To match it is no fault."""
        own = self.oracle.original(trial)
        return not compare(got, Expected(own, own.values, {}, 1)).fault


def _with_loss_rounded(got: Outcome, original: Outcome) -> Outcome:
    """A family's contract leaves open whether a loss stays in fp32. At a site, the original decides."""
    if (
        got.types.get("output") != "float32[]"
        or original.shapes.get("output") != []
        or "output" not in got.values
    ):
        return got
    values = got.values | {"output": got.values["output"].to(original.values["output"].dtype)}
    return replace(got, values=values, types=got.types | {"output": original.types["output"]})


def read_outcome(reply: Any) -> Outcome:
    try:
        outcome = Outcome(**reply["outcome"])
        if all(type(value) is torch.Tensor for value in outcome.values.values()):
            return outcome
    except (TypeError, KeyError, AttributeError):
        pass
    raise Rejected("CRASH", "the worker sent something that is no result")
