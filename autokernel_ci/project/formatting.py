"""Numbers as reports and plots print them."""

import math

from autokernel_ci.project.records import Speedup

MISSING = "–"


def number(value: float | None) -> str:
    """Three significant digits, with no exponent for ordinary sizes."""
    if value is None or not math.isfinite(value):
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".rstrip(".")


def duration(microseconds: float | None) -> str:
    if microseconds is None or not math.isfinite(microseconds):
        return MISSING
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{number(microseconds / size)} {unit}"
    return f"{number(microseconds)} µs"


def quantity(value: float, unit: str) -> str:
    """With a decimal prefix, as in 3.02 TB/s."""
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{number(value / size)} {prefix}{unit}"
    return f"{value:.0f} {unit}"


def times(ratio: float | None) -> str:
    """A ratio. Near 1 it has a third decimal, so that a small gain does not read as none."""
    if ratio is None or not math.isfinite(ratio):
        return MISSING
    return f"{ratio:.3f}×" if 0 < abs(ratio - 1) < 0.05 else f"{ratio:.2f}×"


def dollars(amount: float) -> str:
    return "under $0.01" if 0 < amount < 0.005 else f"${amount:,.2f}"


def percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction < 0.1 else f"{fraction:.0%}"


def interval(speedup: Speedup) -> str:
    return f"{times(speedup.ratio)} ({times(speedup.low)} to {times(speedup.high)})"


def megabytes(amount: float | None) -> str:
    """From MiB, which is what `peak_mb` and `peak_vram_mb` count."""
    if amount is None or not math.isfinite(amount):
        return MISSING
    return f"{number(amount / 1024)} GiB" if amount >= 1024 else f"{number(amount)} MiB"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def change(ratio: float) -> str:
    """A ratio of new to old, as in +3.1%."""
    return "no change" if abs(ratio - 1) < 0.0005 else f"{ratio - 1:+.1%}".replace("-", "−")
