"""Finds the compilers that native kernels are built with."""

import os
import shlex
import shutil


class BuildError(RuntimeError):
    """The source did not compile. The message is the compiler's."""


def find_cxx() -> list[str]:
    """The command, with any arguments that CXX gives it."""
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise BuildError(f"no C++ compiler named {compiler[0]}: install g++, or set CXX")
    return compiler


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        raise BuildError("no nvcc: install the CUDA toolkit, or set CUDA_HOME")
    return nvcc
