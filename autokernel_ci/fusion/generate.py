"""From a function and examples of its calls to the files of a kernel."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from autokernel_ci.fusion.attention import Attention, is_attention
from autokernel_ci.fusion.axes import Unsupported
from autokernel_ci.fusion.cpp_file import CppFile
from autokernel_ci.fusion.lowering import is_dense
from autokernel_ci.fusion.passes import in_passes
from autokernel_ci.fusion.product import Product
from autokernel_ci.fusion.program import Program
from autokernel_ci.fusion.provenance import Files
from autokernel_ci.fusion.reduction import triton_reduction
from autokernel_ci.fusion.values import find
from autokernel_ci.project.library import with_cpu_template
from autokernel_ci.runtime.includes import with_templates
from autokernel_ci.runtime.kernel_file import KERNEL_FILE

Call = Sequence[torch.Tensor]


def generalised(programs: Sequence[Program], recorded: Call) -> Program:
    """One function's programs for several calls, as one: an axis whose size differs is left free.

    An input that has gaps in the `recorded` call is read by its strides, and not copied.
    """
    first, *others = programs
    if any(other.structure() != first.structure() for other in others):
        raise Unsupported("what it computes changes with its sizes")
    alike = zip(first.axes, *(other.axes for other in others), strict=True)
    varying = [axes[0] for axes in alike if len({axis.size for axis in axes}) > 1]
    inputs = tuple(replace(b, is_dense=is_dense(x)) for b, x in zip(first.inputs, recorded, strict=True))
    return replace(first, inputs=inputs, names={axis: f"s{number}" for number, axis in enumerate(varying)})


def kernel_files(program: Program, backend: str, most_passes: int = 1) -> Files:
    """For "triton" or "cpu". Each file stands alone, with its template in it."""
    if find("product", *program.values):
        work = Attention(program) if is_attention(program) else Product(program)
        return _triton(work.triton()) if backend == "triton" else _cpp(work.cpp())
    program, passes = in_passes(program, most_passes)
    if backend == "triton":
        return _triton(triton_reduction(program, passes))
    file = CppFile(program)
    for stores in passes:
        file.add_pass(stores)
    return _cpp(file)


def _triton(text: str) -> Files:
    return {KERNEL_FILE: with_templates(text.encode())}


def _cpp(file: CppFile) -> Files:
    launcher, source = file.texts()
    return {KERNEL_FILE: with_templates(launcher.encode()), "kernel.cpp": with_cpu_template(source.encode())}
