"""Softmax over the last dimension."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call


def reference(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def flops(x: Tensor) -> float:
    return 5 * x.numel()


def cases(gpu: bool) -> Iterator[Case]:
    yield Case((tensor(torch.bfloat16, 16384, 4096) if gpu else tensor(torch.float32, 1024, 1024),))
    for dtype in DTYPES:
        yield Case((tensor(dtype, 33, 1000),), count=0)
        yield Case((tensor(dtype, 2, 3, 17),), count=0)
    yield Case((tensor(torch.float32, 3, 50257),), count=0)
    yield Case((tensor(torch.float32, 5, 1),), count=0)
    yield Case((tensor(torch.float32, 70001, 8),), count=0)
    yield Case((tensor(torch.float32, 3, 0, 2520),), count=0)
    yield Case((tensor(torch.bfloat16, 33, 1000, scale=1e5),), count=0)  # past the range of fp16
    yield Case((tensor(torch.float32, 300, 2500),), count=0, axes=(((0, 0),), ((0, 1),)))
    masked = torch.linspace(-3, 3, 3 * 5000).view(3, 5000)
    masked[0, :4500] = masked[1] = -math.inf  # a long masked start, and a row with nothing left
    yield Case((tensor(torch.float32, 3, 5000, sample=masked.flatten()),), count=0)


def adapters(probe: Probe) -> Iterator[Adapter]:
    if probe.is_map():
        yield Adapter((Call((probe.tensors[0][0],)),))
