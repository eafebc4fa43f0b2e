"""One contender at one workload, as it runs in a process of its own."""

import contextlib
import functools
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import autokernel_ci
from autokernel_ci.judge.correctness.compare import compare
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.judge.whole_job.worker import SETTLE_SECONDS
from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.profiling.memory import peak_bytes
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import choose_device, synchronize
from autokernel_ci.project.factories import import_factory
from autokernel_ci.project.runs import compiles
from autokernel_ci.project.workload import load_workload, seed_everything
from benchmarks.model_peers import COMPILED, PEERS

OURS = "ours"
SEED = 0  # of the elements that are sampled from large outputs


class WrongOutputs(Exception):
    pass


class Contender:
    """The methods go in this order. Each gives the card's memory back, as the contenders may not all fit."""

    def __init__(self, project: Project, workload: str, name: str, device: str) -> None:
        """Does the slow imports, beside the other processes."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(project.scratch("model_table", name))
        self._project, self._workload_name, self._name = project, workload, name
        self._device, config = choose_device(device), project.config.workloads[workload]
        self._compiles = name in COMPILED or (name == OURS and compiles(config.run))
        if self._compiles:
            _set_up_compiler(project.scratch("model_table") / "tuning.lock")
        if config.factory:
            import_factory(config.factory, project.folder)
        if "transformers" in sys.modules:
            import transformers.modeling_utils  # noqa: F401

    def write_expected(self, path: Path) -> None:
        """What the judge expects of the eager model. This process is then of no other use."""
        workload = load_workload(self._project, self._workload_name, self._device)
        torch.save(expected_outputs(workload, SEED), path)

    def load(self) -> None:
        workload = self._workload = load_workload(self._project, self._workload_name, self._device)
        if self._name == OURS:
            autokernel_ci.apply(workload.model, root=self._project.root, outputs=workload.config.outputs)
        else:
            vars(workload)["step"] = functools.partial(workload.step, PEERS[self._name](workload))
        run = "compile" if self._compiles and self._name == OURS else "eager"
        self._run: Callable[[], list[Any]] = workload.runner(run)
        self._rest()

    def compile(self) -> None:
        """The one method that runs beside those of other contenders."""
        if self._compiles:
            with contextlib.suppress(torch.OutOfMemoryError):  # `warm_up` then does the rest, alone
                self._step()
            self._rest()

    def warm_up(self) -> tuple[int, list[str]]:
        """The peak of memory, which for a graph is that of the step that it records, and the sites in use."""
        self._step()
        self._rest()
        peak = peak_bytes(self._workload, self._run)
        self._rest()
        return peak, [site for site, hits in autokernel_ci.hits(self._workload.model).items() if hits]

    def capture(self) -> bool:
        """False if a peer is faster with no graph, and goes on so: under capture, a model may add a mask."""
        plain, plain_us = self._run, self._glance()
        self._run = self._workload.recorded(plain)
        if self._name != OURS and self._glance() > plain_us:
            self._run = plain
        self._rest()
        return self._run is not plain

    def _glance(self) -> float:
        return statistics.median(self._step() for _ in range(15))

    def check(self, path: Path) -> None:
        self._workload.reset()
        seed_everything(0)
        outcome = Outcome.of(self._workload.outputs(self._run()), SEED)
        if fault := compare(outcome, torch.load(path, weights_only=False)).fault:
            raise WrongOutputs(fault)
        del outcome
        self._rest()

    def turn(self) -> float:
        """One step's microseconds, once its own power draw has set the card's clocks."""
        self._step()  # takes the memory back, at new addresses
        end = time.monotonic() + SETTLE_SECONDS * (self._device.type == "cuda")
        while time.monotonic() < end:
            self._step()
        microseconds = self._step()
        self._rest(collect=False)
        return microseconds

    def _step(self) -> float:
        self._workload.reset()
        return time_step(self._run, self._device)[0]

    def _rest(self, collect: bool = True) -> None:
        self._workload.reset()
        if collect:
            gc.collect()
        synchronize(self._device)
        torch.cuda.empty_cache()


def _set_up_compiler(lock_file: Path) -> None:
    from torch._inductor.runtime.benchmarking import benchmarker

    # A layer that knows its place in a KV cache is compiled anew. Past the limit, it would run eagerly.
    torch._dynamo.config.recompile_limit = 256
    lock, benchmark = FileLock(lock_file), benchmarker.benchmark_gpu

    def alone(*args: Any, **kwargs: Any) -> Any:
        """Inductor chooses kernels by timing them, which two processes must not do at once."""
        with lock:
            return benchmark(*args, **kwargs)

    benchmarker.benchmark_gpu = alone
