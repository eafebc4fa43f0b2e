"""RMSNorm over the last dimension, on the CPU. The loops are in the .cpp file beside this one."""

import torch

from autokernel_ci import load_native

LANES = 32  # partial sums kept in registers
GRAIN = 16384  # up to this many elements, one thread does the work
TUNABLES = {"LANES": [16, 32, 64], "GRAIN": [2048, 16384, 131072]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__, LANES=LANES)


def supports(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, offset: float = 0.0,
    residual: torch.Tensor | None = None, keep_sum: bool = False,
) -> bool:  # fmt: skip
    return (
        x.is_cpu
        and weight.is_cpu
        and x.dtype in DTYPES
        and weight.dtype in DTYPES
        and x.ndim > 0
        and weight.shape == x.shape[-1:]
        and (
            not keep_sum
            if residual is None
            else (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
        )
    )


def kernel_fn(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, offset: float = 0.0,
    residual: torch.Tensor | None = None, keep_sum: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    x = x if residual is None else x + residual
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.numel():
        library.rmsnorm(out, x.contiguous(), weight.contiguous(), eps, offset, GRAIN)
    return (out, x) if keep_sum else out
