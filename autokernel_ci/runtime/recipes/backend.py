"""What a recipe does with a graph that Dynamo has traced: its passes, Inductor, and what runs around that."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._inductor.compile_fx import compile_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from autokernel_ci.runtime.graph import is_tensor, op_of, value_of
from autokernel_ci.runtime.masks import mask_kinds
from autokernel_ci.runtime.modes import Operation
from autokernel_ci.runtime.padding.rewrite import skip_padding
from autokernel_ci.runtime.pattern import ATTENTION
from autokernel_ci.runtime.recipe import SKIP_PADDING, Recipe
from autokernel_ci.runtime.recipes.cuda_graphs import Graphs
from autokernel_ci.runtime.recipes.gradients import (
    refuse_writes,
    with_second_derivative,
    without_idle_gradients,
)

_INDUCTOR = {
    "channels-last": "force_layout_optimization",
    "coordinate-descent": "coordinate_descent_tuning",
    "max-autotune": "max_autotune",
}
_OTHER_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class _Count(threading.local):
    started = 0


class Backend:
    """Dynamo keeps it for good, so it has no more than a weak proxy of the recipe's graphs."""

    __name__ = "autokernel_recipe"

    def __init__(self, recipe: Recipe, graphs: Graphs | None, has_kernels: bool) -> None:
        self._options, self._trains = recipe.options, recipe.step == "train"
        self._unread_padding = recipe.unread_padding
        self._graphs, self._has_kernels, self._count = graphs, has_kernels, _Count()
        self.operations: set[Operation] = set()  # of all its graphs, for the judge

    def started(self) -> int:
        """How many runs of its graphs this thread has begun."""
        return self._count.started

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **unused: Any) -> Callable[..., Any]:
        if self._trains:
            refuse_writes(module.graph)
        if "drop-masks" in self._options:
            drop_needless_masks(module)
        self.operations |= set(_operations(module.graph))
        # With `fallback_random`, dropout and sampling draw the numbers that they draw in eager.
        settings = {"fallback_random": True} | {
            _INDUCTOR[name]: True for name in self._options & {*_INDUCTOR}
        }
        is_packed = SKIP_PADDING in self._options and skip_padding(module, self._unread_padding)
        prepared = self._graphs.prepare(module, inputs) if self._graphs and not is_packed else None
        with self._compiler_state():
            compiled: Any = compile_fx(module, inputs, config_patches=settings)
        if prepared:
            compiled = prepared(compiled)
        if self._trains:
            compiled = without_idle_gradients(compiled, module.graph)
        if self._trains and not self._has_kernels:  # whose backwards cannot be differentiated
            compiled = with_second_derivative(compiled, module, inputs)

        def run(*arguments: Any) -> Any:
            self._count.started += 1
            return compiled(*arguments)

        return run

    @contextlib.contextmanager
    def _compiler_state(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # A backward that reuses the saved tensors' memory cannot run twice, as `retain_graph` asks.
            stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
            if "no-efficient-attention" in self._options:  # the choice is made now, and no cache's key has it
                stack.enter_context(sdpa_kernel(_OTHER_ATTENTION))
                tag = f"{torch.compiler.config.cache_key_tag} no-efficient-attention"
                stack.enter_context(cast(Any, torch.compiler.config).patch(cache_key_tag=tag))
            yield


def drop_needless_masks(module: fx.GraphModule) -> None:
    """Only masks that are built from sizes alone. Attention's fastest kernels take none."""
    for node in module.graph.nodes:
        if op_of(node) != ATTENTION or len(node.args) > 4 or node.kwargs.get("is_causal"):
            continue
        given = node.args[3] if node.args[3:] else node.kwargs.get("attn_mask")
        if kinds := mask_kinds(node, given):
            node.args = node.args[:3]
            node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": kinds[0].causal}
    module.recompile()


def _operations(graph: fx.Graph) -> Iterator[Operation]:
    owner = graph.owning_module
    for node in graph.nodes:
        if node.op == "get_attr" and isinstance(inner := getattr(owner, node.target, None), fx.GraphModule):
            yield from _operations(inner.graph)
        elif node.op.startswith("call") and node.args and is_tensor(node.args[0]):
            result = value_of(node).dtype if is_tensor(node) else None
            name = getattr(node.target, "__name__", str(node.target))
            yield Operation(name, value_of(node.args[0]).dtype, result)
