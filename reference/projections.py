"""Two or three linear layers of one input, such as Q, K and V, with weights as in `nn.Linear`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call

AUTOCASTS = True


def reference(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w3: Tensor | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    b3: Tensor | None = None,
) -> tuple[Tensor, ...]:
    return tuple(F.linear(x, w, b) for w, b in ((w1, b1), (w2, b2), (w3, b3)) if w is not None)


def flops(
    x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor | None = None, *args: object, **kwargs: object
) -> float:
    return 2 * math.prod(x.shape[:-1]) * sum(w.numel() for w in (w1, w2, w3) if w is not None)


def cases(gpu: bool) -> Iterator[Case]:
    def case(dtype: torch.dtype, shape: tuple[int, ...], *widths: int, biased: tuple[int, ...] = ()) -> Case:
        weights = (tensor(dtype, n, shape[-1], scale=shape[-1] ** -0.5) for n in widths)
        biases = {f"b{layer}": tensor(dtype, widths[layer - 1]) for layer in biased}
        return Case((tensor(dtype, *shape), *weights), biases, count=0)

    timed = (
        case(torch.bfloat16, (1, 2048), 2048, 512, 512)
        if gpu
        else case(torch.float32, (256, 512), 512, 128, 128)
    )
    yield replace(timed, count=1)
    for dtype in DTYPES:
        yield case(dtype, (5, 200), 136, 40, 24)
        yield case(dtype, (2, 35, 72), 264, 40, 72, biased=(1, 2, 3))
    yield case(torch.float16, (16, 72), 13, 51, 7, biased=(1, 3))
    yield case(torch.float16, (3, 17), 129, 1, biased=(2,))
    yield case(torch.float16, (70, 40), 48, 136)
    yield case(torch.bfloat16, (9, 8192), 48, 16)
    yield case(torch.float16, (3, 0, 40), 16, 8, 8)
    yield case(torch.bfloat16, (70001, 8), 8, 8)
    plain = case(torch.bfloat16, (5, 200), 136, 40, 24)
    yield plain.with_tensors([replace(plain.tensors[0], scale=1e5), *plain.tensors[1:]])  # past fp16's range
    axes = (((0, 0),), ((1, 0),), ((2, 0),), ((3, 0),))
    yield replace(case(torch.float16, (100, 72), 300, 100, 100), axes=axes)
    if gpu:  # tensor-core kernels: many tiles with ragged edges, and any number of few rows
        yield replace(case(torch.bfloat16, (3000, 328), 2200, 520, 264), axes=axes[:1])
        yield replace(case(torch.bfloat16, (16, 1096), 4000, 1000, 1000), axes=axes)


def adapters(probe: Probe) -> Iterator[Adapter]:
    """The weights are a module's own, or the arguments that follow x."""
    count = len(probe.outputs)
    if count not in (2, 3) or not probe.tensors:
        return
    (x, first), *rest = [*probe.tensors, *probe.weights]
    matrices, vectors = ([value for value, weight in rest if weight.dim() == rank] for rank in (2, 1))
    if not first.is_floating_point() or len(matrices) != count or len(vectors) != len(rest) - count:
        return
    names = ("b1", "b2", "b3")[:count]
    for transposed, order in itertools.product((False, True), itertools.permutations(matrices)):
        weights = [matrix.then("transpose") if transposed else matrix for matrix in order]
        for biased in itertools.permutations(names, len(vectors)):
            yield Adapter((Call((x, *weights), dict(zip(biased, vectors, strict=True))),))
