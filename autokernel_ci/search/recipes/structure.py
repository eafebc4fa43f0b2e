"""What a recipe could compile in a job: its outermost modules, or their repeated blocks."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from autokernel_ci.profiling.sites import holds_layers
from autokernel_ci.project.module_calls import outermost_calls, patched
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.binding import path_pattern
from autokernel_ci.runtime.modes import is_transformed
from autokernel_ci.runtime.module_index import ModuleIndex
from autokernel_ci.runtime.padding.attention import hides
from autokernel_ci.runtime.recipe import LOSS, Part
from autokernel_ci.runtime.recipes.running import parameter_count
from autokernel_ci.runtime.recipes.static_cache import PREPARE, takes_static_cache

Parts = tuple[Part, ...]


@dataclass
class Structure:
    whole: Parts = ()
    blocks: Parts = ()  # empty if no module repeats
    inner: dict[Part, Parts] = field(default_factory=dict)  # for a part that is not one graph
    generator: Part | None = None  # the decoder whose `generate` the job calls
    longest: int = 0  # of its calls, in tokens
    has_convolutions: bool = False
    has_masked_attention: bool = False
    has_padding: bool = False  # a mask of self-attention hides some key from every query


def find_structure(workload: LoadedWorkload) -> Structure:
    """From one step."""
    model, lengths = workload.model, dict[nn.Module, int]()
    decoders = filter(takes_static_cache, model.modules())
    patches = [(vars(m), PREPARE, functools.partial(_noting_length, m, lengths)) for m in decoders]
    called: set[nn.Module] = set()
    workload.reset()
    with ExitStack() as watching:
        outermost = watching.enter_context(outermost_calls(model, lambda module, _: called.add(module)))
        watching.enter_context(patched(patches))
        operations = watching.enter_context(_Operations())
        workload.step()
    workload.reset()
    finder = _Finder(model, called)
    found = Structure(finder.parts(outermost), (), finder.inner)
    found.has_convolutions, found.has_masked_attention = operations.convolves, operations.masks
    found.has_padding = operations.pads
    if any(map(holds_layers, outermost)):
        found.blocks = finder.parts(block for module in outermost for block in finder.blocks_in(module))
        found.blocks += finder.parts(filter(_has_loss, called) if workload.trains else (), LOSS)
    if len(lengths) == 1 and not workload.trains:
        (found.generator,), found.longest = finder.parts(lengths), max(lengths.values())
    return found


def _has_loss(module: nn.Module) -> bool:
    """A `transformers` model with a head. Each has the attribute, though only those call it."""
    return isinstance(getattr(type(module), LOSS, None), property) and module.base_model is not module


def _noting_length(module: nn.Module, lengths: dict[nn.Module, int], *args: Any) -> Any:
    lengths[module] = max(lengths.get(module, 0), args[-1])
    return getattr(type(module), PREPARE)(module, *args)


class _Operations(TorchFunctionMode):
    convolves = masks = pads = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.convolves |= func is F.conv2d
        if func is F.scaled_dot_product_attention:
            mask = args[3] if args[3:] else kwargs.get("attn_mask")
            self.masks |= mask is not None
            self.pads = self.pads or _has_padding(args[0] if args else kwargs["query"], mask)
        return func(*args, **kwargs)


def _has_padding(queries: torch.Tensor, mask: torch.Tensor | None) -> bool:
    if type(mask) is not torch.Tensor or mask.dim() < 2 or queries.is_nested or is_transformed():
        return False
    return mask.shape[-1] == queries.shape[-2] and bool(hides(mask).all(-2).any())


class _Finder:
    def __init__(self, model: nn.Module, called: set[nn.Module]) -> None:
        self._index, self._called = ModuleIndex(model), called
        self._paths = {module: path_pattern(path) for path, module in model.named_modules()}
        self.inner: dict[Part, Parts] = {}

    def blocks_in(self, module: nn.Module) -> Iterator[nn.Module]:
        """The repeated blocks, and what runs beside them. One of torch's own layers has nothing to fuse."""
        if holds_layers(module) or module not in self._called:
            yield from (block for child in module.children() for block in self.blocks_in(child))
        elif module._modules or not type(module).__module__.startswith("torch.nn."):
            yield module

    def parts(self, modules: Iterable[nn.Module], method: str = "forward") -> Parts:
        places = {(type(module).__name__, self._paths[module]): module for module in modules}
        found = []
        for (owner, path), module in places.items():
            counts = {parameter_count(each) for each in self._index.at(owner, [path])}
            found.append(part := Part(owner, path, tuple(sorted(counts)), method))
            if part not in self.inner:
                self.inner[part] = ()
                children = module.children() if method == "forward" else ()
                self.inner[part] = self.parts(block for child in children for block in self.blocks_in(child))
        return tuple(found)
