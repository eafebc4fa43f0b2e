"""An improvement's report, and the text of the pull request for a recipe, a kernel or a bundle."""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from autokernel_ci.project import formatting
from autokernel_ci.project.recipe_check import checked_recipe
from autokernel_ci.project.records import Evidence, Improvement, JobGain, SizeGain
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


def report_files(gain: JobGain) -> dict[str, bytes]:
    """The files of a report's folder, by name."""
    files = {
        "report.md": _render("report.md.jinja", [gain], None, MAX_ROWS).encode(),
        "improvement.json": dump_record(gain),
    }
    if isinstance(gain, Improvement):
        progress = Progress.of(gain.experiments)
        files |= {
            "roofline.svg": roofline_image(gain),
            **({"progress.svg": progress_image(progress)} if progress.last else {}),
            "results.tsv": format_results(gain.experiments).encode(),
        }
    return files


def pull_request_text(members: Sequence[JobGain], link_base: str | None) -> tuple[str, str]:
    """The title and the body, for a recipe, for one kernel or for all the members of a bundle.

    `link_base` is the address of the first member's report folder on GitHub,
    `https://host/owner/name/blob/COMMIT/FOLDER`. Without it, links are relative to that folder.
    """
    rows = MAX_ROWS
    while len(body := _render("pull_request.md.jinja", members, link_base, rows)) > MAX_BODY and rows > 1:
        rows //= 2
    return headline(members[0]), body[:MAX_BODY]


def headline(gain: JobGain) -> str:
    workload, device, *sites = (
        re.sub(r"[`<>]", "", plain(name, 60)) for name in (gain.workload, gain.device_name, *gain.sites)
    )
    means = "a recipe" if gain.subject == "recipe" else f"a kernel for {sites[0]}"
    if len(sites) > 1:
        means = f"{len(sites)} kernels proved together: {', '.join(sites)}"
    if gain.carries_recipe:
        means = f"a recipe and {means}"
    title = f"Make {workload} {formatting.times(gain.over_today.ratio)} faster on {device} with {means}"
    ending = _second_figure(gain)
    room = MAX_TITLE - len(ending)
    return (title if len(title) <= room else f"{title[: room - 1]}…") + ending


def _second_figure(gain: JobGain) -> str:
    """The end of a title, which keeps a gain that was there for free from passing for a kernel's."""
    figure = formatting.times((gain.over_free or gain.own_speedup).ratio)
    if figure == formatting.times(gain.over_today.ratio):
        return ""
    return f" ({figure[:12]} over {'the best free way' if gain.over_free else 'the recipe alone'})"


def _render(template: str, members: Sequence[JobGain], link_base: str | None, rows: int) -> str:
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

    kernels = [member for member in members if isinstance(member, Improvement)]
    recipe = checked_recipe(first)
    outputs = next((each.outputs for each in (*kernels, recipe) if each and each.outputs), None)
    page = markdown_templates().get_template(template)
    return page.render(
        dict(first) | (_search_figures(kernels[0], rows) if kernels else {}),
        gain=first,
        kernels=kernels,
        sites=first.sites,
        evidence=first.evidence or Evidence(step=SizeGain(size="", count=1, over_today=first.over_today)),
        recipe_words=recipe.describe() if recipe else [],
        payback_steps=_payback_steps(first),
        notes=list(dict.fromkeys(note for member in members for note in member.notes)),
        headline=headline(first),
        # The line starts with our own words, so nothing in it can close the code fence.
        command=Markdown(f"autokernel-ci verify {shlex.quote(plain(first.workload))}"),
        outputs=outputs,
        apply_call=_apply_call(outputs, bool(recipe and recipe.unread_padding)),
        link=link,
        rows=rows,
    )


def _search_figures(kernel: Improvement, rows: int) -> dict[str, Any]:
    candidates = [row for row in kernel.experiments if row.experiment > 0]
    return {
        "tried": len(candidates),
        "kept": sum(row.kept for row in candidates),
        "verdicts": Counter(row.correctness for row in candidates),
        "shown": top_experiments(kernel.experiments, min(rows, MAX_EXPERIMENTS)),
        "total": len(kernel.experiments),
    }


def _payback_steps(gain: JobGain) -> int | None:
    """After how many steps the time saved equals what compiling the recipe took."""
    saved_us = gain.over_today.before_us - gain.over_today.after_us
    steps = 1e6 * gain.recipe.first_step_seconds / saved_us if gain.recipe and saved_us > 0 else 0
    return math.ceil(steps) if 0 < steps < math.inf else None


def _apply_call(outputs: Sequence[str] | None, unread_padding: bool) -> str:
    keywords = f", outputs={json.dumps(outputs, ensure_ascii=False)}" if outputs else ""
    return f"autokernel_ci.apply(model{keywords}{', unread_padding=True' * unread_padding})"
