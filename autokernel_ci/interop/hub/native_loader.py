"""Loads the C++ or CUDA libraries that were built for this kernel. It needs torch and apache-tvm-ffi.

An export holds a copy of this file, beside libraries named <build>.<architecture>.so.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch

from autokernel_ci.runtime.native_library import Library, Number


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
