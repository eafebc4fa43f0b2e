"""Times a step as Inductor compiles it, and gives each kernel's time to the sites that it came from.

It shares Dynamo's trace with the search for regions: each graph runs with that search's probes for one step,
and as Inductor's code from then on.
"""

import copy
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from autokernel_ci.profiling.attribution import (
    IN_GRAPH,
    Ranges,
    Stack,
    Times,
    open_range,
    step_microseconds,
    time_ranges,
)
from autokernel_ci.profiling.kernel_sites import KernelSites, Occurrences
from autokernel_ci.profiling.origins import GRAPH, KERNEL, Locator, Origins, graphs_in
from autokernel_ci.profiling.watch import Place, hooked, watching
from autokernel_ci.project.module_calls import patched
from autokernel_ci.project.runs import replays
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.tensors import leaves

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
log = logging.getLogger(__name__)


class CompiledStep:
    def __init__(
        self, workload: LoadedWorkload, places: Sequence[Place], trace: Path | None, only_traced: bool
    ) -> None:
        self._only_traced = only_traced
        self.failure = ""  # why there are no times
        self._workload, self._trace, self._places = workload, trace, places
        self._ranges = Ranges({place: f"{place.name} {index}" for index, place in enumerate(places)})
        blocks = [workload.model] if workload.call is None else workload.blocks.modules
        self._inside = {inner for block in blocks for inner in [*block.modules()][1:]}
        self._graphs: list[Origins] = []
        self._is_probing, self._times = True, Times(0, 0, {}, {})
        self._step: Callable[[], list[Any]] = workload.step

    @functools.cached_property
    def _locator(self) -> Locator:
        return Locator(self._workload.model, self._places)

    @contextmanager
    def traced_by(self, probe: Backend) -> Iterator[Callable[[], list[Any]]]:
        """The step, whose graphs run as `probe` makes them until `measure`."""
        workload, backend = (
            self._workload,
            probe if self._only_traced else functools.partial(self._backend, probe),
        )
        if (
            workload.device.type == "cuda" and not self._only_traced
        ):  # Inductor's workers start as Dynamo traces
            from torch._inductor.async_compile import maybe_warm_pool

            maybe_warm_pool()
        with ExitStack() as undo:
            if workload.call is None:
                self._step = functools.partial(workload.step, workload.compiled(backend=backend))
            else:
                undo.enter_context(patched(workload.blocks.patches(backend=backend)))
                undo.enter_context(self._watching_outside())
            yield self._step

    def _watching_outside(self) -> AbstractContextManager[None]:
        """Up to each compiled block's own call."""
        names = {}
        for place, name in self._ranges.names.items():
            if outside := {path: m for path, m in place.modules.items() if m not in self._inside}:
                names[replace(place, modules=outside)] = name
        return watching(list(names), Ranges(names))

    def measure(self, has_breaks: bool) -> None:
        if self._only_traced:
            return
        self._is_probing = False
        between_graphs = {m: place for m, place in self._locator.places.items() if m in self._inside}
        try:
            self._workload.reset()
            self._step()
            hooks = hooked(between_graphs if has_breaks else {}, self._ranges)
            self._times = time_ranges(self._workload, self._step, hooks, self._trace)
            if self._graphs and not any(name.startswith(KERNEL) for s in self._times.host for name in s):
                self.failure = "no kernel of Inductor's ran"
        except Exception as error:
            self.failure = self.failure or describe(error)

    def _backend(self, probe: Backend, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        index = len(self._graphs)
        self._graphs.append(graph := Origins(module, index))
        for_probe = copy.deepcopy(module)
        # Symbolic sizes need the trace's guards. A graph with none can wait, and a later one may replace it.
        compiled = self._compile(module, inputs) if _is_symbolic(module) else None
        probed = probe(for_probe, inputs)

        def run(*arguments: Any) -> Any:
            nonlocal compiled
            caller = self._caller()
            graph.traced_in = graph.traced_in or caller
            if self._is_probing:
                return probed(*arguments)
            if not (compiled := compiled or self._compile(module, arguments)):
                raise RuntimeError(self.failure)
            opened = open_range(f"{GRAPH}{index} {id(caller)}")
            try:
                return compiled(*arguments)
            finally:
                opened.__exit__(None, None, None)

        return run

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """None if Inductor fails, since the search for regions goes on without it."""
        try:
            return None if self.failure else _inductor()(module, inputs, self._workload.recipe)
        except torch._dynamo.exc.RestartAnalysis:
            raise
        except Exception as error:
            self.failure = describe(error)
            return None

    def _caller(self) -> nn.Module:
        """The innermost of the model's modules that is running in Python."""
        frame: FrameType | None = sys._getframe(2)
        while frame:
            owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
            if id(owner) in self._locator.modules or owner is self._workload:
                return self._locator.modules.get(id(owner), self._workload.model)
            frame = frame.f_back
        return self._workload.model

    def times(self, names: Mapping[Place, str], regions: Occurrences) -> Times | None:
        """By stacks of sites. `names` is as for `attribute_time`."""
        if self.failure or not self._times.device:
            return None
        sites = KernelSites(self._graphs, self._locator, self._ranges.names, names, regions)
        device, unfused = sites.shared_out(self._times.device)
        host, _ = sites.shared_out(self._times.host)
        total = sum(device.values())
        lost = sum(us for stack, us in self._times.device.items() if _is_lost(stack)) / total
        log.debug("%s: %.1f%% of the time is in a graph, at no node", self._workload.name, 100 * lost)
        # A replay leaves no gaps between its kernels.
        step = total if replays(self._workload.config.run) else self._times.step
        _, launching = step_microseconds(self._workload, self._workload.step)  # the judge wants eager's
        return Times(step, launching, device, host, unfused)


def _inductor() -> Callable[..., Any]:
    """Imported late, so that an Inductor whose names have changed costs only the compiled times."""
    from autokernel_ci.profiling.inductor_ranges import compile_with_ranges

    return compile_with_ranges


def _is_symbolic(module: fx.GraphModule) -> bool:
    values = [node.meta.get("example_value") for graph in graphs_in(module) for node in graph.nodes]
    sizes = [size for tensor in leaves(torch.Tensor, values) for size in tensor.shape]
    return any(isinstance(x, (torch.SymInt, torch.SymFloat, torch.SymBool)) for x in (*values, *sizes))


def _is_lost(ranges: Stack) -> bool:
    return bool(ranges) and ranges[-1].startswith(IN_GRAPH) and not ranges[-1].startswith(KERNEL + "[[")
