"""Proposes regions of a traced graph: ops that one kernel could do, and that no small module holds.

Those here are guesses at a family, which is then found by behaviour, as any site's is. Others are grown
to fit a template.
"""

from collections.abc import Iterator
from typing import Any

from torch import fx

from autokernel_ci.profiling.lifting import NotData, Proposed, is_weight, lifted
from autokernel_ci.profiling.region_growth import Grower, attention_nodes, source_of
from autokernel_ci.runtime.graph import is_tensor, op_of, value_of
from autokernel_ci.runtime.pattern import ATTENTION

MAX_STEPS = 16
_PRODUCTS = ("F.linear", "torch.addmm", "torch.matmul", "torch.mm", "operator.matmul")
_FLATTENS = (".view", ".reshape", ".flatten", "torch.flatten")


def propose(graph: fx.Graph, grower: Grower) -> Iterator[Proposed]:
    grown = grower.regions(graph)
    yield from grown
    taken = {node for region in grown for node in region.match.nodes}
    for node in graph.nodes:
        for name, find in (
            ("loss", _product_to_loss),
            ("attention", attention_nodes),
            ("projections", _siblings),
        ):
            if (nodes := sorted(find(node))) and not (name == "attention" and node in taken):
                heads = node.args[:3] if name == "attention" else ()
                try:
                    yield lifted(name, nodes, [source_of(each, nodes) for each in heads])
                except NotData:
                    continue


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.op != "output"]


def _product_to_loss(node: fx.Node) -> list[fx.Node]:
    """A product whose result goes only into one number."""
    if op_of(node) not in _PRODUCTS:
        return []
    chain = [node]
    while not is_tensor(chain[-1]) or value_of(chain[-1]).dim():
        readers = _readers(chain[-1])
        if len(readers) != 1 or op_of(readers[0]) in (None, ATTENTION, *_PRODUCTS) or len(chain) == MAX_STEPS:
            return []
        chain += readers
    # Labels come in with their own dimensions, so that the judge can vary those with the activations'.
    for reader in chain:
        for source in reader.all_input_nodes:
            flattens = op_of(source) in _FLATTENS and len(source.users) == 1
            if flattens and not value_of(source).is_floating_point() and source not in chain:
                chain.append(source)
    return chain


def _siblings(node: fx.Node) -> list[fx.Node]:
    """Two or three linear layers of one input, found from the first."""
    if op_of(node) != "F.linear" or not node.args:
        return []
    source: Any = node.args[0]
    layers = [
        user
        for user in sorted(source.users)
        if op_of(user) == "F.linear" and user.args[:1] == (source,) and any(map(is_weight, user.args[1:2]))
    ]
    return layers if len(layers) in (2, 3) and layers[0] is node else []
