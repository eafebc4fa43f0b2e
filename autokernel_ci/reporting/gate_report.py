"""What a gate run found: the stored form of `gate.json`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Verdict = Literal["pass", "regression", "inconclusive", "error"]
LABEL = "accept-slowdown"


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class GateComparison(_Record):
    name: str  # "time", "memory", a size of the inputs, a kernel's site, or a test
    kind: Literal["time", "memory", "size", "kernel", "benchmark"]
    verdict: Verdict
    # False for an unchanged kernel, and for a size under no suspicion. Neither leaves a run inconclusive.
    decides: bool = True
    base: float  # microseconds, or bytes. A size has those of one call
    head: float
    ratio: float  # head over base
    interval: tuple[float, float] | None  # 95%
    threshold: float
    pairs: int


class Cause(_Record):
    site: str
    paths: list[str]
    added_us: float  # in one eager step
    size: str | None = None  # if only the step's inputs of this size were profiled


class SubjectReport(_Record):
    """A workload, or the pytest-benchmark suite."""

    name: str
    status: Literal["compared", "new", "removed", "changed", "broken-base", "crashed", "unmeasured"] = (
        "compared"
    )
    reason: str = ""
    comparisons: list[GateComparison] = []
    causes: list[Cause] = []
    checked_kernels: list[str] = []  # the changed kernels and recipes that ran, as device/site
    # In these, a recipe's site is <workload>.recipe.
    wrong_kernels: dict[str, str] = {}
    stopped_bindings: dict[str, str] = {}
    # Of those that still take some calls: the reason at each size at which they lost any.
    stopped_sizes: dict[str, dict[str, str]] = {}
    doubts: list[str] = []  # each leaves it inconclusive
    notes: list[str] = []

    def verdict(self, accepted: bool = False) -> Verdict:
        rulings = {row.verdict for row in self.comparisons if row.decides or row.verdict == "regression"}
        if self.status == "crashed":
            return "error"
        if self.wrong_kernels or ("regression" in rulings and not accepted):
            return "regression"
        if "regression" in rulings and not self.doubts:
            return "pass"
        unknown = self.status in ("changed", "broken-base", "unmeasured") or self.doubts
        return "inconclusive" if unknown or "inconclusive" in rulings else "pass"


class GateReport(_Record):
    version: Literal[1] = 1
    verdict: Verdict = "error"
    base: str = ""
    head: str = ""
    device: str = ""
    measured: bool = False
    accepted: bool = False  # there is a slowdown, and the label accepts it
    fail_on_inconclusive: bool = False
    error: str | None = None
    seconds: float = 0
    workloads: list[SubjectReport] = Field(default_factory=list)
    notes: list[str] = []

    def conclude(self, accept_slowdown: bool) -> None:
        rows = [row for subject in self.workloads for row in subject.comparisons]
        self.accepted = accept_slowdown and any(row.verdict == "regression" for row in rows)
        found = {subject.verdict(self.accepted) for subject in self.workloads}
        statuses = {subject.status for subject in self.workloads}
        if "removed" in statuses and (self.fail_on_inconclusive or "compared" not in statuses):
            found.add("inconclusive")  # or removing a workload would be a way round the gate
        order: tuple[Verdict, ...] = ("error", "regression", "inconclusive")
        self.verdict = "error" if self.error else next((v for v in order if v in found), "pass")
        if accept_slowdown and self.verdict == "inconclusive" and self.fail_on_inconclusive:
            self.fail_on_inconclusive = False  # or a change of inputs could never be merged
            self.notes.append(f"The label {LABEL} lets this inconclusive run through.")

    @property
    def exit_status(self) -> int:
        statuses = {"pass": 0, "inconclusive": int(self.fail_on_inconclusive), "regression": 1, "error": 2}
        return statuses[self.verdict]

    @property
    def has_news(self) -> bool:
        """Whether it is worth a comment."""
        changes = (s.status != "compared" or s.stopped_bindings for s in self.workloads)
        return self.verdict != "pass" or self.accepted or any(changes)
