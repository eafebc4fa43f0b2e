"""Writes an export to a folder. It replaces only what an earlier export wrote and nobody has edited."""

import hashlib
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from autokernel_ci.project.records import Record
from autokernel_ci.project.stored import dump_record, parse_record
from autokernel_ci.runtime.errors import CannotRun

MANIFEST = "autokernel-export.json"


class Manifest(Record):
    version: Literal[1] = 1
    files: dict[Annotated[str, Field(pattern=r"^(README\.md|build/\w[\w-]*/\w[\w.-]*)$")], str]  # SHA-256


def with_manifest(files: Mapping[str, bytes]) -> dict[str, bytes]:
    manifest = Manifest(files={name: _digest(content) for name, content in sorted(files.items())})
    return {**files, MANIFEST: dump_record(manifest)}


def earlier_files(out: Path) -> dict[str, str]:
    """Those of the export in `out`, with their digests. A fresh `git init` counts as empty."""
    if (out / MANIFEST).is_file():
        return parse_record(Manifest, (out / MANIFEST).read_bytes(), str(out / MANIFEST)).files
    if out.exists() and not out.is_dir():
        raise CannotRun(f"{out} is not a folder")
    if out.exists() and any(path.name not in (".git", ".gitattributes") for path in out.iterdir()):
        raise CannotRun(f"{out} is not empty and is not an earlier export; choose another --out")
    return {}


def write_export(out: Path, files: Mapping[str, bytes]) -> None:
    """`files` end with the manifest, so a write that is cut short can be run again."""
    out, earlier = out.resolve(), earlier_files(out)
    names = sorted({*earlier, *files} - {MANIFEST})
    variants = {(out / name).parent for name in names} - {out}
    # `kernels` refuses a variant that holds a file of anyone else's.
    found = {path for folder in variants for path in folder.glob("*") if path.name != "__pycache__"}
    for path in sorted({*found, *(out / name for name in names)}):
        name = path.relative_to(out).as_posix()
        ours = {earlier.get(name), _digest(files[name]) if name in files else None}
        is_changed = path.exists() and not (path.is_file() and _digest(path.read_bytes()) in ours)
        if is_changed or path.resolve() != path:
            raise CannotRun(f"{path} is not as an export left it; move it away, or choose another --out")

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        staged = {name: Path(scratch, str(index)) for index, name in enumerate(files)}
        for name, path in staged.items():
            path.write_bytes(files[name])
        for name in earlier.keys() - files.keys():
            (out / name).unlink(missing_ok=True)
        for folder in variants:
            shutil.rmtree(folder / "__pycache__", ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()
        for name, path in staged.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(out / name)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
