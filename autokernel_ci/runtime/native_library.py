"""Calls a built C++ or CUDA library through apache-tvm-ffi.

An exported function writes to its first argument, a tensor, and to nothing else. It returns nothing.
Its other arguments are tensors, None or numbers. OpenMP loops run on torch's threads, and in CUDA
`TVMFFIEnvGetStream` gives torch's current stream.

An export holds a copy of this file, so it imports nothing of its package.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Number = bool | int | float


class Library:
    """A built source file. Its attributes are the functions that it exports."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        _module(self._path)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_call, self._path, name)


@functools.cache
def _module(path: str) -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(path)


@functools.cache
def _function(path: str, name: str) -> Callable[..., None]:
    return _module(path).get_function(name)


def _call(path: str, name: str, out: torch.Tensor, *args: torch.Tensor | Number | None) -> None:
    if torch.compiler.is_compiling() or type(out) is not torch.Tensor:  # or a tracer's stand-in for one
        is_number = [not (arg is None or isinstance(arg, torch.Tensor)) for arg in args]
        tensors = [arg for arg, number in zip(args, is_number, strict=True) if not number]
        numbers = [arg for arg, number in zip(args, is_number, strict=True) if number]
        _operator(path, name, out, tensors, numbers, is_number)
    else:
        torch.get_num_threads()  # on a new Python thread, this hands torch's thread count to OpenMP
        _function(path, name)(out, *args)


def _call_from_graph(
    path: str,
    name: str,
    out: torch.Tensor,
    tensors: list[torch.Tensor | None],
    numbers: list[Number],
    is_number: list[bool],
) -> None:
    queues = iter(tensors), iter(numbers)
    torch.get_num_threads()
    _function(path, name)(out, *[next(queues[number]) for number in is_number])


def implement(library: Any, name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Of an operator. Inductor's code calls `function` itself, since dispatch takes as long as a launch."""
    path = f"torch.ops.{library.ns}.{name}"

    def write_call(node: Any, write_line: Callable[[str], None]) -> None:
        write_line(f"{node.get_name()} = {path}.function({', '.join(node.codegen_args())})")

    def traced(*args: Any) -> Any:
        from torch._inductor.codegen import custom_extern_kernel_codegen as writers  # it takes seconds

        writers.CUSTOM_EXTERN_KERNEL_CODEGEN[f"{path}.default"] = writers.CustomCodegen(write_call)
        return fake(*args)

    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", traced, lib=library)
    operator = getattr(getattr(torch.ops, library.ns), name)

    def call(*args: Any) -> Any:
        """A dispatch mode must see the operator, and not what it runs. A graph's first run is under one."""
        return (operator.default if torch._C._len_torch_dispatch_stack() else function)(*args)

    operator.function = call


# The operator keeps a call opaque to torch.compile. Eager calls skip it, since dispatch costs more
# than a small kernel does.
_NAMESPACE = __name__.partition(".")[0]  # each export is a package of its own, so several can share a process
_operators = torch.library.Library(_NAMESPACE, "FRAGMENT")
_operators.define(
    "native(str path, str name, Tensor(a!) out, Tensor?[] tensors, Scalar[] numbers, bool[] is_number) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
implement(_operators, "native", _call_from_graph, lambda *args: None)
_operator = getattr(torch.ops, _NAMESPACE).native
