"""Builds the C++ or CUDA source beside a kernel file, and loads it.

library = load_native(__file__, THREADS=256)  # kernel.cpp or kernel.cu, with -DTHREADS=256
library.rmsnorm(out, x, weight, eps)          # TVM_FFI_DLL_EXPORT_TYPED_FUNC(rmsnorm, ...)
"""

import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch

from autokernel_ci.runtime.architectures import arch_name
from autokernel_ci.runtime.compilers import BuildError, find_cxx, find_nvcc
from autokernel_ci.runtime.includes import standalone
from autokernel_ci.runtime.native_library import Library, Number

Defines = Mapping[str, Number | str]
_PTXAS_REPORT = re.compile(r"^(ptxas info|\s+\d+ bytes stack frame).*\n", re.MULTILINE)


def load_native(launcher_file: str, **defines: Number | str) -> Library:
    """The .cpp or .cu file with the launcher's stem, built with `defines` as macros."""
    launcher = Path(launcher_file)
    sources = [path for suffix in (".cpp", ".cu") if (path := launcher.with_suffix(suffix)).is_file()]
    if len(sources) != 1:
        raise BuildError(
            f"{launcher} needs exactly one of {launcher.stem}.cpp and {launcher.stem}.cu beside it"
        )
    prebuilt = _prebuilt(sources[0], defines)
    return Library(prebuilt if prebuilt.exists() else build(sources[0], defines))


def compiler_output(library: Library, suffix: Literal[".ptx", ".ptxas"]) -> str:
    """The PTX of a CUDA library, or ptxas's report on it. Empty for C++."""
    path = Path(library._path).with_suffix(suffix)
    return path.read_text(errors="replace") if path.exists() else ""


def prebuild(source: Path, defines: Defines, cuda_arch: str | None = None) -> Path:
    """Build `source`, and keep it where `load_native` finds it on a machine with no compiler."""
    built, library = build(source, defines, cuda_arch), _prebuilt(source, defines, cuda_arch)
    library.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        Path(shutil.copy(built, scratch)).replace(library)
    return library


def _prebuilt(source: Path, defines: Defines, cuda_arch: str | None = None) -> Path:
    """Its name leaves out the compiler and the C library. Only C++ is tied to the model of CPU."""
    if source.suffix == ".cu":
        target: object = _cuda_flags(cuda_arch or _cuda_arch())
    else:
        target = _cxx_flags("native"), _cpu_model()
    return _cached("prebuilt", standalone(source), target, _flags(defines), platform.machine())


def _cached(folder: str, text: bytes, compiler: object, flags: list[str], host: object) -> Path:
    import tvm_ffi

    key = hashlib.sha256(repr((text, compiler, flags, tvm_ffi.__version__, host)).encode()).hexdigest()
    cache = Path(os.environ.get("AUTOKERNEL_CACHE") or "~/.cache/autokernel-ci").expanduser().absolute()
    return cache / folder / f"{key[:32]}.so"


def build(source: Path, defines: Defines, cuda_arch: str | None = None, march: str = "native") -> Path:
    """The shared library for `source`, compiled unless it is cached. `cuda_arch` is such as "90a"."""
    from tvm_ffi import libinfo

    if source.suffix == ".cu":
        target = _cuda_flags(cuda_arch or _cuda_arch())
        compiler = [find_nvcc(), *target]
    else:
        compiler = [*find_cxx(), *_cxx_flags(march)]
    flags, text = _flags(defines), standalone(source)
    library = _cached("native", text, compiler, flags, _host())
    if library.exists():
        return library

    # Only the text that was hashed is compiled, and the rename is atomic. So parallel builds need no
    # lock, and one that is killed leaves no half-written library.
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        Path(scratch, source.name).write_bytes(text)
        flags += [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
        link = [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
        command = [*compiler, *flags, f"./{source.name}", *link, "-o", library.name]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        output = done.stdout + done.stderr
        if done.returncode:
            raise BuildError(f"{source.name} did not compile:\n{_PTXAS_REPORT.sub('', output)}")
        for ptx in list(Path(scratch).glob("*.ptx"))[:1]:
            report = ptx.with_suffix(".ptxas")
            report.write_text(output)
            for path in ptx, report:
                path.replace(library.with_suffix(path.suffix))
        Path(scratch, library.name).replace(library)
    return library


def _flags(defines: Defines) -> list[str]:
    macros = [f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in sorted(defines.items())]
    return ["-std=c++20", "-O3", "-shared", *macros]


def _cxx_flags(march: str) -> list[str]:
    # The two -fno flags let loops with selects and square roots vectorise. They change no value.
    flags = ["-fPIC", f"-march={march}", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]
    if platform.machine() == "x86_64":
        flags.append("-mprefer-vector-width=512")
    return flags


def _cuda_flags(arch: str) -> list[str]:
    return ["-Xcompiler=-fPIC", f"-gencode=arch=compute_{arch},code=sm_{arch}", "-Xptxas=-v", "--keep"]


def _cuda_arch() -> str:
    if not torch.cuda.is_available():
        raise BuildError("a .cu kernel is built for the current CUDA device, and there is none")
    return arch_name(*torch.cuda.get_device_capability())


def _host() -> tuple[object, ...]:
    """What -march=native and the C library depend on, so that machines can share a cache."""
    return platform.machine(), platform.libc_ver(), _cpu_model()


@functools.cache
def _cpu_model() -> list[str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else [platform.node()]
    features = {line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))}
    return sorted(features or lines)
