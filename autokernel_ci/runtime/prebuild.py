"""Builds merged C++ and CUDA kernels ahead of time, for an image that has no compiler."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from autokernel_ci.runtime import native
from autokernel_ci.runtime.apply import find_kernels, kernels_folder
from autokernel_ci.runtime.architectures import card_arch
from autokernel_ci.runtime.binding import read_binding
from autokernel_ci.runtime.defines import native_defines
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.runtime.store import binding_files, merged_files, source_files


@dataclass(frozen=True)
class Prebuilt:
    site: str
    device: str
    arch: str | None  # None for C++, which is built for this CPU
    library: Path


def merged_kernels(root: Path | None) -> Path:
    """The folder that `apply` would use."""
    return kernels_folder(root.expanduser()) if root else find_kernels(Path.cwd()) or Path.cwd() / "kernels"


def prebuild_kernels(kernels: Path, archs: Sequence[str]) -> Iterator[Prebuilt]:
    """`archs` are for the GPUs that are not known by name."""
    if not merged_files(kernels):
        raise CannotRun(f"there are no bindings or recipes under {kernels}; name their folder with --root")
    for path in binding_files(kernels):
        try:
            yield from _prebuild(path, archs)
        except (OSError, SyntaxError, ValueError, native.BuildError) as error:
            raise CannotRun(f"{path.parent} cannot be built ahead: {error}") from error


def _prebuild(path: Path, archs: Sequence[str]) -> Iterator[Prebuilt]:
    binding, files = read_binding(path), source_files(path)
    launcher = files[KERNEL_FILE]
    targets: Sequence[str | None]
    if source := files.get("kernel.cu"):
        targets = [known] if (known := card_arch(binding.device)) else archs
        if not targets:
            raise ValueError(f"give the compute capability of {binding.device} with --arch, such as 9.0")
    elif source := files.get("kernel.cpp"):
        is_for_other_cpu = binding.device.startswith("cpu-") and binding.device != _this_cpu()
        targets = [] if is_for_other_cpu else [None]
    else:
        return
    for arch in targets:
        for defines in native_defines(ast.parse(launcher.read_bytes(), launcher.name), binding.values):
            yield Prebuilt(binding.site, binding.device, arch, native.prebuild(source, defines, arch))


def _this_cpu() -> str:
    return device_slug(torch.device("cpu"))
