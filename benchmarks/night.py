"""Runs a default night on each job in a new repository, says what it tried, and merges what it proposes.

python -m benchmarks.night JOB ... [--minutes 7] [--run compile] [--root FOLDER]

A JOB is one of those in benchmarks/jobs.py, or a workload of the project in the working directory.
`python -m benchmarks.model_table JOB ... --root FOLDER` then times what was merged.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import pynvml
import torch

from autokernel_ci.project.config import load_project
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.results import read_results
from autokernel_ci.project.runs import Run
from benchmarks.model_plan import known_jobs
from benchmarks.night_repository import git, make_repository, start_night
from benchmarks.resized import resized

SAMPLE_SECONDS = 0.1
SAMPLES_A_COLUMN = 100  # of the timeline


def watch_card(night: subprocess.Popen[bytes], device: torch.device) -> None:
    """Prints the percentage of the night in which the card ran a kernel, as NVML counts it."""
    pynvml.nvmlInit()
    card, busy = pynvml.nvmlDeviceGetHandleByIndex(device.index), []
    while night.poll() is None:
        busy.append(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
        time.sleep(SAMPLE_SECONDS)
    columns = (busy[at : at + SAMPLES_A_COLUMN] for at in range(0, len(busy), SAMPLES_A_COLUMN))
    timeline = " ".join(f"{statistics.mean(column):.0f}" for column in columns)
    print(f"{pynvml.nvmlDeviceGetName(card)}: busy {statistics.mean(busy):.0f}%; in turn, {timeline}")


def print_work(root: Path, job: str, report: dict[str, Any]) -> None:
    timed = {
        path.parent.name: len({row.candidate for row in read_results(path)[1:] if row.latency_us})
        for path in root.glob(f".autokernel/sites/*/{job}.*/results.tsv")
    }
    for site in report.get("sites", []):
        print(f"  {site['id']}: {timed.get(site['id'], 0)} timed; {site['outcome']}")
    print(f"  {sum(timed.values())} distinct candidates were timed")
    for workload in report.get("workloads", []):
        print(f"  whole job: {workload['speedup']}, interval {workload['interval']}")


def merge(root: Path, improvements: Sequence[dict[str, Any]]) -> bool:
    """Whether every branch merged. One that does not is left out."""
    all_merged = True
    for improvement in improvements:
        branch = improvement["branch"]
        try:
            git(root, "merge", "--no-edit", branch)
        except subprocess.CalledProcessError:
            git(root, "reset", "--merge")
            print(f"  could not merge {branch}", flush=True)
            all_merged = False
        else:
            print(f"  merged {branch}, which the night timed at {improvement['speedup']:.3f}×", flush=True)
    return all_merged


def night_and_merge(root: Path, job: str, minutes: float, device: torch.device) -> bool:
    """Whether the night ended well and all of its branches merged."""
    path, started = load_project(root).scratch("nights") / f"{job}.json", time.monotonic()
    night = start_night(root, minutes, path, job, "--device", str(device))
    if device.type == "cuda":
        watch_card(night, device)
    status = night.wait()
    print(f"{job}: exit status {status} after {time.monotonic() - started:.0f} s; see {path}", flush=True)
    try:
        improvements = (report := json.loads(path.read_text()))["improvements"]
    except (json.JSONDecodeError, KeyError):
        print("  the night gave no results", flush=True)
        return False
    print_work(root, job, report)
    if not improvements:
        print("  the night proposed nothing", flush=True)
    return merge(root, improvements) and status == 0


def main(arguments: Sequence[str] | None = None) -> None:
    known = known_jobs(load_project(Path.cwd()))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=known, metavar="JOB", help=", ".join(known))
    parser.add_argument("--minutes", type=float, default=7, help="for each night")
    parser.add_argument("--run", choices=get_args(Run), help="how the jobs run today; by default, as written")
    parser.add_argument("--root", type=Path, help="a new or empty folder; by default a temporary one")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--tiny", action="store_true", help="small models, for a trial on a CPU")
    options = parser.parse_args(arguments)
    root = (options.root or Path(tempfile.mkdtemp(prefix="autokernel-nights-"))).resolve()
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        parser.error(f"--root takes a new or empty folder, and {root} is neither")
    entries = {
        job: known[job]
        .model_copy(update={"factory": resized(known[job].factory, options.tiny), "run": options.run})
        .model_dump(by_alias=True, exclude_defaults=True, exclude_none=True)
        for job in options.jobs
    }
    make_repository(root, entries)
    device = choose_device(options.device)
    succeeded = [night_and_merge(root, job, options.minutes, device) for job in entries]
    race = ["python -m benchmarks.model_table", *entries, "--root", str(root), "--device", str(device)]
    print("To time what was merged:", *race, *["--tiny"] * options.tiny)
    raise SystemExit(0 if all(succeeded) else 1)


if __name__ == "__main__":
    main()
