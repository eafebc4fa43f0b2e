"""PyTorch's own fused attention, called in its fastest way: heads stay grouped, and causality is a flag."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _aligned(x: Tensor) -> Tensor:
    """cuDNN faults on rows that do not start on 16 bytes, and PyTorch does not check."""
    *steps, unit = x.stride()
    if unit == 1 and all(step % 8 == 0 for step in (*steps, x.storage_offset())):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def supports(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    causal: bool = True,
    sm_scale: float | None = None,
    mask: Tensor | None = None,
) -> bool:
    return mask is None or not causal


def kernel_fn(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    causal: bool = True,
    sm_scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    Q, K, V, mask = _aligned(Q), _aligned(K), _aligned(V), None if mask is None else _aligned(mask)
    grouped = Q.shape[1] != K.shape[1]
    return F.scaled_dot_product_attention(Q, K, V, mask, is_causal=causal, scale=sm_scale, enable_gqa=grouped)
