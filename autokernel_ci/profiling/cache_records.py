"""Records the caches that a call takes, and merges the many calls of a growing cache into few cases."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autokernel_ci.profiling.cases import INDEX_DTYPES, Case, NotReplayable, TensorSpec
from autokernel_ci.profiling.watch import Place
from autokernel_ci.runtime.cache_layout import Contents, NotPlain, index_of
from autokernel_ci.runtime.tensors import map_leaves

_MAX_POSITIONS = 256  # that are kept of an integer tensor with one element


def selector_of(modules: Sequence[nn.Module]) -> str | None:
    """The path of an integer attribute that tells these layers apart, as `layer_idx` does."""
    for path, part in modules[0].named_modules() if modules[1:] else ():
        for name in (name for name, value in vars(part).items() if type(value) is int):
            try:
                indices = {index_of(module, selector := f"{path}.{name}".lstrip(".")) for module in modules}
            except NotPlain:
                continue
            if len(indices) == len(modules):
                return selector
    return None


def judged_layer(place: Place) -> nn.Module:
    """The last, so that a kernel which always uses the first entry fails."""
    return [*place.modules.values()][-1]


def pack(cache: Any, place: Place, selector: str | None, device: torch.device) -> tuple[Any, ...]:
    """With the running layer's entry, as the judged layer would find it. Raises NotReplayable."""
    try:
        layout, *tensors = Contents(cache, selector, index_of(place.running, selector)).packed(device)
    except NotPlain as error:
        kind = type(cache).__name__
        raise NotReplayable(
            f"it takes a {kind}, whose state cannot be recorded and restored: {error}"
        ) from None
    return layout.at(judged_layer(place)), *tensors


def bucket_key(case: Case) -> str:
    """The same for calls that differ only in the length of their caches, within a factor of about two."""
    rough = map_leaves(TensorSpec, lambda spec: (spec.dtype, len(spec.shape)), (case.args, case.kwargs))
    return repr((rough, case.tensors[0], case.autocast, extent(case).bit_length()))


def extent(case: Case) -> int:
    """It grows with a cache's tensors and with its integers."""
    specs = [case.tensors[index] for index in case.cache_parts.values()]
    integers = sum(spec.shape[0] for spec in specs if spec.dtype == torch.uint8 and spec.shape[1:] == (0,))
    return sum(spec.numel for spec in specs) + integers


def with_positions(case: Case, others: Sequence[torch.Tensor]) -> Case:
    """Adds another call's value to the sample of each lone integer, so the judge tries many positions."""
    specs = case.tensors
    for index, (spec, other) in enumerate(zip(specs, others, strict=True)):
        is_position = spec.numel == 1 and spec.dtype in INDEX_DTYPES
        if is_position and spec.sample is not None and other.numel() == 1:
            value = other.detach().flatten().cpu()
            if len(spec.sample) < _MAX_POSITIONS and value not in spec.sample:
                specs[index] = replace(spec, sample=torch.cat([spec.sample, value]))
    return case.with_tensors(specs)
