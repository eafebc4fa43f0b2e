"""The roofline picture: where a site stood, where it stands, and what the device allows."""

from typing import TYPE_CHECKING

from autokernel_ci.project.formatting import duration, percent, quantity, times
from autokernel_ci.project.records import Improvement
from autokernel_ci.reporting.markdown import plain
from autokernel_ci.reporting.plotting import CEILING, KERNEL, MUTED, ORIGINAL, PAPER, picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def roofline_image(improvement: Improvement) -> bytes:
    """The same improvement always gives the same bytes."""

    def draw(figure: "Figure") -> None:
        # With no FLOPs or no bytes, a site has no place on logarithmic axes; its floor still shows.
        if improvement.roofline.flops > 0 and improvement.roofline.bytes > 0:
            left, right = figure.subplots(1, 2, width_ratios=(3, 2), gridspec_kw={"wspace": 0.06})
            _draw_roofline(left, improvement)
        else:
            right = figure.subplots()
        _draw_times(right, improvement)

    return picture(draw, 2.6)


def _draw_roofline(axes: "Axes", improvement: Improvement) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    roofline, speedup = improvement.roofline, improvement.site_speedup
    unit, size = ("TFLOP/s", 1e12) if roofline.peak_flops >= 1e13 else ("GFLOP/s", 1e9)
    peak, slope = roofline.peak_flops / size, roofline.peak_bytes / size
    intensity, ridge = roofline.flops / roofline.bytes, peak / slope
    before, after = (1e6 * roofline.flops / us / size for us in (speedup.before_us, speedup.after_us))
    left, right = min(intensity, ridge) / 8, max(intensity, ridge) * 16
    bottom, top = min(before, after, peak / 4) / 6, max(peak, before, after) * 3.5

    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, top))
    axes.set_title(f"Roofline on {plain(improvement.device_name, 40)}")
    axes.set(xlabel="Arithmetic intensity (FLOP per byte)", ylabel=unit)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_locator(NullLocator())
    if top / bottom < 200:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.tick_params(which="both", length=0, pad=5)
    axes.grid()

    roof = [left, ridge, right], [left * slope, peak, peak]
    axes.plot(*roof, color=CEILING, linewidth=2)
    axes.fill_between(*roof, bottom, color=CEILING, alpha=0.04, linewidth=0)

    def label(text: str, at: tuple[float, float], offset: tuple[int, int], color: str, **style: str) -> None:
        axes.annotate(text, at, offset, textcoords="offset points", color=color).set(**style)

    label(quantity(roofline.peak_flops, "FLOP/s"), (right, peak), (0, 5), CEILING, ha="right")
    label(quantity(roofline.peak_bytes, "B/s"), (ridge / 1.5, peak / 1.5), (-8, 2), CEILING, ha="right")

    axes.plot([intensity] * 2, [before, after], color=KERNEL, linewidth=1.2, linestyle=":")
    for rate, color in ((before, ORIGINAL), (after, KERNEL)):
        axes.plot(intensity, rate, "o", color=color, markersize=9, markeredgecolor=PAPER)
    # One label beside and one below, so that they stay apart when the points nearly meet.
    label("kernel", (intensity, after), (8, -8), KERNEL, weight="bold")
    label("original", (intensity, before), (0, -16), MUTED, weight="bold", ha="center")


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
