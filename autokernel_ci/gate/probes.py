"""What a measuring process finds out beside the step's time: its kernels, its sites and its tests."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.measure.step_timer import Stopwatch
from autokernel_ci.profiling.attribution import Stack, attribute_time
from autokernel_ci.profiling.functions import called_functions
from autokernel_ci.profiling.watch import Place, find_places, watching
from autokernel_ci.project.compiled_blocks import CompiledBlocks
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import synchronize
from autokernel_ci.project.under_recipe import merged_recipe, under_recipe
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.binding import path_pattern, read_binding
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE
from autokernel_ci.runtime.swap import attached

_HEAD_START_CYCLES = 1 << 19  # the host gets ahead, so that the events hold no wait for a launch


def kernel_times(workload: LoadedWorkload, kernels: Sequence[Any]) -> dict[str, float]:
    """Microseconds for each kernel's mean call, in its place in an eager step."""
    on_gpu, stopwatch = workload.device.type == "cuda", Stopwatch()
    spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def now() -> Any:
        if not on_gpu:
            return stopwatch.microseconds()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def timed(kernel: Any, offer: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if on_gpu:
                torch.cuda._sleep(_HEAD_START_CYCLES)
            hits, start = kernel.hits, now()
            result = offer(*args)
            if kernel.hits > hits:
                spans[kernel.binding.site].append((start, now()))
            return result

        return call

    for kernel in kernels:
        kernel.offer = timed(kernel, kernel.offer)
    try:
        workload.reset()
        workload.step()
    finally:
        for kernel in kernels:
            del kernel.offer
    synchronize(workload.device)
    return {
        site: sum(1e3 * a.elapsed_time(b) if on_gpu else b - a for a, b in calls) / len(calls)
        for site, calls in spans.items()
    }


class _Calls:
    """Counts each place's calls, and the host's time under each stack of places."""

    def __init__(self, names: Mapping[Place, str]) -> None:
        self.counts: Counter[str] = Counter()
        self.times: dict[Stack, float] = defaultdict(float)
        self._names, self._stopwatch = names, Stopwatch()
        self._stack: Stack = ()
        self._last: float | None = None

    def enter(self, place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.counts[self._names[place]] += 1
        self._move_to((*self._stack, self._names[place]))

    def leave(self, place: Place, result: Any) -> None:
        self._move_to(self._stack[:-1])

    def _move_to(self, stack: Stack) -> None:
        now = self._stopwatch.microseconds()
        self.times[self._stack] += max(now - (self._last or now), 0)
        self._stack, self._last = stack, now


def needs_profiler(workload: LoadedWorkload) -> bool:
    """Hooks see neither a GPU's work nor a backward pass."""
    return workload.device.type == "cuda" or workload.trains


def site_times(workload: LoadedWorkload, kernels: Sequence[Any]) -> dict[str, Any]:
    """An eager step's time under each stack of places. A place is "Name path", on either side."""
    ran = [kernel for kernel in kernels if kernel.hits and kernel.binding.target.pattern is None]
    bound = [m for m in workload.model.modules() if any(f.kernel in ran for f in attached(m).forwards)]
    skipped = {inner for module in bound for inner in [*module.modules()][1:]}  # a hook would unbind them
    names = {}
    for place in find_places(workload.model, called_functions(workload)):
        place.modules = {path: module for path, module in place.modules.items() if module not in skipped}
        if place.modules:
            names[place] = f"{place.name} {path_pattern(next(iter(place.modules)))}"
    calls = _Calls(names)
    workload.reset()
    with watching(list(names), calls):
        workload.step()
    device = host = calls.times
    if needs_profiler(workload):
        times = attribute_time(workload, names)
        device, host = times.device, times.host
    return {
        "calls": dict(calls.counts),
        "device": {"\n".join(stack): float(us) for stack, us in device.items()},
        "host": {"\n".join(stack): float(us) for stack, us in host.items()},
    }


def examine(project: Project, workload: LoadedWorkload, folders: Mapping[str, str]) -> dict[str, str | None]:
    """Each kernel as it runs: inside the workload's recipe if it names one, and else outside that."""
    if recipe := merged_recipe(project, workload):
        config = workload.config.model_copy(update={"run": "eager"})
        workload = replace(workload, config=config, blocks=CompiledBlocks())
    inside = {site: path for site, path in folders.items() if read_binding(Path(path, BINDING_FILE)).recipe}
    outside = {site: path for site, path in folders.items() if site not in inside}
    faults = _examine(project, workload, outside) if outside else {}
    return faults | (_examine(project, under_recipe(workload, recipe), inside) if inside else {})


def _examine(project: Project, workload: LoadedWorkload, folders: Mapping[str, str]) -> dict[str, str | None]:
    # Imported here, since few runs need them and every measuring process would wait for them.
    from autokernel_ci.judge.candidate import Candidate
    from autokernel_ci.judge.problem import site_problem
    from autokernel_ci.judge.site_judge import open_judge
    from autokernel_ci.profiling.sites import obstacle_at, profile_workload
    from autokernel_ci.sandbox.errors import Rejected

    profile = profile_workload(workload, quick=True)
    faults: dict[str, str | None] = dict.fromkeys(folders)
    sites = {site.id: site for site in profile.sites}
    for bound, folder in ((bound, Path(folder)) for bound, folder in folders.items()):
        owner, _, rest = bound.partition(".")
        # A binding keeps the name that its workload had when it was made.
        site = sites.get(bound if owner in project.config.workloads else f"{workload.name}.{rest}")
        if site and not obstacle_at(site, workload):
            binding = read_binding(folder / BINDING_FILE)
            candidate = Candidate.read(folder / KERNEL_FILE).with_values(binding.values)
            problem = site_problem(site, profile, workload).as_bound_by(binding)
            with open_judge(problem, Path(tempfile.mkdtemp()), project.visible()) as judge:
                try:
                    faults[bound] = "".join(judge.check(candidate, 1))
                except Rejected as error:
                    faults[bound] = str(error)
    return faults


class SuiteListener:
    """A pytest plugin that keeps each test's file, and the first failure."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.failure = ""

    def pytest_itemcollected(self, item: Any) -> None:
        self.files[item.nodeid] = str(item.path)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed and not self.failure:
            self.failure = f"{report.nodeid}: {report.longreprtext[-400:]}"

    pytest_collectreport = pytest_runtest_logreport

    def pytest_benchmark_generate_machine_info(self) -> dict[str, str]:
        """Describing the CPU would take a second in each run."""
        return {}
