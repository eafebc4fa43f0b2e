"""Times several versions of one call against each other. docs/measuring.md gives the reasons."""

import gc
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autokernel_ci.judge.correctness.outcome import Outcome, container_of
from autokernel_ci.judge.correctness.subject import WINDOWS, Subject, same_bits
from autokernel_ci.judge.correctness.trials import Trial
from autokernel_ci.profiling.cases import Axis
from autokernel_ci.profiling.inputs import empty_tensors
from autokernel_ci.project.devices import capture, synchronize, warm_up_on
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.tensors import named_tensors

Run = Callable[[], tuple[Any, Any]]


class NotCapturable(Exception):
    """The call cannot go into a CUDA graph. The process is of no further use for timing."""


@dataclass
class TimedCall:
    window: int
    outcome: Outcome
    changed_input: bool = False


class Clock:
    def __init__(self, subject: Subject, graphs: bool) -> None:
        self._subject, self._device = subject, subject.problem.device
        self._on_gpu = self._device.type == "cuda"
        self._graphs = graphs and self._on_gpu
        self.counts_host_time = subject.problem.launch_bound
        self.symbolic: Axis = ()  # the dimensions for which a compiled side must take any size
        self._warm: set[tuple[Any, str]] = set()
        self.kept: list[TimedCall] = []  # of the last round: the candidate's calls that are open to audit
        if self._on_gpu:
            cache = torch.cuda.get_device_properties(self._device).L2_cache_size
            self._evict = torch.empty(4 * cache, dtype=torch.uint8, device=self._device)
            self._stream = torch.cuda.Stream()

    def round(
        self, sides: Mapping[str, Callable[..., Any]], trial: Trial, repeats: int
    ) -> dict[str, list[float]]:
        """Microseconds for each side's calls, taken in turns, on one set of buffers in a new place."""
        rng = random.Random(trial.seed)
        if self._on_gpu:
            torch.cuda.empty_cache()
        spacer = torch.empty(
            rng.randrange(1, 64) << (20 if self._on_gpu else 12), dtype=torch.uint8, device=self._device
        )
        tensors = empty_tensors(trial.case, self._device)
        for index, dim in self.symbolic:
            if tensors[index].shape[dim] > 1:  # a symbolic size is never 1
                torch._dynamo.mark_dynamic(tensors[index], dim)
        self._subject.prepare(trial, tensors)
        slide = self._subject.windows(trial, tensors)
        slide(0)
        runs = {name: self._warmed(function, trial, tensors, slide) for name, function in sides.items()}
        order = [name for _ in range(repeats) for name in rng.sample(list(sides), len(sides))]
        turns = list(zip(order, rng.sample(range(WINDOWS), len(order)), strict=True))
        self.kept = []
        gc.disable()
        try:
            if not self._graphs:
                times = self._by_host(runs, turns, slide, trial, tensors[0], wait=True)
            else:
                times = self._by_device(runs, turns, slide, trial)
                if self.counts_host_time:  # the model waits for whichever is slower
                    host = self._by_host(runs, turns, slide, trial, tensors[0], wait=False)
                    times = list(map(max, times, host))
        finally:
            gc.enable()
        del spacer
        return {side: [us for name, us in zip(order, times, strict=True) if name == side] for side in sides}

    def repeatable(self, run: Run) -> Callable[[], object]:
        """The call as it is timed, to be made many times in a row."""
        if not self._graphs:
            return run
        warm_up_on(self._stream, run)
        graph, results = capture(run, None, self._stream)
        self._replayed = results  # the graph writes to these
        return graph.replay

    def _warmed(
        self,
        function: Callable[..., Any],
        trial: Trial,
        tensors: list[torch.Tensor],
        slide: Callable[[int], None],
    ) -> Run:
        def run() -> tuple[Any, Any]:
            return self._subject.invoke(function, trial, tensors)

        if (function, str(trial.case)) not in self._warm or self._subject.problem.gradients_enabled:
            self._warm.add((function, str(trial.case)))
            again = self._subject.repeater(function, trial, tensors)
            warm_up_on(self._stream, again) if self._graphs else again()
            slide(0)
        return run

    def _by_host(
        self,
        runs: dict[str, Run],
        turns: list[tuple[str, int]],
        slide: Callable[[int], None],
        trial: Trial,
        first: torch.Tensor,
        wait: bool,
    ) -> list[float]:
        """A call that skips its work is a fast one, so the fastest is the one that is kept."""
        times = []
        fastest: dict[str, tuple[float, TimedCall]] = {}
        for name, window in turns:
            slide(window)
            before = _glimpse(first)
            if self._on_gpu and wait:
                self._evict.zero_()
            synchronize(self._device)
            start = time.perf_counter()
            result, gradients = runs[name]()
            if wait:
                synchronize(self._device)
            times.append(1e6 * (time.perf_counter() - start))
            # For every side, since what is done here changes the caches and the heap for the next call.
            outcome = Outcome.of(
                named_tensors(result) | gradients, trial.seed, container_of(result), trial.elements
            )
            call = TimedCall(window, outcome, not same_bits(before, _glimpse(first)))
            if name not in fastest or times[-1] < fastest[name][0]:
                fastest[name] = times[-1], call
            del result, gradients, outcome, call
        if "candidate" in fastest:
            self.kept.append(fastest["candidate"][1])
        return times

    def _by_device(
        self,
        runs: dict[str, Run],
        turns: list[tuple[str, int]],
        slide: Callable[[int], None],
        trial: Trial,
    ) -> list[float]:
        """Graph replays with a cold cache. The sides share one pool, so like code gets like addresses."""
        pool, graphs = torch.cuda.graph_pool_handle(), {}
        for name, run in runs.items():
            try:
                graph, (result, gradients) = capture(run, pool, self._stream)
            except RuntimeError as error:
                raise NotCapturable(describe(error)) from error
            outputs = {key: _borrow(tensor) for key, tensor in (named_tensors(result) | gradients).items()}
            graphs[name] = graph, outputs, container_of(result)
            del result, gradients
            slide(0)
            graph.replay()  # the first replay uploads the graph
        keep = next((window for name, window in reversed(turns) if name == "candidate"), -1)
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in turns]
        # The host gets ahead, so the device never waits for it.
        torch.cuda._sleep((1 << 21) + (len(turns) << 17))
        for (name, window), (start, end) in zip(turns, events, strict=True):
            graph, outputs, container = graphs[name]
            slide(window)
            self._evict.zero_()
            start.record()
            graph.replay()
            end.record()
            if window == keep:
                self.kept.append(
                    TimedCall(window, Outcome.of(outputs, trial.seed, container, trial.elements))
                )
        synchronize(self._device)
        return [1e3 * start.elapsed_time(end) for start, end in events]


def _glimpse(tensor: torch.Tensor) -> torch.Tensor:
    """A few values of its first row."""
    return tensor.detach()[(slice(1),) * (tensor.dim() - 1) + (slice(64),) * bool(tensor.dim())].clone()


def _borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not hold the memory, so that the next graph in the pool can have the same."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).detach().set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
