"""Rotates pairs of the last dimension by the angles of `cos` and `sin`, which broadcast against `x`.

Pairs are neighbours, or with `interleaved=False` the two halves. The tables hold one value for a
pair, or with `full_tables=True` one for each element. What they do not cover passes through.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const

CONSTANTS = (1, 2)  # the tables get no gradient


def reference(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = True, full_tables: bool = False
) -> Tensor:
    if not full_tables:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin))
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack((-part[..., 1::2], part[..., 0::2]), -1).flatten(-2)
    else:
        first, second = part.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    rotated = (part * cos + turned * sin).to(x.dtype)
    return torch.cat((rotated, rest), -1) if rest.shape[-1] else rotated


def flops(x: Tensor, *args: object, **kwargs: object) -> float:
    return 3 * x.numel()


def cases(gpu: bool) -> Iterator[Case]:
    def case(dtype: torch.dtype, *shape: int, table: int | None = None, **variants: bool) -> Case:
        angles = tensor(dtype, shape[-2], table or shape[-1] // 2, scale=0.7)
        return Case((tensor(dtype, *shape), angles, angles), dict(variants), count=0)

    timed = case(torch.bfloat16, 4, 32, 4096, 128) if gpu else case(torch.float32, 2, 8, 512, 64)
    yield replace(timed, count=1)
    for dtype in DTYPES:
        yield case(dtype, 2, 3, 33, 64)
    yield case(torch.float16, 1, 2, 5, 80)
    yield case(torch.float32, 1, 1, 70001, 8)
    yield case(torch.float32, 3, 4, 1, 128)
    yield case(torch.float32, 3, 0, 5, 64)
    for dtype in (torch.bfloat16, torch.float32):  # past the range of fp16
        plain = case(dtype, 2, 3, 33, 64)
        yield plain.with_tensors([replace(plain.tensors[0], scale=1e5), *plain.tensors[1:]])
    yield replace(case(torch.float32, 1, 2, 250, 64), axes=(((0, 2), (1, 0), (2, 0)),))
    yield case(torch.bfloat16, 2, 3, 33, 64, interleaved=False)
    yield case(torch.bfloat16, 2, 3, 33, 64, table=64, interleaved=False, full_tables=True)
    yield replace(case(torch.float32, 2, 3, 9, 128, table=16), optional=True)
    positions = tensor(torch.float32, 2, 1, 9, 32, scale=0.7)  # of its own for each sequence
    yield Case((tensor(torch.float32, 2, 3, 9, 64), positions, positions), count=0, optional=True)


def adapters(probe: Probe) -> Iterator[Adapter]:
    """For f(x, cos, sin) and f(q, k, cos, sin), with the tables in either order."""
    rotated = [value for value, _ in probe.tensors[: len(probe.outputs)]]
    tables = [value for value, _ in probe.tensors[len(probe.outputs) :]]
    if probe.weights or len(rotated) not in (1, 2) or len(tables) != 2:
        return
    for pair, heads_dim in itertools.product(itertools.permutations(tables), (None, -3, -2)):
        cos, sin = pair if heads_dim is None else (table.then("unsqueeze", heads_dim) for table in pair)
        for halves, full in itertools.product(
            ({}, {"interleaved": const(False)}), ({}, {"full_tables": const(True)})
        ):
            yield Adapter(tuple(Call((x, cos, sin), halves | full) for x in rotated))
