"""The switches that are made for `transformers` models: attention, a static cache and Liger."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from autokernel_ci.project.workload import LoadedWorkload

CACHE_TOKENS = 1024


class Absent(Exception):
    """A switch has nothing for this workload or this machine."""


def transformers_models(model: nn.Module) -> list[Any]:
    """The outermost first. peft's wrapper is not one, and holds one."""
    return [module for module in model.modules() if hasattr(type(module), "set_attn_implementation")]


def _outermost(model: nn.Module) -> Any:
    if not (models := transformers_models(model)):
        raise Absent("it is for transformers models")
    return models[0]


def generates(workload: LoadedWorkload) -> bool:
    """Whether the job is `generate`, with greedy search for a fixed number of tokens."""
    return all(
        {"input_ids", "attention_mask", "max_new_tokens"} <= kwargs.keys()
        and kwargs.get("min_new_tokens") == kwargs["max_new_tokens"]
        and kwargs.get("do_sample") is False
        for _, kwargs in workload.inputs
    )


def drop_masks(model: nn.Module) -> None:
    """transformers builds no mask for an attention function that has no mask function of the same name."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    _outermost(model)
    AttentionInterface.register("unmasked", sdpa_attention_forward)
    _set_attention(model, "unmasked")


def use_flex_attention(model: nn.Module) -> None:
    if not _outermost(model)._supports_flex_attn:
        raise Absent("the model does not support flex_attention")
    _set_attention(model, "flex_attention")


def _set_attention(model: nn.Module, name: str) -> None:
    """`set_attn_implementation` passes over an inner model that has a copy of the config."""
    for inner in transformers_models(model):
        inner.config._attn_implementation = name


def with_static_cache(
    generate: Callable[..., Any], workload: LoadedWorkload, fitted: bool
) -> Callable[..., Any]:
    """Each batch size keeps its cache, since the CUDA graph that `generate` records holds its addresses."""
    from transformers import StaticCache

    if not generates(workload):
        raise Absent("it is for generate")
    longest = max(kwargs["input_ids"].shape[1] + kwargs["max_new_tokens"] for _, kwargs in workload.inputs)
    config, tokens = _outermost(workload.model).config, longest if fitted else max(longest, CACHE_TOKENS)
    caches = {
        len(kwargs["input_ids"]): StaticCache(config=config, max_cache_len=tokens)
        for _, kwargs in workload.inputs
    }

    def call(**kwargs: Any) -> Any:
        cache = caches[len(kwargs["input_ids"])]
        cache.reset()
        return generate(**kwargs, past_key_values=cache)

    return call


def use_liger(workload: LoadedWorkload) -> None:
    model, patches = _outermost(workload.model), _import_liger(workload.device, "monkey_patch")
    if model.config.model_type not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise Absent("Liger has no patch for this model")
    patches._apply_liger_kernel_to_instance(model)
    takes_the_flag = "skip_logits" in inspect.signature(model.forward).parameters
    if (
        workload.config.outputs == ["loss"] and takes_the_flag and not model.training
    ):  # else it is the default
        model.forward = functools.partial(model.forward, skip_logits=True)


def use_fused_loss(workload: LoadedWorkload) -> None:
    """The head passes the hidden states on unchanged, and the loss multiplies them by the head's weight."""
    model = _outermost(workload.model)
    if workload.config.outputs != ["loss"] or not isinstance(getattr(model, "lm_head", None), nn.Linear):
        raise Absent("it is for language models of which only the loss is read")
    fused = _import_liger(workload.device, "fused_linear_cross_entropy").LigerFusedLinearCrossEntropyLoss()
    head = model.lm_head

    @torch.compiler.disable
    def loss(logits: torch.Tensor, labels: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        following = F.pad(labels[:, 1:], (0, 1), value=-100)
        return fused(head.weight, logits.flatten(0, 1), following.flatten(), head.bias)

    head.forward = lambda hidden: hidden
    model.loss_function = lambda *args, **kwargs: loss(
        *args, **kwargs
    )  # `compile` would unwrap `loss` itself


def _import_liger(device: torch.device, module: str) -> Any:
    if importlib.util.find_spec("liger_kernel") is None:
        raise Absent("Liger is not installed, so a free way may be missing and the ratio too high")
    if device.type != "cuda":
        raise Absent("Liger needs a GPU")
    return importlib.import_module(f"liger_kernel.transformers.{module}")
