"""Generates the kernel of a grown region, for its recorded cases and the sizes around them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autokernel_ci.fusion.generate import Files, generalised, generate
from autokernel_ci.fusion.lowering import lower
from autokernel_ci.fusion.program import Program
from autokernel_ci.profiling.axes import with_axes_along
from autokernel_ci.profiling.cases import Case

_SIZES = ((5, 7, 11, 13, 17, 19), (23, 29, 3, 31, 37, 41))  # none is 1, at which a dimension has no axis


def backend_for(device: torch.device) -> str:
    return "triton" if device.type == "cuda" else "cpu"


def with_open_sizes(
    original: Callable[..., Any], case: Case, is_attention: bool, device: torch.device
) -> Case:
    """An image's width or a signal's length is the last dimension. A template has one size of head."""
    return with_axes_along(original, case, device, range(len(case.tensors[0].shape) - is_attention)[:6])


def generate_for(
    original: Callable[..., Any], cases: Sequence[Case], device: torch.device, backend: str
) -> tuple[Files, list[Case]]:
    """With the cases that it serves: the first, and those of the same structure. Raises Unsupported."""

    def lowered(case: Case, sizes: Sequence[int]) -> Program:
        with torch.autocast(device.type, case.autocast, enabled=case.autocast is not None):
            return lower(original, _examples(case.resized(sizes[: len(case.axes)])), device)

    served, programs = [cases[0]], [lowered(cases[0], sizes) for sizes in _SIZES]
    for case in cases[1:]:
        if (program := lowered(case, _SIZES[0])).structure() == programs[0].structure():
            served.append(case)
            programs.append(program)
    return generate(generalised(programs, _examples(cases[0])), backend), served


def _examples(case: Case) -> list[torch.Tensor]:
    return [torch.empty_strided(s.shape, s.stride, dtype=s.dtype, device="meta") for s in case.tensors]
