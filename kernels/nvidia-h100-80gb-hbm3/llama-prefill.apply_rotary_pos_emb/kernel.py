"""Rotary position embedding, in CUDA. The kernel is in the .cu file beside this one."""

import torch

from autokernel_ci import load_native

HEADS = 1  # rows for which a thread reads the tables once
THREADS = 128
PORTABLE = False  # leave out what only Hopper has
TUNABLES = {"HEADS": [1, 2, 4, 8], "THREADS": [64, 128, 256, 512]}

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
library = load_native(__file__, HEADS=HEADS, THREADS=THREADS, PORTABLE=PORTABLE)


def supports(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = True, full_tables: bool = False
) -> bool:
    if not (2 <= x.ndim <= 4 and 1 <= cos.ndim <= x.ndim and cos.shape == sin.shape):
        return False
    width = cos.shape[-1] if full_tables else 2 * cos.shape[-1]
    return (
        x.is_cuda
        and x.dtype in DTYPES
        and cos.dtype in DTYPES
        and sin.dtype in DTYPES
        and cos.device == x.device == sin.device
        and width % 2 == 0
        and 0 < width <= x.shape[-1] < 2**30
        and x.numel() // x.shape[-1] < 2**30
        and all(cos.shape[i] == 1 or cos.shape[i] == x.shape[i] for i in range(-cos.ndim, -1))
    )


def kernel_fn(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = True, full_tables: bool = False
) -> torch.Tensor:
    out = torch.empty_like(x)
    if x.numel():
        if not cos.dtype == sin.dtype == x.dtype:
            cos, sin = cos.float(), sin.float()
        library.rotary_embedding(out, x, cos, sin, interleaved, full_tables)
    return out
