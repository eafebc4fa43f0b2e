"""Holds each site's winner against the whole job, where alone a gain counts."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from autokernel_ci.judge.timing import Untimed
from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.sides import JOINER, Sides
from autokernel_ci.judge.whole_job.verifier import WRONG, Side
from autokernel_ci.measure.stopping import PRECISION, Question, is_real
from autokernel_ci.nightly import audit
from autokernel_ci.nightly.evidence import Table, why_slower
from autokernel_ci.nightly.findings import Findings, Gain
from autokernel_ci.nightly.overlaps import Overlaps, best_disjoint, outdone, why_outdone
from autokernel_ci.project.formatting import interval
from autokernel_ci.project.records import Speedup, Unbinding
from autokernel_ci.sandbox.errors import NoWorker, OutOfTime, Rejected

NO_TIME_LEFT = "time ran out before it could be tried on the whole model"
NOT_WITH_OTHERS = "faster on the whole model, but not yet tried with the others"
log = logging.getLogger(__name__)


class Verification:
    """The recipe; each winner alone; those that gain, together; the rest as a bundle; what is merged."""

    def __init__(
        self,
        judge: JobJudge,
        sides: Sides,
        winners: Mapping[str, Path],
        overlaps: Overlaps,
        margin: float,
        deadline: float,
        table: Table | None = None,
    ) -> None:
        """`winners` has a binding for each site, the most promising first."""
        self._judge, self._sides, self._winners, self._overlaps = judge, sides, winners, overlaps
        self._margin, self._deadline, self._table = margin, deadline, table
        self._found = Findings()
        self._small: dict[str, Speedup] = {}  # right and no slower, but with no gain that could be proved
        self._are_right_together = False
        self._is_about_merged = bool(sides.merged)  # whether a failure now would be the merged kernels'

    def run(self) -> Findings:
        found = self._found
        self._sides.checks = bool(self._winners or self._sides.merged or self._sides.recipe)
        try:
            self._check_merged()
            self._is_about_merged = False
            self._try_recipe()
            self._try_alone()
            self._drop_overlapping()
            self._try_together()
            self._try_bundle()
            self._try_each_size()
            self._is_about_merged = bool(self._sides.merged)
            self._audit()
            return found
        except OutOfTime:
            found.unfinished, reason = "time ran out", NO_TIME_LEFT
        except Rejected as error:
            found.unfinished, reason = str(error), f"on the whole model: {error}"
            if found.figures is None and self._is_about_merged and not isinstance(error, Untimed):
                found.failure = found.failure or str(error)
            log.info("  %s", reason)
        except NoWorker as error:
            if not (found.gains or found.recipe):
                raise
            found.unfinished = reason = str(error)
        finally:
            self._sides.close()
        found.refused |= dict.fromkeys(self._untried(), reason)
        if not self._are_right_together:  # the user may merge every pull request, so only one is safe
            found.keep_only_best(NOT_WITH_OTHERS)
        if self._sides.recipe and not found.recipe:
            found.refused.setdefault(self._sides.recipe.parent.name, reason)
        if self._table and (unproved := [site for site, gain in found.gains.items() if not gain.evidence]):
            self._withdraw(
                unproved, f"faster on the whole model, but not timed at each size: {found.unfinished}"
            )
        return found

    def _try_recipe(self) -> None:
        """If it gains too little, kernels may still carry it. If it does harm, it takes them along."""
        sides = self._sides
        if sides.recipe is None or self._table is None:
            return
        site, side = sides.recipe.parent.name, sides.base
        if fault := side.comparison.fault:
            self._drop_recipe(site, f"its outputs are not the job's: {fault}")
        elif not side.hits.get(site):
            self._drop_recipe(site, "it took none of the job's calls")
        else:
            self._time_recipe(site, side, self._table)

    def _time_recipe(self, site: str, side: Side, table: Table) -> None:
        question = Question(self._margin, time.monotonic() + self._spare_seconds(0) / 2)
        (evidence,) = table.of([(side, None)], self._seconds(3 if self._winners else 0), question)
        gain, verifier = evidence.step.over_today, self._sides.verifier
        if fault := verifier.check_after_steps(side, 0).fault:
            self._drop_recipe(site, f"once it has run for a while, its outputs are not the job's: {fault}")
        elif reason := why_slower(evidence, False):
            self._drop_recipe(site, reason)
        elif not is_real(gain, self._margin):
            self._refuse(site, f"the whole job is only {interval(gain)}")
        else:
            self._found.recipe = Gain(gain, side.comparison, verifier.peak_mb(side), evidence=evidence)
            self._found.together = gain
            log.info("  %s: %s on the whole job", site, interval(gain))

    def _drop_recipe(self, site: str, reason: str) -> None:
        self._refuse(site, reason, is_disproved=True)
        self._found.refused |= dict.fromkeys(
            self._untried(), "it was judged under a recipe that did not hold"
        )

    def _try_each_size(self) -> None:
        """The evidence for each pull request, and for all of them together."""
        found = self._found
        if not found.gains or self._table is None:
            found.together = found.recipe.speedup if found.recipe else found.together
            return
        groups = {tuple(gain.bundle or [site]): gain.speedup for site, gain in found.gains.items()}
        proposals = [(self._side(sites), speedup) for sites, speedup in groups.items()]
        everything = [(self._side(found.gains), found.together)] * (len(groups) > 1)
        tables = self._table.of([*proposals, *everything], self._seconds(1))
        found.together = tables[-1].step.over_today
        for sites, evidence in zip(groups, tables, strict=False):
            found.gains |= {site: replace(found.gains[site], evidence=evidence) for site in sites}
        for sites, evidence in zip(groups, tables, strict=False):
            if reason := why_slower(evidence, self._table.is_under_kernels):
                self._withdraw(sites, reason)
            elif self._sides.recipe and not is_real(gain := evidence.step.over_today, self._margin):
                self._withdraw(sites, f"with its recipe, the whole job is only {interval(gain)}")

    def _withdraw(self, sites: Collection[str], reason: str) -> None:
        for site in sites:
            del self._found.gains[site]
            self._refuse(site, reason)
        self._found.together = self._found.best_alone()

    def _check_merged(self) -> None:
        """Takes out the merged kernels that have become wrong."""
        sides, found = self._sides, self._found
        if self._base_is_right():
            return
        if self._judge.follows_compiled(self._deadline) and self._base_is_right():
            return
        found.failure = "it is wrong with its merged kernels"
        sides.merged, found.wrong = audit.without_wrong_kernels(self._judge, sides.merged, self._deadline)
        found.failure = ""
        if not self._base_is_right():
            raise Rejected("FAIL", "its merged kernels are wrong now and then")

    def _base_is_right(self) -> bool:
        sides = self._sides
        try:
            if not audit.fault_of(sides.verifier, sides.today):
                if sides.today.comparison.is_doubt and any(sides.today.hits.values()):
                    self._found.failure = sides.today.comparison.fault
                return True
        except Rejected:
            if not sides.merged:
                raise
        sides.close()
        return False

    def _untried(self) -> list[str]:
        return [site for site in self._winners if site not in self._found.gains | self._found.refused]

    def _side(self, sites: Collection[str]) -> Side:
        return self._sides.having(self._bindings(sites))

    def _bindings(self, sites: Collection[str]) -> dict[str, Path]:
        return {site: path for site, path in self._winners.items() if site in sites}

    def _has_time_for(self, groups: Sequence[Collection[str]]) -> bool:
        """To build and time these, and then to take the evidence without which no gain is proposed."""
        building = sum(self._sides.seconds_to_build(self._bindings(group)) for group in groups)
        return building + self._sides.verifier.least_seconds(len(groups)) < self._spare_seconds(len(groups))

    def _spare_seconds(self, racing: int) -> float:
        """What the evidence leaves, if so many more sides were to gain."""
        sides = len(self._found.gains) + racing + 1
        evidence = self._sides.verifier.least_seconds(sides) if self._table else 0
        return max(self._deadline - time.monotonic() - evidence, 0)

    def _try_alone(self) -> None:
        """In one race. A kernel that takes the worker down is refused, and the others get a new one.

        If the worker fails in a step of the base, any of them may be the cause, so each then races by itself.
        """
        at_once = len(self._winners)
        while racing := self._untried()[:at_once]:
            try:
                sides = self._right_alone(racing)
                for side, speedup in zip(sides, self._race(sides, share=1 / 2), strict=True):
                    self._note_alone(side, speedup)
            except Rejected as error:
                site = self._sides.verifier.latest if racing[1:] else racing[0]
                if site in self._untried():
                    self._refuse(site, f"on the whole model: {error}", is_disproved=error.kind == WRONG)
                else:
                    at_once = 1
                self._sides.close()

    def _right_alone(self, sites: Sequence[str]) -> list[Side]:
        """As many as can be built and timed in half of the time. The other half is for combining them."""
        sides: list[Side] = []
        end, longest = (time.monotonic() + self._deadline) / 2, 0.0
        for site in sites:
            started = time.monotonic()
            if sides and started + longest + self._sides.verifier.least_seconds(len(sides) + 1) > end:
                self._refuse(site, NO_TIME_LEFT)
            elif side := self._if_right_alone(site):
                sides.append(side)
                longest = max(longest, time.monotonic() - started)
        return sides

    def _if_right_alone(self, site: str) -> Side | None:
        side = self._side([site])
        if side.comparison.is_doubt:
            self._refuse(site, f"on the whole model: {side.comparison.fault}")
        elif side.comparison.fault:
            self._refuse(site, f"the whole model's outputs are wrong with it: {side.comparison.fault}", True)
        elif not side.hits.get(site):
            cause = side.unused.get(site, "its guard declined")
            self._refuse(site, f"it never ran in the whole model: {cause}", True)
        return None if site in self._found.refused else side

    def _note_alone(self, side: Side, speedup: Speedup) -> None:
        if is_real(speedup, self._margin):
            self._accept([side.name], side, speedup)
            return
        is_disproved = speedup.ratio <= 1 and speedup.high < self._margin
        self._refuse(
            side.name, f"faster alone, but the whole model is only {interval(speedup)}", is_disproved
        )
        if speedup.ratio >= 1 - PRECISION and speedup.high > 1:
            self._small[side.name] = speedup

    def _drop_overlapping(self) -> None:
        """A kernel for a parent undoes those for its children, so only one side of a nesting is proposed."""
        found = self._found
        ratios = {site: gain.speedup.ratio for site, gain in found.gains.items()}
        for site, rivals in outdone(ratios, self._overlaps).items():
            gain = interval(found.gains.pop(site).speedup)
            found.refused[site] = f"{gain} on the whole model, but {why_outdone(rivals)}"

    def _try_together(self) -> None:
        found = self._found
        if len(found.gains) < 2:
            found.keep_only_best("")
        elif not self._has_time_for([found.gains]):
            found.keep_only_best(NOT_WITH_OTHERS)
        elif (side := self._side(found.gains)).comparison.fault:
            found.keep_only_best(
                f"right alone, but not with the night's other kernels: {side.comparison.fault}"
            )
        else:
            for site in [site for site in found.gains if not side.hits.get(site)]:
                del found.gains[site]
                found.refused[site] = "it runs only inside a site that has a kernel"
            self._time_together(side)
        self._are_right_together = True

    def _time_together(self, side: Side) -> None:
        found = self._found
        try:
            (found.together,) = self._race([side], share=0)
        except OutOfTime:
            self._are_right_together = True
            raise
        except Rejected as error:
            self._withhold_if_wrong(error)
            found.keep_only_best(f"right alone, but not timed with the night's other kernels: {error}")
            self._sides.close()
            return
        log.info("  together: %s", interval(found.together))
        if any(found.together.high < gain.speedup.low for gain in found.gains.values()):
            found.keep_only_best(
                f"faster alone, but with the night's other kernels only {interval(found.together)}"
            )

    def _withhold_if_wrong(self, error: Rejected) -> None:
        """A side that is right at first and wrong later has a fault, which may be in any of its kernels."""
        found = self._found
        if error.kind == WRONG:
            for site in found.gains.keys() & set(self._sides.verifier.latest.split(JOINER)):
                del found.gains[site]
                self._refuse(site, f"with the night's other kernels: {error}")
            found.together = found.together if found.gains else None

    def _try_bundle(self) -> None:
        """The small gains become one pull request if together they are real.

        Some gain only beside the others, as when a step waits for the host until most of its launches are
        gone. All of the night's kernels then become one.
        """
        found, proved = self._found, list(self._found.gains)
        apart = {
            site: speedup.ratio
            for site, speedup in self._small.items()
            if not set(proved) & set(self._overlaps.get(site, ()))
        }
        small = best_disjoint(apart, self._overlaps)
        if not small or len(small) + len(proved) < 2:
            return
        groups = [[*proved, *small], *([small] if proved and len(small) > 1 else [])]
        if proved and not self._has_time_for(groups):
            return
        try:
            sides = [self._side(group) for group in groups]
            if not all(map(_all_ran_right, sides, groups)):
                return
            speedups = self._race(sides, share=2 / 3)
            everything, before = speedups[0], found.together
            is_worse = before is not None and everything.high < before.low
            if len(small) > 1 and is_real(speedups[-1], self._margin) and not is_worse:
                self._accept(small, sides[-1], speedups[-1])
                found.together = everything
            elif before and everything.low > before.high and is_real(everything, self._margin):
                self._accept(groups[0], sides[0], everything)
                found.together = everything
            else:
                log.info("  with the small gains too: %s", interval(everything))
        except Rejected as error:
            self._withhold_if_wrong(error)
            log.info("  the small gains together: %s", error)
            self._sides.close()

    def _audit(self) -> None:
        found, judge, sides = self._found, self._judge, self._sides
        found.figures = audit.figures(judge, sides.verifier, sides.today, self._seconds(1))
        own = [path for path in sides.merged if path.parts[-3] == judge.device]
        own = [path for path in own if path.parent.name.startswith(f"{judge.name}.")]
        for index, path in enumerate(own):
            site, seconds = path.parent.name, self._seconds(len(own) - index)
            if not sides.today.hits.get(site):
                continue
            gain = audit.gain_without(sides.verifier, sides.today, sides.merged, path, self._margin, seconds)
            if is_real(gain, self._margin):
                reason = f"it is slower than the original: the whole model gains {interval(gain)} without it"
                found.slower.append(Unbinding(site=site, reason=reason))
            elif gain.high < 1:
                found.helpful.add(site)

    def _race(self, sides: Sequence[Side], share: float) -> list[Speedup]:
        """While it is open whether a side gains, its timing may take this share of the spare time."""
        spare = self._spare_seconds(len(sides))
        question = Question(self._margin, time.monotonic() + share * spare) if share else None
        seconds = min(len(sides) * self._seconds(2), spare / 3)
        speedups = self._sides.verifier.race(self._sides.base, sides, seconds, question) if sides else {}
        return [speedups[side.name] for side in sides]

    def _accept(self, sites: Collection[str], side: Side, speedup: Speedup) -> None:
        bundle = sorted(sites) if len(sites) > 1 else []
        gain = Gain(speedup, side.comparison, self._sides.verifier.peak_mb(side), bundle)
        for site in sites:
            self._found.gains[site] = gain
            self._found.refused.pop(site, None)
            self._found.disproved.discard(site)
        log.info("  %s: %s on the whole model", side.name, interval(speedup))

    def _refuse(self, site: str, reason: str, is_disproved: bool = False) -> None:
        self._found.refused[site] = reason
        if is_disproved:
            self._found.disproved.add(site)
        log.info("  %s: %s", site, reason)

    def _seconds(self, later: int) -> float:
        return audit.timing_seconds(self._deadline, later)


def _all_ran_right(side: Side, sites: Collection[str]) -> bool:
    return not side.comparison.fault and all(map(side.hits.get, sites))
