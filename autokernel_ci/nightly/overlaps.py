"""A kernel for a site undoes those for the sites that it overlaps, so a night has to choose among them."""

import math
from collections.abc import Collection, Mapping

Overlaps = Mapping[str, Collection[str]]


def job_ratio(share: float, site_speedup: float) -> float:
    """The most that the job gains, by Amdahl's law."""
    return 1 / (1 - min(share, 1) * (1 - 1 / site_speedup))


def best_disjoint(ratios: Mapping[str, float], overlaps: Overlaps) -> list[str]:
    """Of these sites, those that do not overlap and save the most time between them."""
    if not ratios:
        return []
    site = max(ratios, key=lambda site: sum(other in ratios for other in overlaps.get(site, ())))
    rest = {other: ratio for other, ratio in ratios.items() if other != site}
    apart = {other: ratio for other, ratio in rest.items() if other not in overlaps.get(site, ())}
    choices = [[site, *best_disjoint(apart, overlaps)]]
    if apart != rest:
        choices.append(best_disjoint(rest, overlaps))
    return max(choices, key=lambda sites: math.fsum(1 - 1 / ratios[site] for site in sites))


def outdone(ratios: Mapping[str, float], overlaps: Overlaps) -> dict[str, list[str]]:
    """The sites that `best_disjoint` leaves out, each with the rivals that it keeps."""
    kept = best_disjoint(ratios, overlaps)
    return {site: [each for each in kept if each in overlaps.get(site, ())] for site in ratios.keys() - kept}


def why_outdone(rivals: Collection[str]) -> str:
    return f"it overlaps {' and '.join(rivals)}, with more to gain" if rivals else ""
