"""Makes a compiled graph's gradients what they are in eager, where torch.compile's differ."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.graph import value_of, written_inputs
from autokernel_ci.runtime.second_derivative import PLACE, Detour

Compiled = Callable[..., Any]


def refuse_writes(graph: fx.Graph) -> None:
    """The compiled backward may read such a tensor again, after a later call has changed it."""
    for value in map(value_of, graph.find_nodes(op="placeholder")):
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value._version:
            raise NotImplementedError("with gradients on, it writes to an argument or a buffer")


def with_second_derivative(compiled: Compiled, module: fx.GraphModule, examples: Sequence[Any]) -> Compiled:
    """With `create_graph`, the gradient comes from the graph's own operators, run again.

    Where that could not be exact, the compiled code is left as it is, and torch raises its own error.
    """
    values = [*_results(module.graph), *module.graph.find_nodes(op="placeholder")]
    tensors = [
        x for x in map(value_of, dict.fromkeys(values)) if isinstance(x, torch.Tensor) and x.requires_grad
    ]
    given = [x for x in examples if isinstance(x, torch.Tensor)]
    are_apart = len({x.untyped_storage()._cdata for x in tensors}) == len(tensors)
    written = written_inputs(module.graph)
    if not (tensors and are_apart) or any(x.is_inference() for x in given):
        return compiled
    device = tensors[0].device
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )

    def run(*inputs: Any) -> Any:
        before = [x.clone() if index in written else x for index, x in enumerate(inputs)]
        dtype, drawn_from = autocast_dtype(device.type), generator.get_state()
        outputs = list(compiled(*inputs))
        places = [index for index, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.grad_fn]
        hollow = [PLACE if isinstance(x, torch.Tensor) else x for x in inputs]

        def run_original(saved: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            remaining, now = iter(saved), generator.get_state()
            arguments = [next(remaining) if x is PLACE else x for x in hollow]
            generator.set_state(drawn_from)
            try:
                with torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
                    found = module.forward(
                        *(x.clone() if i in written else x for i, x in enumerate(arguments))
                    )
            finally:
                generator.set_state(now)
            return [found[index] for index in places]

        if places:
            saved = (x for x in before if isinstance(x, torch.Tensor))
            joined = Detour.apply(run_original, len(places), *(outputs[index] for index in places), *saved)
            for index, output in zip(places, joined, strict=True):
                outputs[index] = output
        return outputs

    return run


def without_idle_gradients(compiled: Compiled, graph: fx.Graph) -> Compiled:
    """A weight that feeds only unused outputs gets no gradient. Zeros would let an optimiser move it."""
    needs = _inputs_behind(graph)
    if len(set(needs.values())) < 2:
        return compiled

    def run(*inputs: Any) -> Any:
        outputs, idle = compiled(*inputs), set[int]().union(*needs.values())
        ends = {index: inputs[index].grad_fn or inputs[index] for index in idle}

        def note(index: int, gradient: torch.Tensor | None) -> None:
            idle.difference_update(needs[index] if gradient is not None else ())

        def drop(edges: Sequence[Any], gradients: Sequence[Any], unused: Any) -> Any:
            """Only zeros are dropped, since the graph's edges do not show all that a write in place does."""
            places = {id(ends[index]) for index in idle}
            idle.update(ends)  # for another backward
            return tuple(
                None if g is not None and id(getattr(edge, "variable", edge)) in places and not g.any() else g
                for (edge, _), g in zip(edges, gradients, strict=True)
            )

        differentiable = {index: outputs[index] for index in needs if outputs[index].grad_fn}
        if node := _compiled_node(next(iter(differentiable.values()), None)):
            for index, output in differentiable.items():
                output.register_hook(functools.partial(note, index))
            node.register_hook(functools.partial(drop, node.next_functions))
        return outputs

    return run


def _compiled_node(output: torch.Tensor | None) -> Any:
    """An output may be a view of what the compiled function returned."""
    node = None if output is None else output.grad_fn
    while node is not None and "CompiledFunction" not in node.name():
        node = (
            node.next_functions[0][0]
            if output is not None and output._is_view() and node.next_functions
            else None
        )
    return node


def _inputs_behind(graph: fx.Graph) -> dict[int, frozenset[int]]:
    """For each output that needs a gradient, the inputs that get one from it. Both go by position."""
    behind: dict[fx.Node, frozenset[int]] = {}
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    for node in graph.nodes:
        if getattr(value_of(node), "requires_grad", True) is False:
            behind[node] = frozenset()
        elif node.op == "placeholder":
            behind[node] = frozenset([positions[node]] * isinstance(value_of(node), torch.Tensor))
        else:
            behind[node] = frozenset[int]().union(*map(behind.__getitem__, node.all_input_nodes))
    results = enumerate(_results(graph))
    return {index: behind[node] for index, node in results if getattr(value_of(node), "requires_grad", False)}


def _results(graph: fx.Graph) -> Sequence[Any]:
    results: Any = graph.output_node().args[0]
    return results
