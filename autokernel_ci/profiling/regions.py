"""Traces a compiled workload's step, and records the calls that each of its regions would get."""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from autokernel_ci.profiling.cases import Case
from autokernel_ci.profiling.compiled_step import CompiledStep
from autokernel_ci.profiling.generated import backend_for
from autokernel_ci.profiling.graph_breaks import graph_breaks
from autokernel_ci.profiling.lifting import Proposed, is_weight
from autokernel_ci.profiling.record import Recorder, Recording
from autokernel_ci.profiling.region_growth import Grower
from autokernel_ci.profiling.region_search import propose
from autokernel_ci.profiling.watch import Place
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.checkpoints import graph_modules, origin
from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.layout import CHANNELS_LAST, in_order
from autokernel_ci.runtime.normal_form import is_bias, normalise
from autokernel_ci.runtime.pattern import Pattern
from autokernel_ci.runtime.tensors import named_tensors

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Region:
    """Every occurrence of one pattern, with weights of like shapes, that starts in one class of module."""

    name: str
    pattern: Pattern
    place: Place
    weights: list[bool]  # for each input
    drops: bool  # it works only if the model returns nothing but the workload's `outputs`
    is_grown: bool  # its kernel is generated, and serves weights of any shapes
    obstacle: str = ""
    recording: Recording = field(default_factory=Recording)
    modules: set[nn.Module] = field(default_factory=set)  # whose whole work is inside it
    functions: set[Any] = field(default_factory=set)  # likewise, by name or as themselves
    callers: set[type] = field(default_factory=set)
    occurrences: list[Sequence[fx.Node]] = field(default_factory=list)

    def holds(self, place: Place) -> bool:
        if place.references:
            return place.owner in self.callers and not self.functions.isdisjoint((place.name, place.original))
        return self.modules.issuperset(place.modules.values())


def find_regions(workload: LoadedWorkload, step: CompiledStep) -> tuple[list[Region], dict[str, str]]:
    """With the step's graph breaks: the cause of each, by its `file:line`. `step` gets its times."""
    with graph_breaks() as breaks:
        regions = _trace_step(workload, step, breaks)
    for region in regions:
        if breaks and region.obstacle and region.recording.obstacle == region.obstacle:
            region.recording.obstacle += f" (the graph breaks at {', '.join(breaks)})"
    return regions, breaks


def _trace_step(workload: LoadedWorkload, step: CompiledStep, breaks: dict[str, str]) -> list[Region]:
    tracer = _Tracer(workload)
    try:
        workload.reset()
        with torch._dynamo.config.patch(recompile_limit=256), step.traced_by(tracer.backend) as traced:
            regions = tracer.regions(traced())
            step.measure(bool(breaks))
        return regions
    except torch._dynamo.exc.TorchDynamoException as error:
        log.info("%s: no regions, as it cannot be traced: %s", workload.name, describe(error))
        step.failure = describe(error)
        return []
    finally:
        torch._dynamo.reset()
        workload.reset()


class _Tracer:
    def __init__(self, workload: LoadedWorkload) -> None:
        self._workload, self._recorder = workload, Recorder(workload.device)
        self._regions: dict[Any, Region] = {}
        self._grower = Grower(backend_for(workload.device))
        self._returned: dict[Region, list[torch.Tensor]] = defaultdict(list)  # from inside it, by a graph
        self._holders: dict[int, list[tuple[str, nn.Module]]] = defaultdict(list)  # by a weight's id
        for path, module in workload.model.named_modules():
            for weight in module.parameters(recurse=False):
                self._holders[id(weight)].append((path, module))

    def backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """The graph runs as it is, with a probe after each region that counts its work on meta tensors."""
        modules = graph_modules(module)
        for each in modules:
            normalise(each.graph)
        real = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        frame: Any = InstructionTranslator.current_tx()
        caller, resumes = frame.f_locals.get("self"), frame.f_code.co_name.startswith("torch_dynamo_resume")
        is_whole = not (resumes or frame.output.compile_subgraph_reason.graph_break)
        root = type(caller) if isinstance(caller, nn.Module) else type(self._workload.model)
        probes = []
        for found in [found for each in modules for found in propose(each.graph, self._grower)]:
            match = found.match
            inner = [
                n for n in match.nodes if n not in match.outputs and any(u.op == "output" for u in n.users)
            ]
            droppable = inner if self._workload.config.outputs else []
            if match.is_separable(droppable) and (region := self._region(found, real, root, bool(inner))):
                probes.append((region, match, inner))
                if inner and not is_whole:
                    region.obstacle = "a graph break keeps the model from dropping its other outputs"
                elif resumes and not any(map(_classes, match.nodes)):
                    region.obstacle = "it follows a graph break in its own module"
        for region, match, inner in probes:
            last = max(match.nodes)
            with last.graph.inserting_before(last.next):
                last.graph.call_function(self._probe(region), (tuple(match.inputs), tuple(inner)))
        for each in modules:
            each.recompile()
        return module

    def _probe(self, region: Region) -> Callable[..., None]:
        def probe(tensors: Sequence[torch.Tensor], returned: Sequence[torch.Tensor]) -> None:
            self._returned[region] += returned
            self._add_holders(
                region, [x for x, is_one in zip(tensors, region.weights, strict=True) if is_one]
            )
            images = region.pattern.channels_last
            given = [in_order(x, CHANNELS_LAST) if index in images else x for index, x in enumerate(tensors)]
            self._recorder.enter(region.place, given, {})
            shapes = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors]
            if dtype := autocast_dtype(self._workload.device.type):  # which passes over meta tensors
                shapes = [shape.to(dtype) if shape.is_floating_point() else shape for shape in shapes]
            with self._recorder.meter:
                result = region.place.original(*shapes)
            self._recorder.leave(region.place, result)

        return probe

    def _add_holders(self, region: Region, weights: Sequence[torch.Tensor]) -> None:
        """On each call, since blocks that are compiled one by one share a graph, with other weights."""
        for path, module in (holder for weight in weights for holder in self._holders[id(weight)]):
            if type(module) is region.place.owner:
                region.place.modules[path] = module
            if type(module) in region.callers and path and not list(module.children()):
                region.modules.add(module)

    def _region(self, found: Proposed, real: dict[fx.Node, Any], root: type, drops: bool) -> Region | None:
        match, model = found.match, self._workload.model
        weights = [real[origin(node)] for node in match.inputs if is_weight(node)]
        classes = [_class_of(node, root) for node in match.nodes]
        holders = {
            path: m for weight in weights for path, m in self._holders[id(weight)] if type(m) in classes
        }
        start = next((kind for kind in classes if kind in map(type, holders.values())), classes[0])
        owners = holders if start in map(type, holders.values()) else dict(model.named_modules())
        owners = {path: module for path, module in owners.items() if type(module) is start}
        if not owners:
            return None
        text = json.dumps(found.pattern.to_json())
        key = (text, start, tuple(weight.shape for weight in weights if not found.is_grown), drops)
        if key not in self._regions:
            place = Place(found.pattern.function(), start, hashlib.sha256(text.encode()).hexdigest()[:16])
            name = f"{_holder_of(match.nodes, root).__name__}.{found.name}"
            are_weights = list(map(is_weight, match.inputs))
            self._regions[key] = Region(name, found.pattern, place, are_weights, drops, found.is_grown)
        region, frames = self._regions[key], list(map(_frames, match.nodes))
        region.place.modules |= owners
        region.functions |= set.union(*frames) - set.intersection(*frames)
        region.functions |= {node.target for node in match.nodes}
        region.callers |= set(classes)
        region.occurrences.append([node for node in match.nodes if not is_bias(node)])
        return region

    def regions(self, results: list[Any]) -> list[Region]:
        """Less those that would lose a tensor which the caller reads, or which the graph hands on."""
        unread = {id(tensor) for tensor in named_tensors(results[:-1]).values()}
        unread -= set(map(id, self._workload.outputs(results).values()))
        found = []
        for region in self._regions.values():
            recording = self._recorder.recordings.get(region.place)
            if recording and unread.issuperset(map(id, self._returned[region])):
                cases = {key: _with_weights(case, region.weights) for key, case in recording.cases.items()}
                region.recording = replace(
                    recording, cases=cases, obstacle=recording.obstacle or region.obstacle
                )
                found.append(region)
        return found


def _classes(node: fx.Node) -> list[type]:
    """Of the modules that were running, outermost first."""
    return [kind for _, kind in node.meta.get("nn_module_stack", {}).values()]


def _class_of(node: fx.Node, root: type) -> type[nn.Module]:
    return [root, *_classes(node)][-1]


def _holder_of(nodes: Sequence[fx.Node], root: type) -> type:
    """The innermost module that was running for all of them."""
    stacks = [node.meta.get("nn_module_stack", {}) for node in nodes]
    return [root, *(kind for key, (_, kind) in stacks[0].items() if all(key in s for s in stacks))][-1]


def _frames(node: fx.Node) -> set[str]:
    return set(re.findall(r", line \d+, in (\w+)", node.meta.get("stack_trace") or ""))


def _with_weights(case: Case, weights: Sequence[bool]) -> Case:
    """Random weights are scaled as a module's are."""
    return case.with_tensors(
        [
            replace(spec, is_weight=True, scale=max(spec.numel, 1) ** -0.25 if len(spec.shape) > 1 else 1.0)
            if is_one
            else spec
            for spec, is_one in zip(case.tensors, weights, strict=True)
        ]
    )
