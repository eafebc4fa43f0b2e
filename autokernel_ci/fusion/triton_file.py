"""Puts a Triton kernel's file together: its generated functions, their data, and its launcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autokernel_ci.fusion.addresses import Loops
from autokernel_ci.fusion.axes import Axes
from autokernel_ci.fusion.launcher import as_tuple, dense, entry_points, indented
from autokernel_ci.fusion.printing import TRITON, Function, names_in
from autokernel_ci.fusion.program import Buffer, Program, Store
from autokernel_ci.fusion.values import Value


@dataclass
class TritonFile:
    program: Program
    template: str
    in_range: tuple[str, ...] = ()  # as in `Loops`
    _functions: dict[str, list[str]] = field(default_factory=dict)  # each body, by its signature
    _calls: list[tuple[str, str]] = field(default_factory=list)
    loaded: dict[str, Buffer] = field(default_factory=dict)

    def function(
        self, signature: str, indices: Mapping[str, Axes], given: Mapping[Value, str],
        stores: Sequence[Store] = (), results: Sequence[Value] = (), in_a_tuple: bool = False,
    ) -> None:  # fmt: skip
        function = Function(
            TRITON, Loops(self.program, indices, TRITON.divide, self.in_range), self.program.buffers, given
        )
        self._functions[signature] = function.body(stores, results, in_a_tuple)
        self.loaded |= function.loaded

    def call(self, function: str, arguments: Sequence[str]) -> None:
        """Of the template. Among the arguments, `data` is for the generated functions."""
        self._calls.append((function, ", ".join(arguments)))

    def text(self) -> str:
        data = self._data()
        unpacking = [f"{as_tuple(data)[1:-1]} = data"] * bool(data)
        functions = [
            f"@triton.jit\ndef {signature}:\n{indented([*unpacking, *body])}"
            for signature, body in self._functions.items()
        ]
        launch = [f"data = {as_tuple(data.values())}", *(f"{name}({given})" for name, given in self._calls)]
        names = ", ".join(dict(self._calls))
        head = f"from autokernel_ci.fusion.templates.{self.template} import {names}\n"
        return "\n\n".join([head, *functions, entry_points(self.program, launch)])

    def _data(self) -> dict[str, str]:
        """What the launcher passes, by the name that it has in the functions."""
        found = {}
        for buffer in (self.loaded[each.name] for each in self.program.inputs if each.name in self.loaded):
            found[buffer.name] = dense(buffer) if buffer.is_dense else buffer.name
            found |= {
                f"{buffer.name}_{dim}": f"{buffer.name}.stride({dim})" for dim in range(len(buffer.dims))
            }
        made = (buffer.name for buffer in (*self.program.results, *self.program.temporaries))
        found |= {name: name for name in (*made, *self.program.names.values())}
        used = names_in([line for body in self._functions.values() for line in body])
        return {name: text for name, text in found.items() if name in used}
