"""Softmax over the last dimension, in CUDA. The kernel is in the .cu file beside this one."""

import torch

from autokernel_ci import load_native

PER_THREAD = 4  # vectors that a thread holds, which sets the size of a block
THREADS = 256  # a row that needs more is spread over a cluster
PORTABLE = False  # leave out what only Hopper has
TUNABLES = {"PER_THREAD": [1, 2, 4, 8], "THREADS": [128, 256, 512, 1024]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__, PER_THREAD=PER_THREAD, THREADS=THREADS, PORTABLE=PORTABLE)


def _rows(x: torch.Tensor) -> torch.Tensor:
    """x if it is contiguous, and otherwise a matrix with contiguous rows."""
    if x.is_contiguous():
        return x
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def supports(x: torch.Tensor) -> bool:
    return (
        x.is_cuda
        and x.dtype in DTYPES
        and x.ndim > 0
        and x.shape[-1] < 2**30
        and x.numel() <= (2**31 - 1) * x.shape[-1]
        and (x.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"))  # autocast returns fp32
    )


def kernel_fn(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.numel():
        library.softmax(out, _rows(x))
    return out
