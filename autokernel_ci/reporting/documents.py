"""An improvement's report, and the text of its pull request."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

import jinja2

from autokernel_ci.project.records import Experiment, Improvement
from autokernel_ci.project.results import format_results
from autokernel_ci.reporting import figures
from autokernel_ci.reporting.markdown import Markdown, code, plain, prose
from autokernel_ci.reporting.roofline import roofline_image

MAX_BODY = 60_000  # GitHub takes 65,536 characters
MAX_ROWS = 64  # of any table or list; the committed files hold the rest

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    finalize=prose,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(
    code=code,
    prose=prose,
    dollars=figures.dollars,
    duration=figures.duration,
    number=figures.number,
    percent=figures.percent,
    quantity=figures.quantity,
    times=figures.times,
)


def report_files(improvement: Improvement, experiments: Sequence[Experiment]) -> dict[str, bytes]:
    """The files of a report's folder, by name."""
    return {
        "report.md": _render("report.md.jinja", improvement, experiments, None, MAX_ROWS).encode(),
        "roofline.svg": roofline_image(improvement),
        "results.tsv": format_results(experiments).encode(),
        "improvement.json": f"{improvement.model_dump_json(indent=2)}\n".encode(),
    }


def pull_request_text(
    improvement: Improvement, experiments: Sequence[Experiment], link_base: str | None
) -> tuple[str, str]:
    """The title and the body.

    `link_base` is the report folder's address on GitHub, `https://host/owner/name/blob/COMMIT/FOLDER`.
    Without it, links are relative to that folder.
    """
    rows = MAX_ROWS
    while len(body := _render("pull_request.md.jinja", improvement, experiments, link_base, rows)) > MAX_BODY:
        if rows == 1:
            break
        rows //= 2
    return headline(improvement), body[:MAX_BODY]


def headline(improvement: Improvement) -> str:
    workload, device, site = (
        re.sub(r"[`<>]", "", plain(name, 60))
        for name in (improvement.workload, improvement.device_name, improvement.site)
    )
    gain = figures.times(improvement.model_speedup.ratio)
    return f"Make {workload} {gain} faster on {device} with a kernel for {site}"[:256]


def _render(
    template: str,
    improvement: Improvement,
    experiments: Sequence[Experiment],
    link_base: str | None,
    rows: int,
) -> str:
    def link(name: str, query: str = "") -> Markdown:
        if link_base is None:
            return Markdown(name)
        return Markdown(f"{quote(link_base.rstrip('/'), safe='/:%')}/{name}{query}")

    candidates = [row for row in experiments if row.experiment > 0]
    return _TEMPLATES.get_template(template).render(
        dict(improvement),
        headline=headline(improvement),
        # The line starts with our own words, so nothing in it can close the code fence.
        command=Markdown(f"autokernel-ci verify {shlex.quote(plain(improvement.workload))}"),
        link=link,
        rows=rows,
        tried=len(candidates),
        kept=sum(row.kept for row in candidates),
        verdicts=Counter(row.correctness for row in candidates),
        shown=_most_telling(experiments, rows),
        total=len(experiments),
    )


def _most_telling(experiments: Sequence[Experiment], count: int) -> list[Experiment]:
    """The original, then what was kept, then the fastest of the rest; in the order they ran."""
    ranked = sorted(
        experiments, key=lambda row: (row.experiment > 0, not row.kept, -(row.speedup_vs_pytorch or 0))
    )
    return sorted(ranked[:count], key=lambda row: row.experiment)
