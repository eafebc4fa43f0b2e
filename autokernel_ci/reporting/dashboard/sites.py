"""Charts of sites: where they stand under the roof, and how their searches went."""

from collections.abc import Sequence

from autokernel_ci.project.formatting import duration, quantity, times
from autokernel_ci.project.records import SiteOutcome
from autokernel_ci.reporting.dashboard.chart import Axis, Chart, Mark, positive
from autokernel_ci.reporting.progress import Progress

LABEL_WIDTH, LABEL_HEIGHT = 5.0, 5.0  # percent of the chart


def of_peak(site: SiteOutcome) -> float | None:
    """The floor over the best time so far."""
    roofline, time = site.roofline, site.best_us or site.original_us
    if roofline is None or time is None or not positive(roofline.peak_flops, roofline.peak_bytes, time):
        return None
    return roofline.floor_us / time or None


def roofline_chart(sites: Sequence[SiteOutcome]) -> Chart | None:
    """Sites are numbered from 1. One with no FLOPs or no bytes has no place on logarithmic axes."""
    placed = [
        (number, site, roof, site.original_us)
        for number, site in enumerate(sites, 1)
        if (roof := site.roofline) and site.original_us
        if positive(
            roof.flops, roof.bytes, roof.peak_flops, roof.peak_bytes, site.original_us, site.best_us or 1
        )
    ]
    if not placed:
        return None
    roofs = sorted({(roof.peak_flops, roof.peak_bytes) for _, _, roof, _ in placed})
    name, unit = ("TFLOP/s", 1e12) if roofs[-1][0] >= 1e13 else ("GFLOP/s", 1e9)
    intensities = [roof.flops / roof.bytes for _, _, roof, _ in placed] + [
        peak / slope for peak, slope in roofs
    ]
    rates = [
        1e6 * r.flops / us / unit for _, site, r, before in placed for us in (before, site.best_us or before)
    ]
    left, right = min(intensities) / 4, max(intensities) * 6
    bottom, top = min(*rates, roofs[0][0] / unit / 10) / 5, max(*rates, roofs[-1][0] / unit) * 3
    chart = Chart(
        f"Roofline: {name} against FLOP per byte", Axis.decades(left, right), Axis.decades(bottom, top)
    )
    for peak, slope in roofs:
        start = max(left, bottom * unit / slope)
        chart.line("roof", [(start, start * slope / unit), (peak / slope, peak / unit), (right, peak / unit)])
    peak, slope = roofs[-1]
    chart.label("roof end", (right, peak / unit), quantity(peak, "FLOP/s"))
    chart.label("roof end", (peak / slope / 2.5, peak / unit / 2.5), quantity(slope, "B/s"))

    taken: list[Mark] = []
    placed.sort(key=lambda place: not place[1].best_us)  # where labels collide, these get theirs
    for number, site, roof, before in placed:
        start_at, best_at = (
            (roof.flops / roof.bytes, 1e6 * roof.flops / us / unit) for us in (before, site.best_us or before)
        )
        chart.dot("original", start_at, f"{site.id}: {duration(before)} a call")
        if site.best_us:
            chart.line("gain", [start_at, best_at])
            chart.dot("kernel", best_at, f"{site.id}: {duration(site.best_us)} a call with a kernel")
        x, y = chart.at(min(start_at, best_at))
        if not any(abs(x - other.x) < LABEL_WIDTH and abs(y - other.y) < LABEL_HEIGHT for other in taken):
            taken.append(Mark("number middle", x, round(y, 2), str(number)))
        elif site.best_us:
            taken.append(Mark("number middle", x, round(y + LABEL_HEIGHT, 2), str(number)))
    chart.labels += taken
    return chart


def progress_chart(progress: Progress) -> Chart:
    numbers = Axis.linear(0, progress.last, finest=1)
    end = max(progress.last, 1)
    chart = Chart(
        "Speedup at the site, by experiment",
        Axis(0, 1.03 * end, [tick for tick in numbers.ticks if tick[0] <= end]),
        Axis.linear(0, progress.highest, "{}×"),
    )
    chart.line("level", [(0, 1), (chart.x.high, 1)])
    chart.line("kernel", progress.steps)
    for number in progress.failed:
        chart.dot("failed small", (number, 0), f"Experiment {number} failed")
    for kind, points in (("original small", progress.reverted), ("kernel", progress.kept)):
        for point in points:
            chart.dot(kind, point, f"Experiment {point[0]}: {times(point[1])}")
    return chart
