"""Layer norm over the last dimension."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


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


def adapters(probe: Probe) -> Iterator[Adapter]:
    if probe.is_map(1) or probe.is_map(1, 1):
        vectors = [value for value, _ in probe.weights]
        orders = [(vectors[0], const(None))] if len(vectors) == 1 else itertools.permutations(vectors)
        for (weight, bias), eps in itertools.product(orders, probe.epsilons()):
            yield Adapter((Call((probe.tensors[0][0], weight, bias, const(eps))),))
