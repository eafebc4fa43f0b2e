"""One build variant: the folder under `build/` that the `kernels` package imports."""

import ast
import base64
import hashlib
import json
import logging
import platform
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autokernel_ci.interop.hub import native_loader
from autokernel_ci.interop.hub.launcher import LOADER, defines, standalone_launcher
from autokernel_ci.interop.hub.source import ExportedKernel
from autokernel_ci.judge.candidate import write_folder
from autokernel_ci.runtime import native, native_library
from autokernel_ci.runtime.architectures import card_arch, parse_arch
from autokernel_ci.runtime.defines import native_defines
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import KERNEL_FILE

log = logging.getLogger(__name__)
VERSION = 1  # of the kernel's interface, which `get_kernel(version=1)` finds on the branch v1
_GPU_ARCHS = ["80", "90a"]
_CPU_ARCHS = {"x86_64": ["x86-64", "x86-64-v3", "x86-64-v4"], "aarch64": ["armv8-a"]}


@dataclass(frozen=True)
class Variant:
    name: str
    files: dict[str, bytes]
    archs: list[str] = field(default_factory=list)  # as the libraries are named
    tvm_ffi: str | None = None  # the version that they were built with


def make_variant(origin: ExportedKernel, name: str, licence: str, archs: Sequence[str]) -> Variant:
    """ValueError or SyntaxError if the kernel cannot stand alone."""
    candidate = origin.candidate
    text, backend = standalone_launcher(candidate), candidate.backend
    if backend in ("cuda", "cpu"):
        variant = _compiled(origin, archs)
    elif archs:
        raise CannotRun("--arch is for C++ and CUDA kernels, and this one has nothing to build")
    else:
        variant = Variant("torch-cuda" if backend == "triton" else "torch-universal", {})
    public = [word for word in ("kernel_fn", "supports") if defines(ast.parse(text), word)]
    init = f"from .kernel import {', '.join(public)}\n\n__all__ = {json.dumps(public)}\n"
    variant = replace(
        variant, files={**variant.files, KERNEL_FILE: text.encode(), "__init__.py": init.encode()}
    )
    metadata = _metadata(variant, name, licence, on_gpu=backend in ("cuda", "triton"))
    return replace(variant, files={**variant.files, "metadata.json": metadata})


def _compiled(origin: ExportedKernel, asked: Sequence[str]) -> Variant:
    import tvm_ffi

    candidate = origin.candidate
    builds = native_defines(ast.parse(candidate.files[KERNEL_FILE]), candidate.values)
    is_cuda = candidate.backend == "cuda"
    archs = _gpu_archs(origin, asked) if is_cuda else _cpu_archs(asked)
    backend = _cuda_backend() if is_cuda else "cpu"
    source_name = "kernel.cu" if is_cuda else "kernel.cpp"
    files = {source_name: candidate.files[source_name]}
    with tempfile.TemporaryDirectory(prefix="autokernel-") as scratch:
        source = write_folder(Path(scratch), files) / source_name
        for arch in archs:
            log.info("building for %s", arch)
            for macros in builds:
                try:
                    library = native.build(source, macros, cuda_arch=arch.removeprefix("sm_"), march=arch)
                except native.BuildError as error:
                    raise CannotRun(f"for {arch} (--arch names others), {error}") from error
                files[f"{native_loader.build_name(macros)}.{arch}.so"] = library.read_bytes()
    loader = Path(native_loader.__file__).read_bytes()
    files[f"{LOADER}.py"] = loader.replace(native_library.__name__.encode(), b"._library")
    files["_library.py"] = Path(native_library.__file__).read_bytes()
    abi = "".join(tvm_ffi.__version__.split(".")[:2])
    name = f"tvm-ffi{abi}-{backend}-{platform.machine()}-{platform.system().lower()}"
    return Variant(name, files, archs, tvm_ffi.__version__)


def _gpu_archs(origin: ExportedKernel, asked: Sequence[str]) -> list[str]:
    own = card_arch(origin.binding.device) if origin.binding else None
    archs = [*map(parse_arch, asked)] or ([own] if own else _GPU_ARCHS)
    return [f"sm_{arch}" for arch in dict.fromkeys(archs)]


def _cpu_archs(asked: Sequence[str]) -> list[str]:
    """Never `native`: the library will run on other machines."""
    known = _CPU_ARCHS.get(platform.machine())
    if not known:
        raise CannotRun(f"a C++ kernel exports on {' and '.join(_CPU_ARCHS)}, not on {platform.machine()}")
    if unknown := [arch for arch in asked if arch not in known]:
        raise CannotRun(f"for a C++ kernel, --arch takes {', '.join(known)}, not {unknown[0]!r}")
    return list(dict.fromkeys(asked)) or known


def _cuda_backend() -> str:
    """The library holds machine code and its own CUDA runtime, so any minor version of CUDA can load it."""
    try:
        nvcc = native.find_nvcc()
    except native.BuildError as error:
        raise CannotRun(str(error)) from error
    release = re.search(r"release (\d+)\.", subprocess.check_output([nvcc, "--version"], text=True))
    if not release:
        raise CannotRun(f"{nvcc} --version names no release")
    return f"cu{release[1]}0"


def _metadata(variant: Variant, name: str, licence: str, on_gpu: bool) -> bytes:
    digests = {
        path: base64.b64encode(hashlib.sha256(content).digest()).decode()
        for path, content in sorted(variant.files.items())
    }
    backend: dict[str, object] = {"type": "cuda" if on_gpu else "cpu"}
    if on_gpu and variant.archs:
        backend["archs"] = [re.sub(r"sm_(\d+)(\d)", r"\1.\2", arch) for arch in variant.archs]
    metadata = {
        "name": name,
        # The module's name, and so the namespace of its operators: an identifier, unique to the build.
        "id": f"_{name.replace('-', '_')}_{hashlib.sha256(repr(digests).encode()).hexdigest()[:12]}",
        "version": VERSION,
        "license": licence,
        "python-depends": ["tvm-ffi"] if variant.tvm_ffi else [],
        "backend": backend,
        "digest": {"algorithm": "sha256", "files": digests},
    }
    return f"{json.dumps(metadata, indent=2)}\n".encode()
