"""Mean cross-entropy, in CUDA. The kernel is in the .cu file beside this one."""

import torch

from autokernel_ci import load_native

PER_THREAD = 8  # vectors that a thread reads at once
THREADS = 512  # the most in a block
PORTABLE = False  # leave out what only Hopper has
TUNABLES = {"PER_THREAD": [2, 4, 8], "THREADS": [128, 256, 512, 1024]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__, PER_THREAD=PER_THREAD, THREADS=THREADS, PORTABLE=PORTABLE)


def supports(logits: torch.Tensor, targets: torch.Tensor, upcast: bool = False) -> bool:
    return (
        logits.is_cuda
        and logits.dtype in DTYPES
        and targets.dtype == torch.int64
        and targets.device == logits.device
        and logits.ndim == 2
        and targets.shape == logits.shape[:1]
        and logits.shape[0] < 2**30
        and 0 < logits.shape[1] < 2**30
    )


def kernel_fn(logits: torch.Tensor, targets: torch.Tensor, upcast: bool = False) -> torch.Tensor:
    rows = logits.shape[0]
    dtype = torch.float32 if upcast or torch.is_autocast_enabled("cuda") else logits.dtype
    if rows == 0:
        return logits.new_full((), float("nan"), dtype=dtype)
    out = logits.new_empty((1 + rows) * (4 // dtype.itemsize), dtype=dtype)  # the mean, then each row's loss
    library.cross_entropy(out, logits if logits.stride(1) == 1 else logits.contiguous(), targets.contiguous())
    return out[0]
