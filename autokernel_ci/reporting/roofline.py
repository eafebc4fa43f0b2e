"""The roofline picture: where a site stood, where it stands, and what the device allows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autokernel_ci.project.formatting import duration, percent, quantity, times
from autokernel_ci.project.records import Improvement, Roofline
from autokernel_ci.reporting.markdown import plain
from autokernel_ci.reporting.plotting import CEILING, KERNEL, MUTED, ORIGINAL, PAPER, picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Point = tuple[float, float]


def roofline_image(improvement: Improvement) -> bytes:
    """The same improvement always gives the same bytes."""

    def draw(figure: "Figure") -> None:
        # With no FLOPs or no bytes, a site has no place on logarithmic axes; its floor still shows.
        if improvement.roofline.flops > 0 and improvement.roofline.bytes > 0:
            left, right = figure.subplots(1, 2, width_ratios=(3, 2), gridspec_kw={"wspace": 0.06})
            _draw_site(left, improvement)
        else:
            right = figure.subplots()
        _draw_times(right, improvement)

    return picture(draw, 2.6)


def draw_roofline(
    axes: "Axes", calls: Sequence[tuple[Roofline, float, float | None]]
) -> list[tuple[Point, Point]]:
    """Draws the ceilings, and each call at its microseconds before and, if it has a kernel, after.

    Returns where each call's two points lie. Without a kernel they are the same.
    """
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    ceilings = sorted({(roof.peak_flops, roof.peak_bytes) for roof, _, _ in calls})
    unit, size = ("TFLOP/s", 1e12) if ceilings[-1][0] >= 1e13 else ("GFLOP/s", 1e9)

    def place(roof: Roofline, microseconds: float) -> Point:
        return roof.flops / roof.bytes, 1e6 * roof.flops / microseconds / size

    places = [(place(roof, before), place(roof, after or before)) for roof, before, after in calls]
    ridges = [(flops / bandwidth, flops / size) for flops, bandwidth in ceilings]
    x, y = zip(*ridges, *(point for pair in places for point in pair), strict=True)
    left, right, bottom, top = min(x) / 8, max(x) * 16, min(*y, ridges[0][1] / 4) / 6, max(y) * 3.5

    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, top))
    axes.set(xlabel="Arithmetic intensity (FLOP per byte)", ylabel=unit)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_locator(NullLocator())
    if top / bottom < 200:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.grid()

    for ridge, peak in ridges:
        start = max(left, ridge * bottom / peak)  # where the slope enters the chart
        outline = [start, ridge, right], [start * peak / ridge, peak, peak]
        axes.plot(*outline, color=CEILING, linewidth=2)
        axes.fill_between(*outline, bottom, color=CEILING, alpha=0.04, linewidth=0)
    label(axes, quantity(ceilings[-1][0], "FLOP/s"), (right, peak), (0, 5), CEILING, ha="right")
    label(axes, quantity(ceilings[-1][1], "B/s"), (ridge / 1.5, peak / 1.5), (-8, 2), CEILING, ha="right")

    for (before, after), (_, _, has_kernel) in zip(places, calls, strict=True):
        axes.plot(*before, "o", color=ORIGINAL, markersize=8, markeredgecolor=PAPER)
        if has_kernel:
            axes.plot(*zip(before, after, strict=True), color=KERNEL, linewidth=1.2, linestyle=":")
            axes.plot(*after, "o", color=KERNEL, markersize=8, markeredgecolor=PAPER, zorder=3)
    return places


def label(axes: "Axes", text: str, at: Point, offset: Point, color: str, **style: str) -> None:
    """`offset` is in typographic points."""
    axes.annotate(text, at, offset, textcoords="offset points", color=color).set(**style)


def _draw_site(axes: "Axes", improvement: Improvement) -> None:
    speedup = improvement.site_speedup
    ((before, after),) = draw_roofline(axes, [(improvement.roofline, speedup.before_us, speedup.after_us)])
    axes.set_title(f"Roofline on {plain(improvement.device_name, 40)}")
    # One label beside and one below, so that they stay apart when the points nearly meet.
    label(axes, "kernel", after, (8, -8), KERNEL, weight="bold")
    label(axes, "original", before, (0, -16), MUTED, weight="bold", ha="center")


def _draw_times(axes: "Axes", improvement: Improvement) -> None:
    roofline, speedup = improvement.roofline, improvement.site_speedup
    floor = roofline.floor_us
    bars = [
        ("Original", speedup.before_us, ORIGINAL, ""),
        ("Kernel", speedup.after_us, KERNEL, f", {times(speedup.ratio)} faster"),
    ]
    title = "One call"
    if floor > 0:
        by_memory = roofline.limit == "memory"
        limit = quantity(roofline.peak_bytes, "B/s") if by_memory else quantity(roofline.peak_flops, "FLOP/s")
        bars.append(("Floor", floor, CEILING, f" at {limit}"))
        title += f" (kernel at {percent(floor / speedup.after_us)} of peak)"
    for row, (name, microseconds, color, remark) in enumerate(bars):
        axes.barh(row, microseconds, height=0.36, color=color)
        axes.text(0, row - 0.24, f"{name}: {duration(microseconds)}{remark}", va="bottom")
    axes.set(title=title, ylim=(2.4, -0.65))
    axes.set_axis_off()
