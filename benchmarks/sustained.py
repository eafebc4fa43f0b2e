"""Checks `verify` from outside: a workload with and without its kernels, each running for seconds on end.

python benchmarks/sustained.py WORKLOAD
"""

import sys
import time
from pathlib import Path

import autokernel_ci
from autokernel_ci.project.config import load_project
from autokernel_ci.project.devices import choose_device, synchronize
from autokernel_ci.project.workload import Workload, load_workload


def milliseconds(workload: Workload, seconds: float) -> float:
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        workload.reset()
        workload.step()
        synchronize(workload.device)
        steps += 1
    return 1e3 * (time.perf_counter() - start) / steps


if __name__ == "__main__":
    loaded = load_workload(load_project(Path.cwd()), sys.argv[1], choose_device(None))
    for _ in range(2):
        for change in autokernel_ci.remove, autokernel_ci.apply:
            change(loaded.model)
            milliseconds(loaded, 1)
            print(f"{change.__name__}: {milliseconds(loaded, 2):.2f} ms", autokernel_ci.hits(loaded.model))
