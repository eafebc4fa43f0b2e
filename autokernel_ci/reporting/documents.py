"""An improvement's report, and the text of the pull request for a kernel or a bundle."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

from autokernel_ci.project import formatting
from autokernel_ci.project.records import Improvement
from autokernel_ci.project.results import format_results
from autokernel_ci.project.stored import dump_record
from autokernel_ci.reporting.markdown import Markdown, plain
from autokernel_ci.reporting.progress import Progress, progress_image, top_experiments
from autokernel_ci.reporting.roofline import roofline_image
from autokernel_ci.reporting.templating import markdown_templates

MAX_TITLE = 256
MAX_BODY = 60_000  # GitHub takes 65,536 characters
MAX_ROWS = 64  # of any table or list; the committed files hold the rest
MAX_EXPERIMENTS = 25


def report_files(improvement: Improvement) -> dict[str, bytes]:
    """The files of a report's folder, by name."""
    progress = Progress.of(improvement.experiments)
    return {
        "report.md": _render("report.md.jinja", [improvement], None, MAX_ROWS).encode(),
        "roofline.svg": roofline_image(improvement),
        **({"progress.svg": progress_image(progress)} if progress.last else {}),
        "results.tsv": format_results(improvement.experiments).encode(),
        "improvement.json": dump_record(improvement),
    }


def pull_request_text(members: Sequence[Improvement], link_base: str | None) -> tuple[str, str]:
    """The title and the body, for one kernel or for all the members of a bundle.

    `link_base` is the address of the first member's report folder on GitHub,
    `https://host/owner/name/blob/COMMIT/FOLDER`. Without it, links are relative to that folder.
    """
    template, rows = "bundle.md.jinja" if len(members) > 1 else "pull_request.md.jinja", MAX_ROWS
    while len(body := _render(template, members, link_base, rows)) > MAX_BODY and rows > 1:
        rows //= 2
    return headline(members[0]), body[:MAX_BODY]


def headline(improvement: Improvement) -> str:
    workload, device, *sites = (
        re.sub(r"[`<>]", "", plain(name, 60))
        for name in (improvement.workload, improvement.device_name, *improvement.sites)
    )
    gain = formatting.times(improvement.model_speedup.ratio)
    means = f"a kernel for {sites[0]}"
    if len(sites) > 1:
        means = f"{len(sites)} kernels proved together: {', '.join(sites)}"
    title = f"Make {workload} {gain} faster on {device} with {means}"
    return title if len(title) <= MAX_TITLE else f"{title[: MAX_TITLE - 1]}…"


def _render(template: str, members: Sequence[Improvement], link_base: str | None, rows: int) -> str:
    """The template sees the first member's fields, which hold the whole-model figures of them all."""
    first = members[0]

    def link(name: str, query: str = "", site: str | None = None) -> Markdown:
        """To a file of the first member's report, or of the report for `site`."""
        if link_base is None:
            return Markdown(f"../{quote(site)}/{name}" if site else name)
        folder = quote(link_base.rstrip("/"), safe="/:%")
        if site:
            folder = f"{folder.rpartition('/')[0]}/{quote(site)}"
        return Markdown(f"{folder}/{name}{query}")

    candidates = [row for row in first.experiments if row.experiment > 0]
    outputs = next((member.outputs for member in members if member.outputs), None)
    page = markdown_templates().get_template(template)
    return page.render(
        dict(first),
        members=members,
        sites=first.sites,
        notes=list(dict.fromkeys(note for member in members for note in member.notes)),
        headline=headline(first),
        # The line starts with our own words, so nothing in it can close the code fence.
        command=Markdown(f"autokernel-ci verify {shlex.quote(plain(first.workload))}"),
        outputs=outputs,
        apply_call=_apply_call(outputs),
        link=link,
        rows=rows,
        tried=len(candidates),
        kept=sum(row.kept for row in candidates),
        verdicts=Counter(row.correctness for row in candidates),
        shown=top_experiments(first.experiments, min(rows, MAX_EXPERIMENTS)),
        total=len(first.experiments),
    )


def _apply_call(outputs: Sequence[str] | None) -> str:
    keywords = f", outputs={json.dumps(outputs, ensure_ascii=False)}" if outputs else ""
    return f"autokernel_ci.apply(model{keywords})"
