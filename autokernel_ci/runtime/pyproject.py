"""Parses `pyproject.toml` as editors and shells save it."""

import codecs
import tomllib
from typing import Any


def parse_pyproject(data: bytes) -> dict[str, Any]:
    """Raises UnicodeDecodeError or TOMLDecodeError."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return tomllib.loads(data.decode(encoding))
