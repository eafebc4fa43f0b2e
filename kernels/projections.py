"""Two or three linear layers of one input, in one launch of the product template.

Tiles are numbered through all layers, so only the last wave is partial.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autokernel_ci.fusion.templates.linear import (
    DTYPES,
    allows_tf32,
    as_operator,
    biased,
    contiguous,
    is_linear,
)
from autokernel_ci.fusion.templates.pointwise import MIN_SHARED_MEMORY, card
from autokernel_ci.fusion.templates.product import by_tma, product_kernel, tiling


@triton.jit
def with_bias(
    data: tl.tensor, m: tl.tensor, n: tl.tensor, first: tl.tensor, second: tl.tensor
) -> tuple[tl.tensor]:
    return (biased(first, data[1], n, data[0]),)


@triton.jit(do_not_specialize=["M"])
def projections_kernel(
    x: tl.tensor, M: tl.tensor, K: tl.tensor,
    out1: tl.tensor, w1: tl.tensor, data1: tl.tensor, strides1: tl.tensor,
    out2: tl.tensor, w2: tl.tensor, data2: tl.tensor, strides2: tl.tensor,
    out3: tl.tensor, w3: tl.tensor, data3: tl.tensor, strides3: tl.tensor,
    READ: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PART: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    product_kernel(
        out1, None, None, x, w1, data1, M, data1[0], K, strides1, None,
        with_bias, "transposed", 0, False, READ, BLOCK_M, BLOCK_N, BLOCK_K, PART, GROUP,
    )  # fmt: skip
    taken = tl.cdiv(M, BLOCK_M) * tl.cdiv(data1[0], BLOCK_N)
    product_kernel(
        out2, None, None, x, w2, data2, M, data2[0], K, strides2, taken,
        with_bias, "transposed", 0, False, READ, BLOCK_M, BLOCK_N, BLOCK_K, PART, GROUP,
    )  # fmt: skip
    if w3 is not None:
        taken += tl.cdiv(M, BLOCK_M) * tl.cdiv(data2[0], BLOCK_N)
        product_kernel(
            out3, None, None, x, w3, data3, M, data3[0], K, strides3, taken,
            with_bias, "transposed", 0, False, READ, BLOCK_M, BLOCK_N, BLOCK_K, PART, GROUP,
        )  # fmt: skip


def _results(x: torch.Tensor, weights: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape[0], w.shape[0]) for w in weights]


def _project(
    x: torch.Tensor, weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor | None]
) -> list[torch.Tensor]:
    if not x.numel() or allows_tf32(x):
        return [F.linear(x, w, bias) for w, bias in zip(weights, biases, strict=True)]
    outs, describe = _results(x, weights), TensorDescriptor.from_tensor
    tma = by_tma(x, *weights, *outs)
    programs, options = tiling(x, weights, [len(w) for w in weights], tma)
    m, n, k, part = options["BLOCK_M"], options["BLOCK_N"], options["BLOCK_K"], options["PART"]
    layers: list[Any] = []
    for out, w, bias in zip(outs, weights, biases, strict=True):
        layers += [describe(out, [m, part]), describe(w, [n, k])] if tma else [out, w]
        layers += [(len(w), contiguous(bias)), None if tma else (*x.stride(), w.stride(1), w.stride(0), 0)]
    with torch.cuda.device(x.get_device()):
        projections_kernel[(programs,)](
            describe(x, [m, k]) if tma else x, *x.shape, *layers, *[None] * (12 - len(layers)), **options
        )
    return outs


_project_op = as_operator(_project, _results)


def supports(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w3: torch.Tensor | None = None,
    b1: torch.Tensor | None = None,
    b2: torch.Tensor | None = None,
    b3: torch.Tensor | None = None,
) -> bool:
    return (
        x.dtype in DTYPES
        and x.ndim > 0
        and 0 < x.shape[-1] < 2**30
        and x.numel() // x.shape[-1] < 2**30
        and is_linear(x, x.shape[-1], w1, b1)
        and is_linear(x, x.shape[-1], w2, b2)
        and is_linear(x, x.shape[-1], w3, b3)
        and not torch.is_autocast_enabled(x.device.type)
        and card(x)[1] >= MIN_SHARED_MEMORY
    )


def kernel_fn(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w3: torch.Tensor | None = None,
    b1: torch.Tensor | None = None,
    b2: torch.Tensor | None = None,
    b3: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    weights = [w1, w2] if w3 is None else [w1, w2, w3]
    project = _project_op if torch.compiler.is_compiling() else _project
    outs = project(x.reshape(-1, x.shape[-1]), weights, [b1, b2, b3][: len(weights)])
    return tuple(out.view(*x.shape[:-1], out.shape[1]) for out in outs)
