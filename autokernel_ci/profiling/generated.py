"""Generates a site's kernel, for its recorded cases and the sizes around them. Each may raise Unsupported."""

import copy
import keyword
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autokernel_ci.fusion.axes import Unsupported
from autokernel_ci.fusion.generate import generalised, kernel_files
from autokernel_ci.fusion.lowering import lower
from autokernel_ci.fusion.passes import MAX_PASSES
from autokernel_ci.fusion.program import Program, Signature
from autokernel_ci.fusion.provenance import Files, as_generated
from autokernel_ci.fusion.values import find
from autokernel_ci.profiling.axes import with_axes_along
from autokernel_ci.profiling.cases import Case, TensorSpec
from autokernel_ci.runtime.errors import describe

Original = Callable[..., Any]
_SIZES = ((5, 7, 11, 13, 17, 19), (23, 29, 3, 31, 37, 41))  # none is 1, at which a dimension has no axis


def backend_for(device: torch.device) -> str:
    return "triton" if device.type == "cuda" else "cpu"


def with_open_sizes(original: Original, case: Case, is_attention: bool, device: torch.device) -> Case:
    """An image's width or a signal's length is the last dimension. A template has one size of head."""
    return with_axes_along(original, case, device, range(len(case.tensors[0].shape) - is_attention)[:6])


def for_region(
    original: Original, cases: Sequence[Case], device: torch.device, backend: str
) -> tuple[Files, list[Case]]:
    """With the cases that it serves: the first, and those of the same structure."""
    served, programs = [cases[0]], [_lowered(original, cases[0], sizes, device) for sizes in _SIZES]
    for case in cases[1:]:
        if (program := _lowered(original, case, _SIZES[0], device)).structure() == programs[0].structure():
            served.append(case)
            programs.append(program)
    return as_generated(kernel_files(generalised(programs, _examples(cases[0])), backend)), served


def for_own_call(
    builds: Sequence[Original], is_module: bool, cases: Sequence[Case], device: torch.device, backend: str
) -> Files:
    """For a module or a function. Its settings become constants, so all builds and cases must agree."""
    programs = []
    for build in builds:
        held = _tensors_of(build) if is_module else {}
        function = _forward_of_a_copy(build, held.values()) if is_module else build
        for case in cases:
            signature = _signature(case, is_module, list(held))
            for sizes in (*_SIZES, [max(size, 2) for size in case.sizes]):
                program = _lowered(function, case, sizes, device, list(held.values()))
                programs.append(replace(program, signature=signature))
    program = generalised(
        programs, [*_examples(cases[0]), *(_tensors_of(builds[0]).values() if is_module else ())]
    )
    if program.operators < 2 and not find("statistic", *program.values):
        raise Unsupported("it is one operator, with nothing to fuse")
    return as_generated(kernel_files(program, backend, MAX_PASSES))


def _lowered(
    original: Original,
    case: Case,
    sizes: Sequence[int],
    device: torch.device,
    held: Sequence[torch.Tensor] = (),
) -> Program:
    def function(*tensors: torch.Tensor) -> Any:
        call = case.with_tensors(tensors)
        return original(*call.args, **call.kwargs)

    with torch.autocast(device.type, case.autocast, enabled=case.autocast is not None):
        return lower(function, _examples(case.resized(sizes[: len(case.axes)])), device, held)


def _examples(case: Case) -> list[torch.Tensor]:
    return [torch.empty_strided(s.shape, s.stride, dtype=s.dtype, device="meta") for s in case.tensors]


def _tensors_of(module: Any) -> dict[str, torch.Tensor]:
    assert isinstance(module, nn.Module)
    found: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    found |= dict(module.named_buffers(remove_duplicate=False))
    if len(set(found.values())) < len(found):
        raise Unsupported("two of its weights are tied, and may not stay so")
    return found


def _forward_of_a_copy(module: Any, shared: Iterable[torch.Tensor]) -> Original:
    """So that no fake tensor is left in the user's module. Its hooks run around a kernel, and not in it."""
    try:
        return copy.deepcopy(module, {id(tensor): tensor for tensor in shared}).forward
    except Exception as error:
        raise Unsupported(f"it cannot be copied: {describe(error)}") from error


def _signature(case: Case, is_module: bool, weights: Sequence[str]) -> Signature:
    if case.objects or len(case.axes) > len(_SIZES[0]):
        raise Unsupported("it takes a config or a function, or has too many dimensions")
    sources = list(_places("args", case.args))
    for name, value in case.kwargs.items():
        sources += _places(f'kwargs["{_plain(name)}"]', value)
    for path in weights:
        steps = (f'._modules["{name}"]' if name.isdigit() else f".{_plain(name)}" for name in path.split("."))
        sources.append("module" + "".join(steps))
    return Signature("module, " * is_module + "*args, **kwargs", tuple(sources))


def _places(expression: str, value: Any) -> Iterator[str]:
    """An expression for each tensor in the value."""
    if isinstance(value, TensorSpec):
        yield expression
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            yield from _places(f"{expression}[{index}]", item)


def _plain(name: str) -> str:
    """A generated kernel may run with no sandbox, so no other text of the model's goes into it."""
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise Unsupported("an argument or a weight has no plain name")
    return name
