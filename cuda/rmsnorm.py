"""RMSNorm over the last dimension, in CUDA. The kernel is in the .cu file beside this one."""

import torch

from autokernel_ci import load_native

PER_THREAD = 2  # vectors for each thread, which sets the size of a block
MAX_THREADS = 512
TUNABLES = {"PER_THREAD": [1, 2, 4, 8], "MAX_THREADS": [256, 512, 1024]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__, PER_THREAD=PER_THREAD, MAX_THREADS=MAX_THREADS)


def supports(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, offset: float = 0.0) -> bool:
    return (
        x.is_cuda
        and weight.device == x.device
        and x.dtype in DTYPES
        and weight.dtype in DTYPES
        and x.ndim > 0
        and weight.shape == x.shape[-1:]
        and 0 < x.shape[-1] < 2**30
        and x.numel() // x.shape[-1] < 2**31
    )


def kernel_fn(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, offset: float = 0.0) -> torch.Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.numel():
        library.rmsnorm(out, x.contiguous(), weight.contiguous(), eps, offset)
    return out
