"""Charts over time: a workload's step and memory, and spend."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise

import pandas as pd

from autokernel_ci.project.formatting import duration, megabytes, percent
from autokernel_ci.project.records import Figures, Night
from autokernel_ci.reporting.dashboard.chart import Axis, Chart, Mark, positive
from autokernel_ci.reporting.markdown import one_line
from autokernel_ci.reporting.spend import Spend

DAY = 86_400
MAX_DOTS = 45  # with more nights, the lines alone show them
MAX_BARS = 90
WIDE_ROOM, PHONE_ROOM = 16, 36  # percent of the width that a label needs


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
            "time": night.started.timestamp(),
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


def step_chart(table: pd.DataFrame) -> Chart:
    table = table.assign(low=table.step_us * (1 - table.noise), high=table.step_us * (1 + table.noise))
    values = table[["low", "high", "original_us"]].to_numpy()
    name, unit = next(
        (n, size) for n, size in (("s", 1e6), ("ms", 1e3), ("µs", 1)) if size == 1 or values.max() >= size
    )
    chart = Chart(
        "Time of one step, by night", _dates(table.time), _around(values.min(), values.max(), name, unit)
    )
    for _, rows in table.groupby("stretch"):
        upper, lower = (list(zip(rows.time, rows[edge], strict=True)) for edge in ("high", "low"))
        chart.line("band", upper + lower[::-1])
    _series(chart, table, "original_us", "original")
    _series(chart, table, "step_us", "kernel")
    tips = [
        f"{duration(row['step_us'])} ± {percent(row['noise'])}, {duration(row['original_us'])} with none"
        for row in table.to_dict("records")
    ]
    _annotate(chart, table, tips, labelled=True)
    return chart


def memory_chart(table: pd.DataFrame) -> Chart | None:
    peaks = table.dropna(subset="peak_mb")
    if peaks.empty:
        return None
    low, high = peaks.peak_mb.min(), peaks.peak_mb.max()
    axis = _around(low, high, *(("GiB", 1024) if high >= 1024 else ("MiB", 1)))
    chart = Chart("Peak memory of one step, by night", _dates(table.time), axis)
    _series(chart, peaks, "peak_mb", "kernel")
    _annotate(chart, table, [megabytes(peak) for peak in table.peak_mb], labelled=False)
    return chart


def spend_chart(nights: Sequence[Night]) -> Chart | None:
    """In dollars if every token had a price, else in tokens; with no tokens, in minutes."""
    total = Spend.of(nights)
    if total.dollars and not total.unpriced_tokens:
        column, name, form, unit = "dollars", "Dollars", "${}", 1.0
    elif total.tokens:
        column, name, form, unit = "tokens", "Tokens", "{} M", 1e6
    else:
        column, name, form, unit = "minutes", "Minutes of search", "{} min", 1.0
    if not positive(getattr(total, column)):
        return None
    amounts = pd.Series(
        [getattr(Spend.of([night]), column) or 0 for night in nights],
        index=pd.to_datetime([night.started for night in nights], utc=True),
    )
    period, days = ("day", 1) if (nights[-1].started - nights[0].started).days < MAX_BARS else ("week", 7)
    sums = amounts.resample(f"{days}D").sum()
    starts = [start.timestamp() for start in sums.index]
    half = days * DAY / 2
    chart = Chart(
        f"{name} for each {period}",
        _dates(pd.Series(starts), margin=max(half, (14 - len(starts)) * DAY / 2)),
        Axis.linear(0, sums.max(), form, unit),
    )
    for start, amount in zip(starts, sums, strict=True):
        if amount > 0:
            tip = f"{'Week from ' * (days > 1)}{_day(start):%Y-%m-%d}: {form.format(f'{amount / unit:,.2f}')}"
            chart.bars.append(chart.column(start - 0.75 * half, start + 0.75 * half, amount, tip))
    return chart


def _change(before: Night, old: Figures, after: Night, new: Figures) -> str:
    changes = [f"run = {new.run}"] * (old.run != new.run) + ["other inputs"] * (old.inputs != new.inputs)
    changes += [f"{name} {now}" for name, now in after.versions.items() if before.versions.get(name) != now]
    return ", ".join(changes)


def _series(chart: Chart, table: pd.DataFrame, column: str, kind: str) -> None:
    for _, rows in table.groupby("stretch"):
        points = list(zip(rows.time, rows[column], strict=True))
        chart.line(kind, points)
        for point in points if len(table) <= MAX_DOTS else points[-1:]:
            chart.dot(kind, point)


def _annotate(chart: Chart, table: pd.DataFrame, tips: Sequence[str], labelled: bool) -> None:
    """A tip for each night, and a rule for each change. Of two close changes, the later is labelled."""
    edges = [chart.x.low, *((a + b) / 2 for a, b in pairwise(table.time)), chart.x.high]
    for row, (left, right), tip in zip(table.to_dict("records"), pairwise(edges), tips, strict=True):
        words = [f"{row['started']:%Y-%m-%d}", row["commit"], tip, row["change"]]
        chart.tips.append(chart.column(left, right, chart.y.high, " · ".join(filter(None, words))))
    changed = table[table.change != ""]
    free = {WIDE_ROOM: math.inf, PHONE_ROOM: math.inf}  # where the last label starts
    for time, change in reversed(list(zip(changed.time, changed.change, strict=True))):
        x = chart.x.place(time)
        chart.rules.append(Mark("change" if len(changed) <= MAX_DOTS else "change faint", x, 0))
        side, before = ("end", 1) if x > 100 - PHONE_ROOM / 2 else ("middle", 0.5)
        fits = {room: x - before * room for room in free if x + (1 - before) * room <= free[room]}
        if labelled and WIDE_ROOM in fits:
            free |= fits
            kind = side if PHONE_ROOM in fits else f"{side} wide"
            chart.labels.append(Mark(kind, x, 0, one_line(change, 16)))


def _around(low: float, high: float, name: str, unit: float) -> Axis:
    """At least a tenth of the value high, so that noise does not look like news."""
    room = max(0.1 * high - (high - low), 0) / 2
    return Axis.linear(max(low - room, 0), high + room, f"{{}} {name}", unit)


def _dates(times: "pd.Series[float]", margin: float = 0) -> Axis:
    first, last = times.min(), times.max()
    margin = margin or 0.02 * (last - first) or DAY
    days = (last - first) / DAY
    if days > 100:
        starts = pd.date_range(_day(first), _day(last), freq="MS", normalize=True)
        ticks, form = [start.timestamp() for start in starts if start.timestamp() >= first], "%b %Y"
    elif days >= 0.75:
        ticks, form = [last - n * DAY for n in range(round(days), -1, -1)], "%b %-d"
    else:
        ticks, form = sorted({first, last}), "%b %-d, %H:%M"
    ticks = ticks[:: -math.ceil(len(ticks) / 4)]
    low = min(first - margin, *ticks)
    return Axis(low, last + margin, [(tick, _day(tick).strftime(form)) for tick in ticks])


def _day(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)
