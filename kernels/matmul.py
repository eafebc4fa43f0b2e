"""activation(A @ B + bias), for any strides, as an instance of the product template."""

import torch
import triton.language as tl

from autokernel_ci.fusion.templates.linear import (
    ACTIVATIONS,
    DTYPES,
    activation_kernel,
    allows_tf32,
    as_operator,
    contiguous,
    linear_epilogue,
)
from autokernel_ci.fusion.templates.pointwise import MIN_SHARED_MEMORY, card, ceil_div
from autokernel_ci.fusion.templates.product import multiply


def _product(A: torch.Tensor, B: torch.Tensor, bias: torch.Tensor | None, activation: str) -> torch.Tensor:
    if A.numel() and B.numel() and not allows_tf32(A):
        out = A.new_empty(A.shape[0], B.shape[1])
        multiply(A, [B], [out], (tl.constexpr(activation), B.shape[1], contiguous(bias)), linear_epilogue)
        return out
    out = A @ B if bias is None else torch.addmm(bias, A, B)
    if activation != "none" and (size := out.numel()):
        out = out.detach()  # autograd does not see the activation
        with torch.cuda.device(A.get_device()):
            activation_kernel[(ceil_div(size, 1024),)](None, out, None, size, activation, 1024)
    return out


_product_op = as_operator(_product, lambda A, B, *rest: A.new_empty(A.shape[0], B.shape[1]))


def supports(
    A: torch.Tensor, B: torch.Tensor, bias: torch.Tensor | None = None, activation: str | None = None
) -> bool:
    return (
        A.dtype in DTYPES
        and (B.dtype, B.device) == (A.dtype, A.device)
        and A.ndim == B.ndim == 2
        and A.shape[1] == B.shape[0]
        and max(A.shape[0], B.shape[0], B.shape[1]) < 2**30
        and (bias is None or (bias.shape, bias.dtype, bias.device) == (B.shape[1:], A.dtype, A.device))
        and (activation is None or activation in ACTIVATIONS)
        and not torch.is_autocast_enabled(A.device.type)
        and card(A)[1] >= MIN_SHARED_MEMORY
    )


def kernel_fn(
    A: torch.Tensor, B: torch.Tensor, bias: torch.Tensor | None = None, activation: str | None = None
) -> torch.Tensor:
    return (_product_op if torch.compiler.is_compiling() else _product)(A, B, bias, activation or "none")
