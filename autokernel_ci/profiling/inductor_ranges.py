"""Has Inductor open a profiler range before each kernel, named for the nodes that the kernel came from.

The nodes of Dynamo's graph carry numbers in `meta["custom"]`, which torch hands on to the nodes that it
derives from them, the backward's too. The ranges are in the generated code, so Inductor's caches keep them.

No public hook runs where a kernel's call is written, so three of Inductor's methods are wrapped while a graph
compiles. Its provenance tracking reads the same origins, but misses the GPU kernel that fuses reductions over
rows and columns, as a norm's backward does.
"""

import contextlib
import hashlib
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from torch import fx
from torch._inductor import config, lowering
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch.utils.flop_counter import flop_registry

from autokernel_ci.profiling.origins import NUMBER, KernelRange, graphs_in, kernel_label
from autokernel_ci.runtime.recipe import Recipe
from autokernel_ci.runtime.recipes.backend import Backend
from autokernel_ci.runtime.tensors import leaves

_SETTINGS = {
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
    "cpp_wrapper": False,  # the ranges are lines of Python
}
_LEFT_OUT = {"cuda-graphs", "coordinate-descent", "max-autotune", "skip-padding"}  # of a recipe's options
_VIEWS = (operator.getitem, torch.ops.aten._unsafe_view.default)


def compile_with_ranges(module: fx.GraphModule, inputs: Sequence[Any], recipe: Recipe | None) -> Any:
    """With its backward, which would otherwise be compiled at its first call, outside these settings."""
    sources = [Path(__file__), Path(__file__).with_name("origins.py")]
    texts = [*map(Path.read_text, sources), *(graph.python_code("self").src for graph in graphs_in(module))]
    tag = torch.compiler.config.cache_key_tag + hashlib.sha256("".join(texts).encode()).hexdigest()
    with (
        config.patch(_SETTINGS),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        cast(Any, torch.compiler.config).patch(cache_key_tag=tag),  # no other compilation gets this code
        _before(Scheduler, "codegen_extern_call", _library_call),
        _before(TritonScheduling, "codegen_comment", _triton_kernel),
        _before(CppScheduling, "codegen_comment", _cpp_function),
    ):
        if recipe is None:
            return torch._inductor.compile(module, list(inputs))
        return Backend(replace(recipe, options=recipe.options - _LEFT_OUT), None, False)(module, inputs)


@contextlib.contextmanager
def _before(owner: type, name: str, label: Callable[[Any], str]) -> Iterator[None]:
    method = getattr(owner, name)

    def with_range(self: Any, nodes: Any, *args: Any, **kwargs: Any) -> Any:
        V.graph.wrapper_code.writeline(KernelRange.line(label(nodes)))
        return method(self, nodes, *args, **kwargs)

    with mock.patch.object(owner, name, with_range):
        yield


def _library_call(call: BaseSchedulerNode) -> str:
    """Its other origins only prepared its arguments."""
    return kernel_label([_work(sorted(_origins([call]))[-1:])])


def _triton_kernel(nodes: Sequence[Any]) -> str:
    return kernel_label([_generated(nodes)])


def _cpp_function(nodes: Sequence[Any]) -> str:
    """One function holds all the loops between two library calls, and those are not fused with each other."""
    loops = defaultdict(list)
    for node in nodes:
        loops[V.graph.scheduler.name_to_fused_node.get(node.get_name())].append(node)
    return kernel_label(map(_generated, loops.values()))


def _generated(nodes: Sequence[Any]) -> Counter[int]:
    """A kernel that writes a library call's argument has that call among its origins, and does none of it."""
    origins = _origins(nodes)
    return _work([node for node in origins if not _is_library(node.target)] or origins)


def _is_library(target: Any) -> bool:
    return target in lowering.fallbacks or getattr(target, "overloadpacket", None) in flop_registry


def _origins(nodes: Sequence[Any]) -> list[fx.Node]:
    parts = [part for node in nodes if isinstance(node, BaseSchedulerNode) for part in node.get_nodes()]
    found = dict.fromkeys(origin for part in parts if part.node for origin in part.node.get_origins())
    calls = [node for node in found if node.op == "call_function"]
    return [n for n in calls if not (n.target in _VIEWS or getattr(n.target, "is_view", False))] or calls


def _work(origins: Sequence[fx.Node]) -> Counter[int]:
    """The elements that these nodes go through, by the number of the node of Dynamo's that each came from."""
    numbers = {node: number for node in origins if (number := _number(node)) is not None}
    if not numbers:
        numbers = {node: number for node in origins for number in _numbers_before(node)}
    work = Counter[int]()
    for node, number in numbers.items():
        values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
        work[number] += max([1, *(_hint(tensor.numel()) for tensor in leaves(torch.Tensor, values))])
    return work


def _number(node: fx.Node) -> int | None:
    return cast(int | None, (node.meta.get("custom") or {}).get(NUMBER))


def _numbers_before(node: fx.Node) -> Iterable[int]:
    """A node from one of Inductor's patterns has no number. It takes its last input's, such as a weight's."""
    queue, seen = [node], {node}
    for each in queue:
        if (number := _number(each)) is not None:
            return [number]
        queue += [source for source in reversed(each.all_input_nodes) if source not in seen]
        seen.update(each.all_input_nodes)
    return []


def _hint(size: int | torch.SymInt) -> int:
    """Comparing a symbolic size would add a guard."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else size
