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
            return _PLACE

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
        joined = _Detour.apply(run_original, len(outputs), *outputs.values(), *arguments, *held)
        return with_tensors_replaced(result, dict(zip(map(id, outputs.values()), joined, strict=True)))

    return detour


def with_detour(compiled: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a graph's compiled code, whose inputs and outputs are flat."""

    def run(*inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        if not tensors:
            return compiled(*inputs)
        device = next((x.device for x in tensors if x.requires_grad), tensors[0].device)
        dtype, generator = autocast_dtype(device.type), _generator(device)
        drawn_from, outputs = generator.get_state(), list(compiled(*inputs))
        places = [index for index, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.grad_fn]
        hollow = [_PLACE if isinstance(x, torch.Tensor) else x for x in inputs]

        def run_original(saved: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            """On copies of what it may write to, and with the same random numbers."""
            remaining, now = (x if x.requires_grad else x.clone() for x in saved), generator.get_state()
            generator.set_state(drawn_from)
            try:
                with torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
                    found = original(*(next(remaining) if x is _PLACE else x for x in hollow))
            finally:
                generator.set_state(now)
            return [found[index] for index in places]

        if places:
            joined = _Detour.apply(run_original, len(places), *(outputs[i] for i in places), *tensors)
            for index, output in zip(places, joined, strict=True):
                outputs[index] = output
        return outputs

    return run


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


_PLACE = torch.empty(0)


class _Original(nn.Module):
    """By the time of the backward, the module may no longer hold the weights that the forward used."""

    def __init__(self, call: Invocation) -> None:
        super().__init__()
        self.site, self.forward = call.module, call.run


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run_original: Callable[..., Any], count: int, *tensors: torch.Tensor) -> Any:
        ctx.run_original, ctx.count = run_original, count
        ctx.save_for_backward(*tensors[count:])
        return tuple(map(torch.Tensor.detach, tensors[:count]))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        needed = ctx.needs_input_grad[2 + ctx.count :]
        if not torch.is_grad_enabled():
            return None, None, *gradients, *[None] * len(needed)
        edges = [node for node, _ in ctx.next_functions]
        _without_graph(edges[: ctx.count], set(edges[ctx.count :]))
        tensors = [x.view_as(x) if need else x for x, need in zip(ctx.saved_tensors, needed, strict=True)]
        sources = [x for x, need in zip(tensors, needed, strict=True) if need]
        outputs = ctx.run_original(tensors)
        found = iter(torch.autograd.grad(outputs, sources, gradients, create_graph=True, allow_unused=True))
        return None, None, *map(torch.zeros_like, gradients), *(next(found) if x else None for x in needed)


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
