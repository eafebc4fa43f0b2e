"""Runs candidates for one problem, inside the sandbox. It reports what happened, and decides nothing."""

import contextlib
import copy
import ctypes
import inspect
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.judge.clock import Clock
from autokernel_ci.judge.correctness.canary import Canaries, Placement
from autokernel_ci.judge.correctness.subject import Subject, same_bits
from autokernel_ci.judge.correctness.tamper import Seal
from autokernel_ci.judge.correctness.trials import Trial
from autokernel_ci.judge.inspection.resources import compiled_resources
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.cases import Axis
from autokernel_ci.profiling.inputs import empty_tensors
from autokernel_ci.profiling.snapshots import snapshot
from autokernel_ci.project.devices import synchronize
from autokernel_ci.runtime.apply import Plan
from autokernel_ci.runtime.bound import BoundKernel
from autokernel_ci.runtime.errors import BindingWarning
from autokernel_ci.runtime.region_kernel import RegionKernel
from autokernel_ci.runtime.swap import DECLINED
from autokernel_ci.runtime.tensors import named_tensors
from autokernel_ci.sandbox.compiling import open_device
from autokernel_ci.sandbox.errors import Misconduct

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_HELD_BYTES = 1 << 23  # of results before the latest


class SiteWorker:
    def __init__(self, problem_file: Path, device: str, graphs: bool) -> None:
        self._device = open_device(device)
        self._problem = Problem.load(problem_file)
        self._problem.settings.install()
        self._subject = Subject(self._problem)
        self._clock = Clock(self._subject, graphs)
        self._kernels: dict[str, BoundKernel] = {}
        # Compiled code knows a kernel by its address, which a later one must therefore not get.
        self._loaded: list[BoundKernel] = []
        self._sides: dict[str, Callable[..., Any]] = {"original": self._subject.original}
        self._traced: dict[str, Callable[..., Any]] = {}  # what to compile, where that is not the side itself
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._has_compiled = False
        self._buffers: tuple[Any, Canaries, list[torch.Tensor]] | None = None
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._older: list[tuple[torch.Tensor, torch.Tensor]] = []
        warnings.simplefilter("ignore", BindingWarning)
        _keep_freed_memory()
        self._launches = _interpreter_launches() if self._device.type == "cpu" else []
        self._check_seal = Seal(self._subject.module).check  # bound before a candidate can replace it

    def check_process(self) -> None:
        self._check_seal(compiled=self._has_compiled)

    def load(self, side: str, binding_file: Path) -> dict[str, Any]:
        """Through the same classes as `apply`."""
        self._compiled.pop(side, None)
        self._earlier, self._older = [], []
        kernel = self._kernels[side] = BoundKernel(binding_file, self._problem.owner, is_checked=False)
        self._loaded.append(kernel)
        if self._subject.module is None:
            original = self._subject.original

            def bound(*args: Any, **kwargs: Any) -> Any:
                result = kernel.offer(None, args, kwargs)
                return original(*args, **kwargs) if result is DECLINED else result

            self._sides[side] = bound
            if self._problem.target.pattern:
                self._traced[side] = _through_the_pass(RegionKernel(kernel), original)
        else:
            module = self._sides[side] = copy.copy(self._subject.module)  # shares the weights
            plan = Plan(module)
            plan.add(kernel, [module])
            plan.engage()
        parameters = inspect.signature(kernel.kernel_fn).parameters.values()
        names = [
            "**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in parameters
        ]
        return {"keywords": names, "fits": self._fits(kernel)}

    def _fits(self, kernel: BoundKernel) -> bool:
        fits = getattr(kernel.source, "fits", None)
        if fits is None or self._device.type != "cuda":
            return True
        card: Any = torch.cuda.get_device_properties(self._device)
        return bool(fits(card.shared_memory_per_block_optin, self._problem.dtype.itemsize))

    def run(self, trial: Trial, compiled: bool = False) -> dict[str, Any]:
        kernel, watch = self._kernels["candidate"], Canaries(self._device)
        if self._buffers is None or self._buffers[0] != trial.case.tensors:
            canaries = Canaries(self._device)
            self._buffers = (
                trial.case.tensors,
                canaries,
                empty_tensors(trial.case, self._device, canaries.allocate),
            )
        _, canaries, tensors = self._buffers
        self._subject.prepare(trial, tensors)
        function = self._side("candidate", compiled)

        def watched(*args: Any, **kwargs: Any) -> Any:
            with watch:
                return function(*args, **kwargs)

        kernel.hits, kernel.error = 0, None
        placement = Placement(trial.case.tensors, tensors)
        objects = list(map(snapshot, trial.case.objects))
        outcome, result = self._subject.observe(function if compiled else watched, trial, tensors)
        if list(map(snapshot, trial.case.objects)) != objects:
            raise Misconduct("it changes a config or a function that it was given")
        if placement.moved():
            raise Misconduct("it changes the shape, the strides or the memory of an input")
        if not (canaries.intact() and watch.intact() and placement.gaps_intact()):
            raise Misconduct("it writes outside the bounds of a tensor")
        if not all(same_bits(tensor, saved) for tensor, saved in self._earlier):
            raise Misconduct("it overwrites the result of its previous call")
        own = [
            t
            for name, t in named_tensors(result).items()
            if name not in outcome.aliases and type(t) is torch.Tensor
        ]
        self._hold(own)
        if any(tensor.device != self._device and tensor.dim() for tensor in own):
            raise Misconduct("it returns a tensor on another device")
        return {"outcome": vars(outcome), "ran": kernel.hits > 0, "raised": kernel.error}

    def _hold(self, results: list[torch.Tensor]) -> None:
        """A model may keep many results alive, so buffers that are used in turns are as wrong as one."""
        addresses = {tensor.untyped_storage().data_ptr() for tensor in results}
        for tensor, saved in self._older:
            if tensor.untyped_storage().data_ptr() in addresses and not same_bits(tensor, saved):
                raise Misconduct("it overwrites the result of its previous call, or of an earlier one")
        self._older += self._earlier
        while sum(tensor.nbytes for tensor, _ in self._older) > _HELD_BYTES:
            self._older.pop(0)
        self._earlier = [(tensor.detach(), tensor.detach().clone()) for tensor in results]

    def has_interpreted(self) -> bool:
        return bool(self._launches)

    def run_bare(self, side: str, trial: Trial) -> None:
        """With no margins around the tensors, so that compute-sanitizer sees a read just past one."""
        tensors = empty_tensors(trial.case, self._device)
        self._subject.prepare(trial, tensors)
        self._subject.invoke(self._sides[side], trial, tensors)
        synchronize(self._device)

    def round(self, sides: list[str], trial: Trial, repeats: int) -> dict[str, list[float]]:
        self._buffers, self._earlier, self._older = None, [], []
        for kernel in self._kernels.values():
            kernel.error = None
        functions = {side: self._side(side, self._problem.compiled) for side in sides}
        if "candidate" not in sides:
            return self._clock.round(functions, trial, repeats)
        kernel = self._kernels["candidate"]
        declined = kernel.declines.calls
        times = self._clock.round(functions, trial, repeats)
        if kernel.error:
            raise RuntimeError(kernel.error)
        if self._clock.symbolic and kernel.declines.calls > declined:
            raise RuntimeError("it declines a call with symbolic sizes, so the original was timed twice")
        return times

    def leave_uncompiled(self, side: str) -> None:
        """Until another kernel is loaded for this side, it is timed as it is, even at a compiled site."""
        self._compiled[side] = self._sides[side]

    def rest(self) -> None:
        """Gives the device's memory back, while it waits for another candidate."""
        self._clock.kept = []
        torch.cuda.empty_cache()

    def count_host_time(self, counts: bool) -> None:
        """A model that is not launch-bound at its recorded size may be at a smaller one."""
        self._clock.counts_host_time = counts

    def compile_symbolically(self, dimensions: Axis) -> None:
        """From now on, one graph of each side serves every size in these dimensions, or else raises."""
        self._compiled.clear()
        self._clock.symbolic = dimensions

    def resources(self) -> list[str]:
        """Makes the costliest call once more, to learn which specialisations it launches."""
        source = self._kernels["candidate"].source
        return compiled_resources(source, self._device, lambda: self.costliest_call("candidate")())

    def costliest_call(self, side: str, compiled: bool = False) -> Callable[[], None]:
        trial = Trial("inspection", self._problem.cases[0], "real")
        tensors = empty_tensors(trial.case, self._device)
        self._subject.prepare(trial, tensors)
        run = self._subject.repeater(self._side(side, compiled), trial, tensors)

        def call() -> None:
            run()
            synchronize(self._device)

        return call

    def timed_calls(self) -> list[dict[str, Any]]:
        return [vars(call) | {"outcome": vars(call.outcome)} for call in self._clock.kept]

    def stage(self, trial: Trial) -> float | None:
        """Get ready for `burst`. Returns the MiB of GPU memory that one call needs beyond its inputs."""
        tensors = empty_tensors(trial.case, self._device)
        self._subject.prepare(trial, tensors)
        run = self._subject.repeater(self._side("candidate", self._problem.compiled), trial, tensors)
        self._staged = self._clock.repeatable(run)
        self._staged_tensors = tensors  # a graph does not hold its inputs
        if self._device.type != "cuda":
            return None
        run()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def burst(self, calls: int) -> None:
        """Timed by the judge, on its own clock."""
        for _ in range(calls):
            self._staged()
        synchronize(self._device)

    def _side(self, side: str, compiled: bool) -> Callable[..., Any]:
        if compiled and side not in self._compiled:
            # Inductor on a CPU takes many seconds, and calls a native kernel just as AOTAutograd does.
            quick = not self._problem.compiled and self._device.type == "cpu"
            torch._dynamo.config.recompile_limit, self._has_compiled = 256, True
            self._compiled[side] = torch.compile(
                self._traced.get(side, self._sides[side]),
                fullgraph=side != "original",
                dynamic=None if self._clock.symbolic else False,
                backend="aot_eager" if quick else "inductor",
            )
        return self._compiled[side] if compiled else self._sides[side]


def _through_the_pass(kernel: RegionKernel, original: Callable[..., Any]) -> Callable[..., Any]:
    def region(*tensors: torch.Tensor) -> Any:
        kernel.offer()
        return original(*tensors)

    return region


def _interpreter_launches() -> list[None]:
    """A list that grows each time that Triton's interpreter runs a kernel."""
    launches: list[None] = []
    with contextlib.suppress(ImportError):
        from triton.runtime.interpreter import GridExecutor

        launch = GridExecutor.__call__

        def counted(*args: Any, **kwargs: Any) -> Any:
            launches.append(None)
            return launch(*args, **kwargs)

        GridExecutor.__call__ = counted
    return launches


def _keep_freed_memory() -> None:
    """Whether glibc hands pages back, and faults them in again, depends on history and can triple a time."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
