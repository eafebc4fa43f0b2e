"""A chart's geometry, in percent of its area.

The browser stretches that to any width while text and dots keep their size, which a drawn picture
cannot do. `chart.html.jinja` turns it into SVG, and the style sheet colours each `kind` of shape.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    @classmethod
    def linear(cls, low: float, high: float, form: str = "{}", unit: float = 1, finest: float = 0) -> Self:
        """From a round value to a round value. Labels count in `unit`, and are put into `form`."""
        rough = max((high - low) / unit / 4, finest) or 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
        first = math.floor(low / unit / step)
        last = max(math.ceil(high / unit / step), first + 1)
        decimals = max(-math.floor(math.log10(step)), 0)
        ticks = [(n * step * unit, form.format(f"{n * step:,.{decimals}f}")) for n in range(first, last + 1)]
        return cls(ticks[0][0], ticks[-1][0], ticks)

    @classmethod
    def decades(cls, low: float, high: float) -> Self:
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        ticks = [(10.0**n, f"{10.0**n:,g}") for n in powers[:: math.ceil(len(powers) / 6) or 1]]
        return cls(low, high, ticks, logarithmic=True)

    def place(self, value: float) -> float:
        low, high, at = (math.log(v) if self.logarithmic else v for v in (self.low, self.high, value))
        return round(100 * (at - low) / (high - low), 2)


class Mark(NamedTuple):
    kind: str
    x: float
    y: float
    text: str = ""


class Column(NamedTuple):
    x: float
    width: float
    y: float
    tip: str


@dataclass
class Chart:
    description: str
    x: Axis
    y: Axis
    paths: list[tuple[str, str]] = field(default_factory=list)  # a kind, and SVG path data
    dots: list[Mark] = field(default_factory=list)
    labels: list[Mark] = field(default_factory=list)
    rules: list[Mark] = field(default_factory=list)  # upright lines, for events
    bars: list[Column] = field(default_factory=list)
    tips: list[Column] = field(default_factory=list)  # areas that only show text under the pointer

    def at(self, point: Point) -> Point:
        return self.x.place(point[0]), round(100 - self.y.place(point[1]), 2)

    def line(self, kind: str, points: Iterable[Point]) -> None:
        self.paths.append((kind, "M" + " ".join("{:g},{:g}".format(*self.at(point)) for point in points)))

    def dot(self, kind: str, point: Point, tip: str = "") -> None:
        self.dots.append(Mark(kind, *self.at(point), tip))

    def label(self, kind: str, point: Point, text: str) -> None:
        self.labels.append(Mark(kind, *self.at(point), text))

    def column(self, left: float, right: float, top: float, tip: str) -> Column:
        x, y = self.at((left, top))
        return Column(x, round(self.x.place(right) - x, 2), y, tip)


def positive(*values: float | None) -> bool:
    """Whether all of these can be divided by, and placed on any axis."""
    return all(value is not None and 1e-30 < value < 1e30 for value in values)
