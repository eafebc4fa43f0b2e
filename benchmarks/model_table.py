"""Times jobs with what has been merged, and in the ways that a user could have for free.

python -m benchmarks.model_table [JOB[@BATCHxLENGTH][:WAY,...] ...] [--root FOLDER] > table.md

A JOB is a workload of the project in the working directory, or one of those in benchmarks/jobs.py.
`jobs` stands for all nine of those. A WAY joins switches, as in nomask+whole+graph.
"""

import argparse
import importlib.metadata
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from autokernel_ci.measure.stats import CONFIDENCE
from autokernel_ci.project.config import Project, load_project
from autokernel_ci.project.devices import choose_device
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from benchmarks.jobs import JOBS
from benchmarks.model_plan import Plan, read_plan
from benchmarks.model_race import run_races
from benchmarks.model_report import CONTENDERS_HEAD, Entries, contender_rows, summary
from benchmarks.model_ways import SWITCHES, is_ours

PACKAGES = ["torch", "triton", "transformers", "peft", "diffusers", "liger_kernel"]


def _versions() -> Iterator[str]:
    for package in PACKAGES:
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {package}"


def print_tables(plans: Sequence[Plan], device: torch.device, options: argparse.Namespace) -> bool:
    """Whether every job has a time, and so has ours wherever it was asked for."""
    print(f"{device_slug(device)}, {', '.join(_versions())}.")
    print(f"Times are of one step. Intervals are {CONFIDENCE:.0%}, within this run.")
    if options.tiny:
        print("The models are tiny, so these times say nothing of the real jobs.")
    if device.type != "cuda":
        print("On a CPU, `graph` does nothing.")
    print(f"\n{CONTENDERS_HEAD}", flush=True)
    results: dict[str, Entries] = {}
    for start in range(0, len(plans), options.together):
        group = plans[start : start + options.together]
        for race in run_races(group, str(device), options.limit, options.seconds):
            print(*contender_rows(race.name, race.entries), sep="\n", flush=True)
            results[race.name] = race.entries
    print("", *summary(results), sep="\n")
    timed = [{way: bool(entry.times) for way, entry in entries.items()} for entries in results.values()]
    return all(any(ways.values()) and all(ways[way] for way in filter(is_ours, ways)) for ways in timed)


def read_plans(options: argparse.Namespace) -> list[Plan]:
    project = load_project(Path.cwd())
    if options.root:
        if not options.root.is_dir():
            raise ValueError(f"--root: there is no folder {options.root}")
        project = Project(project.folder, project.config.model_copy(update={"root": str(options.root)}))
    given = options.jobs or project.workload_names()
    arguments = [each for argument in given for each in (JOBS if argument == "jobs" else [argument])]
    plans = [read_plan(argument, project, options.contenders, options.tiny) for argument in arguments]
    if len({plan.name for plan in plans}) < len(plans):
        raise ValueError("name each job once at each size")
    return plans


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="switches:\n" + "\n".join(f"  {name:10}{meaning}" for name, meaning in SWITCHES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="by default, the project's workloads")
    parser.add_argument("--contenders", nargs="+", default=[], metavar="WAY", help="for jobs that name none")
    parser.add_argument("--root", type=Path, help="the folder that holds kernels/; by default the project's")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--tiny", action="store_true", help="small models, for a trial on a CPU")
    parser.add_argument("--seconds", type=float, default=20, help="of timing a job; 10 rounds at least")
    parser.add_argument("--limit", type=float, default=360, help="seconds of compiling until one is dropped")
    parser.add_argument("--together", type=int, default=1, help="jobs to compile at once, if they fit")
    options = parser.parse_args(arguments)
    if options.together < 1:
        parser.error("--together is at least 1")
    try:
        plans, device = read_plans(options), choose_device(options.device)
    except (CannotRun, ValueError) as error:
        parser.error(str(error))
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    raise SystemExit(0 if print_tables(plans, device, options) else 1)


if __name__ == "__main__":
    main()
