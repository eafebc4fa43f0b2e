"""A gate run in words: its table, its findings, and their Markdown."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from autokernel_ci.project.formatting import MISSING, duration, number
from autokernel_ci.reporting.gate_report import LABEL, GateComparison, GateReport, SubjectReport
from autokernel_ci.reporting.markdown import code, prose
from autokernel_ci.runtime.recipe import SUFFIX

HEADER = ["workload", "measure", "base", "head", "change", "95% interval", "limit", "pairs", "verdict"]
NUMERIC = (2, 3, 4, 5, 6, 7)
MAX_TEXT = 50_000  # a comment holds 65,536 characters
MAX_ROWS = 40
MAX_SIZE_TEXT = 100
_AGAIN = " Once this is merged, a night can propose a {} for the code as it is then."
Level = Literal["error", "warning", "notice"]
_STATUS: dict[str, tuple[Level, str]] = {
    "new": ("notice", "is new, so there is nothing to compare it with"),
    "removed": ("warning", "was removed, and is no longer guarded"),
    "changed": ("warning", "was not compared"),
    "broken-base": ("warning", "is broken at the base, which is not this change's fault"),
    "crashed": ("error", "fails at HEAD"),
    "unmeasured": ("warning", "was not measured"),
}


class Finding(NamedTuple):
    level: Level
    text: str


def headline(report: GateReport) -> str:
    words = {"pass": "passed", "regression": "found a regression", "inconclusive": "was inconclusive"}
    outcome = words.get(report.verdict, "ended in an error")
    if report.accepted and report.verdict == "pass":
        outcome = "passed with an accepted slowdown"
    return f"The gate {outcome}" + (f" on {report.device}" if report.device else "")


def table(report: GateReport) -> list[list[str]]:
    return [
        [
            subject.name,
            _measure(row),
            *(_amount(row, value) for value in (row.base, row.head)),
            _change(row.ratio),
            " to ".join(map(_change, row.interval)) if row.interval else MISSING,
            f"{100 * row.threshold:.3g}%" if row.threshold < 1 else f"{row.threshold:.0%}",
            str(row.pairs),
            _ruling(row, report.accepted),
        ]
        for subject in report.workloads
        for row in subject.comparisons
    ]


def findings(report: GateReport) -> list[Finding]:
    """The gravest first."""
    found = [Finding("error", report.error)] if report.error else []
    found += [finding for subject in report.workloads for finding in _findings(subject, report)]
    return sorted(found, key=lambda finding: ("error", "warning", "notice").index(finding.level))


def notes(report: GateReport) -> list[str]:
    lines = [f"{subject.name}: {note}" for subject in report.workloads for note in subject.notes]
    if not report.accepted and any(row[-1] == "regression" for row in table(report)):
        again = "run the gate again, or pass --accept-slowdown"
        lines.append(f"If the slowdown is deliberate, label the pull request {LABEL} and {again}.")
    if report.verdict == "inconclusive" and report.fail_on_inconclusive:
        lines.append(f"The base sets fail-on-inconclusive. The label {LABEL} lets such a run through.")
    return [*lines, *report.notes]


def markdown(reports: Sequence[GateReport]) -> str:
    """Every value is escaped: a report may come from a fork's run."""
    lines: list[str] = []
    for report in sorted(reports, key=lambda report: (-report.exit_status, not report.has_news)):
        lines += [f"### {prose(headline(report))}", ""]
        lines += [f"- {prose(finding.text, 800)}" for finding in findings(report)[:MAX_ROWS]]
        if rows := sorted(table(report), key=lambda row: (row[-1] != "regression", row[-1] == "pass")):
            rule = ["--:" if index in NUMERIC else "---" for index in range(len(HEADER))]
            cells: list[list[str]] = [[code(row[0]), *map(prose, row[1:])] for row in rows[:MAX_ROWS]]
            lines += ["", *(f"| {' | '.join(row)} |" for row in [HEADER, rule, *cells])]
            lines += ["", f"gate.json has {len(rows) - MAX_ROWS} more rows."] * (len(rows) > MAX_ROWS)
        for note in notes(report)[:MAX_ROWS]:
            lines += ["", f"Note: {prose(note, 800)}"]
        if report.base:
            commits = f"{code(report.head[:12])} against {code(report.base[:12])}"
            lines += ["", f"<sub>{commits}, in {report.seconds:.0f} s.</sub>"]
        lines.append("")
    text = "\n".join(lines)
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT].rpartition("\n")[0] + "\n\n…\n"


def _findings(subject: SubjectReport, report: GateReport) -> Iterator[Finding]:
    name = subject.name
    slow: Level = "warning" if report.accepted else "error"
    unsure: Level = "error" if report.fail_on_inconclusive else "warning"
    if subject.status in _STATUS:
        level, words = _STATUS[subject.status]
        level = unsure if level == "warning" else level
        yield Finding(level, f"{name} {words}" + (f": {subject.reason}" if subject.reason else "."))
    for site, fault in subject.wrong_kernels.items():
        yield Finding("error", f"{name}: {named(site)} is wrong: {fault}")
    for row in subject.comparisons:
        change = f"{_change(row.ratio)}, from {_amount(row, row.base)} to {_amount(row, row.head)}"
        if row.verdict == "regression":
            accepted = f" The label {LABEL} accepts this." * report.accepted
            hint = "" if row.decides else " Its files are unchanged: look at its imports and its neighbours."
            yield Finding(slow, f"{name}: {_measure(row)} is {change}.{hint}{accepted}")
        elif row.verdict == "inconclusive" and row.decides:
            yield Finding(unsure, f"{name}: {_measure(row)} is {change}; {row.pairs} pairs could not decide.")
    for cause in subject.causes:
        where = f" (at {', '.join(cause.paths)})" if any(cause.paths) else ""
        when = f"a step {_at(cause.size)}" if cause.size else "a step"
        yield Finding(slow, f"{cause.site}{where} takes about {duration(cause.added_us)} more {when}.")
    for site, reason in subject.stopped_bindings.items():
        stopped = f"{name}: {named(site, 'binding')} stopped engaging"
        again = _AGAIN.format("recipe" if site.endswith(SUFFIX) else "kernel")
        if site not in subject.stopped_sizes:
            yield Finding("warning", f"{stopped}: {reason}.{again}")
        for size, why in subject.stopped_sizes.get(site, {}).items():
            yield Finding("warning", f"{stopped} {_at(size)}: {why}.{again}")
    for doubt in subject.doubts:
        yield Finding(unsure, f"{name}: {doubt}")


def named(sites: str, word: str = "kernel") -> str:
    """Such as "the kernel for chat.Norm" or "the recipe for chat". Several sites are joined by "or"."""
    each = sites.split(" or ")
    kinds = dict.fromkeys("recipe" if site.endswith(SUFFIX) else word for site in each)
    return f"the {' or '.join(kinds)} for {' or '.join(site.removesuffix(SUFFIX) for site in each)}"


def mebibytes(count: float) -> str:
    return f"{number(count / 2**20)} MiB"


def _at(size: str) -> str:
    """A long name keeps both of its ends, since a range's last size or a job's numbers come last."""
    half = MAX_SIZE_TEXT // 2
    return "at " + (size if len(size) <= MAX_SIZE_TEXT else f"{size[:half]}…{size[-half:]}")


def _measure(row: GateComparison) -> str:
    if row.kind == "size":
        return f"time {_at(row.name)}"
    return {"time": "step time", "memory": "peak memory", "kernel": f"kernel {row.name}"}.get(
        row.kind, row.name
    )


def _amount(row: GateComparison, value: float) -> str:
    return mebibytes(value) if row.kind == "memory" else duration(value)


def _change(ratio: float) -> str:
    return f"{round(100 * (ratio - 1), 1) + 0:+.1f}%"


def _ruling(row: GateComparison, accepted: bool) -> str:
    if row.verdict == "regression" and accepted:
        return "accepted"
    if row.verdict == "inconclusive" and not row.decides:
        return "not shown slower" if row.kind == "size" else "unchanged code"
    return row.verdict
