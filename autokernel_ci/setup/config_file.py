"""Adds `[tool.autokernel]` to a `pyproject.toml`, and keeps all that was there."""

import codecs
import tomllib
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.pyproject import parse_pyproject

WORKLOAD = "main"
_SETTINGS = """\
[tool.autokernel]
# agent = "search"    # or "claude", which is the default when ANTHROPIC_API_KEY is set
# min-speedup = 1.01  # the least whole-model gain that is worth a pull request
"""
_WORKLOAD = """\
[tool.autokernel.workloads.{name}]
factory = "{factory}"
step = "inference"  # or "train"
run = "eager"       # or "compile", "cuda-graph", "compile+cuda-graph": as you run it in production
"""


def with_workload(data: bytes, factory: str) -> bytes:
    """The file with one workload added, in the same encoding and with the same line endings."""
    encoding = _encoding(data)
    whole = data.decode(encoding)
    text = whole.removeprefix("\ufeff")
    mark, newline = whole.removesuffix(text) if text else whole, "\r\n" if "\r\n" in text else "\n"
    entry = {"factory": factory, "step": "inference", "run": "eager"}
    expected = parse_pyproject(data)
    tools = expected.setdefault("tool", {})
    if not isinstance(tools, dict):
        raise CannotRun("pyproject.toml: `tool` should be a table")
    tables = [_SETTINGS] * ("autokernel" not in tools) + [_WORKLOAD.format(name=WORKLOAD, factory=factory)]
    tools.setdefault("autokernel", {})["workloads"] = {WORKLOAD: entry}

    gap = "" if not text else newline if text.endswith("\n") else newline * 2
    edited = text + gap + "\n".join(tables).replace("\n", newline)
    if not _reads_as(edited, expected):
        edited = _into_inline_table(text, entry)
    if not _reads_as(edited, expected):
        raise CannotRun(f"pyproject.toml cannot be edited safely. Add this by hand:\n{tables[-1]}")
    return (mark + edited).encode(encoding)


def _into_inline_table(text: str, entry: dict[str, str]) -> str:
    """TOML lets no later header extend a table that was written in braces."""
    document = tomlkit.parse(text)
    table: Any = document
    for key in ("tool", "autokernel", "workloads", WORKLOAD):
        if key not in table:
            table[key] = tomlkit.inline_table()
        table = table[key]
    if isinstance(table, InlineTable):
        table.update(entry)
    return document.as_string()


def _reads_as(text: str, expected: dict[str, Any]) -> bool:
    try:
        return tomllib.loads(text) == expected
    except tomllib.TOMLDecodeError:
        return False


def _encoding(data: bytes) -> str:
    """A codec that neither drops nor adds a byte order mark."""
    if data.startswith(codecs.BOM_UTF16_BE) or data[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if data.startswith(codecs.BOM_UTF16_LE) or data[1:2] == b"\0" else "utf-8"
