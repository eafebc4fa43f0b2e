"""From a kernel file to the files of a repository."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.interop.hub.card import render_card
from autokernel_ci.interop.hub.folder import earlier_files, with_manifest, write_export
from autokernel_ci.interop.hub.source import ExportedKernel, read_kernel
from autokernel_ci.interop.hub.variant import Variant, make_variant
from autokernel_ci.runtime.errors import CannotRun


@dataclass(frozen=True)
class Export:
    origin: ExportedKernel
    variant: Variant
    files: dict[str, bytes]


def export_kernel(
    file: Path, name: str, out: Path, archs: Sequence[str] = (), licence: str = "unknown"
) -> Export:
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,94}[a-z0-9]", name):
        raise CannotRun(
            "--name takes 2 to 96 lowercase letters, digits and dashes, with a letter first and no dash "
            f"last, as in rms-norm, not {name!r}"
        )
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.+-]{0,63}", licence):
        raise CannotRun(f"--license takes an identifier such as mit or apache-2.0, not {licence!r}")
    earlier_files(out)  # a wrong folder is refused before a long build
    try:
        origin = read_kernel(file)
        variant = make_variant(origin, name, licence, archs)
    except (ValueError, SyntaxError, RecursionError) as error:
        raise CannotRun(f"{file} cannot be exported: {error}") from error
    build = {f"build/{variant.name}/{path}": content for path, content in variant.files.items()}
    files = with_manifest({"README.md": render_card(origin, variant, name, licence.lower()), **build})
    try:
        write_export(out, files)
    except OSError as error:
        raise CannotRun(f"cannot write to {out}: {error}") from error
    return Export(origin, variant, files)
