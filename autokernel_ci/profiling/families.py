"""Families: known operations, each defined by one file in `reference/`."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from autokernel_ci.profiling.cases import Case
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.runtime.adapter import Adapter, Value, const
from autokernel_ci.runtime.errors import CannotRun

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OPTIONS = ("constants", "skips_masked", "autocasts")  # a family's file may set these, in capitals


@dataclass(frozen=True)
class Probe:
    """What a family sees of an unknown site when it proposes adapters."""

    tensors: list[tuple[Value, torch.Tensor]]  # the call's
    weights: list[tuple[Value, torch.Tensor]]  # the module's parameters
    numbers: list[float]  # from its arguments, settings and code
    outputs: list[torch.Tensor]

    def is_map(self, *weight_ranks: int) -> bool:
        """Whether it turns one float tensor into one tensor, with weights of just these ranks."""
        one_to_one = len(self.tensors) == len(self.outputs) == 1 and self.tensors[0][1].is_floating_point()
        ranks = sorted(weight.dim() for _, weight in self.weights)
        return one_to_one and self.tensors[0][1].dim() > 0 and ranks == sorted(weight_ranks)

    def sums(self, *weight_ranks: int) -> list[tuple[Value, dict[str, Value]]]:
        """For a norm with such weights: its input, and the keywords that add a second input to it."""
        if self.is_map(*weight_ranks):
            return [(self.tensors[0][0], {})]
        if len(self.tensors) != 2 or len(self.outputs) not in (1, 2):
            return []
        (x, first), (residual, second) = self.tensors
        alone = replace(self, tensors=self.tensors[:1], outputs=self.outputs[:1])
        if not alone.is_map(*weight_ranks) or (first.shape, first.dtype) != (second.shape, second.dtype):
            return []
        return [(x, {"residual": residual} | ({"keep_sum": const(True)} if self.outputs[1:] else {}))]

    def epsilons(self) -> list[float]:
        """The site's own small numbers, then torch's defaults."""
        own = [number for number in self.numbers if 0 < number < 0.1]
        return list(dict.fromkeys([*own, 1e-5, 1e-6, torch.finfo(torch.float32).eps, 0.0]))


@dataclass(frozen=True)
class Family:
    name: str
    path: Path
    reference: Callable[..., Any]  # with the signature of `kernel_fn`
    flops: Callable[..., float]  # of a call with those arguments; its bytes are its inputs and its output
    cases: Callable[[bool], Iterable[Case]]  # for `bench --family`; the argument asks for GPU sizes
    adapters: Callable[[Probe], Iterable[Adapter]]  # guesses at how a site could map onto it
    constants: tuple[int, ...] = ()  # the tensors of a case that never need a gradient
    skips_masked: bool = False  # its kernels may leave out work that a mask would discard
    autocasts: bool = False  # under autocast, it is the same work on inputs in autocast's dtype


@functools.cache
def families() -> dict[str, Family]:
    found = {}
    for path in sorted((LIBRARY / "reference").glob("*.py")):
        spec = importlib.util.spec_from_file_location(f"_autokernel_reference_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module: Any = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
        parts = module.reference, module.flops, module.cases, module.adapters
        options = {name: getattr(module, name.upper()) for name in _OPTIONS if hasattr(module, name.upper())}
        found[path.stem] = Family(path.stem, path, *parts, **options)
    return found


def family_named(name: str) -> Family:
    if name not in families():
        raise CannotRun(f"no family is named {name!r}; there are {', '.join(families())}")
    return families()[name]
