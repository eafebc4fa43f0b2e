"""Parses `pyproject.toml` as editors and shells save it."""

import tomllib
from typing import Any

from autokernel_ci.runtime.text import decode


def parse_pyproject(data: bytes) -> dict[str, Any]:
    """Raises UnicodeDecodeError or TOMLDecodeError."""
    return tomllib.loads(decode(data))
