"""`gate`."""

import logging
import math
import time
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import DeviceOption, JsonOption, Report, command, deadline_after, started
from autokernel_ci.gate.actions import Event, annotate, read_reports, write_report
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.github.remote import find_token
from autokernel_ci.project.actions_files import append_to
from autokernel_ci.project.git import Repository
from autokernel_ci.reporting import gate as words
from autokernel_ci.reporting.gate_report import LABEL, GateReport
from autokernel_ci.runtime.errors import CannotRun, describe

MARKER = "<!-- autokernel-ci gate -->"
log = logging.getLogger(__name__)


def gate(
    base: Annotated[
        str | None, typer.Option(metavar="REF", help="The branch that HEAD will be merged into.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="A limit for the whole run.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write gate.json and gate.md here.")] = None,
    accept_slowdown: Annotated[
        bool, typer.Option("--accept-slowdown", help="Act as if the pull request had that label.")
    ] = False,
    needed: Annotated[
        bool, typer.Option("--needed", help="Only say whether the change needs measuring.")
    ] = False,
    comment: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Only post the reports in DIR to the pull request.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure HEAD against its merge base with REF, and fail if it is slower or wrong."""
    with command(as_json) as report:
        if comment is not None:
            if base or needed or out:
                raise CannotRun("--comment goes with none of --base, --needed and --out")
            _comment(report, comment)
        elif needed:
            _needed(report, base)
        else:
            _gate(report, base, minutes, out, accept_slowdown, device)


def _revisions(base: str | None) -> Revisions:
    if not base:
        raise CannotRun("give --base REF, such as --base origin/main")
    return Revisions.find(Path.cwd(), base)


def _needed(report: Report, base: str | None) -> None:
    needed = _revisions(base).needs_measuring
    append_to("GITHUB_OUTPUT", f"needed={str(needed).lower()}\n")
    report.data = {"needed": needed}
    report.lines.append("The change needs measuring." if needed else "Only ignored paths have changed.")


def _gate(
    report: Report,
    base: str | None,
    minutes: float | None,
    out: Path | None,
    accept: bool,
    device: str | None,
) -> None:
    report.data["verdict"] = "error"
    if out is not None:
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CannotRun(f"--out {out} cannot be made a folder: {error.strerror}") from error
    result = GateReport()
    try:
        deadline = math.inf if minutes is None else deadline_after(minutes)
        _measure(result, _revisions(base), device, deadline)
        result.conclude(accept_slowdown=False)
        accept = accept or (result.exit_status == 1 and _has_label())
    except KeyboardInterrupt:
        result.error = "stopped by a signal before it had a verdict"
        raise CannotRun(result.error) from None
    except BaseException as error:
        result.error = str(error) if isinstance(error, CannotRun) else describe(error)
        raise
    finally:
        result.conclude(accept)
        result.seconds = round(time.monotonic() - started(), 1)
        write_report(result, out)
        report.data, report.status = result.model_dump(exclude={"error"}), result.exit_status
        if rows := words.table(result):
            report.table(words.HEADER, rows, words.NUMERIC)
        report.lines += [finding.text for finding in words.findings(result) if finding.text != result.error]
        report.lines += [*words.notes(result), f"{words.headline(result)}."]
    if crashed := [subject for subject in result.workloads if subject.status == "crashed"]:
        raise CannotRun(f"{crashed[0].name} fails at HEAD: {crashed[0].reason}")


def _measure(result: GateReport, revisions: Revisions, device: str | None, deadline: float) -> None:
    result.base, result.head = revisions.base, revisions.head
    result.fail_on_inconclusive = revisions.base_config.gate.fail_on_inconclusive
    if revisions.repository.has_uncommitted_changes():
        result.notes.append("There are uncommitted changes. The gate measures commits, so it left them out.")
    if not revisions.needs_measuring:
        result.notes.append("Only ignored paths have changed, so nothing was measured.")
        return
    revisions.head_config()  # a mistake there is named before torch is imported

    from autokernel_ci.cli.context import held_device
    from autokernel_ci.gate.run import measure

    with held_device(device, deadline) as chosen:
        measure(result, revisions, chosen, deadline)


def _has_label() -> bool:
    """A re-run replays the first run's event, so the API is asked where it can be."""
    event = Event.current()
    labels = list(event.labels)
    if event.number and find_token():
        from autokernel_ci.github.comments import pull_labels

        try:
            labels = pull_labels(Repository.open(Path.cwd()), event.number)
        except CannotRun as error:
            log.warning("the labels could not be read from GitHub, so the event's are used: %s", error)
    return LABEL in map(str.lower, labels)


def _comment(report: Report, folder: Path) -> None:
    from autokernel_ci.github.comments import upsert_comment

    results, number = read_reports(folder), Event.current().number
    news = any(result.has_news for result in results)
    report.data = {"pull_request": number, "news": news}
    if number is None:
        report.lines.append("This event has no pull request, so there is nowhere to comment.")
        return
    try:
        upsert_comment(Repository.open(Path.cwd()), number, MARKER, words.markdown(results), news)
    except CannotRun as error:  # a fork's token is read-only, and the verdict does not rest on the comment
        warning = report.data["warning"] = f"No comment was posted; see the step summary. {error}"
        annotate("warning", warning)
        report.lines.append(warning)
    else:
        report.lines.append(f"Pull request {number} is up to date.")
