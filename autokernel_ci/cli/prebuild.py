"""`prebuild`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import JsonOption, command
from autokernel_ci.runtime.architectures import parse_arch

log = logging.getLogger(__name__)


def prebuild(
    root: Annotated[
        Path | None, typer.Option(help="The kernels folder, or the one that holds it. Default: as `apply`.")
    ] = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(help="The compute capability, such as 9.0, of a GPU not known by name. Repeatable."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Build the merged C++ and CUDA kernels into AUTOKERNEL_CACHE, for an image with no compiler."""
    with command(as_json) as report:
        from autokernel_ci.runtime.prebuild import merged_kernels, prebuild_kernels

        archs = list(dict.fromkeys(map(parse_arch, arch or ())))
        kernels = merged_kernels(root)
        built = []
        for one in prebuild_kernels(kernels, archs):
            log.info("built %s", one.site)
            built.append(one)
        report.data = {"built": [vars(one) | {"library": str(one.library)} for one in built]}
        report.lines = [
            f"{one.site}, for {f'sm_{one.arch}' if one.arch else 'this model of CPU'}: {one.library}"
            for one in built
        ] or [f"No kernel under {kernels} needs a C++ or CUDA build."]
