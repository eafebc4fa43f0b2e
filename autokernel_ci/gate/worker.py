"""One measuring process, inside a side's sandbox. The gate calls its methods by name."""

import contextlib
import importlib
import json
import os
import random
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch

from autokernel_ci.gate import probes
from autokernel_ci.gate.applied import Applied
from autokernel_ci.gate.engagement import count_calls
from autokernel_ci.gate.imports import Redirect, is_installed
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.whole_job.choices import Followed, Script, follow_with_kernels
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.measure.sizes import Sizes
from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.profiling.memory import graph_bytes, peak_bytes
from autokernel_ci.project.accesses import files_by_module
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.runs import compiles, replays
from autokernel_ci.project.workload import load_workload, seed_everything
from autokernel_ci.runtime.errors import CannotRun


class GateWorker:
    _redirect: ClassVar[Redirect]

    @classmethod
    def prepare_server(cls, redirect: Redirect) -> None:
        """Runs in the fork server, so that what it preloads comes from the checkout too."""
        cls._redirect = redirect
        redirect.install()

    def __init__(self, project: Project, device: str, threads: int) -> None:
        """No code of the project runs yet. A spacer of random size moves the buffers that follow."""
        self._project, self._device = project, choose_device(device)
        torch.set_num_threads(threads)
        on_gpu = self._device.type == "cuda"
        draw = random.SystemRandom().randrange
        size = draw(8, 64) << 21 if on_gpu else draw(1 << 22)
        self._spacer = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._spacer_bytes = torch.cuda.memory_allocated() if on_gpu else 0

    def build(self, name: str, bound: bool = True, weighs_plain: bool = False) -> dict[str, Any]:
        """Builds the workload with the side's recipes and bindings, and warms it up."""
        self._redirect.adopt_own_package()
        workload = self._workload = load_workload(self._project, name, self._device)
        warnings.simplefilter("ignore")
        plain = self._peak_bytes(workload.step) if weighs_plain else None
        applied = self._applied = Applied(workload, self._project.root / "kernels" if bound else None)
        step = self._step = workload.runner(applied.run)
        self._sizes, is_graph = Sizes(workload), replays(applied.run)
        # The sizes that are timed apart. A CUDA graph replays all of its inputs at once.
        self._counts = self._sizes.counts if len(self._sizes.counts) > 1 and not is_graph else {}
        self._run = workload.recorded(step) if is_graph else step
        seed_everything(0)
        calls = {} if is_graph else count_calls(workload, step, self._sizes, applied.kernels, applied.recipes)
        self.turn(0, 2 if is_graph else 1)  # at least two steps in all
        return {
            "inputs": workload.input_sizes(),
            "sizes": self._counts,
            "calls": calls,
            "peak_bytes": self._peak_bytes(step) + graph_bytes(applied.recipes),
            "plain_bytes": plain,
            "device_bytes": torch.cuda.max_memory_reserved() if self._device.type == "cuda" else 0,
            "host_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "is_compiled": compiles(applied.run),
            **applied.findings(),
        }

    def _peak_bytes(self, step: Callable[[], Any]) -> int:
        return max(peak_bytes(self._workload, step) - self._spacer_bytes, 1)

    def modules(self) -> list[str]:
        """The imported ones that are installed software."""
        return [name for name, file in files_by_module().items() if is_installed(file)]

    def pin(self, cores: list[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread), cores)

    def turn(self, settle: int, count: int) -> list[dict[str, float]]:
        """The times of each of `count` steps, after `settle` that let this side set the card's clocks."""
        seed_everything(0)
        return [self._step_times() for _ in range(settle + count)][settle:]

    def _step_times(self) -> dict[str, float]:
        """Microseconds for the step, as "time", and for the mean call at each size."""
        if not self._counts:
            return {"time": self._timed(self._run)}
        self._workload.reset()
        total, times = self._sizes.time(self._run)
        return {"time": total} | times

    def _timed(self, step: Callable[[], Any]) -> float:
        self._workload.reset()
        return time_step(step, self._device)[0]

    def kernel_times(self) -> dict[str, float]:
        with self._applied.uncompiled():
            return probes.kernel_times(self._workload, self._applied.kernels)

    def warm_profiler(self) -> None:
        """Its first use takes seconds, which both sides can spend at once."""
        if probes.needs_profiler(self._workload):
            with torch.profiler.profile(acc_events=True):
                self._timed(self._workload.step)

    def site_times(self, size: str | None) -> dict[str, Any]:
        """Of the inputs of one size, or of the whole step."""
        inputs = self._sizes.inputs_of(size) if size else self._workload.inputs
        with self._sizes.only(inputs), self._applied.uncompiled():
            return probes.site_times(self._workload, self._applied.kernels)

    def outcome(self, seed: int, with_graph: bool = True) -> dict[str, Any]:
        self._workload.reset()
        seed_everything(0)
        results = self._run() if with_graph else self._step()
        return {"outcome": vars(Outcome.of(self._workload.outputs(results), seed))}

    def follow(self, script: Script, seed: int) -> Followed | str:
        applied = self._applied
        return follow_with_kernels(self._workload, self._step, script, seed, applied.kernels, applied.recipes)

    def expected(self, name: str, seed: int) -> dict[str, Any]:
        """In place of `build`: what the model gives with no kernel in it."""
        self._redirect.adopt_own_package()
        expected = expected_outputs(load_workload(self._project, name, self._device), seed)
        return {"outcome": vars(expected.original), "rest": vars(expected) | {"original": None}}

    def examine(self, name: str, folders: dict[str, str]) -> dict[str, str | None]:
        """In place of `build`: the judge's fault with each kernel, or None if its site is not found."""
        workload = load_workload(self._project, name, self._device)
        sys.path[:0] = self._redirect.roots  # for the judge's own workers
        return probes.examine(self._project, workload, folders)

    def suite(self, arguments: list[str]) -> dict[str, Any]:
        """In place of `build`: runs a pytest-benchmark suite. Microseconds by test, and each test's file."""
        pytest = importlib.import_module("pytest")
        plugin = importlib.import_module("autokernel_ci.gate.pytest_plugin").__name__
        self._redirect.adopt_own_package()
        folder = Path(tempfile.mkdtemp())
        listener = probes.SuiteListener()
        ours = [
            *("-q", "-o", f"cache_dir={folder}", "--benchmark-only", "--benchmark-enable"),
            *(f"--benchmark-timer={plugin}.timer", "--benchmark-max-time=0.2"),
            *(f"--benchmark-storage={folder}", f"--benchmark-json={folder}/times.json"),
        ]
        status = pytest.main([*ours, *arguments], plugins=[listener])
        if status != 0:
            cause = (
                listener.failure or f"exit status {int(status)}. Is pytest-benchmark installed and enabled?"
            )
            raise CannotRun(f"pytest failed: {cause}")
        tests = json.loads((folder / "times.json").read_text() or "{}").get("benchmarks", [])
        kind = "median" if self._device.type == "cuda" else "min"
        return {
            "times": {test["fullname"]: 1e6 * test["stats"][kind] for test in tests},
            "files": listener.files,
        }
