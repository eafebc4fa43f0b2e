"""Times today's way, the best free way and the night's proposals in one run, at each size."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from autokernel_ci.judge.whole_job.sides import Sides
from autokernel_ci.judge.whole_job.verifier import Side
from autokernel_ci.measure import stats
from autokernel_ci.measure.stopping import PRECISION, Question
from autokernel_ci.project.formatting import interval
from autokernel_ci.project.records import Evidence, SizeGain, Speedup

WHOLE_STEP = ""


class Table:
    def __init__(
        self, sides: Sides, free: Sequence[Path] | None, free_way: str, is_under_kernels: bool
    ) -> None:
        """`free` has the best free way's recipe, or is empty for the plain job. None if none was sought."""
        self._sides, self._free, self._free_way = sides, free, free_way
        self.is_under_kernels = is_under_kernels  # whether that way is the recipe that they run under

    def of(
        self,
        proposals: Sequence[tuple[Side, Speedup | None]],
        seconds: float,
        question: Question | None = None,
    ) -> list[Evidence]:
        """Each side comes with its speedup over the base, which is enough if there is no more to show."""
        sides = self._sides
        sizes, today = sides.verifier.sizes(), sides.today
        if self._free is None and not sizes and sides.base is today:
            return [
                Evidence(step=SizeGain(size="", count=1, over_today=gain)) for _, gain in proposals if gain
            ]
        free = None if self._free is None else sides.only(self._free)
        if free and free.comparison.fault:
            free = None
        racing = [today, *filter(None, [free]), *(side for side, _ in proposals)]
        times = sides.verifier.time_sizes(racing, seconds, question)

        def gain(side: Side, size: str, count: int) -> SizeGain:
            today_us, own_us = times[today.name][size], times[side.name][size]
            over_today = stats.speedup(today_us, own_us)
            over_free = stats.speedup(times[free.name][size], own_us) if free else None
            if over_free:  # so that a row has one time for the proposal
                own = {"before_us": over_today.after_us * over_free.ratio, "after_us": over_today.after_us}
                over_free = over_free.model_copy(update=own)
            return SizeGain(size=size, count=count, over_today=over_today, over_free=over_free)

        return [
            Evidence(
                step=gain(side, WHOLE_STEP, 1),
                sizes=[gain(side, size, count) for size, count in sizes.items()],
                free_way=self._free_way if free else "",
            )
            for side, _ in proposals
        ]


def why_slower(evidence: Evidence, is_on_free_way: bool) -> str:
    """Empty unless it is surely slower at some size than today's way, or than the recipe under it."""
    for row in evidence.sizes or [evidence.step]:
        rivals: Mapping[str, Speedup | None] = {
            "the job as it runs today": row.over_today,
            "its recipe alone": row.over_free if is_on_free_way else None,
        }
        for rival, gain in rivals.items():
            if gain and gain.high < 1 - PRECISION:
                where = f"at the size {row.size}, " * bool(row.size)
                return f"{where}it runs at {interval(gain)} the speed of {rival}"
    return ""
