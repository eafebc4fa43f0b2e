"""down(activation(gate(x)) * up(x)) on the CPU.

PyTorch does the matrix products. The .cpp file beside this one does all that lies between them.
"""

import torch
import torch.nn.functional as F

from autokernel_ci import load_native

GRAIN = 16384  # up to this many hidden values, one thread does the work
TUNABLES = {"GRAIN": [2048, 16384, 131072]}

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")  # in the order of the C++ enum
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__)


def _is_linear(x: torch.Tensor, width: int, weight: torch.Tensor | None, bias: torch.Tensor | None) -> bool:
    """Whether this layer, if it is there, takes `width` values like x's."""
    if weight is None:
        return bias is None
    return (
        weight.is_cpu
        and weight.dtype == x.dtype
        and weight.ndim == 2
        and weight.shape[1] == width
        and weight.numel() > 0
        and (bias is None or (bias.is_cpu and bias.dtype == x.dtype and bias.shape == weight.shape[:1]))
    )


def supports(
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor | None,
    w_down: torch.Tensor | None,
    activation: str = "silu",
    b_gate: torch.Tensor | None = None,
    b_up: torch.Tensor | None = None,
    b_down: torch.Tensor | None = None,
) -> bool:
    return (
        x.is_cpu
        and x.dtype in DTYPES
        and x.ndim > 0
        and activation in ACTIVATIONS
        and not torch.is_autocast_enabled("cpu")
        and _is_linear(x, x.shape[-1], w_gate, b_gate)
        and _is_linear(x, x.shape[-1], w_up, b_up)
        and (w_up is None or w_up.shape == w_gate.shape)
        and _is_linear(x, w_gate.shape[0], w_down, b_down)
    )


def kernel_fn(
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor | None,
    w_down: torch.Tensor | None,
    activation: str = "silu",
    b_gate: torch.Tensor | None = None,
    b_up: torch.Tensor | None = None,
    b_down: torch.Tensor | None = None,
) -> torch.Tensor:
    b_gate = None if b_gate is None else b_gate.contiguous()
    b_up = None if b_up is None else b_up.contiguous()
    rows = x.reshape(-1, x.shape[-1])
    hidden = F.linear(rows, w_gate).contiguous()
    up = None if w_up is None else F.linear(rows, w_up).contiguous()
    library.bias_activation(hidden, up, b_gate, b_up, ACTIVATIONS.index(activation), GRAIN)
    out = hidden if w_down is None else F.linear(hidden, w_down, b_down)
    return out.view(*x.shape[:-1], out.shape[1])
