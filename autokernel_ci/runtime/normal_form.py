"""Brings a graph into the form in which patterns are found and matched. It computes the same as before."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autokernel_ci.runtime.graph import is_tensor, kind_of, may_alias, value_of

_CONVOLUTIONS: dict[Any, int] = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}  # spatial dimensions
_OUT_OF_PLACE: dict[Any, Any] = {operator.iadd: operator.add, operator.isub: operator.sub}
_OUT_OF_PLACE |= {operator.imul: operator.mul, operator.itruediv: operator.truediv}
_OUT_OF_PLACE |= {f"{name}_": name for name in ("add", "sub", "mul", "div", "masked_fill", "relu", "clamp")}
_BIAS = "autokernel_bias"


def normalise(graph: fx.Graph) -> None:
    """Call `rejoin_biases` once the regions have been replaced."""
    for node in reversed(graph.nodes):  # an unused size would read its tensor
        is_number = type(value_of(node)) in (int, torch.SymInt, torch.Size)
        if is_number and node.target in ("size", operator.getitem) and not node.users:
            graph.erase_node(node)
    for node in list(graph.nodes):
        if not (node.op.startswith("call") and node.args and is_tensor(node) and is_tensor(node.args[0])):
            continue
        if _is_idle(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif not value_of(node).requires_grad:
            _make_out_of_place(node)
            _split_bias(node)


def _is_idle(node: fx.Node) -> bool:
    """It returns its first argument itself. `x.to(x.device)` would tie a pattern to one device."""
    source, *rest = node.args
    if node.target is F.dropout:
        given: dict[str, Any] = (
            {"p": 0.5, "training": True} | dict(zip(("p", "training"), rest, strict=False)) | node.kwargs
        )
        return given["training"] is False or (type(given["p"]) in (int, float) and given["p"] == 0)
    return node.target == "to" and not node.kwargs and rest == [value_of(source).device]


def _make_out_of_place(node: fx.Node) -> None:
    """Where it writes to a new tensor that nothing else reads, as in `scores += bias`."""
    target: Any = node.args[0]
    is_new = kind_of(target) in ("pointwise", "reduction", "product") or target.target in _CONVOLUTIONS
    if (
        not is_new
        or len(target.users) > 1
        or any(may_alias(target, x) for x in target.all_input_nodes if is_tensor(x))
    ):
        return
    dtype, others = value_of(node).dtype, [value_of(x) for x in node.all_input_nodes if is_tensor(x)]
    if not dtype.is_floating_point or any(x.dtype not in (dtype, torch.bool) for x in others):
        return  # out of place, its result might be of another dtype
    if node.target in _OUT_OF_PLACE:
        node.target = _OUT_OF_PLACE[node.target]
    elif node.target in (F.relu, F.silu, F.hardswish) and node.kwargs.get("inplace"):
        node.kwargs = {**node.kwargs, "inplace": False}
    else:
        return
    target.meta["example_value"] = _new_like(target)


def _new_like(node: fx.Node) -> torch.Tensor:
    with value_of(node).fake_mode:
        return torch.empty_like(value_of(node))


def _split_bias(node: fx.Node) -> None:
    """Inductor adds a convolution's bias in the kernel that follows it, and so must a region."""
    bias: Any = node.args[2] if node.target in _CONVOLUTIONS and node.args[2:] else None
    if not is_tensor(bias) or value_of(bias).dtype != value_of(node).dtype:
        return
    graph, index = node.graph, (slice(None), *[None] * _CONVOLUTIONS[node.target])
    with graph.inserting_before(node.next):
        column = graph.call_function(operator.getitem, (bias, index))
        added = graph.call_function(operator.add, (node, column))
    origin: dict[str, Any] = {
        key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta
    }
    origin[_BIAS] = True
    with value_of(bias).fake_mode:
        column.meta = origin | {"example_value": value_of(bias).detach()[index]}
    added.meta = origin | {"example_value": value_of(node)}
    node.replace_all_uses_with(added, lambda user: user is not added)
    node.update_arg(2, None)
    node.meta["example_value"] = _new_like(node)


def is_bias(node: fx.Node) -> bool:
    """Whether it was split off a convolution, and so is in no graph of Dynamo's."""
    return _BIAS in node.meta


def rejoin_biases(graph: fx.Graph) -> None:
    for added in [node for node in graph.nodes if is_bias(node) and node.target is operator.add]:
        convolution, column = added.all_input_nodes
        convolution.update_arg(2, column.args[0])
        added.replace_all_uses_with(convolution)
        graph.erase_node(added)
        graph.erase_node(column)


def follows_a_convolution(node: fx.Node, depth: int = 6) -> bool:
    """Through pointwise work. Inductor keeps such an image with its channels last."""
    is_pointwise = depth > 0 and kind_of(node) in ("pointwise", "cast")
    sources = node.all_input_nodes if is_pointwise else ()
    return node.target is torch.conv2d or any(follows_a_convolution(each, depth - 1) for each in sources)
