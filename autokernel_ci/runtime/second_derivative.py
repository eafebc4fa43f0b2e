"""Takes a gradient from the original when it is to be differentiated again, as with `create_graph=True`.

A kernel's backward is no graph of operators, so autograd cannot go through it a second time.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.invocation import Invocation
from autokernel_ci.runtime.tensors import map_leaves, named_tensors, with_tensors_replaced


def detour_for(first: Invocation, read: Collection[str]) -> Callable[[Invocation, Any], Any]:
    """For calls like the first: a function that gives a kernel's result a way round the kernel's backward.

    `read` has the paths of the module's tensors that the original reads. A training step often waits for the
    host, so as little as possible is left for each call.
    """
    device, state = first.device.type, first.state()
    paths = [path for path, tensor in state.items() if any(tensor is state.get(other) for other in read)]
    getters, dtype = list(map(operator.attrgetter, paths)), autocast_dtype(device)

    def detour(call: Invocation, result: Any) -> Any:
        outputs = {name: tensor for name, tensor in named_tensors(result).items() if tensor.requires_grad}
        if not outputs:
            return result
        arguments: list[torch.Tensor] = []

        def take(tensor: torch.Tensor) -> torch.Tensor:
            arguments.append(tensor)
            return PLACE

        # It keeps none of the tensors, since a checkpoint must be able to free them.
        hollow = map_leaves(torch.Tensor, take, (call.args, call.kwargs))
        site, is_module, names = call.site, call.is_module, list(outputs)

        def run_original(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            remaining = iter(tensors)
            args, kwargs = map_leaves(torch.Tensor, lambda _: next(remaining), hollow)
            again = Invocation(site, args, kwargs, is_module)
            weights = {f"site.{path}": x for path, x in zip(paths, remaining, strict=True)}
            with again.buffers_kept(), torch.autocast(device, dtype, dtype is not None, cache_enabled=False):
                found = torch.func.functional_call(_Original(again), weights, tie_weights=False)
            return [named_tensors(found)[name] for name in names]

        held = [get(site) for get in getters]
        joined = Detour.apply(run_original, len(outputs), *outputs.values(), *arguments, *held)
        return with_tensors_replaced(result, dict(zip(map(id, outputs.values()), joined, strict=True)))

    return detour


PLACE = torch.empty(0)


class _Original(nn.Module):
    """By the time of the backward, the module may no longer hold the weights that the forward used."""

    def __init__(self, call: Invocation) -> None:
        super().__init__()
        self.site, self.forward = call.module, call.run


class Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run_original: Callable[..., Any], count: int, *tensors: torch.Tensor) -> Any:
        ctx.run_original, ctx.count = run_original, count
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[count:])
        return tuple(map(torch.Tensor.detach, tensors[:count]))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        needed = ctx.needs_input_grad[2 + ctx.count :]
        if not torch.is_grad_enabled() or all(gradient is None for gradient in gradients):
            return None, None, *gradients, *[None] * len(needed)
        edges = [node for node, _ in ctx.next_functions]
        _without_graph(edges[: ctx.count], set(edges[ctx.count :]))
        tensors = [x.view_as(x) if need else x for x, need in zip(ctx.saved_tensors, needed, strict=True)]
        sources = [x for x, need in zip(tensors, needed, strict=True) if need]
        used = [
            pair for pair in zip(ctx.run_original(tensors), gradients, strict=True) if pair[1] is not None
        ]
        outputs, given = [output for output, _ in used], [gradient for _, gradient in used]
        found = iter(torch.autograd.grad(outputs, sources, given, create_graph=True, allow_unused=True))
        zeros = (None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
        return None, None, *zeros, *(next(found) if x else None for x in needed)


def _without_graph(nodes: list[Any], inputs: set[Any]) -> None:
    """The engine still runs the kernel's nodes, with zeros, and they may refuse to while it records."""
    while nodes:
        node = nodes.pop()
        if node is not None and node not in inputs and not hasattr(node, "variable"):
            inputs.add(node)
            _run_unrecorded(node)
            nodes += (earlier for earlier, _ in node.next_functions)


def _run_unrecorded(node: Any) -> None:
    def before(gradients: Any) -> None:
        torch.set_grad_enabled(False)

    def after(results: Any, gradients: Any) -> None:
        torch.set_grad_enabled(True)
        for hook in hooks:
            hook.remove()

    hooks = node.register_prehook(before), node.register_hook(after)
