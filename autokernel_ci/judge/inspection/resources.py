"""What the compiler says of a candidate's kernels."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from autokernel_ci.judge.inspection.occupancy import Multiprocessor
from autokernel_ci.runtime.native import compiler_output
from autokernel_ci.runtime.native_library import Library


@dataclass(frozen=True)
class Usage:
    """Of one CUDA kernel, as ptxas reports it. Local and spilled bytes are a thread's."""

    name: str
    registers: int
    spilled_bytes: int
    local_bytes: int
    shared_bytes: int


def compiled_resources(
    source: ModuleType, device: torch.device, call: Callable[[], object] = lambda: None
) -> list[str]:
    """A line for each CUDA kernel of `source`, and for each of its Triton kernels that `call` launches."""
    if device.type != "cuda":
        return []
    try:
        sm = Multiprocessor.of(device)
        lines = [triton_line(kernel, sm) for kernel in triton_launches(source, call)]
        for library in libraries(source):
            lines += cuda_lines(read_ptxas(compiler_output(library, ".ptxas")), sm)
    except Exception as error:  # it rests on Triton's internals, and advice must not cost a verdict
        return [f"the compiler's figures could not be read ({type(error).__name__})"]
    return list(dict.fromkeys(lines))


def libraries(source: ModuleType) -> list[Library]:
    return [value for value in vars(source).values() if isinstance(value, Library)]


def triton_launches(source: ModuleType, call: Callable[[], object]) -> list[Any]:
    """The compiled kernels that one call launches. Triton's caches hold every specialisation alike."""
    modules = [
        getattr(value, "__module__", None) or getattr(value, "__name__", "")
        for value in vars(source).values()
    ]
    if not any(str(name).startswith("triton") for name in modules):
        return []
    from triton.compiler import CompiledKernel

    launched, original = [], CompiledKernel.launch_metadata

    def recording(kernel: Any, *args: Any) -> Any:
        launched.append(kernel)
        return original(kernel, *args)

    CompiledKernel.launch_metadata = recording
    try:
        call()
    finally:
        CompiledKernel.launch_metadata = original
    return list(dict.fromkeys(launched))


def triton_line(kernel: Any, sm: Multiprocessor) -> str:
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    share, limit = sm.occupancy(kernel.n_regs, shared, warps)
    spills = f"{4 * kernel.n_spills} B of spills or stack a thread" if kernel.n_spills else "no spills"
    return (
        f"{kernel.name[:60]}: {kernel.n_regs} registers, {spills}, {_size(shared)} shared, "
        f"{warps} warp{'s' * (warps > 1)}, occupancy {share:.0%}" + f" (limited by {limit})" * bool(limit)
    )


def read_ptxas(report: str) -> list[Usage]:
    usages = []
    for part in report.split("Compiling entry function '")[1:]:
        name = part.partition("'")[0]
        frame = re.search(rf"for {re.escape(name)}\s+(\d+) bytes stack frame, (\d+) bytes spill stores", part)
        used = re.search(r"Used (\d+) registers(?:.* (\d+) bytes smem)?", part)
        if frame and used:
            usages.append(Usage(name, int(used[1]), int(frame[2]), int(frame[1]), int(used[2] or 0)))
    return usages


def cuda_lines(usages: Sequence[Usage], sm: Multiprocessor) -> list[str]:
    """The host code chooses the instantiation and the launch, so ptxas knows neither."""
    templates = defaultdict(list)
    for usage in usages:
        templates[short_name(usage.name).partition("<")[0]].append(usage)
    lines = []
    for name, group in templates.items():
        spilled, local = [u.spilled_bytes for u in group], [u.local_bytes for u in group]
        shares = [round(100 * min(sm.warps_that_fit(u.registers) / sm.warps, 1)) for u in group]
        figures = [
            f"{_span([u.registers for u in group])} registers",
            f"{_span(spilled)} B of spills a thread" if any(spilled) else "no spills",
            *([f"{_span(local)} B of stack"] if any(local) else []),
            f"{_span([u.shared_bytes for u in group])} B static shared",
            f"registers allow {_span(shares)}% occupancy (block size and dynamic shared memory unknown)",
        ]
        lines.append(name + f" ({len(group)} instantiations)" * (len(group) > 1) + ": " + ", ".join(figures))
    return lines


def demangled(name: str) -> str:
    return torch._C._demangle(name) if name.startswith("_Z") else name


def short_name(name: str, limit: int = 110) -> str:
    """A kernel's name without its return type, namespaces and parameters. An op keeps its `aten::`."""
    name = re.sub(r"^void |(\(anonymous namespace\)|<unnamed>|\b(?!aten::)\w+)::", "", demangled(name))
    name = re.sub(r"(?<=[\w>])\(.*", "", name)
    return name if len(name) <= limit else name[: limit - 3] + "..."


def _span(values: Sequence[int]) -> str:
    return f"{min(values)} to {max(values)}" if min(values) < max(values) else str(values[0])


def _size(count: int) -> str:
    return f"{count / 1024:.3g} KiB" if count >= 1024 else f"{count} B"
