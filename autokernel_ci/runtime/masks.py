"""Tells what an attention mask is, where a graph builds it from sizes alone.

While it is compiled, a model may build a mask where in eager it says `is_causal`, or gives none. The mask's
ops are run to find out. If its sizes are symbolic, a Dynamo guard runs them again for each new size.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import ShapeEnvSource
from torch._guards import Source, TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from autokernel_ci.runtime.checkpoints import origin, readers
from autokernel_ci.runtime.graph import closure, is_pure, is_tensor, may_alias, same_size, value_of
from autokernel_ci.runtime.modes import unobserved
from autokernel_ci.runtime.pattern import Mask

_MAX_ELEMENTS = 1 << 31
_MAX_KNOWN_SIZES = 1 << 14  # for one mask
_FULL, _CAUSAL = Mask(causal=False), Mask(causal=True)


def mask_kinds(attention: fx.Node, mask: Any) -> tuple[Mask, ...]:
    """What it is in every call that the graph will get. A mask of one key is of both kinds."""
    if not (is_tensor(mask) and value_of(mask).dtype == torch.bool and attention.args[1:]):
        return ()
    lengths = [value_of(tensor).shape[-2] for tensor in attention.args[:2]]
    if value_of(mask).dim() < 2 or not all(map(same_size, value_of(mask).shape[-2:], lengths)):
        return ()
    mask = origin(mask)
    if "autokernel_mask" not in mask.meta:
        mask.meta["autokernel_mask"] = _classified(mask)
    return mask.meta["autokernel_mask"]


def _classified(mask: fx.Node) -> tuple[Mask, ...]:
    sources = _sources(mask)
    ops = [node for node in sources if not _is_size(node)]
    if not all(node.op.startswith("call") and is_pure(node) for node in ops):
        return ()
    if free_unbacked_symbols([value_of(node) for node in sources if _is_size(node) or is_tensor(node)]):
        return ()
    tensors = filter(is_tensor, ops)
    views = closure(tensors, _views)
    if not all(is_pure(user) for node in views for user in readers(node)):
        return ()
    builder = _Builder(ops, [node for node in sources if _is_size(node)])
    if any(source.is_ephemeral() for source in builder.sources):  # no guard can read it
        return ()
    kinds = builder.kinds(*builder.hints)
    if builder.sources:
        _require(lambda *sizes: builder.kinds(*sizes) == kinds, builder.sources)
    return kinds


class _Builder:
    """A copy of a mask's ops, as a function of the symbols in its sizes. It keeps nothing of the graph."""

    def __init__(self, ops: Sequence[fx.Node], sizes: Sequence[fx.Node]) -> None:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"size{index}") for index, node in enumerate(sizes)}
        for node in ops:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: copies[origin(each)])
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        graph.output(copies[ops[-1]])
        self._module, mask = fx.GraphModule({}, graph), value_of(ops[-1])
        self._device = mask.device
        numbers = [mask.numel(), *map(value_of, sizes)]
        self._numbers = [each.node.expr if isinstance(each, torch.SymInt) else each for each in numbers]
        self._symbols = list({s for each in self._numbers for s in getattr(each, "free_symbols", ())})
        environment = mask.fake_mode.shape_env
        self.sources: list[Source] = [environment.var_to_sources[symbol][0] for symbol in self._symbols]
        self.hints = [int(environment.backed_var_to_val[symbol]) for symbol in self._symbols]
        self.kinds = functools.lru_cache(_MAX_KNOWN_SIZES)(self._kinds)

    def _kinds(self, *sizes: int) -> tuple[Mask, ...]:
        given = dict(zip(self._symbols, sizes, strict=True))
        try:
            count, *numbers = (n if type(n) is int else int(n.xreplace(given)) for n in self._numbers)
            if count > _MAX_ELEMENTS:
                return ()
            is_capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            with unset_fake_temporarily(), unobserved(), _Deterministic():
                values = (_OnTheCpu(self._module).run if is_capturing else self._module.forward)(*numbers)
                below = torch.ones(values.shape[-2:], dtype=torch.bool, device=values.device).tril()
                is_kind = torch.stack([values.all(), (values == below).all()]).tolist()
        except Exception:
            return ()
        return tuple(kind for kind, holds in zip((_FULL, _CAUSAL), is_kind, strict=True) if holds)


class _OnTheCpu(fx.Interpreter):
    """For a size that is first met during a CUDA graph's capture, which a wait for the GPU would end."""

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def moved(value: Any) -> Any:
            is_gpu = isinstance(value, (torch.device, str)) and str(value).startswith("cuda")
            return torch.device("cpu") if is_gpu else value

        return fx.node.map_aggregate(super().fetch_args_kwargs_from_env(node), moved)


class _Deterministic(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__:
            raise ValueError(f"{func} gives other values each time")
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _AfterShapeGuards(ShapeEnvSource):
    """Guards run in the order of their names' lengths. So ops run only at sizes that their graph serves."""

    @property
    def _name_template(self) -> str:
        return "None"


def _require(test: Callable[..., bool], sizes: Sequence[Source]) -> None:
    """The graph that is being compiled serves a call only if `test` passes on these sizes of its frame."""

    def add(builder: Any, guard: Any) -> None:
        code = f"is_same_kind_of_mask({', '.join(size.name for size in sizes)})"
        names = {**_get_closure_vars(), "is_same_kind_of_mask": test}
        builder.add_python_lambda_leaf_guard_to_root([code], [code], names)

    TracingContext.get().guards_context.dynamo_guards.add(_AfterShapeGuards().make_guard(add))


def _is_size(node: fx.Node) -> bool:
    return type(value_of(node)) in (int, torch.SymInt)


def _views(node: fx.Node) -> list[fx.Node]:
    """With what stands for it on the other side of a checkpoint."""
    return [user for user in readers(node) if user.graph is not node.graph or may_alias(user, node)]


def _sources(mask: fx.Node) -> list[fx.Node]:
    """All that it is made from, back to the sizes, in an order in which it can be run. It comes last."""

    def inputs(node: fx.Node) -> list[fx.Node]:
        return [] if _is_size(node) else list(map(origin, node.all_input_nodes))

    return list(TopologicalSorter({node: inputs(node) for node in closure([mask], inputs)}).static_order())
