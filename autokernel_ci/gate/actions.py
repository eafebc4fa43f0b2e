"""What the gate reads from GitHub Actions and writes to it, and the files that pass between its jobs."""

import json
import os
import re
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autokernel_ci.project.actions_files import append_to
from autokernel_ci.project.stored import read_limited
from autokernel_ci.reporting.gate import findings, markdown
from autokernel_ci.reporting.gate_report import GateReport
from autokernel_ci.runtime.errors import CannotRun

REPORT_FILE = "gate.json"
MAX_REPORT_BYTES = 4 << 20
MAX_REPORTS = 64
MAX_ANNOTATIONS = 10  # of each level; Actions drops the rest


@dataclass(frozen=True)
class Event:
    number: int | None = None  # of the pull request
    labels: tuple[str, ...] = ()

    @classmethod
    def current(cls) -> "Event":
        if not (path := os.environ.get("GITHUB_EVENT_PATH")):
            return cls()
        try:
            event: Any = json.loads(Path(path).read_bytes())
            if pull := event.get("pull_request"):
                labels = tuple(str(label["name"]) for label in pull.get("labels") or ())
                return cls(
                    int(number) if (number := pull.get("number") or event.get("number")) else None, labels
                )
            if pulls := (event.get("workflow_run") or {}).get("pull_requests"):
                return cls(int(pulls[0]["number"]))
            ref = (event.get("merge_group") or {}).get("head_ref") or os.environ.get("GITHUB_REF", "")
            queued = re.fullmatch(r"(?:refs/heads/)?gh-readonly-queue/.+/pr-(\d+)-[0-9a-f]+", ref)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CannotRun(
                f"GITHUB_EVENT_PATH ({path}) is not an event that can be read: {error}"
            ) from error
        return cls(int(queued[1]) if queued else None)


def annotation(level: str, text: str) -> str:
    """A workflow command on one line, whose text can start no other."""
    text = "".join(c if c.isprintable() or c == "\n" else " " for c in text[:1300]).replace("##[", "## [")
    return f"::{level} title=autokernel-ci gate::" + text.replace("%", "%25").replace("\n", "%0A")


def annotate(level: str, text: str) -> None:
    """On stderr, which the runner reads too: with --json, stdout holds one object."""
    if os.environ.get("GITHUB_ACTIONS") == "true":
        print(annotation(level, text), file=sys.stderr, flush=True)


def write_report(report: GateReport, out: Path | None) -> None:
    counts: Counter[str] = Counter()
    for level, text in findings(report):
        counts[level] += 1
        if counts[level] <= MAX_ANNOTATIONS:
            annotate(level, text)
    text = markdown([report])
    if out is not None:
        (out / REPORT_FILE).write_text(json.dumps(report.model_dump(), indent=1) + "\n")
        (out / "gate.md").write_text(text, encoding="utf-8", errors="replace")
    with suppress(OSError):  # the verdict matters more than its summary
        append_to("GITHUB_STEP_SUMMARY", text)


def read_reports(folder: Path) -> list[GateReport]:
    """A fork's code may have written these. Only their data is used, and no link is followed."""
    if not folder.is_dir():
        raise CannotRun(f"{folder} is not a folder")
    paths = sorted([*folder.glob(REPORT_FILE), *folder.glob(f"*/{REPORT_FILE}")])
    if not 0 < len(paths) <= MAX_REPORTS:
        raise CannotRun(
            f"{folder} holds {len(paths)} files named {REPORT_FILE}, and 1 to {MAX_REPORTS} are needed"
        )
    reports = []
    for path in paths:
        if not path.is_file() or path.resolve() != folder.resolve() / path.relative_to(folder):
            raise CannotRun(f"{path} is not a plain file")
        try:
            reports.append(GateReport.model_validate(json.loads(read_limited(path, MAX_REPORT_BYTES))))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:100]
            raise CannotRun(
                f"{path} is not a report that this release reads: {where}: {first['msg']}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise CannotRun(f"{path} is not valid JSON: {error}") from None
    return reports
