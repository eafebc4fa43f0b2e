"""Root-mean-square norm over the last dimension, scaled by offset + weight.

A residual is added first, in x's dtype. With `keep_sum`, that sum is the second result.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor, with_residuals
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const


def reference(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    keep_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    x = x if residual is None else x + residual
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    y = (normed * (offset + weight.to(wide.dtype))).to(x.dtype)
    return (y, x) if keep_sum else y


def flops(x: Tensor, *args: object, **kwargs: object) -> float:
    return 4 * x.numel()


def cases(gpu: bool) -> Iterator[Case]:
    def case(dtype: torch.dtype, *shape: int, eps: float = 1e-6, count: int = 0) -> Case:
        return Case((tensor(dtype, *shape), tensor(dtype, shape[-1]), eps), count=count)

    yield case(torch.bfloat16, 16384, 4096, count=1) if gpu else case(torch.float32, 1024, 768, count=1)
    for dtype in DTYPES:
        yield case(dtype, 33, 768)
        yield case(dtype, 2, 3, 17, eps=1e-2)
    yield case(torch.float16, 1, 4096)
    yield case(torch.float32, 2, 70001)
    yield case(torch.float32, 70001, 8)
    yield replace(case(torch.bfloat16, 9, 768), kwargs={"offset": 1.0})
    yield case(torch.float32, 3, 0, 2520)
    for dtype in (torch.bfloat16, torch.float32):  # past the range of fp16
        yield Case((tensor(dtype, 33, 768, scale=1e5), tensor(dtype, 768, scale=1e5), 1e-6), count=0)
    yield replace(case(torch.float32, 300, 2500), axes=(((0, 0),), ((0, 1), (1, 0))))
    yield from with_residuals(case(torch.float16, 9, 768), case(torch.float32, 2, 3, 17))


def adapters(probe: Probe) -> Iterator[Adapter]:
    for x, residual in probe.sums(1):
        for eps, offset in itertools.product(probe.epsilons(), ({}, {"offset": const(1.0)})):
            yield Adapter((Call((x, probe.weights[0][0], const(eps)), offset | residual),))
