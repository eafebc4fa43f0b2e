"""Keeps the keys that a model or an agent program holds out of text that may be published."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from autokernel_ci.sandbox.environment import SECRET_NAME, URL_WITH_LOGIN

SHORTEST_SECRET = 12  # shorter values, such as TOKENIZERS_PARALLELISM=false, are settings
MAX_TEXT_BYTES = 1 << 20


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Replaces `secrets`, and the values of environment variables that look like one, with `***`."""
    values = {
        value.strip()
        for name, value in os.environ.items()
        if SECRET_NAME.search(name) or URL_WITH_LOGIN.search(value)
    }
    for secret in sorted({*values, *secrets}, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def small_text(file: Path) -> str:
    """The text of a file that is small enough to hold settings or a script. Empty for any other."""
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if file.stat().st_size <= MAX_TEXT_BYTES:
            return file.read_text(encoding="utf-8")
    return ""
