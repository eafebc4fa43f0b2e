"""Times the workloads of the project in the working directory, with our kernels and with their peers.

python -m benchmarks.model_table [WORKLOAD ...] [--contenders NAME ...] > table.md
"""

import argparse
import importlib.metadata
import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from autokernel_ci.measure.stats import CONFIDENCE, speedup
from autokernel_ci.project.config import Project, load_project
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.records import Speedup
from autokernel_ci.project.runs import replays
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from benchmarks.model_contender import OURS
from benchmarks.model_peers import PEERS
from benchmarks.model_process import ABSENT
from benchmarks.model_race import Entry, run_races

CONTENDERS = [*PEERS, OURS]
PACKAGES = ["torch", "triton", "transformers", "liger_kernel"]


def gain(entries: Mapping[str, Entry]) -> tuple[str, Speedup] | None:
    """The best peer, and ours over it."""
    times = {name: entry.times for name, entry in entries.items() if entry.times}
    ours = times.pop(OURS, None)
    if not (ours and times):
        return None
    best = min(times, key=lambda name: statistics.median(times[name]))
    return best, speedup(times[best], ours)


def row(workload: str, entries: Mapping[str, Entry]) -> str:
    ratio = "-"
    if found := gain(entries):
        ratio = f"{found[1].ratio:.2f}× {_interval(found[1])} over {found[0]}"
        if any(entry.failure and entry.failure.cell != ABSENT for entry in entries.values()):
            ratio += ", with a peer out"
    return _markdown([workload, *(_cell(name, entry) for name, entry in entries.items()), ratio])


def notes(workload: str, entries: Mapping[str, Entry]) -> Iterator[str]:
    for name, entry in entries.items():
        if entry.failure:
            yield f"- {workload}, {name}: {entry.failure.reason}"
        if entry.uncaptured:
            yield f"- {workload}, {name}: {entry.uncaptured}"
        if name == OURS and entry.times:
            sites = ", ".join(entry.sites) or "no binding engages, so this is the stock model"
            yield f"- {workload}, {name}: {sites}"


def _cell(name: str, entry: Entry) -> str:
    if entry.failure:
        return entry.failure.cell
    ms = speedup(entry.times, [1e3] * len(entry.times))
    marks = ", no graph" * bool(entry.uncaptured) + ", no binding" * (name == OURS and not entry.sites)
    return f"{ms.ratio:.{2 if ms.ratio < 10 else 1}f} {_interval(ms)} ({entry.peak / 2**30:.3g} GiB{marks})"


def _interval(estimate: Speedup) -> str:
    return f"±{math.log(estimate.high / estimate.low) / 2:.1%}"


def _markdown(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _versions() -> Iterator[str]:
    for package in PACKAGES:
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {package}"


def print_table(
    project: Project, workloads: Sequence[str], device: torch.device, options: argparse.Namespace
) -> bool:
    """Whether ours, if it was asked for, has a time at every workload."""
    names = [name for name in CONTENDERS if name in options.contenders]
    print(f"{device_slug(device)}, {', '.join(_versions())}.")
    print(f"A step in ms, its {CONFIDENCE:.0%} interval within this run, and its peak memory.\n")
    print(_markdown(["workload", *names, "ours over the best peer"]))
    print(f"|---{'|--:' * (len(names) + 1)}|", flush=True)
    results: dict[str, dict[str, Entry]] = {}
    for start in range(0, len(workloads), options.together):
        group = workloads[start : start + options.together]
        for race in run_races(project, group, names, str(device), options.limit, options.seconds):
            graphs = replays(project.config.workloads[race.workload].run)
            mark = (", CUDA graphs" if device.type == "cuda" else ", no graphs on a CPU") * graphs
            print(row(race.workload + mark, race.entries), flush=True)
            results[race.workload] = race.entries
    if ratios := [found[1].ratio for found in map(gain, results.values()) if found]:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean: {mean:.3f}×, over {len(ratios)} of {len(results)} workloads.")
    print("", *(note for item in results.items() for note in notes(*item)), sep="\n")
    return OURS not in names or all(entries[OURS].times for entries in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--seconds", type=float, default=20, help="of timing a workload; 10 rounds at least")
    parser.add_argument("--limit", type=float, default=360, help="seconds of compiling until one is dropped")
    parser.add_argument("--together", type=int, default=1, help="workloads to compile at once, if they fit")
    options = parser.parse_args()
    if options.together < 1:
        parser.error("--together is at least 1")
    try:
        project, device = load_project(Path.cwd()), choose_device(options.device)
        workloads = [name for only in options.workloads or [None] for name in project.workload_names(only)]
    except CannotRun as error:
        parser.error(str(error))
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    raise SystemExit(0 if print_table(project, workloads, device, options) else 1)


if __name__ == "__main__":
    main()
