"""Charts of sites: their places on the roofline, and how their searches went."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes

from autokernel_ci.project.formatting import duration, times
from autokernel_ci.project.records import SiteOutcome
from autokernel_ci.reporting.plotting import INK, add_tooltips, inline_chart, positive
from autokernel_ci.reporting.progress import Progress, draw_progress
from autokernel_ci.reporting.roofline import Point, draw_roofline, label

LABEL_ROOM = 0.05  # of the chart's width and height


def of_peak(site: SiteOutcome) -> float | None:
    """The time at the device's ceiling, over the best time so far."""
    roofline, time = site.roofline, site.best_us or site.original_us
    if roofline is None or time is None or not positive(roofline.peak_flops, roofline.peak_bytes, time):
        return None
    return roofline.floor_us / time or None


def roofline_chart(sites: Sequence[SiteOutcome]) -> str | None:
    """Sites are numbered from 1. One with no FLOPs or no bytes has no place on logarithmic axes."""
    calls = {
        number: (roof, site.original_us, site.best_us)
        for number, site in enumerate(sites, 1)
        if (roof := site.roofline) and site.original_us
        if positive(*dict(roof).values(), site.original_us, site.best_us or 1)
    }

    def draw(axes: Axes) -> None:
        places = dict(zip(calls, draw_roofline(axes, list(calls.values())), strict=True))
        tips, labelled = {}, list[Point]()
        # Where numbers would collide, those of sites with a kernel are drawn, and the others left out.
        for number in sorted(calls, key=lambda number: not sites[number - 1].best_us):
            site, (before, after) = sites[number - 1], places[number]
            tips[before] = f"{site.id}: {duration(site.original_us)} a call"
            if site.best_us:
                tips[after] = f"{site.id}: {duration(site.best_us)} a call with a kernel"
            lowest = min(before, after)
            x, y = (axes.transScale + axes.transLimits).transform(lowest)
            collides = any(math.dist((x, y), other) < LABEL_ROOM for other in labelled)
            if site.best_us or not collides:
                labelled.append((x, y))
                label(axes, str(number), lowest, (0, -15 - 11 * collides), INK, ha="center", weight="bold")
        add_tooltips(axes, list(tips), list(tips.values()))

    return inline_chart(draw, "Roofline of the sites", 410, 300) if calls else None


def progress_chart(progress: Progress) -> str:
    def draw(axes: Axes) -> None:
        draw_progress(axes, progress)
        tips = {(number, 0.0): f"Experiment {number} failed" for number in progress.failed}
        tips |= {at: f"Experiment {at[0]}: {times(at[1])}" for at in (*progress.reverted, *progress.kept)}
        add_tooltips(axes, list(tips), list(tips.values()))

    return inline_chart(draw, "Speedup at the site, by experiment", 330, 160)
