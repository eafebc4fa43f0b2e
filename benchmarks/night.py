"""Runs a default night on a job in a new repository, and says what it tried and how busy it kept the card.

python -m benchmarks.night dit | lora [--minutes 7]
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pynvml

from autokernel_ci.project.results import read_results

JOBS = {
    "dit": 'run = "compile"',
    "lora": 'step = "train"\nautocast = "bfloat16"\noutputs = ["loss"]',
}
SAMPLE_SECONDS = 0.1
SAMPLES_A_COLUMN = 100  # of the timeline


def make_repository(folder: Path, job: str) -> None:
    (folder / "benchmarks").mkdir()
    for name in "jobs.py", "workloads.py":
        shutil.copy(Path(__file__).with_name(name), folder / "benchmarks")
    entry = f'[tool.autokernel.workloads.{job}]\nfactory = "benchmarks.jobs:{job}"\n{JOBS[job]}\n'
    (folder / "pyproject.toml").write_text(entry)
    person = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    for command in ["init", "--quiet"], ["add", "."], [*person, "commit", "--quiet", "-m", "Add a job"]:
        subprocess.run(["git", *command], cwd=folder, check=True)


def run_night(folder: Path, minutes: float) -> list[int]:
    """Returns samples of the percentage of time in which the first card ran a kernel, as NVML counts it."""
    pynvml.nvmlInit()
    card, busy = pynvml.nvmlDeviceGetHandleByIndex(0), []
    command = [sys.executable, "-m", "autokernel_ci", "nightly", "--minutes", str(minutes), "--json"]
    with (folder.parent / "report.json").open("w") as report:
        night = subprocess.Popen(command, cwd=folder, stdout=report)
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
    make_repository(folder, options.job)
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
