"""A whole gate run: both checkouts, the device, and each workload in turn."""

import math
import tempfile
import time
from pathlib import Path

import torch

from autokernel_ci.gate.checkout import check_out
from autokernel_ci.gate.downloads import fetch_models
from autokernel_ci.gate.kernels import unchecked_kernels
from autokernel_ci.gate.processes import open_sides
from autokernel_ci.gate.revisions import Revisions
from autokernel_ci.gate.rule import MIN_PAIRS
from autokernel_ci.gate.sampling import SamplingBudget
from autokernel_ci.gate.suite import gate_suite
from autokernel_ci.gate.workloads import gate_workload
from autokernel_ci.judge.policy import check_may_gate, isolation_notes
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.config import EXAMPLE
from autokernel_ci.reporting.gate_report import GateReport
from autokernel_ci.runtime.device import device_name
from autokernel_ci.runtime.errors import CannotRun

# With no deadline: what a workload that is still undecided gets, in seconds and in pairs.
DEFAULT_BUDGET = {"cuda": (90, 2 * MIN_PAIRS), "cpu": (35, MIN_PAIRS)}
SAMPLING_SHARE = 0.7  # of a workload's part of a deadline; the rest is for confirmation, causes and kernels


def measure(
    report: GateReport, revisions: Revisions, device: torch.device, deadline: float = math.inf
) -> None:
    """Adds to `report` as it goes, so that an error loses nothing. The caller holds the device."""
    revisions, renamed = revisions.following_renames()
    report.notes += [f"{new} is compared with {old}, its name at the base." for new, old in renamed.items()]
    base, head = revisions.base_config, revisions.head_config()
    names: list[str | None] = [*(head.workloads | base.workloads)]
    names += [None] * bool(base.gate.benchmarks or head.gate.benchmarks)
    if not names:
        raise CannotRun(f"pyproject.toml has no workloads at HEAD. Add and commit one, such as:\n{EXAMPLE}")
    check_may_gate(revisions.trusted()[1], head)
    report.device, report.measured = device_name(device), True
    card = CardWatch(device)
    with tempfile.TemporaryDirectory(prefix="autokernel-gate-", ignore_cleanup_errors=True) as folder:
        work = Path(folder).resolve()
        checkouts = [check_out(revisions, "base", base, work), check_out(revisions, "head", head, work)]
        report.notes += [
            f"The submodule {path} is empty at the {copy.name}: its clone lacks that commit, so fetch it."
            for copy in checkouts
            for path in copy.lacking
        ]
        uncached = fetch_models(checkouts[0].project, checkouts[1].project, deadline)
        with open_sides(checkouts, device, deadline) as sides:
            for index, name in enumerate(names):
                seconds, pairs = DEFAULT_BUDGET[device.type]
                if math.isfinite(deadline):
                    seconds = int(SAMPLING_SHARE * (deadline - time.monotonic()) / (len(names) - index))
                    pairs = MIN_PAIRS
                budget = SamplingBudget(time.monotonic() + seconds, pairs, len(names))
                if name is None:
                    report.workloads.append(gate_suite(revisions, sides, budget))
                else:
                    report.workloads.append(subject := gate_workload(name, revisions, sides, budget))
                    if subject.status == "crashed" and name in uncached:
                        subject.reason = uncached[name]
                card.sample()
        if unchecked := unchecked_kernels(checkouts[1], revisions.changed, report.workloads):
            report.notes.append(f"No workload ran these changed kernels here: {', '.join(unchecked)}.")
    if built := checkouts[0].built:
        report.notes.append(
            f"Git ignores {', '.join(built[:3])}{', ...' * (len(built) > 3)}; both sides got your copy."
        )
    report.notes += [*card.notes(), *isolation_notes()]
