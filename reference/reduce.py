"""The sum over one dimension, or with `op="max"` the maximum."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const


def reference(x: Tensor, dim: int = -1, op: str = "sum") -> Tensor:
    match op:
        case "sum":
            return x.sum(dim)
        case "max":
            return x.amax(dim)
    raise ValueError(f"no reduction is named {op!r}")


def flops(x: Tensor, *args: object, **kwargs: object) -> float:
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
    below_zero = tensor(torch.float16, 33, 1000, sample=torch.linspace(-9, -1, 4999))
    yield Case((below_zero, -1), {"op": "max"}, count=0)
    yield Case((tensor(torch.float32, 5, 19, 17), 1), {"op": "max"}, count=0)


def adapters(probe: Probe) -> Iterator[Adapter]:
    if probe.is_map():
        value, x = probe.tensors[0]
        for op, dim in itertools.product(({}, {"op": const("max")}), range(-1, -x.dim() - 1, -1)):
            yield Adapter((Call((value, const(dim)), op),))
