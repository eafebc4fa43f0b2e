"""Layer norm over the last dimension, scaled by offset + weight.

A residual is added first, in x's dtype. With `keep_sum`, that sum is the second result.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor, with_residuals
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float = 1e-5,
    offset: float = 0.0,
    residual: Tensor | None = None,
    keep_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    x = x if residual is None else x + residual
    if offset:
        wide = torch.promote_types(x.dtype, torch.float32)
        bias = None if bias is None else bias.to(wide)
        y = F.layer_norm(x.to(wide), x.shape[-1:], offset + weight.to(wide), bias, eps).to(x.dtype)
    else:
        y = F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return (y, x) if keep_sum else y


def flops(x: Tensor, *args: object, **kwargs: object) -> float:
    return 7 * x.numel()


def cases(gpu: bool) -> Iterator[Case]:
    def case(dtype: torch.dtype, *shape: int, eps: float = 1e-5, count: int = 0) -> Case:
        vector = tensor(dtype, shape[-1])
        return Case((tensor(dtype, *shape), vector, vector, eps), count=count)

    yield case(torch.bfloat16, 16384, 4096, count=1) if gpu else case(torch.float32, 1024, 768, count=1)
    for dtype in DTYPES:
        yield case(dtype, 33, 768)
        yield case(dtype, 2, 3, 17, eps=1e-2)
    yield case(torch.float16, 1, 4096)
    yield case(torch.float32, 2, 70001)
    yield case(torch.float32, 70001, 8)
    yield case(torch.float32, 3, 0, 2520)
    for dtype in (torch.bfloat16, torch.float32):  # past the range of fp16
        vector = tensor(dtype, 768, scale=1e5)
        yield Case((tensor(dtype, 33, 768, scale=1e5), vector, vector, 1e-5), count=0)
    yield replace(case(torch.float32, 300, 2500), axes=(((0, 0),), ((0, 1), (1, 0), (2, 0))))
    yield Case(
        (tensor(torch.float32, 9, 768), tensor(torch.float32, 768), None, 1e-5), count=0, optional=True
    )
    yield replace(case(torch.bfloat16, 9, 768), kwargs={"offset": 1.0})
    yield from with_residuals(case(torch.float16, 9, 768), case(torch.float32, 2, 3, 17))


def adapters(probe: Probe) -> Iterator[Adapter]:
    vectors = [value for value, _ in probe.weights]
    for x, residual in [*probe.sums(1), *probe.sums(1, 1)]:
        orders = [(vectors[0], const(None))] if len(vectors) == 1 else itertools.permutations(vectors)
        for offset, (weight, bias), eps in itertools.product(
            ({}, {"offset": const(1.0)}), orders, probe.epsilons()
        ):
            yield Adapter((Call((x, weight, bias, const(eps)), offset | residual),))
