"""fast_p: the share of all of a level's problems that are solved with a speedup above p."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from autokernel_ci.interop.kernelbench.results import ProtocolResult, Result

THRESHOLDS = (0, 1, 1.1, 1.25, 1.5, 2, 3, 5)
LEVEL_SIZES = {1: 100, 2: 100, 3: 50, 4: 20}  # a source may hold only some of a level
BASELINES = {"eager": "speedup", "compile": "speedup_vs_compile"}
Shares = dict[str, dict[str, dict[str, float | None]]]  # by protocol, baseline and p


@dataclass(frozen=True)
class Score:
    device: str
    agent: str
    level: int
    problems: int
    statuses: dict[str, int]  # with "missing", for problems that have no result
    fast_p: Shares  # of solutions that launch a kernel of their own
    no_kernel: int  # the others that pass KernelBench's protocol
    no_kernel_fast_p: Shares
    notes: list[str]


def scores(results: Sequence[Result]) -> list[Score]:
    groups = defaultdict(list)
    for result in results:
        groups[result.device, result.agent, result.level].append(result)
    found = []
    for key, group in sorted(groups.items()):
        problems = max(len(group), LEVEL_SIZES.get(key[2], 0), *(result.level_size for result in group))
        statuses = {**Counter(str(result.status) for result in group), "missing": problems - len(group)}
        own, plain = ([result for result in group if result.own_kernel is kind] for kind in (True, False))
        shares = _shares(own, problems), len(plain), _shares(plain, problems)
        found.append(Score(*key, problems, statuses, *shares, _notes(group)))
    return found


def _notes(results: Sequence[Result]) -> list[str]:
    """What a share does not show: gaps that count against it, and results that are not alike."""
    right = [r for r in results if r.kernelbench and r.kernelbench.correctness == "PASS"]
    notes = []
    if unjudged := sum(result.strict is None for result in right):
        notes.append(f"Right solutions that our judge could not take, which count against it: {unjudged}.")
    for baseline, field in BASELINES.items():
        if 0 < (untimed := sum(getattr(r.kernelbench, field) is None for r in right)) < len(right):
            notes.append(f"Right solutions with no time against {baseline}, which count as slow: {untimed}.")
    used = defaultdict(set)
    for result in filter(lambda result: result.is_done, results):
        model = {"model": result.cost.model} if result.cost and result.cost.model else {}
        for name, version in (result.software | model).items():
            used[name].add(version)
    mixed = [
        f"{name} {' and '.join(sorted(kinds))}" for name, kinds in sorted(used.items()) if len(kinds) > 1
    ]
    return notes + [f"The results are a mix of {'; '.join(mixed)}."] * bool(mixed)


def _shares(results: Sequence[Result], problems: int) -> Shares:
    protocols = {"kernelbench": [r.kernelbench for r in results], "strict": [r.strict for r in results]}
    return {
        protocol: {name: _fast_p(findings, field, problems) for name, field in BASELINES.items()}
        for protocol, findings in protocols.items()
    }


def _fast_p(findings: Sequence[ProtocolResult | None], field: str, problems: int) -> dict[str, float | None]:
    """A share is None if there are right solutions and none was timed against this baseline."""
    speedups = [getattr(found, field) for found in findings if found and found.correctness == "PASS"]
    shares: dict[str, float | None] = {"0": len(speedups) / problems}
    for p in THRESHOLDS[1:]:
        faster = sum(speedup is not None and speedup > p for speedup in speedups)
        shares[f"{p:g}"] = faster / problems if any(speedups) or not speedups else None
    return shares
