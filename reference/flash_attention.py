"""Attention over [batch, heads, length, dim]. The causal mask is aligned at the top left.

`mask` broadcasts against the scores. It is added to them, or if boolean says which keys count.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const

CONSTANTS = (3,)  # the mask gets no gradient
SKIPS_MASKED = True
AUTOCASTS = True


def reference(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    causal: bool = True,
    sm_scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    if causal and mask is not None:
        later = torch.ones(Q.shape[2], K.shape[2], dtype=torch.bool, device=Q.device).triu(1)
        causal, mask = False, torch.where(later, False if mask.dtype == torch.bool else -torch.inf, mask)
    grouped = Q.shape[1] != K.shape[1]
    return F.scaled_dot_product_attention(Q, K, V, mask, is_causal=causal, scale=sm_scale, enable_gqa=grouped)


def flops(Q: Tensor, K: Tensor, V: Tensor, causal: bool = True, *args: object, **kwargs: object) -> float:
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
    yield case(torch.float16, (2, 2), (77, 77), batch=0)
    yield case(torch.float16, (2, 2), (0, 77), causal=False)
    plain = case(torch.bfloat16, (2, 2), (77, 77))
    yield plain.with_tensors([*plain.tensors[:2], replace(plain.tensors[2], scale=1e5)])  # past fp16's range
    yield replace(case(torch.float16, (1, 1), (400, 400), batch=1), axes=(((0, 2), (1, 2), (2, 2)),))
    kept = tensor(torch.bool, 2, 1, 77, 77, sample=torch.tensor([True, True, True, False]))
    yield replace(case(torch.float16, (2, 2), (77, 77), causal=False), kwargs={"mask": kept})
    yield replace(case(torch.float16, (2, 2), (33, 77)), kwargs={"mask": tensor(torch.float16, 2, 1, 77)})
    if gpu:  # many tiles with ragged edges, and one token against a long cache
        yield replace(case(torch.bfloat16, (8, 8), (1500, 1500), 128), axes=(((0, 2), (1, 2), (2, 2)),))
        yield replace(case(torch.bfloat16, (8, 2), (1, 5000), causal=False), axes=(((1, 2), (2, 2)),))


def adapters(probe: Probe) -> Iterator[Adapter]:
    if len(probe.tensors) in (3, 4) and not probe.weights and all(x.dim() == 4 for _, x in probe.tensors[:3]):
        q, k, v, *masks = (value for value, _ in probe.tensors)
        mask = {"mask": masks[0]} if masks else {}
        for causal, scale in itertools.product((not masks, bool(masks)), (None, *probe.numbers)):
            yield Adapter((Call((q, k, v, const(causal), const(scale)), mask),))
