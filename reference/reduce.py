"""Sum over one dimension."""

from collections.abc import Iterator

import torch
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const


def reference(x: Tensor, dim: int = -1) -> Tensor:
    return x.sum(dim)


def flops(x: Tensor, dim: int = -1) -> float:
    return x.numel()


def cases(gpu: bool) -> Iterator[Case]:
    yield Case((tensor(torch.bfloat16, 16384, 8192) if gpu else tensor(torch.float32, 1024, 2048), -1))
    for dtype in DTYPES:
        yield Case((tensor(dtype, 33, 1000), -1), count=0)
        yield Case((tensor(dtype, 5, 19, 17), 1 if dtype.itemsize == 2 else -2), count=0)
    yield Case((tensor(torch.bfloat16, 17, 70001), -1), count=0)
    yield Case((tensor(torch.float32, 300, 33), 0), count=0)
    yield Case((tensor(torch.float32, 70001, 8), -1), count=0)
    yield Case((tensor(torch.float32, 3, 0, 2520), -1), count=0)
    yield Case((tensor(torch.float32, 3, 0), -1), count=0)
    for dtype in (torch.bfloat16, torch.float32):  # past the range of fp16
        yield Case((tensor(dtype, 33, 1000, scale=1e5), -1), count=0)
    yield Case((tensor(torch.float32, 300, 2500), -1), count=0, axes=(((0, 0),), ((0, 1),)))


def adapters(probe: Probe) -> Iterator[Adapter]:
    if probe.is_map():
        value, x = probe.tensors[0]
        for dim in range(-1, -x.dim() - 1, -1):
            yield Adapter((Call((value, const(dim))),))
