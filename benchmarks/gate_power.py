"""Simulates the gate's decision rule under hostile noise, and prints how often it gives each verdict.

python benchmarks/gate_power.py [RUNS]
"""

import random
import sys
from collections import Counter
from collections.abc import Callable
from math import exp

from autokernel_ci.gate.rule import Limit, Pair, SequentialTest, pair_figures

THRESHOLD = 0.03
TURNS = 8  # of each side in a pair
# Each gives one process's bias, and then what is added to each of its turns, as logarithms.
Noise = Callable[[random.Random], tuple[float, list[float]]]


def quiet(rng: random.Random) -> tuple[float, list[float]]:
    """Processes differ by 0.5%, and turns by 1%."""
    return rng.gauss(0, 0.005), [rng.gauss(0, 0.01) for _ in range(TURNS)]


def skewed(rng: random.Random) -> tuple[float, list[float]]:
    """A process is slow by an exponential 2%, a turn by 3%, and one turn in ten stalls by half."""
    turns = [rng.expovariate(1 / 0.03) + 0.4 * (rng.random() < 0.1) for _ in range(TURNS)]
    return rng.expovariate(1 / 0.02), turns


def drifting(rng: random.Random) -> tuple[float, list[float]]:
    """Processes differ by 1%, and turns by 1%. The machine's own drift is added by `pair`."""
    return rng.gauss(0, 0.01), [rng.gauss(0, 0.01) for _ in range(TURNS)]


def bimodal(rng: random.Random) -> tuple[float, list[float]]:
    """Half of all processes get a placement that is 14% slower, and a turn in three a 5% slower clock."""
    turns = [rng.gauss(0, 0.002) + 0.05 * (rng.random() < 1 / 3) for _ in range(TURNS)]
    return 0.13 * (rng.random() < 0.5), turns


NOISES: dict[str, Noise] = {noise.__name__: noise for noise in (quiet, skewed, drifting, bimodal)}


def pair(rng: random.Random, noise: Noise, slowdown: float) -> tuple[float, float]:
    """Turns in the gate's order. A drifting machine slows by 1% a turn, and wanders by 2%."""
    sides = [noise(rng), noise(rng)]
    times: list[list[float]] = [[], []]
    order, machine = rng.sample([0, 1], 2), 0.0
    for side in [*order, *reversed(order)] * (TURNS // 2):
        machine += rng.gauss(0.01, 0.02) if noise is drifting else 0
        bias, turns = sides[side]
        times[side].append(exp(machine + bias + turns[len(times[side])]) * (1 + slowdown * side))
    return pair_figures(*times)


def verdict(rng: random.Random, noise: Noise, slowdown: float, comparisons: int) -> tuple[str, int]:
    """With the pairs that it took. Only the first comparison has the slowdown."""
    evidence = SequentialTest({str(index): Limit(THRESHOLD) for index in range(comparisons)})
    while not evidence.is_done:
        drawn: Pair = {name: pair(rng, noise, slowdown * (name == "0")) for name in evidence.limits}
        evidence.add([drawn])
    decisions = set(map(evidence.decision, evidence.limits))
    return next(v for v in ("regression", "inconclusive", "pass") if v in decisions), len(evidence.pairs)


def rates(noise: str, slowdown: float, runs: int, comparisons: int = 1) -> Counter[str]:
    rng = random.Random(f"{noise} {slowdown} {comparisons}")
    return Counter(verdict(rng, NOISES[noise], slowdown, comparisons)[0] for _ in range(runs))


def main(runs: int) -> None:
    slowdowns = (0, 0.02, 0.04, 0.05, 0.1, 0.25)
    print("| noise | none, 10 comparisons | none | " + " | ".join(f"{s:.0%}" for s in slowdowns[1:]) + " |")
    print("|---|" + "--:|" * (len(slowdowns) + 1))
    for noise in NOISES:
        counts = [rates(noise, 0, runs, 10), *(rates(noise, slowdown, runs) for slowdown in slowdowns)]
        cells = [f"{100 * c['regression'] / runs:.1f} / {100 * c['inconclusive'] / runs:.0f}" for c in counts]
        print(f"| {noise} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
