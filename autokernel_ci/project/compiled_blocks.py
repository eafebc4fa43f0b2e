"""The modules of a job that run compiled. Between compiled steps the model is plain, for profiling."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autokernel_ci.project.module_calls import Patch, patched


@dataclass
class CompiledBlocks:
    modules: list[nn.Module] = field(default_factory=list)
    own: list[Patch] = field(default_factory=list)  # put back what the user compiled, with their options

    def patches(self, **options: Any) -> list[Patch]:
        """What compiles these modules. `options` are those of `torch.compile`."""
        if options or not self.own:
            return [(vars(m), "forward", torch.compile(m.forward, **options)) for m in self.modules]
        return self.own

    def around(self, call: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`call`, with these modules compiled while it runs."""
        patches = self.patches(**options)

        def compiled(*args: Any, **kwargs: Any) -> Any:
            with patched(patches):
                return call(*args, **kwargs)

        return compiled

    def leave_out(self, modules: Iterable[nn.Module]) -> bool:
        """Whether the user compiled blocks, and none of these modules is in one."""
        return bool(self.own) and {m for block in self.modules for m in block.modules()}.isdisjoint(modules)

    def holders(self, modules: Iterable[nn.Module]) -> set[nn.Module]:
        """Those of `modules` that have a block inside them which the user compiled."""
        blocks = set(self.modules if self.own else ())
        return {m for m in modules if blocks and not blocks.isdisjoint([*m.modules()][1:])}


def take_out_compilation(model: nn.Module) -> tuple[nn.Module, CompiledBlocks]:
    """Undoes each `block.compile()` and `torch.compile(block)`. The plain model comes first."""
    blocks = CompiledBlocks()
    for module in list(model.modules()):
        if module._compiled_call_impl is not None:
            blocks.modules.append(_plain(module))
            blocks.own.append((vars(module), "_compiled_call_impl", vars(module).pop("_compiled_call_impl")))
        if _plain(module) is not module:  # a step or a pipeline may hold the wrapper itself
            blocks.modules.append(_plain(module))
            blocks.own.append((vars(module), "forward", module.forward))
            vars(module)["forward"] = _plain(module)
            continue
        for name, child in module._modules.items():
            if child is not None and _plain(child) is not child:
                blocks.own.append((module._modules, name, child))
                module._modules[name] = _plain(child)
    return _plain(model), blocks


def _plain(module: nn.Module) -> nn.Module:
    """What `torch.compile` wrapped. Nothing is compiled unless Dynamo has been imported."""
    dynamo = sys.modules.get("torch._dynamo")
    return module._orig_mod if dynamo and isinstance(module, dynamo.OptimizedModule) else module
