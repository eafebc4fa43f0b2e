"""Mean cross-entropy of the logits x @ weight.T + bias, over the targets other than -100.

With upcast, the logits count as fp32.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, const

AUTOCASTS = True


def reference(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, upcast: bool = False
) -> Tensor:
    logits = F.linear(x, weight, bias)
    wide = torch.promote_types(logits.dtype, torch.float32)
    return F.cross_entropy(logits.to(wide), targets).to(wide if upcast else logits.dtype)


def flops(x: Tensor, weight: Tensor, *args: object, **kwargs: object) -> float:
    return (2 * x.shape[1] + 4) * x.shape[0] * weight.shape[0]


def cases(gpu: bool) -> Iterator[Case]:
    def case(
        dtype: torch.dtype, rows: int, width: int, classes: int, ignored: float = 0.25, scale: float = 1
    ) -> Case:
        labels = torch.linspace(0, classes - 1, 64).long()
        labels[1 : 1 + round(64 * ignored)] = -100
        targets = tensor(torch.int64, rows, sample=labels if ignored < 1 else labels[1:])
        weight = tensor(dtype, classes, width, scale=2 * width**-0.5)
        return Case((tensor(dtype, rows, width, scale=scale), weight, targets), count=0)

    timed = case(torch.bfloat16, 8192, 768, 50257, 0) if gpu else case(torch.float32, 2048, 128, 8192, 0)
    yield replace(timed, count=1)
    for dtype in DTYPES:
        yield case(dtype, 19, 72, 601)
        yield case(dtype, 9, 13, 17)
        yield replace(case(dtype, 9, 40, 300), kwargs={"bias": tensor(dtype, 300)})
    yield case(torch.float32, 5, 8, 50257)
    yield case(torch.float32, 70001, 8, 8)
    yield case(torch.float32, 1, 16, 1000, ignored=0)
    yield case(torch.float32, 9, 16, 17, ignored=1)
    yield case(torch.float32, 0, 16, 17)
    for dtype in (torch.bfloat16, torch.float32):  # past the range of fp16
        yield case(dtype, 19, 72, 601, scale=1e5)
    yield replace(case(torch.float32, 40, 200, 1000), axes=(((0, 0), (2, 0)), ((0, 1), (1, 1))))
    masked = torch.linspace(-3, 3, 600).index_fill(0, torch.arange(300), -math.inf)
    x, weight, _ = case(torch.float16, 3, 16, 600).args
    labels = tensor(torch.int64, 3, sample=torch.tensor([300, 599, 471]))
    yield Case((replace(x, sample=torch.linspace(-1, 1, 48)), weight, labels),
               {"bias": tensor(torch.float16, 600, sample=masked)}, count=0)  # fmt: skip
    yield replace(case(torch.bfloat16, 19, 72, 601), kwargs={"upcast": True})
    if gpu:  # many tiles with ragged edges, in several chunks of rows
        yield replace(case(torch.bfloat16, 12000, 328, 2201), axes=(((0, 0), (2, 0)),))
        yield case(torch.float16, 2500, 136, 5003)


def adapters(probe: Probe) -> Iterator[Adapter]:
    """The weight and the bias are the site's arguments, after x, or its module's parameters."""
    floats = [(value, x) for value, x in [*probe.tensors, *probe.weights] if x.is_floating_point()]
    labels = [value for value, x in probe.tensors if x.dtype == torch.int64 and x.dim() > 0]
    matrices = [value for value, x in floats if x.dim() > 1]
    biases = [value for value, x in floats if x.dim() == 1]
    if len(matrices) != 2 or len(biases) > 1 or [x.dim() for x in probe.outputs] != [0]:
        return
    bias = {"bias": biases[0]} if biases else {}
    guesses = itertools.product(itertools.permutations(matrices), labels, ({}, {"upcast": const(True)}))
    for (x, matrix), label, upcast in guesses:
        weights, targets = (matrix, matrix.then("transpose")), (label, label.then("shift"))
        for weight, target in itertools.product(weights, targets):
            yield Adapter((Call((x.then("rows"), weight, target.then("flatten")), bias | upcast),))
