"""What a user could have for free for a whole model. Each of these may change its process for good."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from autokernel_ci.project.workload import LoadedWorkload

Forward = Callable[..., Any]


class Absent(Exception):
    """The peer has nothing for this workload or this machine."""


def eager(workload: LoadedWorkload) -> Forward:
    """The model, returning only what the workload reads, so that a compiler can drop the rest."""
    model, outputs = workload.model, workload.config.outputs
    if outputs is None:
        return model
    wanted = [*outputs, "loss"] if workload.trains else outputs

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = model(*args, **kwargs)
        return {name: result[name] for name in wanted} if isinstance(result, Mapping) else result

    return forward


def whole(workload: LoadedWorkload, mode: str | None = None) -> Forward:
    return torch.compile(eager(workload), dynamic=False, mode=mode)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers of each outermost stack, and then the head: whatever has weights after the last stack."""
    layers: list[nn.Module] = []
    head: list[nn.Module] = []

    def walk(module: nn.Module) -> None:
        if _is_stack(module):
            layers.extend(module.children())
            head.clear()
        elif isinstance(module, (nn.ModuleList, nn.ModuleDict)) or any(map(_is_stack, module.modules())):
            for child in module.children():
                walk(child)
        elif list(module.parameters()):
            head.append(module)

    walk(model)
    return [*layers, *head] if layers else []


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, (nn.ModuleList, nn.Sequential)):
        return False
    return len(module) > 1 and len(set(map(type, module))) == 1


def by_blocks(workload: LoadedWorkload) -> Forward:
    model: Any = workload.model
    if not (blocks := find_blocks(model)):
        raise Absent("the model has no repeated layers")
    for block in blocks:  # `block.compile()` would leave torch's own modules, such as a Linear head, eager
        block.forward = torch.compile(block.forward, dynamic=False)
    if inspect.isroutine(getattr(model, "loss_function", None)):
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return eager(workload)


def liger(workload: LoadedWorkload) -> Forward:
    if importlib.util.find_spec("liger_kernel") is None:
        raise Absent("it is not installed, so a peer may be missing and the ratio too high")
    if workload.device.type != "cuda":
        raise Absent("it needs a GPU")
    from liger_kernel.transformers import monkey_patch

    model = workload.model
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise Absent("it has no patch for this model")
    monkey_patch._apply_liger_kernel_to_instance(model)
    if workload.config.outputs == ["loss"] and "skip_logits" in inspect.signature(model.forward).parameters:
        return functools.partial(eager(workload), skip_logits=True)  # by default, only in training
    return eager(workload)


# No peer brings CUDA graphs of its own: all are captured in the same way as ours.
COMPILED: dict[str, Callable[[LoadedWorkload], Forward]] = {
    "compile": whole,
    "blocks": by_blocks,
    "max-autotune": functools.partial(whole, mode="max-autotune-no-cudagraphs"),
}
PEERS: dict[str, Callable[[LoadedWorkload], Forward]] = {"eager": eager, **COMPILED, "liger": liger}
