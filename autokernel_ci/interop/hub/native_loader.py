"""Loads the C++ or CUDA libraries that were built for this kernel. It needs torch and apache-tvm-ffi.

An export holds a copy of this file, beside libraries named <build>.<architecture>.so.
An exported function writes to its first argument, a tensor, and returns nothing.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

Number = bool | int | float


class Library:
    """Its attributes are the functions that it exports."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        _module(self._path)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_call, self._path, name)


def build_name(defines: Mapping[str, Number | str]) -> str:
    macros = [(name, str(int(v) if isinstance(v, bool) else v)) for name, v in sorted(defines.items())]
    return f"kernel_{hashlib.sha256(repr(macros).encode()).hexdigest()[:8]}"


def load_native(launcher_file: str, **defines: Number | str) -> Library:
    """The library that was built with `defines` as macros, for the best architecture that runs here."""
    launcher = Path(launcher_file).absolute()
    built = {path.suffixes[0][1:]: path for path in launcher.parent.glob(f"{build_name(defines)}.*.so")}
    if not built:
        raise ImportError(f"this kernel was not built with {defines}; export it again")
    usable = _gpu_architectures() if any(name.startswith("sm_") for name in built) else _cpu_architectures()
    for name in usable:
        if name in built:
            return Library(built[name])
    raise ImportError(f"this kernel was built for {', '.join(sorted(built))}, and not for {usable[0]}")


def _gpu_architectures() -> list[str]:
    """Code for an earlier minor version runs on a later one, unless its name ends in "a"."""
    if not torch.cuda.is_available():
        raise ImportError("this kernel needs a CUDA device, and there is none")
    major, minor = torch.cuda.get_device_capability()
    return [f"sm_{major}{minor}a"] if major >= 9 else [f"sm_{major}{n}" for n in range(minor, -1, -1)]


def _cpu_architectures() -> list[str]:
    levels = {"AVX512": ["x86-64-v4", "x86-64-v3"], "AVX2": ["x86-64-v3"]}
    return [*levels.get(torch.backends.cpu.get_cpu_capability(), []), "x86-64", "armv8-a"]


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
    _function(path, name)(out, *(next(queues[number]) for number in is_number))


# The operator keeps a call opaque to torch.compile. Each build has a module name of its own, and so a
# namespace, which lets several exports share a process.
_NAMESPACE = __name__.replace(".", "_")
_operators = torch.library.Library(_NAMESPACE, "FRAGMENT")
_operators.define(
    "native(str path, str name, Tensor(a!) out, Tensor?[] tensors, Scalar[] numbers, bool[] is_number) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_operators.impl("native", _call_from_graph, "CompositeExplicitAutograd")
torch.library.register_fake(f"{_NAMESPACE}::native", lambda *args: None, lib=_operators)
_operator = getattr(torch.ops, _NAMESPACE).native
