"""The Markdown of a race: a row for each contender, and a summary with a row for each job."""

import math
import statistics
from collections.abc import Iterator, Mapping

from autokernel_ci.measure.stats import MIN_PAIRS, rough_speedup, speedup
from autokernel_ci.project.records import Speedup
from benchmarks.model_process import ABSENT
from benchmarks.model_race import Entry
from benchmarks.model_ways import has_fewer_bits, is_ours, is_peer

Entries = Mapping[str, Entry]  # by way
CONTENDERS_HEAD = (
    "| job | way | ms | over the fastest free way | peak GiB | error | notes |\n|---|---|--:|--:|--:|--:|---|"
)
SUMMARY_HEAD = "| job | eager | fastest free way | ours | ours over it |\n|---|--:|--:|--:|--:|"


def fastest_free_way(entries: Entries) -> str | None:
    timed = [way for way, entry in entries.items() if entry.times and is_peer(way)]
    return min(timed, key=lambda way: statistics.median(entries[way].times), default=None)


def our_way(entries: Entries) -> str | None:
    """The first that was asked for. To take the fastest of several would flatter it."""
    return next(filter(is_ours, entries), None)


def gain(entries: Entries, way: str | None) -> Speedup | None:
    """That way over the fastest free way, from the rounds in which both took part."""
    best = fastest_free_way(entries)
    if best is None or way is None or not entries[way].times:
        return None
    rounds = min(len(entries[best].times), len(entries[way].times))
    return _ratio(entries[best].times[:rounds], entries[way].times[:rounds])


def contender_rows(job: str, entries: Entries) -> Iterator[str]:
    for way, entry in entries.items():
        if entry.failure:
            yield _row(job, way, entry.failure.cell, "", "", "", entry.failure.reason)
            continue
        ratio = "the fastest" if way == fastest_free_way(entries) else _gain_cell(gain(entries, way))
        error = "" if entry.error is None else f"{entry.error:.1e}"
        yield _row(job, way, _time(entry), ratio, f"{entry.peak / 2**30:.3g}", error, _notes(way, entry))


def summary(results: Mapping[str, Entries]) -> Iterator[str]:
    yield SUMMARY_HEAD
    gains = []
    for job, entries in results.items():
        ours = our_way(entries)
        ratio = _gain_cell(found := gain(entries, ours))
        gains += [found] if found else []
        failures = {way: entry.failure for way, entry in entries.items() if entry.failure and is_peer(way)}
        if found and (out := [way for way, failure in failures.items() if failure.cell != ABSENT]):
            ratio += f", with {' and '.join(out)} out"
        ways = fastest_free_way(entries), ours
        cells = (f"{_time(entries[way])}, `{way}`" if way else ABSENT for way in ways)
        yield _row(job, _time(entries["eager"]) if "eager" in entries else ABSENT, *cells, ratio)
    if gains:
        mean = statistics.geometric_mean(found.ratio for found in gains)
        spread = math.hypot(*map(_spread, gains)) / len(gains)  # the jobs' errors are independent
        yield _row(
            f"geometric mean of {len(gains)} of {len(results)}", "", "", "", f"{mean:.3f}× ±{spread:.1%}"
        )


def _notes(way: str, entry: Entry) -> str:
    notes = ["it has fewer bits, so it does not count as a free way"] * has_fewer_bits(way)
    if is_ours(way):
        notes.append(", ".join(entry.sites) or "no kernel runs")
    if len(entry.times) < MIN_PAIRS:
        notes.append(f"far behind, so it took {len(entry.times)} turns")
    return "; ".join(notes)


def _ratio(before: list[float], after: list[float]) -> Speedup:
    return speedup(before, after) if len(before) >= MIN_PAIRS else rough_speedup(before, after)


def _time(entry: Entry) -> str:
    if entry.failure:
        return entry.failure.cell
    ms = _ratio(entry.times, [1e3] * len(entry.times))
    return f"{ms.ratio:.{2 if ms.ratio < 10 else 1}f}{_interval(ms)}"


def _gain_cell(found: Speedup | None) -> str:
    return f"{found.ratio:.2f}×{_interval(found)}" if found else ABSENT


def _interval(estimate: Speedup) -> str:
    return f" ±{_spread(estimate):.1%}" * (estimate.pairs >= MIN_PAIRS)


def _spread(estimate: Speedup) -> float:
    return math.log(estimate.high / estimate.low) / 2


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
