"""Linear layers that multiply in FP8, with one scale for each token and one for each row of the weight."""

import types
from typing import Any

import torch
from torch import nn

from benchmarks.model_patches import Absent

FP8 = torch.float8_e4m3fn
MIN_FEATURES = 512  # a smaller layer saves less than it costs to quantise its input


def use_fp8(model: nn.Module, head_too: bool) -> None:
    head = getattr(model, "lm_head", None)
    linears = (
        each for each in model.modules() if isinstance(each, nn.Linear) and (head_too or each is not head)
    )
    layers: list[Any] = [
        layer for layer in linears if min(layer.in_features, layer.out_features) >= MIN_FEATURES
    ]
    if not (layers and layers[0].weight.is_cuda):
        raise Absent(f"FP8 needs a GPU, and layers of {MIN_FEATURES} features or more")
    for layer in layers:
        values, scales = quantise_rows(layer.weight.detach())
        layer.register_buffer("fp8_weight", values, persistent=False)
        layer.register_buffer("fp8_scales", scales.view(1, -1), persistent=False)
        layer.forward = types.MethodType(_forward, layer)


def quantise_rows(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values, and a column of fp32 scales by which to multiply them."""
    largest = matrix.abs().amax(dim=1, keepdim=True).float()
    scales = largest.clamp_min(1e-12) / torch.finfo(FP8).max
    return (matrix.float() / scales).to(FP8), scales


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    values, scales = quantise_rows(x.flatten(0, -2))
    product = torch._scaled_mm(
        values,
        layer.fp8_weight.t(),
        scale_a=scales,
        scale_b=layer.fp8_scales,
        bias=layer.bias,
        out_dtype=x.dtype,
        use_fast_accum=True,
    )
    return product.unflatten(0, x.shape[:-1])
