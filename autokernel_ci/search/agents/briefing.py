"""What an agent that writes kernels is told: `program.md`, and the facts of one site."""

from typing import Any

import torch

from autokernel_ci.judge.problem import Problem
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import software_versions
from autokernel_ci.project.formatting import duration, quantity, times
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.project.records import Experiment
from autokernel_ci.runtime.device import device_name
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.text import decode
from autokernel_ci.search.extract import kernel_calls, original_source, reference_source
from autokernel_ci.search.journal import Journal

PROGRAM = "program.md"
MAX_PROGRAM_BYTES = 1 << 17
MAX_SOURCE_CHARACTERS = 24_000
MAX_ROWS = 40


def program_text(project: Project) -> str:
    """The user's own copy, under their root, overrides ours."""
    path = next(path for path in (project.root / PROGRAM, LIBRARY / PROGRAM) if path.is_file())
    if path.stat().st_size > MAX_PROGRAM_BYTES:
        raise CannotRun(f"{path} is larger than {MAX_PROGRAM_BYTES >> 10} KiB")
    try:
        return decode(path.read_bytes()).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CannotRun(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from error


def site_brief(problem: Problem, journal: Journal) -> str:
    sections = {
        "Device": _device(problem.device),
        "Calls": _calls(problem),
        "Roofline": _roofline(problem, journal),
        "The code that you replace": f"```python\n{original_source(problem)[:MAX_SOURCE_CHARACTERS]}```",
        "What kernel_fn must compute": problem.family and f"```python\n{reference_source(problem)}```",
        "Experiments so far, with those of earlier nights": history(journal),
    }
    parts = [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([f"# Site {problem.id}", *parts]) + "\n"


def _device(device: torch.device) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in software_versions(device).items())
    if device.type != "cuda":
        unit = torch.backends.cpu.get_cpu_capability()
        return (
            f"{device_name(device)} with {unit}; {versions}. Write C++ or PyTorch: Triton gets no time here."
        )
    card: Any = torch.cuda.get_device_properties(device)
    return (
        f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, "
        f"{card.shared_memory_per_block_optin >> 10} KiB of shared memory a block, "
        f"{card.L2_cache_size >> 20} MiB of L2; {versions}."
    )


def _calls(problem: Problem) -> str:
    lines, first = [], "module, " if problem.module is not None and problem.adapter is None else ""
    for case in problem.cases:
        lines += [
            f"- {case.count} a step: `kernel_fn({first}{call})`" for call in kernel_calls(problem, case)
        ]
        free = "; ".join(" = ".join(f"tensor {i} dim {dim}" for i, dim in axis) for axis in case.axes)
        lines += [f"  Sizes that the judge varies in the site's own call ({case}): {free}"] * bool(free)
    if problem.module is not None and problem.adapter is None:
        state = [*problem.module.named_parameters(), *problem.module.named_buffers()]
        lines += [f"- `module.{name}`: {tensor.dtype}{list(tensor.shape)}" for name, tensor in state[:40]]
    if problem.needs_gradients:
        lines.append("\nThe workload trains, so the kernel needs a backward, and both passes are timed.")
    if problem.compiled:
        lines.append("\nThe workload is compiled: both sides are timed under torch.compile.")
    if problem.target.pattern and problem.needs_gradients:
        lines.append(
            "\nThe site is a region of the compiled graph, so the kernel is traced with fake tensors and "
            "without Dynamo. Launch Triton from a `torch.library.custom_op`, inside an `autograd.Function`."
        )
    if problem.launch_bound:
        lines.append("\nThe workload is launch-bound: a call costs the larger of its host and device time.")
    return "\n".join(lines)


def _roofline(problem: Problem, journal: Journal) -> str:
    line, original = problem.roofline, journal.rows[0]
    return (
        f"A mean call needs {quantity(line.flops, 'FLOP')} and {quantity(line.bytes, 'B')}. The measured "
        f"ceilings are {quantity(line.peak_flops, 'FLOP/s')} and {quantity(line.peak_bytes, 'B/s')}, so the "
        f"floor is {duration(line.floor_us)}, set by {line.limit}. "
        f"The original takes {duration(original.latency_us)}."
    )


def history(journal: Journal) -> str:
    """Every kernel that was kept, and the latest of the rest."""
    rows = journal.rows[1:]
    shown = [row for index, row in enumerate(rows) if row.kept or index >= len(rows) - MAX_ROWS]
    return "\n".join(f"- {row.description[:200]}: {describe_row(row, 300)}" for row in shown[-2 * MAX_ROWS :])


def describe_row(row: Experiment, limit: int = 4000) -> str:
    if row.latency_us is None:
        return f"#{row.experiment} {row.correctness}: {row.reason[:limit]}"
    outcome = "KEPT" if row.kept else "SCREENED" if row.is_screening else "REVERTED"
    return (
        f"#{row.experiment} {outcome}: {duration(row.latency_us)}, "
        f"{times(row.speedup_vs_pytorch)} the original's speed, {row.pct_peak:.0f}% of the ceiling; "
        f"{row.reason}"
    )
