"""Decides which site gets the next minutes, by Amdahl's law."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from autokernel_ci.profiling.sites import Profile, Site, holds_layers
from autokernel_ci.project.formatting import percent
from autokernel_ci.project.plans import NO_TIME

MIN_SECONDS = 60.0  # a site gets this much even if its fair share is less
LEAST_SECONDS = {"cuda": 10.0, "cpu": 0.0}  # a shorter turn would end before a kernel has compiled


@dataclass
class Scheduler:
    profile: Profile
    obstacle: Callable[[Site], str]
    min_speedup: float
    replaced: set[str] = field(default_factory=set)  # sites with a kernel, whose nested sites no longer run
    least_seconds: float = 0
    assigned: str = ""  # a site that a plan has given a turn, whatever this profile says of it
    skipped: dict[str, str] = field(default_factory=dict)

    def potential(self, site: Site) -> float:
        """The share of a step that would go if the site ran at the device's ceiling.

        A kernel that the compiler has fused with the site's neighbours would still run, for their sake.
        """
        at_ceiling = (
            0 if self.profile.launch_bound else min(site.roofline.floor_us / max(site.time_us, 1e-9), 1)
        )
        return self.profile.cost_of(site.id, outside=self.replaced) * max(1 - site.fused - at_ceiling, 0)

    def priority(self, site: Site) -> float:
        """A parent's potential holds its children's, and is the harder to reach the deeper they go."""
        below = (len(stack) - 1 - stack.index(site.id) for stack in self.profile.cost if site.id in stack)
        regions = {other.id for other in self.profile.sites if other.target.pattern} - self.skipped.keys()
        inside = not self.profile.cost_of(site.id, outside=regions)  # the region goes first, and may cover it
        return self.potential(site) / (1 if site.family else 1 + max(below, default=0)) / (1 + inside)

    def depth(self, site: Site) -> int:
        return min((stack.index(site.id) for stack in self.profile.cost if site.id in stack), default=0)

    def enclosing_twins(self, site: Site) -> list[Site]:
        """The sites of its own family that it runs inside. An eager profile cannot tell that of a region."""
        stacks = (stack for stack in self.profile.cost if site.id in stack and not site.target.pattern)
        outer = {other for stack in stacks for other in stack[: stack.index(site.id)]}
        return [other for other in self.profile.sites if other.id in outer and other.family == site.family]

    def turns(
        self, sites: Sequence[Site], deadline: float, most_seconds: float
    ) -> Iterator[tuple[Site, float]]:
        """For an agent that writes kernels: each site with its seconds, best first as things then stand."""
        waiting = list(sites)
        while waiting := self.worth_a_turn(waiting):
            if self.is_too_late(waiting, deadline):
                return
            left = deadline - time.monotonic()
            site = max(waiting, key=self.priority)
            fair = left * self.priority(site) / sum(map(self.priority, waiting)) if waiting[1:] else left
            waiting = [other for other in waiting if other is not site]
            yield site, min(max(fair, MIN_SECONDS), most_seconds, left)

    def is_too_late(self, sites: Sequence[Site], deadline: float) -> bool:
        """If so, these sites go into `skipped`."""
        if is_late := not self.assigned and deadline - time.monotonic() <= self.least_seconds:
            self.skipped |= dict.fromkeys((site.id for site in sites), NO_TIME)
        return is_late

    def worth_a_turn(self, sites: list[Site]) -> list[Site]:
        """The others go into `skipped`."""
        for site in (site for site in sites if site.id != self.assigned):
            if reason := self.obstacle(site) or _too_large(site) or self._too_small(site):
                self.skipped[site.id] = reason
        return [site for site in sites if site.id not in self.skipped]

    def _too_small(self, site: Site) -> str:
        share, potential = self.profile.cost_of(site.id, outside=self.replaced), self.potential(site)
        if not share and self.profile.cost_of(site.id):
            return "it runs only inside a site that has a kernel"
        if potential > 0 and 1 - potential <= 1 / self.min_speedup:
            return ""
        if site.fused * share * self.min_speedup > self.min_speedup - 1:
            return f"torch.compile fuses it, so a kernel would save only about {percent(potential)} of a step"
        if potential < 0.0005 < share:
            return "it runs at the device's ceiling already"
        return f"even at the device's ceiling, it would save only {percent(potential)} of a step"


def _too_large(site: Site) -> str:
    return "it holds a stack of layers, which are sites of their own" * holds_layers(site.original)
