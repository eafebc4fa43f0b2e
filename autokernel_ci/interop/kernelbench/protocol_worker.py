"""Runs one side of KernelBench's protocol, inside the sandbox. It decides nothing."""

import importlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.interop.kernelbench.launches import launches_own_kernel
from autokernel_ci.interop.kernelbench.models import SEED, build, draw_inputs, load_solution
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.project.devices import Settings, choose_device, synchronize
from autokernel_ci.runtime.tensors import named_tensors

WARM_UPS, RUNS = 3, 100
TIMING_SECONDS = 10  # after which no further run starts


class ProtocolWorker:
    def __init__(self, problem_name: str, device: str, settings: Settings) -> None:
        self._device = choose_device(device)
        self._problem = importlib.import_module(problem_name)
        settings.install()

    def load(self, solution: Path | None) -> None:
        kind = self._problem.Model if solution is None else load_solution(self._problem.__name__, solution)
        self._model: Callable[..., Any] = build(self._problem, kind, self._device)

    def compile(self) -> None:
        self._model = torch.compile(self._model)

    def trial(self, seed: int, rows: int | None) -> dict[str, Any]:
        result = self._call(seed, rows)()
        synchronize(self._device)
        return {"outcome": vars(Outcome.of(named_tensors(result), seed))}

    def has_own_kernel(self) -> bool:
        return launches_own_kernel(self._call(SEED))

    def time(self) -> float:
        """Microseconds for a mean call, with a cold L2 on a GPU."""
        call = self._call(SEED)
        for _ in range(WARM_UPS):
            call()
        times: list[float] = []
        end = time.monotonic() + TIMING_SECONDS
        while not times or (len(times) < RUNS and time.monotonic() < end):
            times.append(self._on_gpu(call) if self._device.type == "cuda" else _on_cpu(call))
        return statistics.fmean(times)

    def _call(self, seed: int, rows: int | None = None) -> Callable[[], Any]:
        inputs = draw_inputs(self._problem, seed, self._device, rows)
        torch.manual_seed(seed)
        torch.set_grad_enabled(False)
        return lambda: self._model(*inputs)

    def _on_gpu(self, call: Callable[[], Any]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        cache = torch.cuda.get_device_properties(self._device).L2_cache_size
        synchronize(self._device)
        torch.zeros(4 * cache, dtype=torch.uint8, device=self._device)
        start.record()
        call()
        end.record()
        synchronize(self._device)
        return 1e3 * start.elapsed_time(end)


def _on_cpu(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
