"""Attention over [batch, heads, length, dim]. The causal mask is aligned at the top left."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const


def reference(Q: Tensor, K: Tensor, V: Tensor, causal: bool = True, sm_scale: float | None = None) -> Tensor:
    grouped = Q.shape[1] != K.shape[1]
    return F.scaled_dot_product_attention(Q, K, V, is_causal=causal, scale=sm_scale, enable_gqa=grouped)


def flops(Q: Tensor, K: Tensor, V: Tensor, causal: bool = True, sm_scale: float | None = None) -> float:
    queries, keys = Q.shape[2], K.shape[2]
    square = min(queries, keys)
    scores = square * (square + 1) // 2 + (queries - square) * keys if causal else queries * keys
    return 4 * Q.shape[0] * Q.shape[1] * scores * Q.shape[3]


def cases(gpu: bool) -> Iterator[Case]:
    def case(
        dtype: torch.dtype,
        heads: tuple[int, int],
        lengths: tuple[int, int],
        dim: int = 64,
        causal: bool = True,
        scale: float | None = None,
        batch: int = 2,
    ) -> Case:
        keys = tensor(dtype, batch, heads[1], lengths[1], dim)
        queries = tensor(dtype, batch, heads[0], lengths[0], dim)
        return Case((queries, keys, keys, causal, scale), count=0, optional=heads[0] != heads[1])

    large = case(torch.bfloat16, (32, 32), (2048, 2048), batch=4)
    yield replace(large if gpu else case(torch.float32, (4, 4), (256, 256)), count=1)
    for dtype in DTYPES:
        yield case(dtype, (2, 2), (77, 77))
    yield case(torch.float16, (1, 1), (130, 201), 128, causal=False, scale=0.2)
    yield case(torch.float16, (1, 1), (40, 600), 128, causal=False, batch=1)
    yield case(torch.float16, (2, 2), (33, 33), scale=0.2)
    yield case(torch.float16, (2, 2), (2, 5))
    yield case(torch.float16, (2, 2), (1, 77), causal=False)
    yield case(torch.float16, (4, 2), (77, 77))
    yield case(torch.float16, (3, 2), (77, 77))
    plain = case(torch.bfloat16, (2, 2), (77, 77))
    yield plain.with_tensors([*plain.tensors[:2], replace(plain.tensors[2], scale=1e5)])  # past fp16's range
    yield replace(case(torch.float16, (1, 1), (400, 400), batch=1), axes=(((0, 2), (1, 2), (2, 2)),))


def adapters(probe: Probe) -> Iterator[Adapter]:
    if len(probe.tensors) == 3 and not probe.weights and all(x.dim() == 4 for _, x in probe.tensors):
        q, k, v = (value for value, _ in probe.tensors)
        for causal, scale in itertools.product((True, False), (None, *probe.numbers)):
            yield Adapter((Call((q, k, v, const(causal), const(scale))),))
