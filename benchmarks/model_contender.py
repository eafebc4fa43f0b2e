"""One way of running one job, in a process of its own."""

import functools
import gc
import os
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import autokernel_ci
from autokernel_ci.judge.correctness.compare import VACUOUS, compare, form_fault
from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.whole_job.choices import follow_with_kernels
from autokernel_ci.judge.whole_job.compare import compare_step
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.judge.whole_job.worker import SETTLE_SECONDS
from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.profiling.memory import peak_bytes
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import choose_device, synchronize
from autokernel_ci.project.factories import import_factory
from autokernel_ci.project.workload import load_workload, seed_everything
from benchmarks.model_patches import generates
from benchmarks.model_switches import turn_on
from benchmarks.model_tokens import Text, token_fault
from benchmarks.model_ways import has_fewer_bits, switches

SEED = 0  # of the elements that are sampled from large outputs
COMPILE_ATTEMPTS = 8  # after which `warm_up` compiles the rest, alone


class Contender:
    """The methods go in this order. Each gives the card's memory back, as the contenders may not all fit."""

    def __init__(self, project: Project, job: str, way: str, device: str, compile_threads: int) -> None:
        """Does the slow imports, beside the other processes."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(project.scratch("model_table", way))
        self._project, self._job, self._way, self._device = project, job, way, choose_device(device)
        if self._device.type == "cuda":
            _share_the_machine(project.scratch("model_table") / "tuning.lock", compile_threads)
        if factory := project.config.workloads[job].factory:
            import_factory(factory, project.folder)
            if factory.startswith("benchmarks"):
                import transformers.modeling_utils  # noqa: F401

    def load(self) -> bool:
        """Whether the job generates text, which `token_fault` checks in place of `fault`."""
        workload = self._workload = load_workload(self._project, self._job, self._device)
        self._step = functools.partial(
            workload.step, turn_on(switches(self._way), workload, self._project.root)
        )
        self._run: Callable[[], list[Any]] = self._step
        self._rest()
        return generates(workload)

    def write_expected(self, path: Path) -> None:
        """What the judge expects of the eager model. This process is then of no other use."""
        torch.save(expected_outputs(self._workload, SEED), path)

    def compile(self) -> None:
        """The one method that runs beside those of other contenders, who may have filled the card."""
        for _ in range(COMPILE_ATTEMPTS * (self._way != "eager")):
            fitted = self._step_if_it_fits()
            self._rest()
            if fitted:
                return
            time.sleep(random.SystemRandom().uniform(1, 6))  # every process has the same seed

    def _step_if_it_fits(self) -> bool:
        try:
            self._time()
        except Exception as error:  # cuBLAS and the compiler each have an error of their own
            if not re.search("out of memory|ALLOC_FAILED", str(error)):
                raise
            return False
        return True

    def warm_up(self) -> tuple[int, list[str]]:
        """The peak of memory, which for a graph is that of the step that it records, and the sites in use."""
        self._time()
        self._rest()
        peak = peak_bytes(self._workload, self._step)
        self._rest()
        if "graph" in switches(self._way) and self._device.type == "cuda":
            self._run = self._workload.recorded(self._step)
            self._rest()
        return peak, [site for site, hits in autokernel_ci.hits(self._workload.model).items() if hits]

    def fault(self, path: Path) -> tuple[str, float]:
        """How a step's outputs are wrong, if they are, and their relative error."""
        expected, outcome = torch.load(path, weights_only=False), self._outcome(self._run)
        comparison = compare(outcome, expected)
        fault = comparison.fault
        if has_fewer_bits(self._way):  # it is bound to miss the tolerance, so only a gross error counts
            fault = form_fault(outcome, expected.original) or fault * (not comparison.error < VACUOUS)
        elif fault and expected.choices:  # rounding may have tipped a choice, such as that of an expert
            follow = functools.partial(follow_with_kernels, self._workload, self._step, seed=SEED, kernels=[])
            comparison = compare_step(outcome, expected, follow, functools.partial(self._outcome, self._step))
            fault = comparison.fault
        del expected, outcome
        self._rest()
        return fault, comparison.error

    def generate(self) -> list[Text]:
        self._workload.reset()
        texts = [tokens.tolist() for tokens in self._run()[:-1]]
        self._rest()
        return texts

    def token_fault(self, texts: list[Text]) -> str:
        """For an eager contender to say of another's texts."""
        fault = token_fault(self._workload, texts)
        self._rest()
        return fault

    def turn(self) -> float:
        """One step's microseconds, once its own power draw has set the card's clocks."""
        # The first step takes the memory back, at new addresses. A long one also settles the clocks.
        if self._time() < 1e6 * SETTLE_SECONDS and self._device.type == "cuda":
            end = time.monotonic() + SETTLE_SECONDS
            while time.monotonic() < end:
                self._time()
        microseconds = self._time()
        self._rest(collect=False)
        return microseconds

    def _outcome(self, step: Callable[[], list[Any]]) -> Outcome:
        self._workload.reset()
        seed_everything(0)
        return Outcome.of(self._workload.outputs(step()), SEED)

    def _time(self) -> float:
        self._workload.reset()
        return time_step(self._run, self._device)[0]

    def _rest(self, collect: bool = True) -> None:
        self._workload.reset()
        if collect:
            gc.collect()
        synchronize(self._device)
        torch.cuda.empty_cache()


def _share_the_machine(lock_file: Path, compile_threads: int) -> None:
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    config.compile_threads = compile_threads
    lock, benchmark = FileLock(lock_file), benchmarker.benchmark_gpu

    def alone(*args: Any, **kwargs: Any) -> Any:
        """Inductor chooses kernels by timing them, which two processes must not do at once."""
        with lock:
            return benchmark(*args, **kwargs)

    benchmarker.benchmark_gpu = alone
