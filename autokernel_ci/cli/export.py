"""`export`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import JsonOption, command


def export(
    file: Annotated[
        Path, typer.Argument(help="A kernel file, its C++ or CUDA source, or a merged kernel's folder.")
    ],
    name: Annotated[str, typer.Option(help="Lowercase letters, digits and dashes.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder, or an earlier export.")],
    arch: Annotated[
        list[str] | None,
        typer.Option(help="What to build for, such as 9.0 for CUDA or x86-64-v3 for C++. Repeatable."),
    ] = None,
    licence: Annotated[str, typer.Option("--license", help="Such as mit or apache-2.0.")] = "unknown",
    repo: Annotated[
        str | None, typer.Option("--upload", metavar="OWNER/NAME", help="Also upload it to the Hub.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a kernel as a repository for Hugging Face's `kernels` package."""
    with command(as_json) as report:
        from autokernel_ci.interop.hub.export import export_kernel
        from autokernel_ci.interop.hub.upload import check_upload, upload

        if repo is not None:
            check_upload(repo)
        done = export_kernel(file, name, out, arch or (), licence)
        origin, variant = done.origin, done.variant
        report.data = {
            "out": str(out),
            "variant": variant.name,
            "measured": origin.figures is not None,
            "url": None,
        }
        report.lines = [f"Wrote {out}, with the build {variant.name}."]
        if variant.archs:
            report.lines.append(f"It is built for {', '.join(variant.archs)}.")
        if not origin.figures:
            report.lines.append(f"Its card has no figures, because {origin.why_no_figures}.")
        if repo is not None:
            report.data["url"] = upload(repo, done.files)
            report.lines.append(f"Uploaded it to {report.data['url']}")
