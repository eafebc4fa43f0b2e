"""Runs a default night on a job in a new repository, and says what it tried and how busy it kept the card.

python -m benchmarks.night JOB [--minutes 7]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import pynvml

from autokernel_ci.project.results import read_results
from benchmarks.jobs import JOBS
from benchmarks.night_repository import make_repository, start_night

SAMPLE_SECONDS = 0.1
SAMPLES_A_COLUMN = 100  # of the timeline


def run_night(folder: Path, minutes: float) -> list[int]:
    """Returns samples of the percentage of time in which the first card ran a kernel, as NVML counts it."""
    pynvml.nvmlInit()
    card, busy = pynvml.nvmlDeviceGetHandleByIndex(0), []
    night = start_night(folder, minutes, folder.parent / "report.json")
    while night.poll() is None:
        busy.append(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
        time.sleep(SAMPLE_SECONDS)
    print(f"{pynvml.nvmlDeviceGetName(card)}: exit status {night.returncode}")
    return busy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--minutes", type=float, default=7)
    options = parser.parse_args()
    (folder := Path(tempfile.mkdtemp(prefix="autokernel-night-"), options.job)).mkdir()
    make_repository(folder, {options.job: JOBS[options.job]})
    started = time.monotonic()
    busy = run_night(folder, options.minutes)
    seconds, report = time.monotonic() - started, json.loads((folder.parent / "report.json").read_text())
    timed = {
        path.parent.name: len({row.candidate for row in read_results(path)[1:] if row.latency_us})
        for path in folder.glob(".autokernel/sites/*/*/results.tsv")
    }
    for site in report.get("sites", []):
        print(f"{site['id']}: {timed.get(site['id'], 0)} timed; {site['outcome']}")
    columns = (busy[at : at + SAMPLES_A_COLUMN] for at in range(0, len(busy), SAMPLES_A_COLUMN))
    print("busy, in turn:", *(f"{statistics.mean(column):.0f}" for column in columns))
    print(f"{sum(timed.values())} distinct candidates in {seconds:.0f} s, busy {statistics.mean(busy):.0f}%")
    for workload in report.get("workloads", []):
        print(f"whole job: {workload['speedup']}, interval {workload['interval']}")
    print(f"The repository is {folder}")


if __name__ == "__main__":
    main()
