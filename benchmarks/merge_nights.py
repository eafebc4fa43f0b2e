"""Runs a default night on each job in a new repository, and merges what each night proposes.

python -m benchmarks.merge_nights JOB ... [--minutes 9] [--root FOLDER]

`python -m benchmarks.model_table JOB ... --root FOLDER` then times what was merged.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autokernel_ci.project.config import load_project
from benchmarks.jobs import JOBS
from benchmarks.night_repository import git, make_repository, start_night
from benchmarks.resized import resized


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


def night_and_merge(root: Path, job: str, minutes: float, arguments: Sequence[str] = ()) -> bool:
    """Whether the night ended well and all of its branches merged."""
    report, started = load_project(root).scratch("nights") / f"{job}.json", time.monotonic()
    status = start_night(root, minutes, report, job, *arguments).wait()
    print(f"{job}: exit status {status} after {time.monotonic() - started:.0f} s; see {report}", flush=True)
    try:
        improvements = json.loads(report.read_text())["improvements"]
    except (json.JSONDecodeError, KeyError):
        print("  the night gave no results", flush=True)
        return False
    if not improvements:
        print("  the night proposed nothing", flush=True)
    return merge(root, improvements) and status == 0


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=JOBS, metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--minutes", type=float, default=9, help="for each night")
    parser.add_argument("--root", type=Path, help="a new or empty folder; by default a temporary one")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--tiny", action="store_true", help="small models, for a trial on a CPU")
    options = parser.parse_args(arguments)
    root = (options.root or Path(tempfile.mkdtemp(prefix="autokernel-nights-"))).resolve()
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        parser.error(f"--root takes a new or empty folder, and {root} is neither")
    entries = {
        job: JOBS[job] | {"factory": resized(JOBS[job]["factory"], options.tiny)} for job in options.jobs
    }
    make_repository(root, entries)
    device = ["--device", options.device] if options.device else []
    succeeded = [night_and_merge(root, job, options.minutes, device) for job in entries]
    race = ["python -m benchmarks.model_table", *entries, "--root", str(root), *device]
    print("To time what was merged:", *race, *["--tiny"] * options.tiny)
    raise SystemExit(0 if all(succeeded) else 1)


if __name__ == "__main__":
    main()
