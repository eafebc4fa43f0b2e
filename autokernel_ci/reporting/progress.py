"""How a site's search went, experiment by experiment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from autokernel_ci.project.formatting import times
from autokernel_ci.project.records import Experiment
from autokernel_ci.reporting.plotting import FAILED, INK, KERNEL, MUTED, ORIGINAL, picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_POINTS = 150  # past that, a plot has an even sample
Point = tuple[int, float]  # an experiment's number, and its speedup over the original


@dataclass(frozen=True)
class Progress:
    kept: list[Point]
    reverted: list[Point]
    failed: list[int]
    last: int
    sampled: bool

    @classmethod
    def of(cls, experiments: Sequence[Experiment]) -> Self:
        tried = sorted((row for row in experiments if row.experiment > 0), key=lambda row: row.experiment)
        timed = [(row, speed) for row in tried if 0 < (speed := row.speedup_vs_pytorch or 0) < math.inf]
        kept = [(row.experiment, speed) for row, speed in timed if row.kept]
        reverted = [(row.experiment, s) for row, s in timed if not row.kept and row.correctness == "PASS"]
        failed = [row.experiment for row in tried if row.correctness != "PASS"]
        stride = math.ceil((len(reverted) + len(failed)) / MAX_POINTS) or 1
        kept = kept[:: -(math.ceil(len(kept) / MAX_POINTS) or 1)][::-1]  # from the end, so the last stays
        return cls(
            kept, reverted[::stride], failed[::stride], tried[-1].experiment if tried else 0, stride > 1
        )

    @property
    def steps(self) -> list[Point]:
        """The corners of the line that follows the best kernel so far."""
        corners = [(0, 1.0)]
        for number, speed in self.kept:
            corners += [(number, corners[-1][1]), (number, speed)]
        return [*corners, (self.last, corners[-1][1])]

    @property
    def highest(self) -> float:
        return max(speed for _, speed in [(0, 1.0), *self.kept, *self.reverted])


def top_experiments(experiments: Sequence[Experiment], count: int) -> list[Experiment]:
    """The original, then what was kept, then the fastest of the rest; in the order they ran."""
    ranked = sorted(
        experiments, key=lambda row: (row.experiment > 0, not row.kept, -(row.speedup_vs_pytorch or 0))
    )
    return sorted(ranked[:count], key=lambda row: row.experiment)


def progress_image(progress: Progress) -> bytes:
    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        draw_progress(axes, progress)
        axes.set_title("Speedup at the site, over the original")
        axes.set_xlabel("Experiment" + " (the points are a sample)" * progress.sampled)
        end = progress.steps[-1]
        axes.annotate(
            times(end[1]), end, (0, 7), textcoords="offset points", ha="right", color=KERNEL, weight="bold"
        )
        if progress.kept or progress.reverted or progress.failed:
            place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
            axes.legend(**place, ncols=3, frameon=False, handletextpad=0, columnspacing=1, labelcolor=INK)

    return picture(draw, height=2.7)


def draw_progress(axes: "Axes", progress: Progress) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set_ylim(0, 1.18 * progress.highest)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.grid(axis="y")
    axes.axhline(1, color=MUTED, linewidth=0.8, linestyle="--")
    axes.plot(*zip(*progress.steps, strict=True), color=KERNEL, linewidth=1.6)
    for name, points, marker, color, size, order in (
        ("kept", progress.kept, "o", KERNEL, 6, 4),
        ("reverted", progress.reverted, "o", ORIGINAL, 3.5, 3),
        ("failed", [(number, 0.0) for number in progress.failed], "x", FAILED, 5, 3),
    ):
        if points:
            numbers, speeds = zip(*points, strict=True)
            axes.plot(numbers, speeds, marker, color=color, ms=size, label=name, zorder=order, clip_on=False)
