"""Puts a CPU kernel's files together: loops in C++, between PyTorch's own matrix products."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from autokernel_ci.fusion.addresses import Loops
from autokernel_ci.fusion.axes import Axes
from autokernel_ci.fusion.launcher import allocation, dense, entry_points, indented, wrapped
from autokernel_ci.fusion.printing import CPP, Function, names_in
from autokernel_ci.fusion.program import Buffer, Program, Store
from autokernel_ci.fusion.reduction import Reduction

_TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16", torch.bool: "uint8_t"}
_INDICES = "int64_t b, int64_t r, int64_t j"
_HEAD = """from autokernel_ci.fusion.templates.tensors import is_served

from autokernel_ci import load_native

GRAIN = 16384  # up to this many elements, one thread does the work
TUNABLES = {"GRAIN": [2048, 16384, 131072]}
library = load_native(__file__)
"""


class CppFile:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._buffers = {name: replace(b, is_dense=True) for name, b in program.buffers.items()}
        self._lines: list[str] = []  # of `kernel_fn`
        self._structs: list[str] = []

    def temporary(self, groups: Sequence[Axes], dtype: torch.dtype, made_by: str = "") -> Buffer:
        """A contiguous tensor: the result of the Python expression `made_by`, or else one to store to."""
        buffer = Buffer(f"tmp{len(self._buffers)}", tuple(groups), dtype, tuple(range(len(groups))))
        self._buffers[buffer.name] = buffer
        self._lines.append(
            f"{buffer.name} = {made_by}.contiguous()" if made_by else allocation(self.program, buffer)
        )
        return buffer

    def add_pass(self, stores: Sequence[Store]) -> None:
        """One call of the template: pointwise work around at most one reduction."""
        name, program = f"pass{len(self._structs)}", self.program
        work = Reduction(stores, self._buffers, for_cpu=True)
        loops = Loops(program, work.indices, CPP.divide)
        members, loaded = [], dict[str, Buffer]()
        for signature, given, own, result in work.functions():
            function = Function(CPP, loops, self._buffers, given)
            returns, more = ("float", "") if result else ("void", ", float x, float first, float second")
            members += [f"{returns} {signature}({_INDICES}{more}) const {{"]
            members += [*(f"  {line}" for line in function.body(own, result)), "}"]
            loaded |= function.loaded
        written = {store.buffer.name: store.buffer for store in stores}
        tensors = [*written.values(), *(buffer for buffer in loaded.values() if buffer.name not in written)]
        shape = ", ".join(program.size(axes) for axes in (*work.indices.values(), work.width))
        sizes = [size for size in program.names.values() if size in names_in([*members, shape])]
        fields = [f"{'const ' * (b.name not in written)}{_type(b.dtype)}* {b.name};" for b in tensors]
        parameters = [
            *(f"TensorView {b.name}" for b in tensors),
            *(f"int64_t {n}" for n in (*sizes, "grain")),
        ]
        values = ", ".join([*(f"Data{{{buffer.name}}}" for buffer in tensors), *sizes])
        form = f"{work.kind.upper()}, {work.form.upper()}, {str(work.pools).lower()}"
        self._structs.append(
            f"struct {name.title()} {{\n"
            + indented([*fields, *(f"int64_t {size};" for size in sizes), *members], "  ")
            + "};\n\n"
            + wrapped(f"void {name}({', '.join(parameters)}) {{\n")
            + indented(
                [f"{name.title()} graph{{{values}}};", f"reduce<{form}>(graph, {{{shape}}}, grain);"], "  "
            )
            + "}\n"
        )
        inputs = {buffer.name for buffer in program.inputs}
        arguments = [dense(buffer) if buffer.name in inputs else buffer.name for buffer in tensors]
        self._lines.append(f"library.{name}({', '.join([*arguments, *sizes])}, GRAIN)")

    def texts(self) -> tuple[str, str]:
        """The launcher, and the C++ source that follows the template."""
        exports = [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC(pass{n}, pass{n});\n" for n in range(len(self._structs))]
        source = "\n".join(["namespace {\n", *self._structs, "}  // namespace\n", *exports])
        return f"{_HEAD}\n\n{entry_points(self.program, self._lines)}", source


def _type(dtype: torch.dtype) -> str:
    return _TYPES.get(dtype) or f"{str(dtype).removeprefix('torch.')}_t"
