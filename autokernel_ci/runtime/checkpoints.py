"""Follows values into and out of checkpointed blocks, for which Dynamo makes graphs of their own."""

from collections.abc import Iterator, Sequence
from operator import getitem
from typing import Any

from torch import fx

from autokernel_ci.runtime.graph import is_tensor, may_alias, writes

_CALL = "autokernel_call"  # in the meta of a block's inputs and of its output: the node that runs the block


def graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    """It and its checkpointed blocks, at any depth. Call it before the other functions here."""
    found = [module]
    for call in module.graph.nodes:
        if (block := _block(call)) is not None:
            for node in (*block.graph.find_nodes(op="placeholder"), block.graph.output_node()):
                node.meta[_CALL] = call
            found += graph_modules(block)
    return found


def forget_blocks(modules: Sequence[fx.GraphModule]) -> None:
    """A backend may copy a graph with its nodes' meta, so that must not lead to other graphs."""
    for node in (node for module in modules for node in module.graph.nodes):
        node.meta.pop(_CALL, None)


def origin(node: fx.Node) -> fx.Node:
    """For an input of a block, the node outside that it stands for."""
    if node.op != "placeholder" or (call := node.meta.get(_CALL)) is None:
        return node
    given = call.args[1 + node.graph.find_nodes(op="placeholder").index(node)]
    return origin(given) if isinstance(given, fx.Node) else node


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Its users, with a block's input in place of the block, and what is read of a block's result."""
    for user in node.users:
        if (block := _block(user)) is not None and node not in user.kwargs.values():
            inputs = zip(block.graph.find_nodes(op="placeholder"), user.args[1:], strict=True)
            yield from (inner for inner, given in inputs if given is node)
        elif user.op == "output" and _CALL in user.meta:
            yield from _results(user, [node])
        else:
            yield user


def are_written_after(start: fx.Node, tensors: Sequence[fx.Node]) -> bool:
    """In their own graph, or in one around it."""
    writers = (node for node in start.graph.nodes if node.op.startswith("call") and node > start)
    targets = (target for node in writers if writes(node) for target in node.all_input_nodes[:1])
    if any(is_tensor(target) and may_alias(target, tensor) for target in targets for tensor in tensors):
        return True
    output = start.graph.output_node()
    if (call := output.meta.get(_CALL)) is None:
        return False
    shared = [n for n in start.graph.nodes if is_tensor(n) and any(may_alias(n, each) for each in tensors)]
    inputs = zip(start.graph.find_nodes(op="placeholder"), call.args[1:], strict=True)
    return are_written_after(
        call, [*(x for inner, x in inputs if inner in shared), *_results(output, shared)]
    )


def _results(output: fx.Node, nodes: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """What stands for these nodes of a block in the graph around it."""
    returned: Any = output.args[0]
    for user in output.meta[_CALL].users:
        if user.target is not getitem or returned[user.args[1]] in nodes:
            yield user


def _block(call: fx.Node) -> fx.GraphModule | None:
    if call.op != "call_function" or getattr(call.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    body: Any = call.args[0]
    return getattr(call.graph.owning_module, body.target) if len(body.users) == 1 else None
