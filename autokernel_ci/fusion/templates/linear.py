"""What the starters of linear layers share: a bias and an activation, as an epilogue of the product."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from autokernel_ci.fusion.templates.pointwise import normal_cdf


@triton.jit
def odds(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation is x / (1 + odds). For gelu_tanh they are exp(-2 √(2/π) (x + 0.044715 x³))."""
    return tl.exp2(x * (-1.44269504 if ACTIVATION == "silu" else -2.30220820 - 0.102943240 * x * x))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu" or ACTIVATION == "gelu_tanh":
        y = x / (1 + odds(x, ACTIVATION))
    elif ACTIVATION == "gelu":
        y = x * normal_cdf(x)
    elif ACTIVATION == "none":
        y = x
    else:
        y = tl.where(x < 0, 0.0, x)  # keeps NaN
        if ACTIVATION == "relu2":
            y *= y
    return y


@triton.jit
def biased(sums: tl.tensor, bias_ptr: tl.tensor, n: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + n, n < N).to(tl.float32)
    return sums


@triton.jit
def linear_epilogue(
    data: tl.tensor, m: tl.tensor, n: tl.tensor, first: tl.tensor, second: tl.tensor
) -> tuple[tl.tensor, ...]:
    """`data` is the activation, the width and the bias. Returns the result, and the activation's input."""
    before = biased(first, data[2], n, data[1])
    return activate(before, data[0]), before


@triton.jit
def activation_kernel(
    out_ptr: tl.tensor, gate_ptr: tl.tensor, up_ptr: tl.tensor, size: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """activation(gate) * up, after PyTorch's own products. With no `out`, it works in place."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    hidden = activate(tl.load(gate_ptr + i, i < size).to(tl.float32), ACTIVATION)
    if up_ptr is not None:
        hidden *= tl.load(up_ptr + i, i < size).to(tl.float32)
    tl.store((gate_ptr if out_ptr is None else out_ptr) + i, hidden, i < size)


ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def contiguous(bias: torch.Tensor | None) -> torch.Tensor | None:
    return None if bias is None else bias.contiguous()


def allows_tf32(x: torch.Tensor) -> bool:
    """PyTorch's own product is then three times less work than the template's."""
    return x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_linear(x: torch.Tensor, width: int, weight: torch.Tensor | None, bias: torch.Tensor | None) -> bool:
    """Whether this layer, if it is there, takes `width` values like x's."""
    if weight is None:
        return bias is None
    return (
        (weight.ndim, weight.dtype, weight.device) == (2, x.dtype, x.device)
        and 0 < weight.shape[0] < 2**29
        and 0 < weight.shape[1] == width < 2**30
        and (bias is None or (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], x.dtype, x.device))
    )


def as_operator(function: Callable[..., Any], results: Callable[..., Any]) -> Any:
    """A launcher reads addresses, which torch.compile cannot see. So a graph calls it as one operator."""
    name = f"{function.__module__.replace('.', '_')}::{function.__name__.strip('_')}"
    operator = torch.library.custom_op(name, function, mutates_args=())
    operator.register_fake(results)
    return operator
