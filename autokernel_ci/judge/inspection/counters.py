"""Runs Nsight Compute, and boils its counters down to a few lines that name each kernel's bottleneck."""

import contextlib
import csv
import math
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autokernel_ci.judge.inspection.resources import short_name

MAX_LAUNCHES = 8
_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
_STALLS = {
    "long_scoreboard": "global memory",
    "short_scoreboard": "shared memory or special functions",
    "barrier": "barriers",
    "math_pipe_throttle": "a busy maths pipe",
    "mio_throttle": "the shared memory queue",
    "lg_throttle": "the global memory queue",
    "wait": "dependent instructions",
    "no_instruction": "instruction fetch",
    "not_selected": "other warps' turns",
}
METRICS = {
    "ns": "gpu__time_duration.sum",
    "DRAM": f"dram__throughput.{_OF_PEAK}",
    "L2": f"lts__throughput.{_OF_PEAK}",
    "L1 and shared": f"l1tex__throughput.{_OF_PEAK}",
    "compute": f"sm__throughput.{_OF_PEAK}",
    "tensor cores": f"sm__pipe_tensor_cycles_active.{_OF_PEAK}",
    "achieved": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "theoretical": "sm__maximum_warps_per_active_cycle_pct",
    "waves": "launch__waves_per_multiprocessor",
    "latency": "smsp__average_warp_latency_per_inst_issued.ratio",
    "conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "load sectors": "l1tex__average_t_sectors_per_request_pipe_lsu_mem_global_op_ld.ratio",
    "store sectors": "l1tex__average_t_sectors_per_request_pipe_lsu_mem_global_op_st.ratio",
    "load use": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
    "store use": "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct",
    **{stall: f"smsp__average_warps_issue_stalled_{stall}_per_issue_active.ratio" for stall in _STALLS},
}
OPTIONS = (
    *("--clock-control", "none", "--profile-from-start", "off", "--launch-count", str(MAX_LAUNCHES)),
    *("--csv", "--print-units", "base", "--metrics", ",".join(METRICS.values())),
)
_UNITS = ("DRAM", "L2", "L1 and shared", "compute")


@dataclass
class Launch:
    name: str
    shape: str
    values: dict[str, float] = field(default_factory=lambda: defaultdict(lambda: math.nan))  # keys of METRICS


def measure(command: Sequence[str], env: Mapping[str, str]) -> str:
    """`command` turns the CUDA profiler on around the launches to be measured."""
    program = shutil.which("ncu") or shutil.which("/usr/local/cuda/bin/ncu")
    if not program:
        return (
            "No counters: ncu was not found. Install Nsight Compute under /usr or /opt, and put it on PATH."
        )
    done = subprocess.run(
        [program, *OPTIONS, *command],
        env={**env, "LC_ALL": "C"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    return counters_report(done.stdout + done.stderr)


def counters_report(output: str) -> str:
    if launches := read_launches(output):
        cut = [f"Only the first {MAX_LAUNCHES} launches are measured."] * (len(launches) >= MAX_LAUNCHES)
        return "\n".join([*map(_describe, launches), *cut])
    if "ERR_NVGPUCTRPERM" in output:
        return (
            "No counters: the driver keeps them for administrators, and the sandbox has no privileges. "
            "Load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0."
        )
    lines = [line for line in output.splitlines() if line.strip() and not line.startswith("==PROF==")]
    errors = [line.removeprefix("==ERROR== ") for line in lines if line.startswith("==ERROR==")]
    said = " ".join([*errors[:2], *(line for line in lines[-3:] if not line.startswith("==ERROR=="))])[:400]
    return f"No counters: ncu measured nothing ({said}). Check that it supports this driver."


def read_launches(output: str) -> list[Launch]:
    """From ncu's CSV, which has a row for each metric of each launch."""
    keys = {metric: key for key, metric in METRICS.items()}
    table = output[max(output.find('"ID","Process ID"'), 0) :].splitlines()
    launches: dict[str, Launch] = {}
    for row in csv.DictReader(line for line in table if line.startswith('"')):
        if key := keys.get(row.get("Metric Name", "")):
            shape = f"grid {row['Grid Size']}, block {row['Block Size']}"
            launch = launches.setdefault(row["ID"], Launch(short_name(row["Kernel Name"]), shape))
            with contextlib.suppress(ValueError):  # "n/a" on a card that lacks the counter
                launch.values[key] = float(row["Metric Value"].replace(",", ""))
    return list(launches.values())


def _describe(launch: Launch) -> str:
    v = launch.values
    busy = ", ".join(f"{unit} {v[unit]:.0f}%" for unit in (*_UNITS, "tensor cores"))
    stalls = ", ".join(f"{_STALLS[name]} {share:.0%} ({name})" for name, share in _top_stalls(v))
    accesses = [
        f"{kind}s {v[f'{kind} sectors']:.1f} sectors a request, {v[f'{kind} use']:.0f}% of their bytes used"
        for kind in ("load", "store")
        if v[f"{kind} sectors"] > 0 and v[f"{kind} use"] > 0
    ]
    lines = [
        f"{launch.name}: {v['ns'] / 1e3:.1f} µs, {launch.shape}. Bottleneck: {_bottleneck(v)}.",
        f"  of peak: {busy}",
        f"  occupancy {v['achieved']:.0f}% of a possible {v['theoretical']:.0f}%, {v['waves']:.1f} waves",
        f"  warps wait for: {stalls or 'unknown'}",
        "  " + "; ".join([*accesses, f"bank conflicts in {_conflicts(v):.0%} of shared memory passes"]),
    ]
    return "\n".join(lines).replace(" nan%", " n/a").replace(" nan ", " n/a ")


def _bottleneck(v: Mapping[str, float]) -> str:
    unit = max(_UNITS, key=lambda unit: v[unit] if v[unit] > 0 else 0)
    if math.isnan(v[unit]):
        return "unknown"
    wasteful = [kind for kind in ("load", "store") if 0 < v[f"{kind} use"] <= 50]
    if wasteful and unit != "compute" and v[unit] >= 30:
        return f"uncoalesced {' and '.join(f'{kind}s' for kind in wasteful)}, which waste {unit} bandwidth"
    if unit == "L1 and shared" and v[unit] >= 30 and _conflicts(v) >= 0.3:
        return "bank conflicts in shared memory"
    if v[unit] >= 60:
        if unit != "compute":
            return f"{unit} bandwidth"
        return "tensor cores" if v["tensor cores"] >= 0.8 * v[unit] else "instruction throughput"
    if v["ns"] < 5e3:
        return "launch latency, since the kernel is too short to fill the device"
    if v["waves"] < 0.5:
        return "too few blocks to fill the device"
    cause = "".join(f", mostly waiting for {_STALLS[name]}" for name, _ in _top_stalls(v)[:1])
    return f"latency{cause}" + ", with few warps to hide it" * (v["achieved"] < 30)


def _top_stalls(v: Mapping[str, float]) -> list[tuple[str, float]]:
    """As shares of the cycles between two instructions of a warp."""
    shares = [(name, v[name] / v["latency"]) for name in _STALLS if v[name] > 0 and v["latency"] > 0]
    return sorted(shares, key=lambda item: -item[1])[:3]


def _conflicts(v: Mapping[str, float]) -> float:
    return v["conflicts"] / max(v["wavefronts"], 1)
