"""Profiles a workload: its sites, their cases and families, and where the time goes."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from autokernel_ci.fusion.axes import Unsupported
from autokernel_ci.fusion.provenance import Files
from autokernel_ci.profiling import cache_cases, recognise
from autokernel_ci.profiling.attribution import INSIDE, Stack, attribute_time
from autokernel_ci.profiling.axes import with_axes
from autokernel_ci.profiling.cases import Case
from autokernel_ci.profiling.ceilings import roofline, with_backward
from autokernel_ci.profiling.compiled_step import CompiledStep
from autokernel_ci.profiling.functions import called_functions
from autokernel_ci.profiling.generated import backend_for, for_own_call, for_region, with_open_sizes
from autokernel_ci.profiling.record import Recording, cost, record
from autokernel_ci.profiling.traces import why_untraceable
from autokernel_ci.profiling.watch import Place, find_places
from autokernel_ci.project.records import Bound, Roofline
from autokernel_ci.project.runs import Run, compiles
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.adapter import Adapter
from autokernel_ci.runtime.binding import Target, path_pattern
from autokernel_ci.runtime.fingerprint import fingerprint
from autokernel_ci.runtime.rebind import suspended
from autokernel_ci.runtime.recipe import LOSS, SKIP_PADDING

if TYPE_CHECKING:
    from autokernel_ci.profiling.regions import Region

LAUNCH_BOUND_BUSY = 0.7  # a GPU that works for less of the step than this is waiting for the host
LAUNCH_BOUND_CPU_US = 20
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    id: str
    target: Target
    original: Callable[..., Any]  # one of its modules, or its function
    owner: type[nn.Module]
    cases: list[Case]  # the costliest first
    calls: int  # a checkpoint's replay is part of the call that it repeats
    family: str | None
    adapter: Adapter | None
    obstacle: str  # why no kernel can be judged here; empty if one can
    roofline: Roofline
    share: float = 0  # counted once: under a site of a family, time is that site's
    total_share: float = 0  # with the sites nested in it
    time_us: float = 0  # of a mean call, with the sites nested in it
    bound: Bound = "memory"
    outputs: tuple[str, ...] | None = None  # a kernel works here only if the model returns no others
    run: Run = "eager"  # the workload's, unless the user compiled only other modules
    fused: float = 0  # the part of its time that is in kernels which do its neighbours' work too
    builds: tuple[Callable[..., Any], ...] = ()  # one for each set of settings among its modules
    generated: Files | None = None  # a kernel that was written from its operators

    @property
    def name(self) -> str:
        return self.target.function or self.target.owner


@dataclass(frozen=True)
class Profile:
    workload: str
    step_us: float  # by the wall clock
    device_us: float
    launch_bound: bool
    sites: list[Site]  # by share
    cost: dict[Stack, float] = field(repr=False)  # the share of the step under each stack of sites
    graph_breaks: Mapping[str, str] = field(default_factory=dict)  # if it is compiled: causes, by `file:line`
    host_ratio: float = 1.0  # the host's time to queue an eager step, over the device's time to run it
    is_compiled: bool = False  # whether the times are those of the compiled step
    why_eager: str = ""  # why they are not, though the workload runs compiled

    @property
    def uncovered(self) -> float:
        return max(0.0, 1 - sum(site.share for site in self.sites))

    def overlaps(self, site: str) -> list[str]:
        """The sites that share some of its time."""
        return sorted({other for stack in self.cost if site in stack for other in stack} - {site})

    def cost_of(self, site: str, outside: Collection[str] = ()) -> float:
        """The share of the step spent in a site, less what is spent under any of `outside`."""
        return sum(
            share
            for stack, share in self.cost.items()
            if site in stack and not any(other in outside for other in stack[: stack.index(site)])
        )


@suspended()
def profile_workload(workload: LoadedWorkload, trace: Path | None = None, quick: bool = False) -> Profile:
    """`quick` is for a caller that wants the sites and not their times, which are then eager ones."""
    recordings = record(workload, find_places(workload.model, called_functions(workload)))
    step = CompiledStep(workload, list(recordings), trace, quick)
    regions, breaks = _regions(workload, step)
    around = {place: tuple(id for id in regions if regions[id].holds(place)) for place in recordings}
    groups = _group(recordings, around)
    sites = [_region_site(site_id, region, workload) for site_id, region in regions.items()]
    names: dict[Place, str] = {}
    for site_id, places in zip(_ids(workload.name, groups), groups, strict=True):
        sites.append(_site(site_id, places, [recordings[place] for place in places], workload))
        names |= {place: INSIDE.join((*around[place], site_id)) for place in places}
    # The model as a whole is a site only when it is one operation.
    whole = next(workload.model.children(), None) is None
    sites = [site for site in sites if site.original is not workload.model or site.family or whole]
    compiled = step.times(names, {id: region.occurrences for id, region in regions.items()})
    if step.failure:
        log.warning("%s: profiling an eager step, as it cannot be compiled: %s", workload.name, step.failure)
    times = compiled or attribute_time(workload, names, trace)
    workload.reset()
    ids = {site.id for site in sites}
    device, host = _only(times.device, ids), _only(times.host, ids)
    device_us = sum(device.values())
    launch_bound = workload.device.type == "cuda" and device_us < LAUNCH_BOUND_BUSY * times.step
    waits_for_host = launch_bound and workload.config.run == "eager"
    own = _own_time(device, {site.id for site in sites if site.family})
    for index, site in enumerate(sites):
        total = sum(us for stack, us in device.items() if site.id in stack)
        unfused = sum(us for stack, us in (times.unfused or device).items() if site.id in stack)
        host_share = sum(us for stack, us in host.items() if site.id in stack) / sum(host.values())
        sites[index] = replace(
            site,
            share=_rounded_down(own[site.id] / device_us),
            total_share=total / device_us,
            time_us=total / site.calls,
            fused=max(1 - unfused / total, 0) if total else 0,
            bound=_bound(site, total, host_share * times.step if launch_bound else 0, workload.device),
        )
    spent = host if waits_for_host else device
    shares = {stack: us / sum(spent.values()) for stack, us in spent.items()}
    sites.sort(key=lambda site: (-site.share, -site.total_share))
    found = Profile(workload.name, times.step, device_us, waits_for_host, sites, shares, breaks)
    found = replace(found, is_compiled=bool(compiled), why_eager=step.failure)
    return replace(found, host_ratio=times.launching / device_us)


def holds_layers(original: Callable[..., Any]) -> bool:
    """Such a site takes seconds to trace and gets no turn in a night, so the profile does not trace it."""
    for module in original.modules() if isinstance(original, nn.Module) else ():
        blocks = [type(child) for child in module.children() if next(child.children(), None) is not None]
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and len(blocks) > len(set(blocks)):
            return True
    return False


def obstacle_at(site: Site, workload: LoadedWorkload) -> str:
    """With what the profile has left unchecked."""
    if site.obstacle or not holds_layers(site.original):
        return site.obstacle
    return why_untraceable(site.original, site.target.kind == "module", site.cases[0], workload)[0]


def _rounded_down(share: float) -> float:
    return int(share * 1e6) / 1e6  # so that rounding cannot take the sum past 1


def _only(times: Mapping[Stack, float], ids: set[str]) -> dict[Stack, float]:
    kept: dict[Stack, float] = defaultdict(float)
    for stack, us in times.items():
        kept[tuple(site for site in stack if site in ids)] += us
    return kept


def _own_time(times: Mapping[Stack, float], recognised: set[str]) -> dict[str, float]:
    own: dict[str, float] = defaultdict(float)
    for stack, us in times.items():
        if stack:
            own[next((site for site in stack if site in recognised), stack[-1])] += us
    return own


def _bound(site: Site, device_us: float, host_us: float, device: torch.device) -> Bound:
    if host_us > device_us or (device.type == "cpu" and device_us < LAUNCH_BOUND_CPU_US * site.calls):
        return "launch"
    return site.roofline.limit


def _regions(workload: LoadedWorkload, step: CompiledStep) -> "tuple[dict[str, Region], dict[str, str]]":
    if not compiles(workload.config.run):
        return {}, {}
    from autokernel_ci.profiling.regions import find_regions  # it imports Dynamo

    regions, breaks = find_regions(workload, step)
    ids = _unique(workload.name, [f"{region.name}_region" for region in regions])
    return dict(zip(ids, regions, strict=True)), breaks


def _region_site(site_id: str, region: "Region", workload: LoadedWorkload) -> Site:
    site = _site(site_id, [region.place], [region.recording], workload, not region.is_grown)
    if region.is_grown and not site.obstacle:
        site = _with_generated(site, region.name.endswith("attention"), workload.device)
    target = replace(site.target, kind="region", function=region.name, pattern=region.pattern)
    outputs = tuple(workload.config.outputs or ()) if region.drops else None
    return replace(site, target=target, outputs=outputs)


def _with_generated(site: Site, is_attention: bool, device: torch.device) -> Site:
    cases = [with_open_sizes(site.original, case, is_attention, device) for case in site.cases]
    try:
        files, cases = for_region(site.original, cases, device, backend_for(device))
    except Unsupported as error:
        log.info("%s: no kernel can be generated, as %s", site.id, error)
        return replace(site, cases=cases)
    return replace(site, cases=cases, generated=files)


def _group(recordings: Mapping[Place, Recording], regions: Mapping[Place, Stack]) -> list[list[Place]]:
    """Places with the same code and the same cases are one site, as the norms of a transformer are."""
    groups: dict[Any, list[Place]] = defaultdict(list)
    for place, recording in recordings.items():
        if place.references and not recording.flops:  # bookkeeping, with no work on any tensor
            continue
        function = place.original if place.references else None
        kind = place.owner, function, place.digest, regions[place]
        groups[kind, frozenset(recording.cases), recording.obstacle].append(place)
    return list(groups.values())


def _ids(workload: str, groups: list[list[Place]]) -> list[str]:
    """workload.Name, then the attribute that holds it and a number, as far as is needed to be unique."""
    firsts = [places[0] for places in groups]
    names = [place.name for place in firsts]
    hints = [
        place.owner.__name__
        if place.references
        else next((part for part in next(iter(place.modules)).split(".")[::-1] if not part.isdigit()), "")
        for place in firsts
    ]
    names = [
        f"{n}.{hint}" if hint and names.count(n) > 1 else n for n, hint in zip(names, hints, strict=True)
    ]
    return _unique(workload, names)


def _unique(workload: str, names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    ids = []
    for name in (re.sub(r"[^\w.]|\.(?=lock$)", "_", name, flags=re.ASCII)[:100] for name in names):
        seen[name.lower()] += 1
        ids.append(f"{workload}.{name}" + (f"-{seen[name.lower()]}" if seen[name.lower()] > 1 else ""))
    return ids


def _site(
    site_id: str,
    places: list[Place],
    recordings: list[Recording],
    workload: LoadedWorkload,
    seeks_family: bool = True,
) -> Site:
    first, merged, device = places[0], Recording(), workload.device
    is_module = first.original in first.modules.values()
    for case in (case for recording in recordings for case in recording.cases.values()):
        merged.add(case)
    cases = sorted(merged.cases.values(), key=cost, reverse=True)
    modules = {path: module for place in places for path, module in place.modules.items()}
    builds: dict[str, Callable[..., Any]] = {first.digest: first.original}
    if is_module:
        builds = {fingerprint(module): module for module in reversed(modules.values())}
    calls, obstacle = sum(recording.calls for recording in recordings), recordings[0].obstacle
    inside = [m for owner in modules.values() for m in [*owner.modules()][1:]] if is_module else []
    if any(module._forward_hooks or module._forward_pre_hooks for module in inside):
        obstacle = obstacle or "a module inside it has a hook, which a kernel would skip"
    if not is_module and workload.recipe and LOSS in workload.recipe.methods_of(first.owner.__name__):
        obstacle = obstacle or "the recipe compiles the loss by itself"
    if workload.recipe and SKIP_PADDING in workload.recipe.options:
        obstacle = obstacle or "the recipe skips padding, which a kernel would make it compute"
    flops = sum(recording.flops for recording in recordings) / calls
    found, read = None, frozenset[str]()
    takes_cache = any(case.takes_cache for case in cases)
    if takes_cache and not obstacle:
        run = workload.run_at(modules.values())
        obstacle = cache_cases.obstacle(run, workload.trains, holds_layers(first.original))
    if takes_cache and not obstacle:
        cases, obstacle = cache_cases.completed(first.original, is_module, cases, device)
    may_have_family = seeks_family and recognise.could_be_family(first.original) and not takes_cache
    if not obstacle and may_have_family:
        cases = [with_axes(first.original, case, device) for case in cases]
    is_whole = first.original is workload.model and next(workload.model.children(), None) is not None
    if not obstacle and (may_have_family or not (is_whole or holds_layers(first.original))):
        obstacle, read = why_untraceable(first.original, is_module, cases[0], workload)
    if not obstacle and may_have_family:
        found = recognise.recognise(first.original, cases[0], device, _may_cast(first.original, workload))
    if found and not found[1].attributes >= read:  # a mask of all ones changes no result, until it is changed
        found = None
    if found:
        family, adapter = found
        others = [case for case in cases[1:] if recognise.fits(first.original, case, *found, device)]
        alike = {
            digest: original
            for digest, original in builds.items()
            if original is first.original or recognise.fits(original, cases[0], *found, device)
        }
        cases[1:], builds = others, alike
        work = [family_flops(family.flops, adapter, first.original, case) * case.count for case in cases]
        flops = sum(work) / sum(case.count for case in cases)
    target = Target(
        kind="function" if first.references else "module",
        owner=first.owner.__name__,
        paths=tuple(dict.fromkeys(map(path_pattern, modules))),
        fingerprints=tuple(sorted(builds)),
        function=first.name if first.references else None,
        references=first.references,
    )
    nbytes = sum(recording.bytes for recording in recordings) / calls
    if any(recording.trains for recording in recordings):
        flops, nbytes = with_backward(flops, nbytes)
    line = roofline(flops, nbytes, recordings[0].dtype, device)
    run = workload.run_at(modules.values())
    name, mapping = (found[0].name, found[1]) if found else (None, None)
    calls = max(calls - sum(recording.replays for recording in recordings), 1)
    site = Site(site_id, target, first.original, first.owner, cases, calls, name, mapping, obstacle, line)
    site = replace(site, run=run, builds=tuple(builds.values()))
    if may_have_family and not (found or obstacle or compiles(run) or workload.trains):
        try:
            return replace(
                site, generated=for_own_call(site.builds, is_module, cases, device, backend_for(device))
            )
        except Unsupported as error:
            log.debug("%s: no kernel can be generated, as %s", site.id, error)
    return site


def _may_cast(original: Callable[..., Any], workload: LoadedWorkload) -> bool:
    """In eager inference, autocast can keep its casts of the weights over many steps. An adapter cannot."""
    weights = original.parameters() if isinstance(original, nn.Module) else ()
    is_cached = not workload.trains and workload.config.run == "eager"
    return not (is_cached and any(weight.dtype == torch.float32 for weight in weights))


def family_flops(flops: Callable[..., float], adapter: Adapter, module: Any, case: Case) -> float:
    shapes = case.with_tensors([torch.empty(s.shape, dtype=s.dtype, device="meta") for s in case.tensors])
    return sum(flops(*a, **k) for a, k in adapter.arguments(module, shapes.args, shapes.kwargs))
