"""Two things in which right backwards of attention differ from each other, PyTorch's own included."""

import math
from dataclasses import replace

import torch

from autokernel_ci.judge.correctness.compare import FP32_EPS, Expected
from autokernel_ci.judge.correctness.outcome import Outcome


def without_artefacts(got: Outcome, expected: Expected) -> Outcome:
    """`got`, with the original's values where those say nothing of what is right.

    - Zero times NaN is NaN, so a backward spreads a NaN over whichever masked keys its tiles visit. A
      gradient must still hold a NaN if the original's does, and none where the original's is finite.
    - With one key, the gradients of Q and K are 0, and are computed as the difference of two equal sums. They
      may be as large as the rounding of an fp32 sum of the other gradients' size.
    """
    own = {
        name: value
        for name, value in expected.original.values.items()
        if name.startswith("gradient")
        and value.numel()
        and got.types.get(name) == expected.original.types[name]
    }
    largest = max((float(value.nan_to_num(0, 0, 0).abs().max()) for value in own.values()), default=0.0)
    noise = largest * FP32_EPS * (8 + math.sqrt(expected.length))
    values = dict(got.values)
    for name, original in own.items():
        value = values.get(name)
        if value is None or (value.shape, value.dtype) != (original.shape, original.dtype):
            continue
        value = value.to(original.device)
        if value.isnan().any():
            values[name] = torch.where(original.isnan(), original, value)
        elif value.abs().max() <= noise and original.abs().max() <= noise:
            values[name] = original
    return replace(got, values=values)
