"""Makes a kernel's source stand alone, so that one text is hashed, judged, reviewed and shipped.

A source that is built on a template begins with that template's text, and a line that says where it ends.
"""

import re
from collections.abc import Callable
from pathlib import Path

_INCLUDE = re.compile(rb'^#include "([\w-]+\.(?:cuh|h))"[ \t\r]*$\n?', re.MULTILINE)
_PRAGMA_ONCE = re.compile(rb"^#pragma once[ \t\r]*\n", re.MULTILINE)
_BOM = b"\xef\xbb\xbf"

_TEMPLATES = Path(__file__).parents[1] / "fusion" / "templates"
_IMPORT = re.compile(
    rb"^from autokernel_ci\.fusion\.templates\.(\w+) import (?:\([^)]*\)|.*).*\n", re.MULTILINE
)
TEMPLATE_END = b"The template ends here. What follows is particular to this kernel.\n"
_END = re.compile(rb"^(?:#|//) " + re.escape(TEMPLATE_END), re.MULTILINE)
_STORED = re.compile(rb'(?:\xef\xbb\xbf)?# ?include "\.\./(template-[0-9a-f]{16}/template\.(?:py|h))"\r?\n')


def standalone(source: Path, limit: int = -1) -> bytes:
    """Its text, with its template, and with each header beside it in place of the line that includes it.

    Only plain files of the same folder count, and a stored template: this also reads what an agent wrote,
    outside the sandbox. At most `limit` bytes of each are read.
    """
    seen: set[str] = set()

    def read(path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(limit)

    def read_template(name: str) -> bytes | None:
        path = source.parent.parent / name
        return read(path) if path.is_file() and not (path.is_symlink() or path.parent.is_symlink()) else None

    def inline(line: re.Match[bytes]) -> bytes:
        header = source.with_name(line[1].decode())
        if header.is_symlink() or not header.is_file():
            return line[0]
        if header.name in seen:
            return b""
        seen.add(header.name)
        text = _PRAGMA_ONCE.sub(b"", read(header).removeprefix(_BOM))
        return _INCLUDE.sub(inline, text.rstrip() + b"\n\n")

    text = with_stored_template(read(source), read_template)
    return with_templates(text) if source.suffix == ".py" else _INCLUDE.sub(inline, text)


def with_templates(python: bytes) -> bytes:
    """The templates that it imports come first, each once, in place of those imports."""
    texts: dict[bytes, bytes] = {}

    def collect(text: bytes) -> bytes:
        for name in _IMPORT.findall(text):
            if name not in texts:
                texts[name] = collect((_TEMPLATES / f"{name.decode()}.py").read_bytes())
        return _IMPORT.sub(b"", text)

    if not all((_TEMPLATES / f"{name.decode()}.py").is_file() for name in _IMPORT.findall(python)):
        return python  # its own import then names what is missing
    own = collect(python).removeprefix(_BOM)
    return b"\n\n".join([*texts.values(), b"# " + TEMPLATE_END + own]) if texts else python


def split_template(text: bytes) -> tuple[bytes, bytes]:
    """Its template, which may be empty, and the rest."""
    end = _END.search(text)
    return (text[: end.start()], text[end.start() :]) if end else (b"", text)


def stored_template(text: bytes) -> str | None:
    """The template that a merged source names in its first line, as a path among the stored sources."""
    found = _STORED.match(text)
    return found[1].decode() if found else None


def with_stored_template(text: bytes, read: Callable[[str], bytes | None]) -> bytes:
    name = stored_template(text)
    template = read(name) if name else None
    return text if template is None else template.removeprefix(_BOM) + text.partition(b"\n")[2]
