"""Turns on a way's switches for a loaded workload. Many of them change the process for good."""

import functools
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any

import torch
from torch import nn

import autokernel_ci
from autokernel_ci.project.workload import LoadedWorkload
from benchmarks import model_patches
from benchmarks.model_fp8 import use_fp8
from benchmarks.model_patches import Absent
from benchmarks.model_ways import OURS

Forward = Callable[..., Any]


def turn_on(switches: Set[str], workload: LoadedWorkload, root: Path) -> Forward:
    """Returns what to call with each set of inputs. `graph` is left to the caller, who records that call."""
    _set_flags(switches)
    if "nomask" in switches:
        model_patches.drop_masks(workload.model)
    if "flex" in switches:
        model_patches.use_flex_attention(workload.model)
    if "liger" in switches:
        model_patches.use_liger(workload)
    if "flce" in switches:
        model_patches.use_fused_loss(workload)
    if "fp8" in switches:
        use_fp8(workload.model, "head8" in switches)
    if "nhwc" in switches:
        _to_channels_last(workload)
    if OURS in switches:
        autokernel_ci.apply(workload.model, root=root, **workload.config.declared)
    call = _compiled(switches, workload)
    if "static" in switches:
        return model_patches.with_static_cache(call, workload, "fitted" in switches)
    return call


def _set_flags(switches: Set[str]) -> None:
    """These are global, so that they also reach the code that `generate` compiles."""
    if OURS not in switches:
        # A layer that knows its place in a KV cache is compiled anew. Past the limit, it would run eagerly.
        torch._dynamo.config.recompile_limit = 256
    if "cudnn" in switches:
        torch.backends.cuda.enable_mem_efficient_sdp(False)
    if {"cd", "autotune"} & switches:
        from torch._inductor import config

        config.coordinate_descent_tuning = True  # mode="max-autotune" includes it
        config.max_autotune = "autotune" in switches


def _to_channels_last(workload: LoadedWorkload) -> None:
    def convert(x: Any) -> Any:
        is_image = isinstance(x, torch.Tensor) and x.dim() == 4
        return x.contiguous(memory_format=torch.channels_last) if is_image else x

    for weight in workload.model.parameters():
        weight.data = convert(weight.data)
    workload.inputs = [
        (tuple(map(convert, args)), {name: convert(value) for name, value in kwargs.items()})
        for args, kwargs in workload.inputs
    ]


def _compiled(switches: Set[str], workload: LoadedWorkload) -> Forward:
    """Sizes are symbolic in a job that has several, since its user could not compile for each of them."""
    dynamic = len(workload.inputs) > 1 or model_patches.generates(workload)
    compiler: Callable[[Forward], Forward] = functools.partial(torch.compile, dynamic=dynamic)
    outputs = None if OURS in switches else workload.config.outputs  # `apply` has been told of them
    wanted = outputs and [*outputs, *["loss"] * workload.trains]
    if "blocks" in switches:
        _compile_blocks(workload.model, compiler)
    if workload.call is None:
        call = returning_only(wanted, workload.model)
        return compiler(call) if "whole" in switches else call
    if "whole" in switches:
        for module in workload.blocks.modules:  # the outermost ones that the step calls
            module.forward = compiler(returning_only(wanted, module.forward))
    return workload.call


def returning_only(names: list[str] | None, forward: Forward) -> Forward:
    """Returns only what the job reads, so that a compiler can drop the rest."""
    if not names:
        return forward

    def narrowed(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        has_them = isinstance(result, Mapping) and all(name in result for name in names)
        return {name: result[name] for name in names} if has_them else result

    return narrowed


def _compile_blocks(model: nn.Module, compiler: Callable[[Forward], Forward]) -> None:
    if not (blocks := find_blocks(model)):
        raise Absent("the model has no repeated layers")
    for block in blocks:  # `block.compile()` would leave torch's own modules, such as a Linear head, eager
        block.forward = compiler(block.forward)
    for inner in model_patches.transformers_models(model):
        if hasattr(inner, "lm_head"):
            inner.loss_function = compiler(inner.loss_function)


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
