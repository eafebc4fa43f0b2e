"""Runs a whole workload with one set of bindings after another, inside the sandbox."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.judge.correctness.outcome import Outcome
from autokernel_ci.judge.correctness.tamper import Seal
from autokernel_ci.judge.whole_job.choices import Followed, Script, follow_with_kernels
from autokernel_ci.measure.sizes import Sizes
from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.profiling.memory import graph_bytes, resident_bytes, step_bytes
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import Settings, synchronize
from autokernel_ci.project.runs import compiles, replays
from autokernel_ci.project.warm_up import warm_up
from autokernel_ci.project.workload import load_workload, seed_everything
from autokernel_ci.runtime.apply import Plan, match
from autokernel_ci.runtime.errors import BindingWarning
from autokernel_ci.sandbox.compiling import open_device

SETTLE_SECONDS = 0.25


class JobWorker:
    """Every side is the same model object, so all have the same weights at the same addresses."""

    def __init__(self, project: Project, name: str, device: str, settings: Settings) -> None:
        self._device = open_device(device)
        settings.install()
        self._workload = load_workload(project, name, self._device, is_known=True)
        self._sides: dict[str, tuple[Plan, Callable[[], list[Any]]]] = {}
        self._run: Callable[[], list[Any]] = self._workload.step
        self._results: list[Any] = []
        self._workload.reset()
        self._resident = resident_bytes(self._workload)
        self._memory: dict[str, tuple[int, Callable[[], list[Any]]]] = {}  # what a side keeps, and its step
        self._followed: set[str] = set()
        self._compiled: str | None = None  # the first side that was
        self._uses_dynamo = False
        self._sizes = Sizes(self._workload)
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        torch._dynamo.config.recompile_limit = 256
        warnings.simplefilter("ignore", BindingWarning)
        self._check_seal = Seal(self._workload.model).check  # bound before a kernel can replace it

    def check_process(self) -> None:
        self._check_seal(self._uses_dynamo)

    def add(
        self, side: str, files: list[Path], is_eager: bool = False, unread_padding: bool = False
    ) -> dict[str, Any]:
        """Applies the recipes and bindings, and warms up. Returns their hits, and why others are unused."""
        before = self._between_steps()
        config = self._workload.config
        plan = match(self._workload.model, files, config.outputs, config.unread_padding or unread_padding)
        plan.engage()
        run = "eager" if is_eager else self._workload.run_with(plan)
        earlier = self._compiled if compiles(run) else None
        self._compiled = self._compiled or (side if compiles(run) else None)
        self._uses_dynamo |= compiles(run) or bool(plan.recipes)
        # A replay allocates nothing, so a graph's memory is that of the step that it records.
        step = self._workload.runner(run)
        seed_everything(0)
        started = _processor_seconds()
        step()
        seconds = _processor_seconds() - started
        if plan.recipes:  # so that the outputs that are checked come from its CUDA graphs
            warm_up(self._workload, step)
        self._memory[side] = max(self._between_steps() - before, 0) + graph_bytes(plan.recipes), step
        self._sides[side] = plan, self._workload.recorded(step, self._pool) if replays(run) else step
        if earlier and files and self._recompiles(earlier):
            raise RuntimeError("it breaks the graph of torch.compile, which then gives up on code around it")
        self.prepare(side)
        self.step()
        self._followed.discard(side)
        unused = plan.unused_so_far()
        return {
            "hits": {site: count for site, count in plan.hits().items() if site not in unused},
            "unused": unused,
            "failures": {repr(part): why for each in plan.recipes for part, why in each.failures.items()},
            "first_step_seconds": seconds,
            "is_compiled": compiles(run),
        }

    def _recompiles(self, side: str) -> bool:
        """Dynamo gives up on a function for the whole process. That slows the base, and flatters the rest."""
        counts = torch._dynamo.utils.counters["stats"]
        graphs = counts["unique_graphs"]
        self.step_without_graph(side)
        return bool(counts["unique_graphs"] > graphs)

    def broken(self, side: str) -> dict[str, str]:
        """Why each kernel did not load, or has been retired. The original has run in its place."""
        return self._sides[side][0].faults()

    def follow(self, side: str, script: Script, seed: int) -> Followed | str:
        """Outside any CUDA graph. Compiled code counts hits only as it is traced, so only the first time."""
        self.prepare(side)
        plan, step = self._sides[side][0], self._memory[side][1]
        kernels = [] if side in self._followed else plan.kernels
        reply = follow_with_kernels(self._workload, step, script, seed, kernels, plan.recipes)
        if not isinstance(reply, str):
            self._followed.add(side)
        return reply

    def step_without_graph(self, side: str) -> None:
        self.prepare(side)
        self._results = self._memory[side][1]()

    def prepare(self, side: str, settle: bool = False) -> None:
        """With `settle`, the side first runs for a while: its own power draw, not the last side's, must set
        the card's clocks.
        """
        plan, self._run = self._sides[side]
        plan.engage()
        end = time.monotonic() + SETTLE_SECONDS * (settle and self._device.type == "cuda")
        self._reset()
        while time.monotonic() < end:
            self.step()
            self._reset()

    def step(self, count: int = 1) -> list[float]:
        """After `prepare`: the microseconds of so many steps."""
        times = []
        for number in range(count):
            if number:
                self._reset()
            microseconds, self._results = time_step(self._run, self._device)
            times.append(microseconds)
        return times

    def sizes(self) -> dict[str, int]:
        """Those that can be timed apart, with their counts. A CUDA graph replays all inputs at once."""
        are_apart = len(self._sizes.counts) > 1 and not replays(self._workload.config.run)
        return self._sizes.counts if are_apart else {}

    def step_by_size(self, count: int) -> list[dict[str, float]]:
        """As `step`, but the microseconds of a call at each size."""
        times = []
        for _ in range(count):
            self._reset()
            times.append(self._sizes.time(self._run)[1])
        return times

    def rest(self) -> None:
        """Gives the device's memory back, while other workers have it."""
        self._reset()
        torch.cuda.empty_cache()

    def inputs(self) -> str:
        """Their shapes and dtypes."""
        workload = self._workload
        shapes = workload.input_sizes()
        return ", ".join(shapes) + f"; autocast to {workload.config.autocast}" * bool(
            workload.config.autocast
        )

    def _reset(self) -> None:
        self._results = []
        self._workload.reset()
        seed_everything(0)
        synchronize(self._device)

    def peak_bytes(self, side: str) -> int:
        """The model, what this side's kernels keep, and the most that a step allocates on top."""
        self.prepare(side)
        kept, step = self._memory[side]
        return self._resident + kept + step_bytes(self._workload, step)

    def _between_steps(self) -> int:
        self._reset()
        return resident_bytes(self._workload)

    def outcome(self, seed: int) -> dict[str, Any]:
        """Of the last step."""
        return {"outcome": vars(Outcome.of(self._workload.outputs(self._results), seed))}


def _processor_seconds() -> float:
    """With the compilers'. Unlike the wall clock, it leaves out the waits for the device."""
    return sum(os.times()[:4])
