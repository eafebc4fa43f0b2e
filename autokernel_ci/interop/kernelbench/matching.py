"""Finds a problem's family on a shrunken copy of its call, on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from autokernel_ci.interop.kernelbench.meta_problem import MetaProblem
from autokernel_ci.interop.kernelbench.models import CPU, blamed, build
from autokernel_ci.profiling.cases import Case, NotReplayable, describe_call
from autokernel_ci.profiling.families import family_named
from autokernel_ci.profiling.recognise import could_be_family, fits, recognise
from autokernel_ci.runtime.adapter import Adapter, Call, Value, const
from autokernel_ci.runtime.tensors import count_bytes

Match = tuple[str, Adapter]
# Recognition runs the model many times, and cannot shrink weights, or sizes that inputs share with them.
_MAX_WEIGHT_BYTES, _MAX_INPUT_ELEMENTS = 1 << 26, 1 << 18


def match_family(meta: MetaProblem) -> Match | None:
    weights = list(meta.model.parameters())
    if not could_be_family(meta.model) or any(weight.dim() > 2 for weight in weights):
        return None
    try:
        case = _shrunken(describe_call(meta.inputs, {}, None), {n for w in weights for n in w.shape})
    except NotReplayable:
        return None
    if count_bytes(weights) > _MAX_WEIGHT_BYTES or sum(x.numel for x in case.tensors) > _MAX_INPUT_ELEMENTS:
        return None
    with blamed(meta.task, meta.module):
        model = build(meta.module, meta.module.Model, CPU)
    if found := recognise(model, case, CPU):
        return found[0].name, found[1]
    guesses = () if weights else _guesses(case)
    return next(
        (guess for guess in guesses if fits(model, case, family_named(guess[0]), guess[1], CPU)), None
    )


def _shrunken(case: Case, fixed: set[int]) -> Case:
    """Sizes that were equal stay equal, and the others stay apart."""
    sizes = sorted({size for spec in case.tensors for size in spec.shape if size > 4} - fixed)
    small = {size: min(size, 5 + rank) for rank, size in enumerate(sizes)}
    specs = [spec.resized([small.get(size, size) for size in spec.shape]) for spec in case.tensors]
    return case.with_tensors(
        [s if s.dtype.is_floating_point else replace(s, sample=torch.arange(2).to(s.dtype)) for s in specs]
    )


def _guesses(case: Case) -> Iterator[Match]:
    """Those that the families do not make, since they would change the call at sites that have kernels."""
    first, second = Value("arg", 0), Value("arg", 1)
    if len(case.tensors) == 2:
        for right in (second, second.then("transpose")):
            yield "matmul", Adapter((Call((first, right)),))
            yield "matmul", Adapter((Call((first.then("transpose"), right)),))
            yield "matmul", Adapter((Call((first.then("rows"), right)),), rows_like=first)
    if len(case.tensors) == 1:
        for op, dim in product(({}, {"op": const("max")}), range(len(case.tensors[0].shape))):
            yield "reduce", Adapter((Call((first.then("unsqueeze", dim), const(dim + 1)), op),))  # keepdim
