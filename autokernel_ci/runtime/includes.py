"""Makes a C++ or CUDA source stand alone, so that one file is hashed, judged, reviewed and shipped."""

import re
from pathlib import Path

_INCLUDE = re.compile(rb'^#include "([\w-]+\.(?:cuh|h))"[ \t\r]*$\n?', re.MULTILINE)
_PRAGMA_ONCE = re.compile(rb"^#pragma once[ \t\r]*\n", re.MULTILINE)
_BOM = b"\xef\xbb\xbf"


def standalone(source: Path, limit: int = -1) -> bytes:
    """Its text, with each header that lies beside it in place of the first line that includes it.

    Only plain files of the same folder count: this also reads what an agent wrote, outside the sandbox.
    At most `limit` bytes of each are read.
    """
    seen: set[str] = set()

    def read(path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(limit)

    def inline(line: re.Match[bytes]) -> bytes:
        header = source.with_name(line[1].decode())
        if header.is_symlink() or not header.is_file():
            return line[0]
        if header.name in seen:
            return b""
        seen.add(header.name)
        text = _PRAGMA_ONCE.sub(b"", read(header).removeprefix(_BOM))
        return _INCLUDE.sub(inline, text.rstrip() + b"\n\n")

    return _INCLUDE.sub(inline, read(source))
