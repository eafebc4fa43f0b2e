"""Runs the real gate on unchanged code and on a planted slowdown, and counts its mistakes.

python benchmarks/gate_quality.py --device cuda --in-process --unchanged 20 --planted 10 --slowdown 0.05
python benchmarks/gate_quality.py --device cpu --unchanged 30 --planted 10 --slowdown 0.25 --neighbour 3
python benchmarks/gate_quality.py --device cpu --sizes --unchanged 10 --planted 5 --slowdown 0.5
python benchmarks/gate_quality.py --device cuda --llama
"""

import argparse
import contextlib
import ctypes
import json
import logging
import math
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.cli.context import held_device
from autokernel_ci.gate.processes import measuring_threads
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.gate.run import measure
from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.project.devices import choose_device
from autokernel_ci.reporting.gate_report import GateReport

HERE = Path(__file__).resolve().parent
SITE = "Norm"


def git(folder: Path, *arguments: str) -> None:
    identity = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid")
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def make_repository(folder: Path, source: str, name: str, extra: int) -> None:
    """The branches `unchanged` and `planted`, each one commit ahead of `main`."""
    factory = name.replace("-", "_")
    config = f'[tool.autokernel.workloads.{name}]\nfactory = "workloads.py:{factory}"\n'
    (folder / "pyproject.toml").write_text(config)
    git(folder, "init", "--initial-branch=main")
    planted = source.replace("EXTRA = 0", f"EXTRA = {extra}")
    for branch, text in (
        ("main", source),
        ("unchanged", source + "# A comment.\n"),
        ("planted", planted + "\n"),
    ):
        if branch != "main":
            git(folder, "switch", "--create", branch, "main")
        (folder / "workloads.py").write_text(text)
        git(folder, "add", ".")
        git(folder, "commit", "-m", branch)


def calibrate(device: torch.device, name: str, slowdown: float) -> tuple[int, float]:
    """The dial's setting, and its true effect: measured anew, on one model in this process."""
    factory = runpy.run_path(str(HERE / "gate_model.py"))[name]
    model, inputs = factory(device)
    inputs = inputs[0] if isinstance(inputs, list) else inputs  # the smallest size
    threads = torch.get_num_threads()
    for option, value in (-1, 1 << 30), (-3, 32 << 20):  # glibc's trim and mmap thresholds, as in the gate
        ctypes.CDLL(None).mallopt(option, value)
    torch.set_num_threads(measuring_threads(device))

    @torch.no_grad()
    def microseconds(extra: int) -> float:
        factory.__globals__["EXTRA"] = extra
        return min(time_step(lambda: model(*inputs), device)[0] for _ in range(4))

    def effect(extra: int, rounds: int) -> float:
        return statistics.median(microseconds(extra) / microseconds(0) for _ in range(rounds)) - 1

    most = len(model[0].spare)
    extra = most // 4
    for _ in range(5):
        extra = min(most, round(extra * slowdown / max(effect(extra, 15), slowdown / 4)))
    true = effect(extra, 60)
    torch.set_num_threads(threads)
    return extra, true


@contextlib.contextmanager
def neighbour(busy: bool) -> Iterator[None]:
    """Another program that works in bursts of random length, on the CPU and its caches."""
    program = (
        "import random, time\nwhile True:\n end = time.time() + random.uniform(0.05, 3)\n"
        " while time.time() < end: bytes(bytearray(1 << 24))\n time.sleep(random.uniform(0, 0.5))"
    )
    process = subprocess.Popen([sys.executable, "-c", program]) if busy else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def run_gate(folder: Path, device: str, in_process: bool) -> GateReport:
    if not in_process:
        command = [
            sys.executable,
            "-m",
            "autokernel_ci",
            "gate",
            "--base",
            "main",
            "--device",
            device,
            "--json",
        ]
        env = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        quiet = None if logging.root.level == logging.INFO else subprocess.DEVNULL
        done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=quiet)
        return GateReport.model_validate_json(done.stdout)
    report = GateReport()
    with held_device(device) as chosen:
        measure(report, Revisions.find(folder, "main"), chosen)
    report.conclude(accept_slowdown=False)
    return report


def one_run(folder: Path, branch: str, busy: bool, options: argparse.Namespace) -> dict[str, Any]:
    git(folder, "switch", branch)
    start = time.monotonic()
    with neighbour(busy):
        report = run_gate(folder, options.device, options.in_process)
    row: dict[str, Any] = {"kind": branch, "verdict": report.verdict, "neighbour": busy}
    row["seconds"] = round(time.monotonic() - start, 1)
    for subject in report.workloads:
        for step in subject.comparisons[:1]:
            row |= {"time": step.verdict, "ratio": round(step.ratio, 4), "pairs": step.pairs}
            row |= {"interval": [round(end, 4) for end in step.interval or ()], "step_us": round(step.base)}
        if sizes := [size for size in subject.comparisons if size.kind == "size"]:
            row["sizes"] = {
                size.name: [size.verdict, round(size.ratio, 3), round(size.base)] for size in sizes
            }
        row["sites"] = [cause.site.partition(".")[2] for cause in subject.causes]
    remarks = [
        report.error,
        *report.notes,
        *(text for s in report.workloads for text in (s.reason, *s.notes)),
    ]
    return row | {"remarks": list(filter(None, remarks))}


def summarise(rows: list[dict[str, Any]]) -> None:
    for kind in "unchanged", "planted":
        if runs := [row for row in rows if row["kind"] == kind]:
            seconds = [row["seconds"] for row in runs]
            verdicts = ", ".join(
                f"{n} {verdict}" for verdict, n in Counter(r["verdict"] for r in runs).items()
            )
            busy = sum(row["neighbour"] for row in runs)
            line = f"{kind}: {len(runs)} runs, {busy} with a neighbour: {verdicts}"
            if kind == "planted":
                named = sum(row["verdict"] == "regression" and row["sites"][:1] == [SITE] for row in runs)
                sizes = ", ".join(sorted({f"{row['true']:.1%}" for row in runs}))
                line += f"; {SITE} named first in {named}; true size {sizes}"
            print(f"{line}; median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--unchanged", type=int, default=20, help="runs on unchanged code")
    parser.add_argument("--planted", type=int, default=10, help="runs with the slowdown")
    parser.add_argument("--slowdown", type=float, default=0.05)
    parser.add_argument("--sizes", action="store_true", help="six sizes, of which only the smallest slows")
    parser.add_argument("--neighbour", type=int, default=0, metavar="N", help="a busy one in every Nth run")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run that would end later")
    parser.add_argument("--results", type=Path, help="append each run here, and count those already in it")
    parser.add_argument("--in-process", action="store_true", help="spare each run the command's own start")
    parser.add_argument("--llama", action="store_true", help="one run of the command on llama-prefill")
    parser.add_argument("--verbose", action="store_true")
    return parser.parse_args()


def series(folder: Path, options: argparse.Namespace) -> None:
    end = time.monotonic() + options.seconds
    saved = options.results.read_text() if options.results and options.results.exists() else ""
    rows = [json.loads(line) for line in saved.splitlines()]
    wanted = {"unchanged": options.unchanged, "planted": options.planted}
    done = Counter(row["kind"] for row in rows)
    name, extra, true = "sized" if options.sizes else "light", 0, 0.0
    if done["planted"] < options.planted:
        extra, true = calibrate(choose_device(options.device), name, options.slowdown)
        print(f"planted in {SITE}: {true:.2%} slower, measured in one process", flush=True)
    make_repository(folder, (HERE / "gate_model.py").read_text(), name, extra)
    while left := [kind for kind in wanted if done[kind] < wanted[kind]]:
        kind = min(left, key=lambda kind: done[kind] / wanted[kind])
        if time.monotonic() + max((row["seconds"] for row in rows[-3:]), default=0) > end:
            print("out of time; run it again with the same --results to carry on")
            break
        done[kind] += 1
        busy = bool(options.neighbour) and done[kind] % options.neighbour == 0
        rows.append(one_run(folder, kind, busy, options) | {"true": round(true, 4) * (kind == "planted")})
        print(json.dumps(rows[-1]), flush=True)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    summarise(rows)


def main() -> None:
    options = parse_options()
    if options.verbose:
        logging.basicConfig(level=logging.INFO, format="%(relativeCreated)7.0f ms  %(message)s")
    with tempfile.TemporaryDirectory() as folder:
        if options.llama:
            options.in_process = False
            make_repository(Path(folder), (HERE / "workloads.py").read_text(), "llama-prefill", 0)
            print(json.dumps(one_run(Path(folder), "unchanged", False, options)))
        else:
            series(Path(folder), options)


if __name__ == "__main__":
    main()
