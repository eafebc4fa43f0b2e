"""Leads from a compiled kernel back to the nodes of Dynamo's graph, and from those to the model's places."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from autokernel_ci.profiling.attribution import IN_GRAPH, open_range
from autokernel_ci.profiling.watch import Place
from autokernel_ci.runtime.fingerprint import plain_function

NUMBER = "autokernel_node"  # the key of a node's number in its `meta["custom"]`
GRAPH = IN_GRAPH + "graph "  # a run of a graph: then its index, and the id of the module that runs it
KERNEL = IN_GRAPH + "kernel "
_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
Line = tuple[str, int]


class KernelRange:
    """A local of Inductor's generated code. It ends when the next takes its place, or that code returns."""

    def __init__(self, label: str) -> None:
        self._range = open_range(label)

    def __del__(self) -> None:
        self._range.__exit__(None, None, None)

    @staticmethod
    def line(label: str) -> str:
        return f"from {__name__} import KernelRange; _range = None; _range = KernelRange({label!r})"


def kernel_label(loops: Iterable[Mapping[int, int]]) -> str:
    """Each loop has the elements that it goes through for each node, by the node's number."""
    return KERNEL + json.dumps([sorted(loop.items()) for loop in loops if loop], separators=(",", ":"))


def loops_in(label: str) -> list[dict[int, int]]:
    return [dict(loop) for loop in json.loads(label.removeprefix(KERNEL))]


def graphs_in(module: fx.GraphModule) -> list[fx.Graph]:
    """Its own, and those of checkpointed blocks and the like."""
    return [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]


class Origins:
    """Numbers a graph's nodes, and keeps the modules and functions in which each was traced."""

    def __init__(self, module: fx.GraphModule, index: int) -> None:
        self.traced_in: nn.Module | None = None  # the module whose code it was traced from
        self.nodes: list[tuple[list[int], list[Line], Any]] = []  # ids of modules, frames and the target
        for node in (node for graph in graphs_in(module) for node in graph.nodes):
            if node.op.startswith("call"):
                node.meta["custom"] = {**node.meta.get("custom", {}), NUMBER: len(self.nodes)}
                node.meta[GRAPH] = index
                keys = [key.partition("@")[0] for key in node.meta.get("nn_module_stack", {})]
                frames = [(file, int(n)) for file, n in _FRAME.findall(node.meta.get("stack_trace") or "")]
                self.nodes.append(([int(key) for key in keys if key.isdigit()], frames, node.target))


class Locator:
    def __init__(self, model: nn.Module, places: Sequence[Place]) -> None:
        self.modules = {id(module): module for module in model.modules()}
        self.places = {m: place for place in places if not place.references for m in place.modules.values()}
        self._functions: dict[type, list[tuple[Place, set[Line]]]] = defaultdict(list)
        for place in (place for place in places if place.references):
            self._functions[place.owner].append((place, _lines(plain_function(place.original))))
        forwards = {type(module).forward for module in self.places}
        self._forwards = {line: forward for forward in forwards for line in _lines(forward)}

    def stacks(self, graph: Origins, caller: nn.Module) -> list[list[Place]]:
        """For each node, when `caller` runs the graph. Blocks of one class share one, with other modules."""
        first, own = graph.traced_in or caller, dict(caller.named_modules(remove_duplicate=False))
        modules = self.modules | {id(m): own[path] for path, m in first.named_modules() if path in own}
        return [
            self._stack([caller, *(modules[key] for key in keys if key in modules)], frames, target)
            for keys, frames, target in graph.nodes
        ]

    def _stack(self, modules: list[nn.Module], frames: list[Line], target: Any) -> list[Place]:
        for forward in filter(None, map(self._forwards.get, frames)):
            _add_direct_call(modules, forward)
        stack: list[Place] = []
        unclaimed = dict.fromkeys(frames)
        for module in reversed(dict.fromkeys(modules)):  # a function's call is the innermost module's
            functions = self._functions[type(module)]
            called = {frame: place for frame in unclaimed for place, lines in functions if frame in lines}
            unclaimed = {frame: None for frame in unclaimed if frame not in called}
            leaf = [place for place, _ in functions if place.original is target and module is modules[-1]]
            stack[:0] = filter(None, [self.places.get(module), *called.values(), *leaf])
        return stack


def _add_direct_call(modules: list[nn.Module], forward: Any) -> None:
    """Dynamo notes no module for `child.forward(x)`. The first with that code stands for the one it was."""
    if any(type(module).forward is forward for module in modules):
        return
    for index in reversed(range(len(modules))):
        for inner in modules[index].modules():
            if type(inner).forward is forward:
                modules.insert(index + 1, inner)
                return


def _lines(function: Any) -> set[Line]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {(code.co_filename, line) for *_, line in code.co_lines() if line} if code else set()
