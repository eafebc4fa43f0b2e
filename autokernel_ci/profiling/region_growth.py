"""Grows regions outwards from an attention, a product or a reduction, as far as a template can follow.

A region takes in the pointwise work and the views after it, and whatever is computed for it alone. Of the
ways to stop, it takes the longest among those that store the fewest tensors.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from autokernel_ci.fusion.axes import Unsupported
from autokernel_ci.fusion.generate import kernel_files
from autokernel_ci.fusion.lowering import lower
from autokernel_ci.profiling.lifting import NotData, Proposed, is_weight, lifted
from autokernel_ci.runtime.graph import (
    between,
    first_result,
    is_pure,
    is_tensor,
    kind_of,
    may_alias,
    op_of,
    same_size,
    value_of,
)
from autokernel_ci.runtime.masks import mask_kinds
from autokernel_ci.runtime.matching import Match
from autokernel_ci.runtime.normal_form import follows_a_convolution
from autokernel_ci.runtime.pattern import ATTENTION

MAX_STEPS = 40
MAX_TRIES = 6  # of the ways to stop, for one region
MINOR = 8  # work on this many times fewer elements is done more cheaply by itself
_ELEMENTWISE = ("pointwise", "cast", "view")
_LINEAR = ("add", "sub", "mul", "div", "truediv")
_FAMILIES = ("layer_norm", "rms_norm", "softmax", "log_softmax")  # alone, these have starters
_REPEATS = (  # the ways to give grouped heads to a kernel that takes none, last op first
    (".reshape", ".expand", "operator.getitem"),
    (".reshape", ".expand", ".unsqueeze"),
    (".repeat_interleave",),
    ("torch.repeat_interleave",),
)
Nodes = frozenset[fx.Node]
Test = Callable[[fx.Node], bool]


class Grower:
    """For "triton" or "cpu". It remembers which patterns fit a template, since layers repeat."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._fits: dict[str, bool] = {}
        self._taken: set[fx.Node] = set()

    def regions(self, graph: fx.Graph) -> list[Proposed]:
        """No two overlap. None needs a gradient, since a generated kernel has no backward."""
        found, self._taken = [], set()
        for grow in (self._attention, self._product, self._reduction):
            for node in graph.nodes:
                if op_of(node) and self._is_free(node) and (region := grow(node)):
                    found.append(region)
                    self._taken.update(region.match.nodes)
        return found

    def _is_free(self, node: fx.Node) -> bool:
        result = first_result(node)
        return not (node in self._taken or result.requires_grad or free_unbacked_symbols(result))

    def _attention(self, node: fx.Node) -> Proposed | None:
        if op_of(node) == ATTENTION:  # with a mask that is computed for it; else a family's starters serve
            mask: Any = node.args[3] if node.args[3:] else node.kwargs.get("attn_mask")
            if not attention_nodes(node) or not is_tensor(mask) or mask_kinds(node, mask):
                return None
            core = frozenset(attention_nodes(node))
            factors: Sequence[Any] = node.args[:3]
            core |= _trimmed(self._with_sources(frozenset([node]), _elements(mask), never=factors))
            if mask not in core:
                return None
        elif _name(node) == "softmax" and (spelt := self._spelt_attention(node)):
            core, factors = spelt
        else:
            return None
        leads = [source_of(factor, core) for factor in factors]
        return self._best("attention", self._grown(core, _elements(max(core)), never=leads), leads)

    def _spelt_attention(self, softmax: fx.Node) -> tuple[Nodes, Sequence[Any]] | None:
        after = [softmax]
        while len(after[-1].users) == 1 and (after[-1] is softmax or kind_of(after[-1]) in _ELEMENTWISE):
            after += after[-1].users
        before = self._with_sources(frozenset([softmax]), _elements(softmax), lambda node: True)
        products = [node for node in (*before, after[-1]) if kind_of(node) == "product"]
        if len(products) != 2 or kind_of(after[-1]) != "product" or _factors(after[-1])[0] is not after[-2]:
            return None
        factors = [*_factors(products[0]), _factors(after[-1])[1]]
        return _trimmed(before) | {
            *after,
            *(node for each in factors for node in _preparation(each)),
        }, factors

    def _product(self, node: fx.Node) -> Proposed | None:
        if kind_of(node) != "product" or value_of(_factors(node)[1]).dim() != 2:
            return None
        left, right = _factors(node)

        def is_sibling(other: fx.Node) -> bool:
            return _factors(other)[0] is left and _is_like(_factors(other)[1], right)

        def pays(nodes: Nodes) -> bool:
            work = [each for each in nodes if each is not node and not _is_alias(each)]
            if self._backend == "cpu":  # there the product is PyTorch's own
                return any(kind_of(each) == "pointwise" and _name(each) not in _LINEAR for each in work)
            is_slow = value_of(node).dtype == torch.float32 and not _allows_tf32()
            return is_slow or any(kind_of(each) != "cast" for each in work)

        ways = filter(pays, self._grown(frozenset([node]), _elements(node), is_sibling))
        # Rows that were merged for the product may be parted again, by the sizes that they had before.
        if op_of(left) in (".view", ".reshape") and len(left.users) == 1 and _is_alias(left):
            return self._best("product", (way | {left} for way in ways), left.all_input_nodes[:1])
        return self._best("product", ways, [left])

    def _reduction(self, node: fx.Node) -> Proposed | None:
        if kind_of(node) != "reduction" or not value_of(node).is_floating_point() or not value_of(node).dim():
            return None
        size = _elements(node.all_input_nodes[0])
        region = self._best(
            "reduction", self._grown(frozenset([node]), size, kinds=(*_ELEMENTWISE, "reduction"))
        )
        if region is None:
            return None
        nodes, source = frozenset(region.match.nodes), region.match.inputs[0]
        if kind_of(source) == "pointwise" and self._is_free(source):  # a residual sum, which is stored too
            region = self._best("reduction", [_trimmed(self._with_sources(nodes | {source}, size))]) or region
        if _name(node) in _FAMILIES and all(each is node or _is_alias(each) for each in region.match.nodes):
            return None
        return _with_channels_last(region)

    def _grown(
        self, nodes: Nodes, size: int, takes_product: Test = lambda node: False,
        kinds: Collection[str] = _ELEMENTWISE, never: Collection[Any] = (),
    ) -> Iterator[Nodes]:  # fmt: skip
        """Each way to stop. No tensor that it takes in has more than `size` elements."""
        tried: set[fx.Node] = set()
        yield _trimmed(self._with_sources(nodes, size, takes_product, never), nodes)
        core = nodes
        while len(nodes) < MAX_STEPS and (
            users := {user for node in nodes for user in node.users} - nodes - tried
        ):
            tried.add(user := min(users))
            if (
                kind_of(user) in kinds
                and self._is_free(user)
                and _elements(user) <= size
                and not _gathers(user)
            ):
                larger = self._with_sources(nodes | {user}, size, takes_product, never)
                if _can_be_one_call(larger):
                    yield _trimmed(nodes := larger, core)

    def _with_sources(
        self, nodes: Nodes, size: int, takes_product: Test = lambda node: False, never: Collection[Any] = ()
    ) -> Nodes:
        """With what is computed for them alone. The factors of a product stay outside."""
        found, tried = set(nodes), set(never)
        while (
            sources := {s for node in found if kind_of(node) != "product" for s in node.all_input_nodes}
            - found
            - tried
        ):
            tried.add(source := max(sources))
            if not (op_of(source) and self._is_free(source) and found.issuperset(source.users)):
                continue
            if not all(map(is_pure, between(source, max(source.users)))):
                continue
            if takes_product(source) if kind_of(source) == "product" else _is_worth_taking(source, size):
                found.add(source)
        return frozenset(found)

    def _best(self, name: str, ways: Iterable[Nodes], leads: Sequence[fx.Node] = ()) -> Proposed | None:
        ranked = sorted(dict.fromkeys(ways), key=lambda nodes: (len(_outputs(nodes)), -len(nodes)))
        for nodes in [nodes for nodes in ranked if len(nodes) <= MAX_STEPS][:MAX_TRIES]:
            with contextlib.suppress(NotData):
                region = lifted(name, sorted(nodes), leads or [max(_inputs(nodes), key=_elements)], True)
                match = region.match
                is_whole = (
                    match.outputs and all(map(is_tensor, match.outputs)) and region.pattern.is_one_expression
                )
                if (
                    is_whole
                    and match.is_separable()
                    and not is_weight(match.inputs[0])
                    and self._has_template(region)
                ):
                    return region
        return None

    def _has_template(self, region: Proposed) -> bool:
        fakes = [value_of(node) for node in region.match.inputs]
        if len({fake.device for fake in fakes}) > 1 or free_unbacked_symbols(fakes):
            return False
        layouts = [(_hints(fake.shape), _hints(fake.stride()), fake.dtype) for fake in fakes]
        key = repr((region.pattern, layouts))
        if key not in self._fits:
            examples = [
                torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in layouts
            ]
            try:
                kernel_files(lower(region.pattern.function(), examples, fakes[0].device), self._backend)
                self._fits[key] = True
            except Unsupported:
                self._fits[key] = False
        return self._fits[key]


def attention_nodes(node: fx.Node) -> list[fx.Node]:
    """With the repeats of its keys and values. A compiled model may call it with a mask that eager omits."""
    if op_of(node) != ATTENTION or len(node.args) < 3 or node.kwargs.get("dropout_p") or any(node.args[4:5]):
        return []
    return [node, *_repeat(node.args[1]), *_repeat(node.args[2])]


def _repeat(last: Any) -> list[fx.Node]:
    for ops in _REPEATS:
        chain: list[fx.Node] = []
        node = last
        for op in ops:
            if op_of(node) != op or len(node.users) != 1:
                break
            chain, node = [*chain, node], node.args[0]
        else:
            return chain
    return []


def _preparation(factor: fx.Node) -> list[fx.Node]:
    """What a template does for a factor of attention: its scale, its transposition and its repeats."""
    if not op_of(factor) or len(factor.users) > 1 or len(factor.all_input_nodes) > 1:
        return []
    last_two = {dim % value_of(factor).dim() for dim in (-1, -2)}
    is_transposed = (
        _name(factor) == "transpose"
        and {dim % value_of(factor).dim() for dim in factor.args[1:] if isinstance(dim, int)} == last_two
    )
    if is_transposed or _name(factor) in ("mul", "truediv") or kind_of(factor) == "cast":
        return [factor, *_preparation(factor.all_input_nodes[0])]
    return _repeat(factor)


def source_of(node: Any, nodes: Collection[fx.Node]) -> fx.Node:
    """The input of a region that this is made from."""
    return source_of(node.all_input_nodes[0], nodes) if node in nodes else node


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _factors(product: fx.Node) -> list[fx.Node]:
    tensors = [
        each
        for each in (*product.args, *product.kwargs.values())
        if isinstance(each, fx.Node) and is_tensor(each)
    ]
    return tensors[:2] if _name(product) == "linear" else tensors[-2:]


def _is_worth_taking(node: fx.Node, size: int) -> bool:
    if kind_of(node) not in _ELEMENTWISE or _gathers(node):
        return False
    tensors = [value_of(each) for each in node.all_input_nodes if is_tensor(each)]
    if _is_alias(node) or MINOR * _elements(node) > size:
        return True
    if kind_of(node) == "view":  # a copy of what was broadcast
        return any(0 in _hints(tensor.stride()) for tensor in tensors)
    return len(tensors) == 1 and tensors[0].is_floating_point() and _name(node) in _LINEAR  # as `1 + scale`


def _trimmed(nodes: Nodes, kept: Nodes = frozenset()) -> Nodes:
    """Less the views at its edges, which cost nothing outside it, and a last cast to a wider type."""
    for node in nodes - kept:
        is_first, is_last = nodes.isdisjoint(node.all_input_nodes), nodes.isdisjoint(node.users)
        is_widened = kind_of(node) == "cast" and value_of(node).itemsize > value_of(node.args[0]).itemsize
        if (is_last and (is_widened or _is_alias(node))) or (
            is_first and kind_of(node) == "view" and _is_alias(node)
        ):
            return _trimmed(nodes - {node}, kept)
    return nodes


def _with_channels_last(region: Proposed) -> Proposed:
    match, pattern = region.match, region.pattern
    image = match.inputs[0]
    if value_of(image).dim() != 4 or not follows_a_convolution(image):
        return region
    if not all(_is_like(output, image) for output in match.outputs):
        return region
    images = [index for index, node in enumerate(match.inputs) if _is_like(node, image)]
    return replace(region, pattern=replace(pattern, channels_last=(*images, *pattern.outputs)))


def _can_be_one_call(nodes: Nodes) -> bool:
    """No input is computed after an output is first read."""
    return Match(_inputs(nodes), sorted(nodes), _outputs(nodes)).is_in_order()


def _inputs(nodes: Nodes) -> list[fx.Node]:
    return [
        each
        for node in sorted(nodes)
        for each in node.all_input_nodes
        if each not in nodes and is_tensor(each)
    ]


def _outputs(nodes: Nodes) -> list[fx.Node]:
    return [node for node in sorted(nodes) if not nodes.issuperset(node.users)]


def _name(node: fx.Node) -> str:
    return (op_of(node) or "").rpartition(".")[2]


def _is_alias(node: fx.Node) -> bool:
    return kind_of(node) in ("view", "cast") and any(
        may_alias(node, each) for each in node.all_input_nodes[:1]
    )


def _gathers(node: fx.Node) -> bool:
    return _name(node) == "getitem" and not _is_alias(node)


def _is_like(node: fx.Node, other: fx.Node) -> bool:
    first, second = value_of(node).shape, value_of(other).shape
    return len(first) == len(second) and all(map(same_size, first, second))


def _elements(node: fx.Node) -> int:
    return _hints([first_result(node).numel()])[0]


def _hints(sizes: Iterable[Any]) -> list[int]:
    """As in the call that is being traced. Reading them adds no guard."""
    return [size if isinstance(size, int) else int(size.node.hint or 0) for size in sizes]
