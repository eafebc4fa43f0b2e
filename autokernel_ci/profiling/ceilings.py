"""What the device can do at best, measured on it."""

import functools
import math
import time
import timeit
from collections.abc import Callable

import torch

from autokernel_ci.project.devices import Settings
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
    elif dtype == torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0):
        # Three TF32 products keep fp32's accuracy, and tensor cores do those at half of their 16-bit rate.
        peak_flops = max(peak_flops, _peak_flops(device, torch.float16, Settings.current().matmul) / 6)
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
    size = {"cuda": (4096, 8192), "cpu": (768, 256)}[device.type][dtype.itemsize == 2]
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    out = torch.empty_like(left)
    return 2 * size**3 / _best_seconds(lambda: torch.mm(left, right.t(), out=out), device)


def forget_ceilings() -> None:
    _bandwidth.cache_clear()
    _peak_flops.cache_clear()


def _best_seconds(run: Callable[[], object], device: torch.device) -> float:
    """The best single run: another tenant, or the power limit, can only make one slower."""
    run()
    times: list[float] = []
    deadline = time.perf_counter() + 0.1
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(_on_gpu(run) if device.type == "cuda" else timeit.timeit(run, number=1))
    return min(times)


def _on_gpu(run: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(1 << 20)  # the host gets ahead, so the launch is not timed
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def with_backward(flops: float, nbytes: float) -> tuple[float, float]:
    """Two more products for each product, and a gradient for each tensor."""
    return 3 * flops, 2 * nbytes
