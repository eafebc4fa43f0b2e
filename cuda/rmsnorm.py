"""RMSNorm over the last dimension, in CUDA. The kernel is in the .cu file beside this one."""

import torch

from autokernel_ci import load_native

PER_THREAD = 4  # vectors that a thread holds, which sets the size of a block
MAX_THREADS = 1024
PORTABLE = False  # leave out what only Hopper has
TUNABLES = {"PER_THREAD": [1, 2, 4, 8], "MAX_THREADS": [256, 512, 1024]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__, PER_THREAD=PER_THREAD, MAX_THREADS=MAX_THREADS, PORTABLE=PORTABLE)


def _rows(x: torch.Tensor) -> torch.Tensor:
    """x if it is contiguous, and otherwise a matrix with contiguous rows."""
    if x.is_contiguous():
        return x
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def supports(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: torch.Tensor | None = None,
    keep_sum: bool = False,
) -> bool:
    return (
        x.is_cuda
        and x.dtype in DTYPES
        and x.ndim > 0
        and x.shape[-1] < 2**30
        and x.numel() <= (2**31 - 1) * x.shape[-1]
        and weight.dtype in DTYPES
        and (weight.shape, weight.device) == (x.shape[-1:], x.device)
        and (
            not keep_sum
            if residual is None
            else (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
        )
    )


def kernel_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: torch.Tensor | None = None,
    keep_sum: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    out = (
        x.new_empty((2, *x.shape)) if keep_sum else torch.empty_like(x, memory_format=torch.contiguous_format)
    )
    if x.numel():
        weight = weight if weight.dtype == x.dtype else weight.float()
        residual = None if residual is None else _rows(residual)
        library.rmsnorm(out, _rows(x), residual, weight.contiguous(), eps, offset, keep_sum)
    # With .data, autograd does not take a change to one result for a change to the other.
    return (out[0].data, out[1].data) if keep_sum else out
