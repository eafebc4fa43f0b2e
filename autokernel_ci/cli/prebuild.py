"""`prebuild`."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import JsonOption, command
from autokernel_ci.runtime.architectures import parse_arch

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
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
    """Build the merged C++ and CUDA kernels, and compile the merged recipes, for a production image."""
    with command(as_json) as report:
        has_cache = bool(os.environ.get(CACHE_VARIABLE))  # before torch sets it
        from autokernel_ci.project.recipe_caches import compile_recipes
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
        compiled, skipped = compile_recipes(kernels)
        report.data |= {"recipes": list(map(vars, compiled)), "skipped": list(map(vars, skipped))}
        for each in compiled:
            report.lines.append(f"{each.site}, for {each.device}: compiled into {each.cache}")
            report.lines += [f"  some of its calls were declined: {reason}" for reason in each.declined]
        report.lines += [f"{one.site}, for {one.device}, was NOT compiled: {one.reason}." for one in skipped]
        if compiled and not has_cache:
            report.lines.append(
                f"That folder is temporary. For an image, set {CACHE_VARIABLE} here and in production."
            )
