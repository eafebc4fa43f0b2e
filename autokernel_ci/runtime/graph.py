"""What can be known about the nodes of a graph that Dynamo has traced."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from autokernel_ci.runtime.pattern import FUNCTIONS, METHODS, RESHAPES, Mask

_OPS = {function: name for name, function in FUNCTIONS.items()}
_KNOWN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator", "math")
_WRITES = {"setitem", "delitem", "batch_norm", "instance_norm", "backward"}
_WRITES |= {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"}
_WRITES |= {"iand", "ior", "ixor", "ilshift", "irshift"}
_MAX_MASK_ELEMENTS = 1 << 31


def value_of(node: Any) -> Any:
    """A node's fake result. Anything else is its own value."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_tensor(node: Any) -> bool:
    value = value_of(node)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def op_of(node: fx.Node) -> str | None:
    """Its name in a pattern, if it may be in one."""
    if not is_tensor(node):
        return None
    if node.op == "call_method":
        return f".{node.target}" if f".{node.target}" in METHODS else None
    return _OPS.get(node.target) if node.op == "call_function" else None


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """With `view((a, b))` spelt as `view(a, b)`."""
    first, *rest = node.args
    packed = op_of(node) in RESHAPES and len(rest) == 1 and isinstance(rest[0], (tuple, list))
    return (first, *rest[0]) if packed else node.args  # type: ignore[misc]


def _name(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", str(node.target))
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


def _writes(node: fx.Node) -> bool:
    """Whether it is one of torch's ops that work in place."""
    name, given = _name(node), dict(node.kwargs)
    if name in _WRITES or (name[-1] == "_" and name not in ("and_", "or_", "not_")):
        return True
    if inspect.isfunction(node.target):
        given |= dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    return bool(given.get("inplace") or given.get("out") or given.get("max_norm"))


def is_pure(node: fx.Node) -> bool:
    """Whether it surely writes to no tensor, and switches no mode."""
    if not node.op.startswith("call"):
        return True
    known = node.op == "call_method" or getattr(node.target, "__module__", None) in _KNOWN_MODULES
    return known and _name(node)[0] != "_" and not _writes(node)


def are_written_after(start: fx.Node, tensors: Sequence[fx.Node]) -> bool:
    writers = (node for node in start.graph.nodes if node.op.startswith("call") and node > start)
    targets = (target for node in writers if _writes(node) for target in node.all_input_nodes[:1])
    return any(is_tensor(target) and _may_alias(target, tensor) for target in targets for tensor in tensors)


def has_tangents(graph: fx.Graph) -> bool:
    """Forward-mode derivatives ride on tensors that look plain, and a kernel would lose them."""
    return forward_ad._current_level >= 0 or any(_name(node) == "_enter_dual_level" for node in graph.nodes)


def drop_idle_moves(graph: fx.Graph) -> None:
    """`x.to(x.device)` is x itself, and would tie a pattern to one device."""
    for node in graph.find_nodes(op="call_method", target="to"):
        source, *rest = node.args
        if is_tensor(source) and not node.kwargs and rest == [value_of(source).device]:
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def constant_mask(attention: fx.Node, mask: Any) -> Mask | None:
    """While it is compiled, a model may build a mask where in eager it says `is_causal`, or gives none."""
    if not (is_tensor(mask) and value_of(mask).dtype == torch.bool and attention.args[1:]):
        return None
    if "autokernel_mask" not in mask.meta:
        mask.meta["autokernel_mask"] = _classified(mask)
    found = mask.meta["autokernel_mask"]
    lengths = tuple(value_of(tensor).shape[-2] for tensor in attention.args[:2])
    fits = all(type(length) is int for length in lengths) and found and value_of(mask).shape[-2:] == lengths
    return found if fits else None


def _classified(mask: fx.Node) -> Mask | None:
    sources = _closure([mask], lambda node: node.all_input_nodes)
    if not all(node.op.startswith("call") and is_pure(node) for node in sources):
        return None
    if value_of(mask).dim() < 2 or value_of(mask).numel() > _MAX_MASK_ELEMENTS:
        return None
    views = _closure(sources, lambda node: [user for user in node.users if _may_alias(user, node)])
    if not all(is_pure(user) for node in views for user in node.users):
        return None
    try:
        with unset_fake_temporarily(), _Deterministic():
            values = _evaluated(mask)
            if values.all():
                return Mask(causal=False)
            return Mask(causal=True) if (values == torch.ones_like(values).tril()).all() else None
    except Exception:
        return None


def _closure(start: Any, step: Callable[[fx.Node], Any]) -> set[fx.Node]:
    found, queue = set(start), list(start)
    while queue:
        new = set(step(queue.pop())) - found
        found |= new
        queue += new
    return found


def _may_alias(user: fx.Node, node: fx.Node) -> bool:
    if not (is_tensor(user) and is_tensor(node)):
        return True
    return value_of(user).untyped_storage()._cdata == value_of(node).untyped_storage()._cdata


def _evaluated(last: fx.Node) -> Any:
    @functools.cache
    def run(node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), run)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    try:
        return run(last)
    finally:
        run.cache_clear()


class _Deterministic(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__:
            raise ValueError(f"{func} gives other values each time")
        return func(*args, **(kwargs or {}))


def takes_any_layout(node: fx.Node) -> bool:
    """Whether all that reads it would work whatever its strides, as `view` would not."""
    rearranges = (".reshape", ".flatten", ".transpose", ".permute")
    return all(
        op_of(user) in (".contiguous", "F.linear") or (op_of(user) in rearranges and takes_any_layout(user))
        for user in node.users
    )


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while first is not last:
        yield first
        first = first.next
    yield last
