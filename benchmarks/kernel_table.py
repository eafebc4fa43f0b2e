"""Times the starters at their defaults, beside their peers and the floor.

python -m benchmarks.kernel_table [forward] [untuned] [backward] [--family NAME ...]
"""

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import math
import multiprocessing
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

from autokernel_ci.measure.stats import speedup
from autokernel_ci.profiling.ceilings import roofline
from autokernel_ci.profiling.families import family_named
from autokernel_ci.project.library import starter_path
from autokernel_ci.project.records import Roofline, Speedup
from autokernel_ci.runtime.kernel_file import load_kernel
from autokernel_ci.runtime.tensors import count_bytes, leaves
from benchmarks.kernel_cases import TABLES, Row
from benchmarks.kernel_clock import Call, Contender, time_in_turns
from benchmarks.kernel_peers import liger_autotuners, liger_peers, torch_peers

OURS = {"Triton": "triton", "CUDA": "cuda"}
COLUMNS = ("eager", "fused op", "compile", "Liger", *OURS)
SLICES = 8  # in which Liger's autotuned configurations are compiled


@dataclass(frozen=True)
class Result:
    row: Row
    line: Roofline
    times: dict[str, list[float]]

    def fastest(self, names: Sequence[str]) -> list[float]:
        return min((self.times[name] for name in names if name in self.times), key=statistics.median)

    @property
    def gain(self) -> Speedup:
        """Of the better of our backends over the best peer."""
        return speedup(self.fastest([name for name in COLUMNS if name not in OURS]), self.fastest(list(OURS)))

    def __str__(self) -> str:
        gain, cells = self.gain, []
        for name in COLUMNS:
            us = statistics.median(self.times[name]) if name in self.times else None
            cells.append("" if us is None else _microseconds(us))
        floor = self.line.floor_us
        bound = ["", ""] if self.row.backward else [_microseconds(floor), f"{floor / gain.after_us:.0%}"]
        ratio = f"{gain.ratio:.2f}× ±{math.log(gain.high / gain.low) / 2:.1%}"
        return _markdown([self.row.family, str(self.row), *cells, ratio, *bound])


def _microseconds(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _markdown(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


@functools.cache
def _starter(family: str, backend: str, backward: bool) -> ModuleType | None:
    path = starter_path(family, backend, backward)
    return load_kernel(path) if path else None


def ours(row: Row, args: list[Any]) -> dict[str, Contender]:
    starters = {name: _starter(row.family, backend, row.backward) for name, backend in OURS.items()}
    return {
        name: Contender(starter.kernel_fn, args)
        for name, starter in starters.items()
        if starter and starter.supports(*args)
    }


def check(row: Row, args: list[Any], contenders: dict[str, Contender]) -> None:
    """No time is printed for a wrong result or gradient. The judge is far stricter."""
    tolerance, stream = torch.finfo(torch.bfloat16).eps, torch.cuda.current_stream()
    if row.family == "cross_entropy":  # in bf16, random logits give the same loss whatever the targets
        args = [*args, True]
    wide = [
        a.detach().float().requires_grad_(a.requires_grad)
        if isinstance(a, Tensor) and a.is_floating_point()
        else a
        for a in args
    ]
    reference = Call(Contender(family_named(row.family).reference, wide), stream)
    for name, contender in contenders.items():
        call = Call(Contender(contender.function, args), stream)
        reference.gradients = [gradient.float() for gradient in call.gradients]
        for value, exact in zip(leaves(Tensor, call()), leaves(Tensor, reference()), strict=True):
            error = ((value - exact).norm() / exact.norm()).item()
            if not error < (1e-5 if value.dtype == torch.float32 else tolerance):
                raise SystemExit(f"the {name} {row.family} starter is off by {error:.2g} at {row}")


def measure(row: Row) -> Result:
    args, family = row.arguments(), family_named(row.family)
    contenders = ours(row, args)
    check(row, args, contenders)
    liger = {f"Liger {form}": peer for form, peer in enumerate(liger_peers(row.family, args))}
    times = time_in_turns(contenders | torch_peers(row.family, args) | liger)
    if liger:
        times["Liger"] = min((times.pop(name) for name in liger), key=statistics.median)
    nbytes = count_bytes([args, family.reference(*args)])
    line = roofline(family.flops(*args), nbytes, torch.bfloat16, args[0].device)
    return Result(row, line, times)


def fill_caches(job: tuple[Row, str, int]) -> None:
    """Compiles ahead, beside other processes. What is tuned here, on a busy GPU, is thrown away."""
    row, whose, part = job
    for autotuner in liger_autotuners() if whose == "Liger" else ():
        autotuner.configs = vars(autotuner).setdefault("every_config", autotuner.configs)[part::SLICES]
        autotuner.cache.clear()
    with contextlib.suppress(Exception):  # no tile of a slice may fit, and a real fault comes back when timed
        _call_once(row, whose)
    torch.cuda.empty_cache()


def _call_once(row: Row, whose: str) -> None:
    args = row.arguments()
    if whose == "Liger":
        contenders = list(liger_peers(row.family, args))
    else:
        contenders = list((ours(row, args) if whose == "ours" else torch_peers(row.family, args)).values())
    for contender in contenders:
        Call(contender, torch.cuda.current_stream())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", default=["forward"])
    parser.add_argument("--family", nargs="+", help="only these rows")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"the tables are {', '.join(TABLES)}, not {', '.join(sorted(unknown))}")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that asking leaves this process fit to fork
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    tables = {
        name: [row for row in TABLES[name] if not options.family or row.family in options.family]
        for name in options.tables
    }
    torch._inductor.config.autotune_local_cache = False
    torch._inductor.config.compile_threads = 1
    rows = [row for table in tables.values() for row in table]
    jobs = [(row, whose, 0) for whose in ("ours", "torch", "Liger") for row in rows]
    mlps = [row for row in rows if row.family == "fused_mlp"]
    jobs = [(row, "Liger", part) for row in mlps for part in range(1, SLICES)] + jobs
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count() or 1, 16)) as pool:
        pool.map(fill_caches, jobs, chunksize=1)

    packages = ["torch", "triton", "liger_kernel"]
    if importlib.util.find_spec(packages[-1]) is None:
        print(f"{packages.pop()} is not installed, so a peer is missing and the ratios are too high.")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{torch.cuda.get_device_name()}, {versions}. Times are in µs.")
    for name, table in tables.items():
        header = ["family", "case", *COLUMNS, "over the best peer", "floor", "of the ceiling"]
        print(f"\n{name}\n\n{_markdown(header)}\n|---|---{'|--:' * (len(header) - 2)}|")
        gains = []
        for result in map(measure, table):
            print(result, flush=True)
            gains.append(result.gain.ratio)
        if gains:
            print(f"\nGeometric mean: {statistics.geometric_mean(gains):.3f}×")


if __name__ == "__main__":
    main()
