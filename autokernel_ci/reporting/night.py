"""A night's step summary."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from autokernel_ci.project.bundles import group_by_branch
from autokernel_ci.project.formatting import count
from autokernel_ci.project.nothing_tried import tried_nothing
from autokernel_ci.project.records import Night, SiteOutcome, WorkloadOutcome
from autokernel_ci.reporting.markdown import Markdown, prose
from autokernel_ci.reporting.spend import Spend
from autokernel_ci.reporting.templating import markdown_templates

MAX_BYTES = 900_000  # a step's summary holds 1 MiB
MAX_ROWS = 40  # of any table or list
SHOWN_SHARE = 0.01


def night_summary(
    nights: Sequence[Night], pulls: Mapping[str, str] = {}, failures: Sequence[str] = ()
) -> str:
    """Markdown for one night on each of some devices.

    `pulls` maps a branch to its pull request's URL, and `failures` holds what went wrong outside `nights`.
    """
    told = {failure for night in nights for failure in night.failures}
    failed = [("", failure) for failure in dict.fromkeys(failures) if failure not in told]
    failed += [(night.device_name, failure) for night in nights for failure in night.failures]
    failed.sort(key=lambda entry: not tried_nothing(entry[1]))
    drifted = [(night, workload) for night in nights for workload in night.workloads if workload.drift]
    gains = [members[0] for night in nights for members in group_by_branch(night.gains)]
    unbound = [(night, unbinding) for night in nights for unbinding in night.unbindings]
    to_remove = Counter(unbinding.subject for _, unbinding in unbound)
    news = [
        count(len(failed), "failure") if failed else "",
        f"drift in {count(len(drifted), 'workload')}" if drifted else "",
        count(len(gains), "improvement") if gains else "no improvement",
        f"{' and '.join(count(n, subject) for subject, n in to_remove.items())} to remove" if unbound else "",
    ]
    if nights and all(any(map(tried_nothing, night.failures)) for night in nights):
        news = [failed[0][1]]
    values = {
        "nights": nights,
        "news": ", ".join(filter(None, news)),
        "failed": failed,
        "drifted": drifted,
        "gains": sorted(gains, key=lambda gain: (gain.subject != "recipe", -gain.own_speedup.ratio)),
        "unbound": unbound,
        "obsolete": [(night, *entry) for night in nights for entry in night.obsolete.items()],
        "pull": lambda *parts: _link(pulls.get("/".join(("autokernel", *parts)), "")),
        "sites_that_matter": sites_that_matter,
        "spend": lambda *some: Spend.of(some),
    }
    template, rows = markdown_templates().get_template("night.md.jinja"), MAX_ROWS
    while len(text := template.render(values, rows=rows).encode()) > MAX_BYTES and rows > 1:
        rows //= 2
    return text[:MAX_BYTES].decode(errors="ignore")


def failure_summary(cause: str) -> str:
    """Markdown for a step of a night that ended with an error."""
    lines = [f"> - {prose(line, 1000)}\n" for line in cause.splitlines()[:MAX_ROWS] if line.strip()]
    return f"## Nightly kernels: {prose(cause, 200)}\n\n> [!CAUTION]\n{''.join(lines)}"


def sites_that_matter(workload: WorkloadOutcome, most: int) -> list[SiteOutcome]:
    """Those that had a turn or have a kernel, then the other large ones; by share."""

    def worked_on(site: SiteOutcome) -> bool:
        return bool(site.cost or site.experiments or site.best_us)

    wanted = [site for site in workload.sites if worked_on(site) or site.share >= SHOWN_SHARE]
    wanted.sort(key=lambda site: (not worked_on(site), -site.share))
    return sorted(wanted[:most], key=lambda site: -site.share)


def _link(url: str) -> Markdown:
    if not url.startswith(("https://", "http://")):
        return Markdown("")
    number = re.search(r"/pull/([0-9]+)$", url)
    return Markdown(f"[{f'PR {number[1]}' if number else 'branch'}]({quote(url, safe='/:%')})")
