"""The sum or maximum over one dimension, in CUDA. The kernel is in the .cu file beside this one."""

import math

import torch

from autokernel_ci import load_native

PER_THREAD = 4  # vectors that a thread reads at once
THREADS = 256  # the most that share a row
BLOCKS = 1024  # with few outputs, the length is cut into parts until there are about this many blocks
PORTABLE = False  # leave out what only Hopper has
TUNABLES = {"PER_THREAD": [2, 4, 8], "THREADS": [128, 256, 512, 1024], "BLOCKS": [256, 512, 1024, 2048, 4096]}

SPAN = 256  # bytes of neighbouring results that a block takes
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__, PER_THREAD=PER_THREAD, THREADS=THREADS, SPAN=SPAN, PORTABLE=PORTABLE)


def _parts(outputs: int, length: int, inner: int, itemsize: int) -> int:
    """Into how many parts to cut the length. A block keeps at least 32 KiB, and under 2^30 steps."""
    span = min(inner, SPAN // itemsize)
    blocks = (outputs + span - 1) // span
    return max(min(BLOCKS // blocks, length * span * itemsize // 32768), length // 2**29, 1)


def supports(x: torch.Tensor, dim: int = -1, op: str = "sum") -> bool:
    return (
        x.is_cuda
        and x.dtype in DTYPES
        and isinstance(dim, int)
        and -x.ndim <= dim < x.ndim
        and (op == "sum" or (op == "max" and x.shape[dim] > 0))
        and x.numel() <= (2**31 - 1) * x.shape[dim]
        # Autocast sums into fp32.
        and (x.dtype == torch.float32 or op == "max" or not torch.is_autocast_enabled("cuda"))
    )


def kernel_fn(x: torch.Tensor, dim: int = -1, op: str = "sum") -> torch.Tensor:
    dim %= x.ndim
    out = x.new_empty(x.shape[:dim] + x.shape[dim + 1 :])
    if x.numel() == 0:
        return out.zero_()
    x = x.contiguous()
    inner = math.prod(x.shape[dim + 1 :])
    parts = _parts(out.numel(), x.shape[dim], inner, x.element_size())
    if parts > 1:
        partial = x.new_empty((out.numel() // inner, parts, inner), dtype=torch.float32)
        library.reduce(partial, x, dim, op == "max")
        x, dim = partial, 1
    library.reduce(out, x, dim, op == "max")
    return out
