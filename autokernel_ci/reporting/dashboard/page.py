"""Gathers each device's nights and experiments into what the page shows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

from autokernel_ci.project.bundles import group_by_branch
from autokernel_ci.project.records import (
    Experiment,
    Improvement,
    JobGain,
    Night,
    SiteOutcome,
    WorkloadOutcome,
)
from autokernel_ci.reporting.dashboard.sites import of_peak, progress_chart, roofline_chart
from autokernel_ci.reporting.dashboard.timeline import measurements, memory_chart, spend_chart, step_chart
from autokernel_ci.reporting.night import sites_that_matter
from autokernel_ci.reporting.plotting import DARK_THEME_CSS
from autokernel_ci.reporting.progress import Progress, top_experiments
from autokernel_ci.reporting.spend import Spend
from autokernel_ci.reporting.templating import html_templates

GENERATOR = '<meta name="generator" content="autokernel-ci">'
MAX_SITES = 12
MAX_ROWS = 30  # of any other table
View = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class _Repeated(Generic[T]):
    """Something that several nights may have reported."""

    latest: T
    first: datetime
    last: datetime
    nights: int


def dashboard_page(
    name: str, nights: Sequence[Night], experiments: Mapping[tuple[str, str], Sequence[Experiment]]
) -> str:
    """`experiments` holds the rows for each device and site. The same history always gives the same page."""
    ordered = sorted(nights, key=lambda night: night.started)
    slugs = sorted({night.device for night in nights} | {device for device, _ in experiments})
    devices = [
        _device(
            slug,
            [night for night in ordered if night.device == slug],
            {site: rows for (device, site), rows in experiments.items() if device == slug},
        )
        for slug in slugs
    ]
    template = html_templates().get_template("dashboard/page.html.jinja")
    return template.render(
        name=name,
        nights=ordered,
        devices=devices,
        generator=GENERATOR,
        dark_charts=DARK_THEME_CSS,
        rows=MAX_ROWS,
    )


def _device(slug: str, nights: list[Night], experiments: Mapping[str, Sequence[Experiment]]) -> View:
    names = dict.fromkeys(workload.name for night in reversed(nights) for workload in night.workloads)
    searches = [
        _search(site, rows)
        for site, rows in sorted(experiments.items())
        if any(row.experiment > 0 for row in rows)
    ]
    problems = ((night, problem, problem) for night in nights for problem in dict.fromkeys(_problems(night)))
    gains = (
        (night, frozenset(map(_identity, members)), members)
        for night in nights
        for members in group_by_branch(night.gains)
    )
    return {
        "slug": slug,
        "name": nights[-1].device_name if nights else slug,
        "nights": nights,
        "alerts": _problems(nights[-1]) if nights else [],
        "workloads": [_workload(name, nights) for name in names],
        "searches": sorted(searches, key=lambda search: -search["best"]),
        "gains": _gathered(gains),
        "problems": _gathered(problems),
        "spend": Spend.of(nights),
        "spend_chart": spend_chart(nights),
    }


def _identity(gain: JobGain) -> tuple[object, ...]:
    """The same for every night that finds this kernel or recipe again."""
    kernel = (gain.backend, str(gain.values)) if isinstance(gain, Improvement) else ()
    return gain.site, gain.recipe and gain.recipe.text, *kernel


def _workload(name: str, nights: list[Night]) -> View:
    table = measurements(nights, name)
    outcomes = [
        (night, workload) for night in nights for workload in night.workloads if workload.name == name
    ]
    profiled_on, profiled = next((entry for entry in reversed(outcomes) if entry[1].sites), outcomes[-1])
    profiled = profiled.model_copy(update={"sites": [_with_best(site, outcomes) for site in profiled.sites]})
    sites, rows = sites_that_matter(profiled, MAX_SITES), table.to_dict("records")
    memory = memory_chart(table) if len(rows) > 1 else None
    return {
        "name": name,
        "rows": rows[::-1],
        "changes": [row for row in rows[::-1] if row["change"]],
        "together": outcomes[-1][1].together if outcomes[-1][0] is nights[-1] else None,
        "step_chart": step_chart(table, 620 if memory else 1060) if len(rows) > 1 else None,
        "memory_chart": memory,
        "profiled": profiled_on.started,
        "sites": [(site, of_peak(site)) for site in sites],
        "smaller_sites": len(profiled.sites) - len(sites),
        "roofline_chart": roofline_chart(sites),
    }


def _with_best(site: SiteOutcome, outcomes: list[tuple[Night, WorkloadOutcome]]) -> SiteOutcome:
    """Adds an earlier night's best kernel, unless it was unbound or the site's work has changed since."""
    for night, workload in reversed(outcomes):
        if any(unbinding.site == site.id for unbinding in night.unbindings):
            break
        for then in (other for other in workload.sites if other.id == site.id):
            if _work(then) != _work(site):
                return site
            if then.best_us:
                return site.model_copy(update={"original_us": then.original_us, "best_us": then.best_us})
    return site


def _work(site: SiteOutcome) -> tuple[float, float] | None:
    return (site.roofline.flops, site.roofline.bytes) if site.roofline else None


def _search(site: str, rows: Sequence[Experiment]) -> View:
    progress, tried = Progress.of(rows), [row for row in rows if row.experiment > 0]
    return {
        "site": site,
        "tried": len(tried),
        "kept": sum(row.kept for row in tried),
        "failed": sum(row.correctness != "PASS" for row in tried),
        "best": progress.steps[-1][1],
        "sampled": progress.sampled,
        "chart": progress_chart(progress),
        "shown": top_experiments(rows, MAX_ROWS),
        "total": len(rows),
    }


def _problems(night: Night) -> list[tuple[str, str]]:
    return [
        *(("Failure", failure) for failure in night.failures),
        *(("Drift", f"{workload.name}: {text}") for workload in night.workloads for text in workload.drift),
        *((f"{gone.subject.title()} to remove", f"{gone.site}: {gone.reason}") for gone in night.unbindings),
    ]


def _gathered(reports: Iterable[tuple[Night, object, T]]) -> list[_Repeated[T]]:
    """One entry for each key, the most recent first."""
    groups: dict[object, list[tuple[datetime, T]]] = defaultdict(list)
    for night, key, item in reports:
        groups[key].append((night.started, item))
    gathered = (_Repeated(seen[-1][1], seen[0][0], seen[-1][0], len(seen)) for seen in groups.values())
    return sorted(gathered, key=lambda entry: entry.last, reverse=True)
