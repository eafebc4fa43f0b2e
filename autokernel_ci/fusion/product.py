"""Fits a program to the product template: one or two products of the same left factor, and an epilogue."""

import itertools
from dataclasses import replace

from autokernel_ci.fusion.axes import Axis, Fixed, Unsupported, extent, joined, without
from autokernel_ci.fusion.cpp_file import CppFile
from autokernel_ci.fusion.launcher import as_tuple, operand
from autokernel_ci.fusion.program import Program
from autokernel_ci.fusion.triton_file import TritonFile
from autokernel_ci.fusion.values import Value, axes_of, find, rewritten

_PAIR_DISTANCES = (1, 2, 4, 8, 16, 32, 64)  # that divide half of the template's tile


class Product:
    def __init__(self, program: Program) -> None:
        self._program, self._stores = program, program.unrolled()
        values = [store.value for store in self._stores]
        self._products = sorted(find("product", *values), key=_position_in_its_tensor)
        first = self._products[0]
        left, right = first.args
        self._depth, self._dtype = first.consumed, first.detail
        self._rows, self._columns = (without(axes_of(factor), self._depth) for factor in (left, right))
        if len(self._products) > 2 or find("statistic", *values):
            raise Unsupported("it has more than two products, or a reduction beside them")
        for other in self._products:
            is_sibling = (other.args[0], other.dims, other.detail) == (left, first.dims, first.detail)
            if not is_sibling or without(axes_of(other.args[1]), self._depth) != self._columns:
                raise Unsupported("its products are of different inputs or sizes")
        if not set(self._rows).isdisjoint(self._columns):
            raise Unsupported("its product has a batch")
        if any(set(store.axes) != {*self._rows, *self._columns} for store in self._stores):
            raise Unsupported("its results are not of its product's size")
        self._left = operand(program, left, [self._rows, self._depth], self._dtype)
        self._rights = [self._right(each.args[1], self._columns) for each in self._products]

    def _right(self, load: Value, columns: tuple[Axis, ...]) -> str:
        return operand(self._program, load, [self._depth, columns], self._dtype)

    def triton(self) -> str:
        program, indices = self._program, {"m": self._rows, "n": self._columns}
        file = TritonFile(program, "product")
        # The template itself stores a result that is a plain matrix, which it can do in the background.
        plain = (
            s for s in self._stores if s.buffer.in_memory == s.in_memory == (*self._rows, *self._columns)
        )
        handed = list(itertools.islice(plain, 3))
        given = dict(zip(self._products, ("first", "second"), strict=False))
        others = [store for store in self._stores if store not in handed]
        results = [store.value for store in handed]
        file.function("epilogue(data, m, n, first, second)", indices, given, others, results, in_a_tuple=True)
        shape = ", ".join(map(program.size, indices.values()))
        outs = as_tuple(f"{store.buffer.name}.view({shape})" for store in handed)
        paired, distance = self._paired() or (None, 0)
        tiles = [
            load for load in find("load", *(s.value for s in self._stores)) if load.detail in file.loaded
        ]
        is_heavy = bool(others) or any(not set(self._rows).isdisjoint(joined(load.dims)) for load in tiles)
        options = [f"pair={distance}"] * bool(distance) + ["in_parts=True"] * is_heavy
        rights = as_tuple([paired] if paired else self._rights)
        file.call("multiply", [self._left, rights, ", ".join([outs, "data, epilogue", *options])])
        return file.text()

    def _paired(self) -> tuple[str, int] | None:
        """One matrix, if the products' columns take turns in it, as in a rotation. With a turn's width."""
        first, second = self._products[0].args[1], self._products[-1].args[1]
        terms = [[term for dim in load.dims for term in dim] for load in (first, second)]
        if first.detail != second.detail:
            return None
        differing = [n for n, pair in enumerate(zip(*terms, strict=True)) if pair[0] != pair[1]]
        if [(terms[0][n], terms[1][n]) for n in differing] != [(Fixed(0, 2), Fixed(1, 2))]:
            return None
        inner = without(joined([terms[0][differing[0] :]]), self._depth)
        if (
            inner == self._columns
            or extent(inner) not in _PAIR_DISTANCES
            or set(inner) & set(self._program.names)
        ):
            return None
        both, picked = Axis(2), terms[0][differing[0]]
        dims = tuple(tuple(both if term is picked else term for term in dim) for dim in first.dims)
        return self._right(replace(first, dims=dims), (*without(self._columns, inner), both, *inner)), extent(
            inner
        )

    def cpp(self) -> CppFile:
        file, loads = CppFile(self._program), {}
        for product, right in zip(self._products, self._rights, strict=True):
            made_by = f"multiply_as_given({self._left}, {right})"
            loads[product.args[1].detail, product.args[1].dims] = file.temporary(
                (self._rows, self._columns), self._dtype, made_by
            ).load()

        def read(value: Value) -> Value:
            return loads[value.args[1].detail, value.args[1].dims] if value.op == "product" else value

        values = rewritten((store.value for store in self._stores), read)
        file.add_pass(
            [replace(store, value=value) for store, value in zip(self._stores, values, strict=True)]
        )
        return file


def _position_in_its_tensor(product: Value) -> list[int]:
    return [term.at for dim in product.args[1].dims for term in dim if isinstance(term, Fixed)]
