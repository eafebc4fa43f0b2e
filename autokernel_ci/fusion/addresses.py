"""Where an element lies, as an expression in a template's loop indices."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from autokernel_ci.fusion.axes import Axes, Axis, Fixed, Index, Unsupported
from autokernel_ci.fusion.program import Program


@dataclass(frozen=True)
class Loops:
    """Each of a template's indices runs over some of the program's axes, the outermost first."""

    program: Program
    indices: Mapping[str, Axes]
    divide: str  # the operator, for integers
    in_range: Collection[str] = ()  # the indices that never pass their end, and so need no mask

    def index_of(self, axis: Axis) -> str:
        for name, axes in self.indices.items():
            if axis in axes:
                return name
        raise Unsupported("one of its tensors has a dimension that the template does not loop over")

    def offset(self, index: Index) -> str:
        """In a dense block that has these axes. Neighbours in both the block and an index are one term."""
        terms = []
        for run, inner in self._runs(index):
            coordinate, step = self._coordinate(run), self.program.size(inner)
            if coordinate != "0":
                terms.append(" * ".join(each for each in (coordinate, step) if each != "1") or "1")
        return " + ".join(terms) or "0"

    def _runs(self, index: Index) -> Iterator[tuple[Index, Index]]:
        """Each with what lies inside it."""
        start = 0
        for end in range(1, len(index) + 1):
            if end == len(index) or not self._follows(index[end - 1], index[end]):
                yield index[start:end], index[end:]
                start = end

    def _follows(self, outer: Axis | Fixed, inner: Axis | Fixed) -> bool:
        if isinstance(outer, Fixed) or isinstance(inner, Fixed):
            return False
        axes = self.indices[self.index_of(outer)]
        return axes[axes.index(outer) + 1 :][:1] == (inner,)

    def _coordinate(self, run: Index) -> str:
        if isinstance(run[0], Fixed):
            return str(run[0].at)
        text = self.index_of(run[0])
        axes = self.indices[text]
        first = axes.index(run[0])
        if inside := axes[first + len(run) :]:
            text += f" {self.divide} {self._factor(inside)}"
        return f"{text} % {self._factor(run)}" if first else text

    def _factor(self, axes: Sequence[Axis | Fixed]) -> str:
        size = self.program.size(axes)
        return f"({size})" if " " in size else size
