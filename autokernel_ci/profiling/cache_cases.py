"""Completes the cases of a site that takes a cache: which tensors it writes, and which sizes may vary."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from autokernel_ci.profiling.axes import runs_at, with_axes_along
from autokernel_ci.profiling.cases import INDEX_DTYPES, Case
from autokernel_ci.profiling.traces import on_case
from autokernel_ci.project.runs import Run, compiles
from autokernel_ci.runtime.cache_calls import IN_PLACE, packed_caches, part_name, with_arguments
from autokernel_ci.runtime.errors import Untraceable, describe
from autokernel_ci.runtime.invocation import Invocation
from autokernel_ci.runtime.reads import Reads
from autokernel_ci.runtime.trace import record

_MAX_FOLLOWERS = 2  # sizes outside the cache that grow with it, as a mask's columns do
Growth = dict[tuple[int, int], int]  # for each (tensor, dimension) that a call lengthens, its new size


def obstacle(run: Run, trains: bool, holds_layers: bool) -> str:
    """Why a site that takes a cache can have no kernel, as far as is known without running it."""
    if compiles(run):
        return "it takes a cache, and a kernel at such a site runs only in eager"
    if trains:
        return "it takes a cache, and a kernel at such a site runs only in inference"
    return "it takes a cache, and holds several layers" * holds_layers


def completed(
    original: Callable[..., Any], is_module: bool, cases: list[Case], device: torch.device
) -> tuple[list[Case], str]:
    """The cases, and the reason if no kernel can be judged on them."""
    try:
        with torch.no_grad():
            kept = [done for case in cases if (done := _completed(original, is_module, case, device))]
        return (kept, "") if kept else (cases, "it reads a position that is the same in each recorded call")
    except Untraceable as error:
        return cases, str(error)
    except Exception as error:
        return cases, f"it does not run by itself: {describe(error)}"


def _completed(
    original: Callable[..., Any], is_module: bool, case: Case, device: torch.device
) -> Case | None:
    """None if the judge could try only one position, which a kernel might build in."""
    # A trace numbers the tensors with the keywords in alphabetical order.
    specs = replace(case, kwargs=dict(sorted(case.kwargs.items()))).tensors
    read = [specs[index] for index in on_case(_tensors_read, original, is_module, case, device)]
    integers = [spec for spec in read if spec.dtype in INDEX_DTYPES]
    if any(spec.sample is not None and len(spec.sample) == 1 for spec in integers):
        return None
    written, sizes = on_case(_effects, original, is_module, case, device, "normal")
    packed = {
        key: (replace(layout, written=tuple(p for p in layout.paths if part_name(key, p) in written)), *specs)
        for key, (layout, *specs) in packed_caches(case.args, case.kwargs).items()
    }
    args, kwargs = with_arguments(case.args, case.kwargs, packed)
    case = replace(case, args=args, kwargs=kwargs)
    growth = {
        (index, dim): new
        for name, index in case.cache_parts.items()
        if len(sizes.get(name, ())) == len(shape := case.tensors[index].shape)
        for dim, (old, new) in enumerate(zip(shape, sizes[name], strict=True))
        if 0 < old < new
    }
    if integers:  # a shorter axis could leave an index out of range, which on a GPU is fatal
        if growth:
            raise Untraceable(
                "its cache grows, and it reads integers that may be indices for one length alone"
            )
        return case
    if growth:
        return with_axes_along(original, _with_length(original, case, growth, device), device, [0])
    # A step of one token takes other branches than a prompt does, so its length stays.
    shape = case.tensors[0].shape
    dims = [dim for dim in range(len(shape) - 1) if dim == 0 or shape[dim] > 1]
    return with_axes_along(original, case, device, dims)


def _tensors_read(call: Invocation) -> set[int]:
    with call.rehearsal() as rehearsal:
        operators = "\n".join(record(rehearsal, Reads()).lines[1:-1])
    return set(map(int, re.findall(r"(?<![.\w])x([0-9]+)\b", operators)))


def _effects(call: Invocation) -> tuple[set[str], dict[str, tuple[int, ...]]]:
    """The names of the caches' tensors that it writes in place, and the shape that each part then has."""
    if not (before := call.cache_parts):
        return set(), {}
    with torch.inference_mode(False), torch.no_grad(), call.rehearsal() as rehearsal:
        versions = {name: x._version for name, x in rehearsal.cache_parts.items()}
        updated = rehearsal.run()
    written = {
        name
        for name, x in rehearsal.cache_parts.items()
        if x._version != versions[name] or not torch.equal(x, before[name])  # `.data` has its own version
    }
    sizes = {name.removesuffix(IN_PLACE): tuple(x.shape) for name, x in updated.cache.items()}
    return written, sizes | {name: (value, 0) for name, value in updated.rest if isinstance(value, int)}


def _with_length(original: Callable[..., Any], case: Case, growth: Growth, device: torch.device) -> Case:
    """With the cache's length as its first axis. The smallest size leads, so that none goes below 0."""
    specs, inside = case.tensors, case.cache_parts.values()

    def size(place: tuple[int, int]) -> int:
        return specs[place[0]].shape[place[1]]

    lengths = {*growth.values(), *map(size, growth)}
    places = [(index, dim) for index, spec in enumerate(specs) for dim in range(len(spec.shape))]
    followers = [place for place in places if place[0] not in (0, *inside) and size(place) in lengths]
    # Longer is tried first, since code may cut a mask that is too long. A full buffer allows only shorter.
    for step, count in itertools.product((3, -1), range(_MAX_FOLLOWERS + 1)):
        for chosen in itertools.combinations(followers, count):
            guess = replace(case, axes=(tuple(sorted([*growth, *chosen], key=size)),))
            if runs_at(original, guess.resized([guess.sizes[0] + step]), device):
                return guess
    raise Untraceable("it does not run with a cache of another length")
