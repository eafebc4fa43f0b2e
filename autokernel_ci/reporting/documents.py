"""An improvement's report, and the text of its pull request."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

from autokernel_ci.project import formatting
from autokernel_ci.project.records import Improvement
from autokernel_ci.project.results import format_results
from autokernel_ci.reporting.markdown import Markdown, plain
from autokernel_ci.reporting.progress import Progress, most_telling, progress_image
from autokernel_ci.reporting.roofline import roofline_image
from autokernel_ci.reporting.templating import markdown_templates

MAX_BODY = 60_000  # GitHub takes 65,536 characters
MAX_ROWS = 64  # of any table or list; the committed files hold the rest
MAX_EXPERIMENTS = 25


def report_files(improvement: Improvement) -> dict[str, bytes]:
    """The files of a report's folder, by name."""
    progress = Progress.of(improvement.experiments)
    return {
        "report.md": _render("report.md.jinja", improvement, None, MAX_ROWS).encode(),
        "roofline.svg": roofline_image(improvement),
        **({"progress.svg": progress_image(progress)} if progress.last else {}),
        "results.tsv": format_results(improvement.experiments).encode(),
        "improvement.json": f"{improvement.model_dump_json(indent=2)}\n".encode(),
    }


def pull_request_text(improvement: Improvement, link_base: str | None) -> tuple[str, str]:
    """The title and the body.

    `link_base` is the report folder's address on GitHub, `https://host/owner/name/blob/COMMIT/FOLDER`.
    Without it, links are relative to that folder.
    """
    rows = MAX_ROWS
    while len(body := _render("pull_request.md.jinja", improvement, link_base, rows)) > MAX_BODY:
        if rows == 1:
            break
        rows //= 2
    return headline(improvement), body[:MAX_BODY]


def headline(improvement: Improvement) -> str:
    workload, device, site = (
        re.sub(r"[`<>]", "", plain(name, 60))
        for name in (improvement.workload, improvement.device_name, improvement.site)
    )
    gain = formatting.times(improvement.model_speedup.ratio)
    return f"Make {workload} {gain} faster on {device} with a kernel for {site}"[:256]


def _render(template: str, improvement: Improvement, link_base: str | None, rows: int) -> str:
    def link(name: str, query: str = "") -> Markdown:
        if link_base is None:
            return Markdown(name)
        return Markdown(f"{quote(link_base.rstrip('/'), safe='/:%')}/{name}{query}")

    experiments = improvement.experiments
    candidates = [row for row in experiments if row.experiment > 0]
    return (
        markdown_templates()
        .get_template(template)
        .render(
            dict(improvement),
            headline=headline(improvement),
            # The line starts with our own words, so nothing in it can close the code fence.
            command=Markdown(f"autokernel-ci verify {shlex.quote(plain(improvement.workload))}"),
            apply_call=_apply_call(improvement.outputs),
            link=link,
            rows=rows,
            tried=len(candidates),
            kept=sum(row.kept for row in candidates),
            verdicts=Counter(row.correctness for row in candidates),
            shown=most_telling(experiments, min(rows, MAX_EXPERIMENTS)),
            total=len(experiments),
        )
    )


def _apply_call(outputs: Sequence[str] | None) -> str:
    keywords = f", outputs={json.dumps(outputs, ensure_ascii=False)}" if outputs else ""
    return f"autokernel_ci.apply(model{keywords})"
