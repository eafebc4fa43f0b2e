"""How merged kernels are stored. It needs no torch, since the job that commits a kernel has none.

    kernels/<device>/<site>/binding.json           lists its sources
    kernels/sources/<family>-<digest>/kernel.py    or kernel.cu, or kernel.cpp
    kernels/sources/template-<digest>/template.py  or template.h: the start of the sources that name it

A source is named by its content. Bindings therefore share it, it cannot change under them, and two branches
that add it do not conflict. A binding that lists no sources has them beside it, in one flat folder. That is
how a kernel is judged and handed between jobs, and how it was merged in versions 1 and 2.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autokernel_ci.runtime.includes import split_template, standalone, stored_template
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE

VERSION = 4
RECIPE_FILE = "recipe.json"
MAX_BINDING_BYTES = 1 << 20
MAX_SOURCE_BYTES = 2 << 20  # twice a candidate's limit, for a checkout with CRLF
SOURCE_FILES = (KERNEL_FILE, "kernel.cu", "kernel.cpp")
_FAMILY = re.compile(r"[a-z0-9_]{1,40}")
_SOURCE = re.compile(rf"sources/{_FAMILY.pattern}-(?P<digest>[0-9a-f]{{16}})/kernel\.(?:py|cu|cpp)")
_WIDTH = 100


def binding_files(kernels: Path) -> list[Path]:
    """Every binding under a `kernels` folder: <device>/<site>/binding.json."""
    return sorted(kernels.glob(f"*/*/{BINDING_FILE}"))


def merged_files(kernels: Path) -> list[Path]:
    """Every binding and recipe under a `kernels` folder."""
    return sorted([*binding_files(kernels), *kernels.glob(f"*/*/{RECIPE_FILE}")])


def read_document(binding_file: Path) -> dict[str, Any]:
    if not binding_file.is_file() or binding_file.stat().st_size > MAX_BINDING_BYTES:
        raise ValueError(f"it is no file, or is larger than {MAX_BINDING_BYTES >> 20} MiB")
    return parse_document(binding_file.read_bytes())


def parse_document(content: bytes) -> dict[str, Any]:
    """The JSON of a binding of any version, migrated to the current one. Raises ValueError with the cause."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise ValueError("it is malformed (it is no JSON object)")
    if "version" not in document:
        raise ValueError("it lacks the key 'version'")
    if document["version"] not in range(1, VERSION + 1):
        raise ValueError(f"it has format {document['version']}; upgrade autokernel-ci to read it")
    # Version 2 added `traces`, and version 3 `sources`, which may be absent. A guard reads its own keys.
    return document | ({"traces": None} if document["version"] == 1 else {}) | {"version": VERSION}


def format_document(value: Any, indent: str = "", label: str = "") -> str:
    """JSON for a reviewer: whatever fits on a line is on one."""
    line = indent + label + json.dumps(value)
    if len(line) < _WIDTH or not isinstance(value, (dict, list, tuple)):
        return line
    if isinstance(value, dict):
        ends, items = (
            "{}",
            [format_document(v, indent + "  ", f"{json.dumps(k)}: ") for k, v in value.items()],
        )
    else:
        ends, items = "[]", [format_document(item, indent + "  ") for item in value]
    return "\n".join([indent + label + ends[0], ",\n".join(items), indent + ends[1]])


def stored_files(folder: str, flat: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files to commit for a kernel's flat folder, by their paths under `kernels/`. Raises ValueError.

    `folder` is `<device>/<site>`.
    """
    document = parse_document(flat.get(BINDING_FILE, b""))
    family = str(document.get("family"))
    label = family if _FAMILY.fullmatch(family) else "custom"
    sources = {
        f"sources/{label}-{_digest(flat[name])}/{name}": normalized(flat[name])
        for name in sorted(flat.keys() - {BINDING_FILE}, reverse=True)
    }
    document.pop("sources", None)
    document = {"version": VERSION, "sources": list(sources)} | document
    listed_sources(document)
    files = {f"{folder}/{BINDING_FILE}": f"{format_document(document)}\n".encode()}
    for path, source in sources.items():
        template, files[path] = split_template(source)
        if template:
            suffix, include = ("py", "# include") if path.endswith(".py") else ("h", "#include")
            name = f"template-{_digest(template)}/template.{suffix}"
            files |= {path: f'{include} "../{name}"\n'.encode() + files[path], f"sources/{name}": template}
    return files


def listed_sources(document: Mapping[str, Any]) -> dict[str, str]:
    """For each of a kernel's file names, its path under `kernels/`. Empty for a flat folder."""
    if "sources" not in document:
        return {}
    paths = document["sources"]
    if isinstance(paths, list) and all(isinstance(path, str) and _SOURCE.fullmatch(path) for path in paths):
        listed = {path.rpartition("/")[2]: path for path in paths}
        if KERNEL_FILE in listed and len(listed) == len(paths) <= 2:
            return listed
    raise ValueError("its sources must be a stored kernel.py, and at most one kernel.cu or kernel.cpp")


def source_files(binding_file: Path) -> dict[str, Path]:
    """Where each file of a binding's kernel lies. Raises ValueError if a stored one is missing or changed."""
    beside = {name: path for name in SOURCE_FILES if (path := binding_file.with_name(name)).is_file()}
    listed = listed_sources(read_document(binding_file))
    if not listed:
        return {KERNEL_FILE: binding_file.with_name(KERNEL_FILE)} | beside
    if beside:
        raise ValueError(f"the binding lists its sources, and has a {min(beside)} beside it too; keep one")
    files = {name: _kernels_folder(binding_file) / path for name, path in listed.items()}
    for name, file in files.items():
        check_source(listed[name], _read_source(file))
    return files


def _read_source(file: Path) -> bytes | None:
    """As it will run or be built: with its template, and with any header that lies beside it."""
    if not file.is_file() or file.stat().st_size > MAX_SOURCE_BYTES:
        return None
    return standalone(file, MAX_SOURCE_BYTES)


def check_source(path: str, content: bytes | None) -> None:
    if content is None:
        raise ValueError(f"its source, {path}, is missing; restore it from git")
    if template := stored_template(content):
        raise ValueError(f"its template, sources/{template}, is missing; restore it from git")
    if not (named := _SOURCE.fullmatch(path)) or named["digest"] != _digest(content):
        edited = (
            f"{path}, or the template that it names,"
            if split_template(normalized(content))[0]
            else f"{path},"
        )
        raise ValueError(
            f"its source, {edited} has been edited; restore it from git, and keep formatters out of kernels/"
        )


def kernel_folders(binding_file: Path) -> list[Path]:
    """The binding's folder, and those of its sources and their templates, whatever state they are in."""
    try:
        paths = list(listed_sources(read_document(binding_file)).values())
    except (OSError, ValueError):
        paths = []
    files = [_kernels_folder(binding_file) / path for path in paths]
    templates = [file.parent.parent / name for file in files if (name := _template_named_in(file))]
    return [binding_file.parent, *(file.parent for file in (*files, *templates))]


def _template_named_in(file: Path) -> str | None:
    is_readable = file.is_file() and file.stat().st_size <= MAX_SOURCE_BYTES
    return stored_template(file.read_bytes()) if is_readable else None


def normalized(source: bytes) -> bytes:
    """Without what a checkout or an editor on Windows adds. Python and the compilers read both alike."""
    return re.sub(rb"\r\n?", b"\n", source.removeprefix(b"\xef\xbb\xbf"))


def _digest(source: bytes) -> str:
    return hashlib.sha256(normalized(source)).hexdigest()[:16]


def _kernels_folder(binding_file: Path) -> Path:
    return Path(os.path.abspath(binding_file)).parent.parent.parent
