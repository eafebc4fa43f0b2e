"""Charts over time: a workload's step and memory, and spend."""

from collections.abc import Sequence
from datetime import UTC
from itertools import pairwise

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from autokernel_ci.project.formatting import duration, megabytes, percent
from autokernel_ci.project.records import Figures, Night
from autokernel_ci.reporting.markdown import one_line
from autokernel_ci.reporting.plotting import (
    KERNEL,
    MUTED,
    ORIGINAL,
    PAPER,
    add_tooltips,
    inline_chart,
    positive,
)
from autokernel_ci.reporting.spend import Spend

DAY = 86_400  # seconds. Matplotlib counts dates in days since 1970, and so does the column `day`.
MAX_DOTS = 45  # with more nights, the lines alone show them
MAX_BARS = 90
LABEL_ROOM = 0.22  # of the chart's width


def measurements(nights: Sequence[Night], workload: str) -> pd.DataFrame:
    """A row for each night that measured it. Only the rows of one `stretch` compare with each other."""
    measured = [
        (night, figures)
        for night in nights
        for outcome in night.workloads
        if outcome.name == workload
        and (figures := outcome.figures)
        and positive(figures.step_us, figures.original_us, 1 + figures.noise)
    ]
    if not measured:
        return pd.DataFrame()
    table = pd.DataFrame(
        {
            "started": night.started,
            "day": night.started.timestamp() / DAY,
            "commit": night.commit[:10],
            **dict(figures),
        }
        for night, figures in measured
    )
    table["peak_mb"] = table.peak_mb.astype(float).where(lambda peak: peak.between(1e-30, 1e30))
    table["change"] = ["", *(_change(*before, *after) for before, after in pairwise(measured))]
    setup = table[["run", "inputs"]]
    table["stretch"] = (setup != setup.shift()).any(axis=1).cumsum()
    return table


def step_chart(table: pd.DataFrame, width: int) -> str:
    return inline_chart(lambda axes: draw_steps(axes, table), "Time of one step, by night", width, 230)


def draw_steps(axes: Axes, table: pd.DataFrame) -> None:
    low, high = (table.step_us * (1 + sign * table.noise) for sign in (-1, 1))
    least, most = max(min(low.min(), table.original_us.min()), 0), max(high.max(), table.original_us.max())
    units = (("s", 1e6), ("ms", 1e3), ("µs", 1))
    _value_axis(axes, least, most, *next(unit for unit in units if most >= unit[1] or unit[1] == 1))
    for _, rows in table.groupby("stretch"):
        edges = low[rows.index].clip(lower=0), high[rows.index]
        axes.fill_between(rows.day, *edges, color=KERNEL, alpha=0.22, linewidth=0)
    _draw_series(axes, table, "original_us", ORIGINAL)
    _draw_series(axes, table, "step_us", KERNEL)
    _date_axis(axes, table.day)
    _mark_changes(axes, table, labelled=True)
    figures = [
        f"{duration(row['step_us'])} ± {percent(row['noise'])}, {duration(row['original_us'])} with none"
        for row in table.to_dict("records")
    ]
    _add_nights_tooltips(axes, table, "step_us", figures)


def memory_chart(table: pd.DataFrame) -> str | None:
    peaks = table.dropna(subset="peak_mb")

    def draw(axes: Axes) -> None:
        least, most = peaks.peak_mb.min(), peaks.peak_mb.max()
        _value_axis(axes, least, most, *(("GiB", 1024) if most >= 1024 else ("MiB", 1)))
        _draw_series(axes, peaks, "peak_mb", KERNEL)
        _date_axis(axes, table.day)
        _mark_changes(axes, table, labelled=False)
        _add_nights_tooltips(axes, peaks, "peak_mb", [megabytes(peak) for peak in peaks.peak_mb])

    return None if peaks.empty else inline_chart(draw, "Peak memory of one step, by night", 410, 230)


def spend_chart(nights: Sequence[Night]) -> tuple[str, str] | None:
    """Its caption and the chart: in dollars if every token had a price, else in tokens, else in minutes."""
    total = Spend.of(nights)
    if total.dollars and not total.unpriced_tokens:
        column, name, form, unit = "dollars", "Dollars", "${}", 1.0
    elif total.tokens:
        column, name, form, unit = "tokens", "Tokens", "{} M", 1e6
    else:
        column, name, form, unit = "minutes", "Minutes of search", "{} min", 1.0
    if len(nights) < 2 or not positive(getattr(total, column)):
        return None
    amounts = pd.Series(
        [(getattr(Spend.of([night]), column) or 0) / unit for night in nights],
        index=pd.to_datetime([night.started for night in nights], utc=True),
    )
    period, days = ("day", 1) if (nights[-1].started - nights[0].started).days < MAX_BARS else ("week", 7)
    sums = amounts.resample(f"{days}D").sum().clip(lower=0)
    starts = pd.Series([start.timestamp() / DAY for start in sums.index])

    def draw(axes: Axes) -> None:
        axes.bar(starts, sums, width=0.75 * days, color=KERNEL)
        axes.yaxis.set_major_formatter(lambda value, _: form.format(f"{value:,g}"))
        axes.grid(axis="y")
        _date_axis(axes, starts, margin=max(days, 14 - len(starts)) / 2)
        tips = [
            f"{'Week from ' * (days > 1)}{start:%Y-%m-%d}: {form.format(f'{amount:,.2f}')}"
            for start, amount in zip(sums.index, sums, strict=True)
        ]
        add_tooltips(axes, list(zip(starts, sums, strict=True)), tips)

    caption = f"{name} for each {period}"
    return caption, inline_chart(draw, caption, 1060, 160)


def _change(before: Night, old: Figures, after: Night, new: Figures) -> str:
    changes = [f"run = {new.run}"] * (old.run != new.run) + ["other inputs"] * (old.inputs != new.inputs)
    changes += [
        f"{name} {now}" for name, now in after.versions.items() if before.versions.get(name, now) != now
    ]
    return ", ".join(changes)


def _draw_series(axes: Axes, table: pd.DataFrame, column: str, color: str) -> None:
    for _, rows in table.groupby("stretch"):
        dots = 1 if len(table) <= MAX_DOTS else [len(rows) - 1]
        axes.plot(rows.day, rows[column], "-o", color=color, markevery=dots, markeredgecolor=PAPER)


def _add_nights_tooltips(axes: Axes, table: pd.DataFrame, column: str, figures: Sequence[str]) -> None:
    tips = [
        " · ".join(filter(None, [f"{row['started']:%Y-%m-%d}", row["commit"], words, row["change"]]))
        for row, words in zip(table.to_dict("records"), figures, strict=True)
    ]
    add_tooltips(axes, list(zip(table.day, table[column], strict=True)), tips)


def _mark_changes(axes: Axes, table: pd.DataFrame, labelled: bool) -> None:
    """A dashed line at each change of setup. Of two close changes, only the later is labelled."""
    changed, (left, right) = table[table.change != ""], axes.get_xlim()
    place, opacity = axes.get_xaxis_transform(), 1 if len(changed) <= MAX_DOTS else 0.2
    axes.vlines(changed.day, 0, 1, MUTED, "dashed", transform=place, linewidth=0.8, alpha=opacity)
    free_until = right
    for day, change in reversed(list(zip(changed.day, changed.change, strict=True))):
        if labelled and day <= free_until:
            axes.text(day, 1.02, one_line(change, 16), transform=place, ha="right", color=MUTED)
            free_until = day - LABEL_ROOM * (right - left)


def _value_axis(axes: Axes, least: float, most: float, name: str, unit: float) -> None:
    """It spans at least a tenth of the value, so that noise does not look like a change."""
    room = max(0.1 * most - (most - least), 0) / 2
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(max(least - room, 0) / unit, (most + room) / unit)
    axes.set_yticks([tick * unit for tick in ticks], [f"{tick:,g} {name}" for tick in ticks])
    axes.set_ylim(ticks[0] * unit, ticks[-1] * unit)
    axes.grid(axis="y")


def _date_axis(axes: Axes, days: "pd.Series[float]", margin: float = 0) -> None:
    margin = margin or max(0.03 * (days.max() - days.min()), 1 / 24)
    axes.set_xlim(days.min() - margin, days.max() + margin)
    locator = AutoDateLocator(UTC, minticks=2, maxticks=7)
    formats = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M"]  # for ticks that are years apart, months, ...
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, UTC, formats, show_offset=False))
