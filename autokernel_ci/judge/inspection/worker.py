"""Looks closely at a candidate, inside the sandbox. As a program, it makes the one call that ncu measures."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from autokernel_ci.judge.inspection import counters
from autokernel_ci.judge.inspection.ptx import kernels_in, ptx_report
from autokernel_ci.judge.inspection.resources import (
    demangled,
    libraries,
    short_name,
    triton_launches,
)
from autokernel_ci.judge.site_worker import SiteWorker
from autokernel_ci.runtime.native import compiler_output

_CALLS = 5
_ROWS = 11


class InspectionWorker(SiteWorker):
    def __init__(self, problem_file: Path, device: str) -> None:
        super().__init__(problem_file, device, graphs=False)
        self._problem_file = problem_file

    def check_process(self) -> None:
        """No verdict rests on this process, and profilers change it."""

    def view(self, binding_file: Path, what: str) -> str:
        if not self.load("candidate", binding_file)["fits"]:
            return "It does not fit the device: its own `fits` says so."
        kernel, case = self._kernels["candidate"], self._problem.cases[0]
        self.costliest_call("candidate")()
        if kernel.error:
            return f"It raised on the case ({case}): {kernel.error}"
        if not kernel.hits:
            return f"It declines the case that counts, ({case})."
        views = {"kernels": self._breakdown, "ptx": self._ptx, "counters": self._counters}
        return f"Case ({case})\n{views[what]()}"

    def _breakdown(self) -> str:
        noun = "launches" if self._device.type == "cuda" else "ops"
        lines = [f"One call with warm caches, so a verdict's time may be longer. Columns: µs, share, {noun}."]
        for side in "candidate", "original":
            times = self._times(self.costliest_call(side, self._problem.compiled))
            rows = sorted(((sum(us), len(us), name) for name, us in times.items()), reverse=True)
            total = sum(us for us, _, _ in rows)
            if rest := rows[_ROWS + 1 :] and rows[_ROWS:]:
                rows[_ROWS:] = [(sum(r[0] for r in rest), sum(r[1] for r in rest), f"{len(rest)} others")]
            lines.append(f"The {side}: {total / _CALLS:.1f} µs")
            lines += [
                f"{us / _CALLS:10.1f} {us / (total or 1):4.0%} {count / _CALLS:3g}× {short_name(name, 140)}"
                for us, count, name in rows
            ]
        return "\n".join(lines)

    def _times(self, call: Callable[[], None]) -> dict[str, list[float]]:
        """Microseconds by name over several calls: of kernels on a GPU, and of ops alone on a CPU."""
        on_gpu = self._device.type == "cuda"
        call()
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
        with profile(activities=activities, acc_events=True) as profiler:
            for _ in range(_CALLS):
                with torch.profiler.record_function("(outside torch's ops: Python and native code)"):
                    call()
        times = defaultdict(list)
        for event in profiler.events() or []:
            if not on_gpu:
                times[event.name].append(max(event.self_cpu_time_total, 0))
            elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                times[event.name].append(event.time_range.elapsed_us())
        return times

    def _ptx(self) -> str:
        source, call = self._kernels["candidate"].source, self.costliest_call("candidate")
        kernels: dict[str, str] = {}
        for library in libraries(source):
            built, ran = kernels_in(compiler_output(library, ".ptx")), self._times(call)
            kernels |= {name: code for name, code in built.items() if demangled(name) in ran} or built
        for kernel in triton_launches(source, call):
            for name, code in kernels_in(kernel.asm["ptx"]).items():
                kernels[f"{name} #{len(kernels) + 1}" if name in kernels else name] = code
        return ptx_report(kernels) if kernels else "No PTX: it launches no Triton or CUDA kernel of its own."

    def _counters(self) -> str:
        """ncu must start the process that it measures. As children of this one, both stay in the sandbox."""
        arguments = [self._problem_file, self._device, self._kernels["candidate"].path]
        torch.cuda.empty_cache()
        return counters.measure(
            [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
            {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )


def main(problem_file: str, device: str, binding_file: str) -> None:
    worker = InspectionWorker(Path(problem_file), device)
    worker.load("candidate", Path(binding_file))
    call = worker.costliest_call("candidate")
    call()
    with torch.cuda.profiler.profile():
        call()


if __name__ == "__main__":
    main(*sys.argv[1:])
