"""Names the sites in which a slower step spends its extra time."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from autokernel_ci.reporting.gate_report import Cause

MAX_CAUSES = 3
LEAST_SHARE = 0.2  # of the extra time
_Times = dict[str, Annotated[float, Field(ge=0, lt=1e15)]]


class SiteTimes(BaseModel):
    """One profile. A place is "Name path", and a stack is places on lines, outermost first."""

    calls: dict[str, int]  # by place
    device: _Times  # by stack
    host: _Times


def slower_sites(
    workload: str, base: Sequence[SiteTimes], head: Sequence[SiteTimes], added_us: float
) -> list[Cause]:
    """`added_us` is what the step lost. If the device's work does not explain that, the host's does."""
    # A place that is new, or is called more often, is the doing of the place that calls it.
    steady = {place for place, calls in head[0].calls.items() if base[0].calls.get(place) == calls}
    added: dict[str, float] = {}
    for clock in "device", "host":
        before, after = (_own_times([getattr(p, clock) for p in side], steady) for side in (base, head))
        added = {place: us - before.get(place, 0) for place, us in after.items()}
        if sum(max(us, 0) for us in added.values()) >= added_us / 2:
            break
    sites: dict[str, dict[str, float]] = defaultdict(dict)
    for place, us in added.items():
        name, _, path = place.partition(" ")
        sites[f"{workload}.{name}" if name else workload][path] = us
    causes = [
        Cause(site=site, paths=_main_paths(paths), added_us=sum(paths.values()))
        for site, paths in sites.items()
        if sum(paths.values()) >= LEAST_SHARE * added_us
    ]
    causes.sort(key=lambda cause: -cause.added_us)
    return [  # none is given more than the step lost, since a profile is the rougher figure
        cause.model_copy(update={"added_us": min(cause.added_us, added_us)})
        for cause in causes[:MAX_CAUSES]
        if cause.added_us >= causes[0].added_us / 3
    ]


def _own_times(profiles: Sequence[Mapping[str, float]], steady: set[str]) -> dict[str, float]:
    samples: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(profiles))
    for index, profile in enumerate(profiles):
        for stack, us in profile.items():
            owner = ""
            for place in stack.split("\n"):
                if place not in steady:
                    break
                owner = place
            samples[owner][index] += us
    return {place: statistics.quantiles(times, method="inclusive")[0] for place, times in samples.items()}


def _main_paths(paths: Mapping[str, float]) -> list[str]:
    ranked = sorted(paths, key=lambda path: -paths[path])
    return [path for path in ranked[:MAX_CAUSES] if path and paths[path] >= paths[ranked[0]] / 3]
