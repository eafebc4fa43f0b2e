"""What can be known about the nodes of a graph that Dynamo has traced."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import statically_known_true

from autokernel_ci.runtime.pattern import FUNCTIONS, KINDS, RESHAPES

_OPS = {function: name for name, function in reversed(FUNCTIONS.items())}
_KNOWN_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._C._linalg",
    "_operator",
    "math",
)
IS_KERNEL = "autokernel_kernel"  # in the meta of a call that has taken a region's place
_WRITES = {"setitem", "delitem", "batch_norm", "instance_norm", "backward"}
_WRITES |= {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"}
_WRITES |= {"iand", "ior", "ixor", "ilshift", "irshift"}


def value_of(node: Any) -> Any:
    """A node's fake result. Anything else is its own value."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_tensor(node: Any) -> bool:
    value = value_of(node)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def same_size(given: Any, size: Any) -> bool:
    """In every call that the graph will get."""
    return type(given) in (int, torch.SymInt) and statically_known_true(given == size)


def op_of(node: fx.Node) -> str | None:
    """Its name in a pattern, if it may be in one."""
    if not (isinstance(node, fx.Node) and node.op in ("call_method", "call_function") and node.args):
        return None
    op = f".{node.target}" if node.op == "call_method" else _OPS.get(node.target)
    return op if op in KINDS and is_tensor(first_result(node)) and not writes(node) else None


def kind_of(node: fx.Node) -> str | None:
    """Of its op: "pointwise", "cast", "view", "reduction", "product" or "other"."""
    return KINDS.get(op_of(node) or "")


def first_result(node: fx.Node) -> Any:
    """Its fake result, or the first of those that a split gives."""
    value = value_of(node)
    is_split = name_of(node) in ("chunk", "split", "unbind") and isinstance(value, (tuple, list))
    return value[0] if is_split and value else value


def is_view(node: fx.Node) -> bool:
    """A `view` or `reshape` with its sizes as positional arguments, of which the result's shape says all."""
    is_reshape = op_of(node) in (".view", ".reshape") and not node.kwargs
    return is_reshape and value_of(node).dtype == value_of(node.args[0]).dtype


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """With `view((a, b))` spelt as `view(a, b)`."""
    first, *rest = node.args
    packed = op_of(node) in RESHAPES and len(rest) == 1 and isinstance(rest[0], (tuple, list))
    return (first, *rest[0]) if packed else node.args  # type: ignore[misc]


def name_of(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", str(node.target))
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


def writes(node: fx.Node) -> bool:
    """Whether it is one of torch's ops that work in place."""
    name, given = name_of(node), dict(node.kwargs)
    if name in _WRITES or (name[-1] == "_" and name not in ("and_", "or_", "not_")):
        return True
    if inspect.isfunction(node.target):
        given |= dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    return bool(given.get("inplace") or given.get("out") or given.get("max_norm"))


def is_pure(node: fx.Node) -> bool:
    """Whether it surely writes to no tensor, and switches no mode."""
    if not node.op.startswith("call") or IS_KERNEL in node.meta:
        return True
    known = node.op == "call_method" or getattr(node.target, "__module__", None) in _KNOWN_MODULES
    return known and name_of(node)[0] != "_" and not writes(node)


def written_inputs(graph: fx.Graph) -> list[int]:
    """By position. Tracing has bumped their versions, but for the statistics that a norm keeps."""
    norms = [
        node for node in graph.nodes if name_of(node) in ("batch_norm", "instance_norm") and _updates(node)
    ]
    statistics = {each for node in norms for each in node.args[1:3]}
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return [
        index for index, node in inputs if node in statistics or (is_tensor(node) and value_of(node)._version)
    ]


def _updates(norm: fx.Node) -> bool:
    """Its sixth argument is `training`, or `use_input_stats`."""
    return bool(norm.args[5]) if norm.args[5:] else True


def has_tangents(graph: fx.Graph) -> bool:
    """Forward-mode derivatives ride on tensors that look plain, and a kernel would lose them."""
    return forward_ad._current_level >= 0 or any(name_of(node) == "_enter_dual_level" for node in graph.nodes)


def may_alias(user: fx.Node, node: fx.Node) -> bool:
    if not (is_tensor(user) and is_tensor(node)):
        return True
    return value_of(user).untyped_storage()._cdata == value_of(node).untyped_storage()._cdata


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


def closure(start: Iterable[fx.Node], step: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found = set(start)
    queue = list(found)
    while queue:
        new = set(step(queue.pop())) - found
        found |= new
        queue += new
    return found
