"""What the device can do at best, measured on it."""

import functools
import math
import time
from collections.abc import Callable

import torch

from autokernel_ci.project.devices import Settings, synchronize
from autokernel_ci.project.records import Roofline

_GPU_BYTES = 1 << 30


def roofline(flops: float, nbytes: float, dtype: torch.dtype | None, device: torch.device) -> Roofline:
    dtype = dtype if dtype in (torch.float16, torch.bfloat16, torch.float64) else torch.float32
    if device.type == "cuda":  # timed with a cold cache, so memory is the limit at every size
        working_set = min(_GPU_BYTES, torch.cuda.get_device_properties(device).total_memory // 32)
    else:  # data that fits a cache moves faster
        working_set = 4 ** min(max(math.ceil(math.log(max(nbytes, 1), 4)), 10), 14)
    peak_flops = _peak_flops(device, dtype, Settings.current().matmul)
    if device.type == "cpu":  # a CPU with no half-precision unit can still convert and use fp32
        peak_flops = max(peak_flops, _peak_flops(device, torch.float32, Settings.current().matmul))
    return Roofline(
        flops=flops, bytes=nbytes, peak_flops=peak_flops, peak_bytes=_bandwidth(device, working_set)
    )


@functools.cache
def _bandwidth(device: torch.device, nbytes: int) -> float:
    """Of an elementwise kernel, reads and writes together. A plain copy is slower than real kernels."""
    source = torch.rand(nbytes // 8, device=device)
    target = torch.empty_like(source)
    return 8 * source.numel() / _best_seconds(lambda: torch.neg(source, out=target), device)


@functools.cache
def _peak_flops(device: torch.device, dtype: torch.dtype, precision: str) -> float:
    """Of a large matrix product on random data, in a burst, under the user's TF32 setting."""
    size = 4096 if device.type == "cuda" else 768 if dtype.itemsize > 2 else 256
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    out = torch.empty_like(left)
    return 2 * size**3 / _best_seconds(lambda: torch.mm(left, right.t(), out=out), device)


def _best_seconds(run: Callable[[], object], device: torch.device) -> float:
    run()
    repeats = 10 if device.type == "cuda" else 1
    times: list[float] = []
    deadline = time.perf_counter() + 0.1
    while len(times) < 3 or time.perf_counter() < deadline:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
