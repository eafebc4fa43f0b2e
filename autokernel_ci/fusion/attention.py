"""Fits a program to the attention template: a product, a score function, a softmax and a second product."""

import math
from dataclasses import replace

import torch

from autokernel_ci.fusion.axes import Axes, Unsupported, extent, joined, without
from autokernel_ci.fusion.cpp_file import CppFile
from autokernel_ci.fusion.launcher import operand
from autokernel_ci.fusion.program import Buffer, Program, Store
from autokernel_ci.fusion.triton_file import TritonFile
from autokernel_ci.fusion.values import Value, axes_of, find, rewritten, settled

MAX_HEAD_SIZE = 256


def is_attention(program: Program) -> bool:
    return any(find("statistic", product.args[0]) for product in find("product", *program.values))


class Attention:
    def __init__(self, program: Program) -> None:
        products = find("product", *program.values)
        if len(products) != 2:
            raise Unsupported("its softmax is not between two products")
        self._program, (self._raw, self._mixed) = program, products
        self._weights, self._v = self._mixed.args
        self._score, self._is_safe = _scores_of(self._weights, self._mixed.consumed)
        self._keys, self._depth, self._dtype = self._mixed.consumed, self._raw.consumed, self._mixed.detail
        self._q, self._k = sorted(
            self._raw.args, key=lambda factor: not set(self._keys).isdisjoint(axes_of(factor))
        )
        if any(factor.op != "load" for factor in (self._q, self._k, self._v)):
            raise Unsupported("its queries, keys or values are computed, and not read")
        self._assign_axes()
        narrow = {self._raw.detail, *(program.input(factor).dtype for factor in (self._q, self._k))}
        if self._dtype != torch.float32 and self._dtype not in narrow:
            raise Unsupported("its scores are of a higher precision than its values")

    def _assign_axes(self) -> None:
        """Before their features, the queries' last dimension is their length, and the next their heads."""
        *batch, last = [(), (), *(without(joined([dim]), self._depth) for dim in self._q.dims)][:-1]
        if not set(self._depth) >= set(joined(self._q.dims[-1:])) or not set(last).isdisjoint(
            axes_of(self._k)
        ):
            raise Unsupported("its queries are not laid out by position and then by feature")
        self._queries, self._heads, self._outer = last, batch[-1], joined(batch[:-1])
        self._batch = (*self._outer, *self._heads)
        self._width = without(axes_of(self._v), self._keys, self._batch)
        names = set(self._program.names)
        if extent(self._width) != extent(self._depth) or not names.isdisjoint((*self._width, *self._depth)):
            raise Unsupported("its values' head size is not its keys', or it varies")
        if extent(self._depth) > MAX_HEAD_SIZE:
            raise Unsupported(f"its heads are wider than {MAX_HEAD_SIZE}")
        if any(
            set(store.axes) != {*self._batch, *self._queries, *self._width} for store in self._program.stores
        ):
            raise Unsupported("its results are not of its attention's size")

    def _operands(self, key_heads: Axes, dtype: torch.dtype) -> list[str]:
        """Q, K and V as [batch, heads, length, head size]."""
        q = operand(self._program, self._q, [self._outer, self._heads, self._queries, self._depth], dtype)
        k = operand(self._program, self._k, [self._outer, key_heads, self._keys, self._depth], dtype)
        return [
            q,
            k,
            operand(self._program, self._v, [self._outer, key_heads, self._keys, self._width], dtype),
        ]

    def triton(self) -> str:
        score, is_causal = self._without_causal_mask(self._score)
        score, scale = _without_scale(score)
        loads = [load for load in find("load", score) if load not in (self._q, self._k)]
        held = [load for load in loads if set(self._keys).isdisjoint(axes_of(load))]
        tiles = {load.detail for load in loads if load not in held}
        inputs = tuple(self._keys_innermost(b) if b.name in tiles else b for b in self._program.inputs)
        file = TritonFile(replace(self._program, inputs=inputs), "attention", in_range=("b",))
        rows = {"b": self._batch, "m": self._queries}
        if held:
            file.function("hold(data, b, m)", rows, {}, results=held)
        if score is not self._raw:
            given = {load: f"held[{n}]" if held[1:] else "held" for n, load in enumerate(held)} | {
                self._raw: "s"
            }
            file.function(
                "score(data, held, b, m, n, s)", rows | {"n": self._keys}, given, results=[settled(score)]
            )
        file.function(
            "store(data, b, m, d, x)", rows | {"d": self._width}, {self._mixed: "x"}, self._program.stores
        )
        key_heads = self._heads
        while key_heads and key_heads[-1] not in (*axes_of(self._k), *axes_of(self._v)):
            key_heads = key_heads[:-1]
        options = [f"data, {'None' if score is self._raw else 'score'}, store", f"scale={scale!r}"]
        options += [f"causal={is_causal}", f"zero_if_masked={self._is_safe}"]
        options += [f"score_bytes={sum(b.dtype.itemsize for b in inputs if b.name in tiles)}"] * bool(tiles)
        options += ["hold=hold"] * bool(held)
        file.call("attend", [*self._operands(key_heads, self._dtype), ", ".join(options)])
        return file.text()

    def _without_causal_mask(self, score: Value) -> tuple[Value, bool]:
        """The template then skips the keys that lie ahead. The mask may come as a choice, or be added."""
        match score:
            case Value("where", (test, kept, Value("constant", detail=number))) if number == -math.inf:
                return (kept, True) if self._is_causal(test) else (score, False)
            case Value("add", (kept, Value("where") as mask)):
                added, is_causal = self._without_causal_mask(mask)
                if is_causal and (added.op, added.detail) == ("constant", 0):
                    return kept, True
        return score, False

    def _is_causal(self, test: Value) -> bool:
        positions = [(each.op, each.dims) for each in test.args]
        return test.op == "le" and positions == [("position", (self._keys,)), ("position", (self._queries,))]

    def _keys_innermost(self, buffer: Buffer) -> Buffer:
        """A bias that has its heads innermost is copied once, and not gathered for each of the batch."""
        dims = [dim for dim, axes in enumerate(buffer.index) if self._keys[-1] in axes]
        if not dims or buffer.in_memory[-1] is self._keys[-1]:
            return buffer
        return replace(
            buffer, order=(*(d for d in range(len(buffer.dims)) if d != dims[0]), dims[0]), is_dense=True
        )

    def cpp(self) -> CppFile:
        file, rows = CppFile(self._program), (self._outer, self._heads, self._queries)
        q, k, v = self._operands(self._heads, torch.float32)
        raw = file.temporary((*rows, self._keys), torch.float32, f"multiply_as_given({q}, {k}.mT)")
        weights = file.temporary((*rows, self._keys), torch.float32)
        (value,) = rewritten([self._weights], lambda each: raw.load() if each.op == "product" else each)
        file.add_pass([Store.filling(weights, value)])
        mixed = file.temporary((*rows, self._width), torch.float32, f"multiply_as_given({weights.name}, {v})")
        values = rewritten(self._program.values, lambda each: mixed.load() if each.op == "product" else each)
        file.add_pass(
            [replace(s, value=value) for s, value in zip(self._program.stores, values, strict=True)]
        )
        return file


def _scores_of(weights: Value, keys: Axes) -> tuple[Value, bool]:
    """What the softmax is of, and whether a row with no key gives zeros."""
    match weights:
        case Value("where", (Value("eq", (total, Value(detail=0))), Value("constant", detail=0), plain)):
            if plain.args[1:] == (total,):
                return _scores_of(plain, keys)[0], True
        case Value("div", (Value("exp", (Value("sub", (score, peak)),)), total)):
            found = [(each.args, each.detail, set(each.consumed)) for each in (peak, total)]
            if found == [((score,), ("softmax", part), set(keys)) for part in range(2)]:
                return score, False
    raise Unsupported("what it multiplies the values by is no softmax over the keys")


def _without_scale(score: Value) -> tuple[Value, float]:
    """The template folds a last positive factor into its exponential."""
    match score:
        case Value("mul", (rest, Value("constant", detail=scale))) if 1e-6 < scale < 1e6:
            return rest, scale
    return score, 1.0
