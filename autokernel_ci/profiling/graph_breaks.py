"""Collects the places at which Dynamo breaks its graph.

They come from its log. Its list of reasons, which `torch._dynamo.explain` reads, lacks a break in a loop.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch._dynamo.symbolic_convert import graph_break_log

_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
_CAUSE = re.compile(r"^(?:Graph Break Reason: )?(.+)\n +Explanation:", re.MULTILINE)


@contextlib.contextmanager
def graph_breaks() -> Iterator[dict[str, str]]:
    """The cause of each break in here, by its `file:line`."""
    found: dict[str, str] = {}
    level, is_shown = graph_break_log.level, graph_break_log.isEnabledFor(logging.DEBUG)

    def collect(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        frames = [(Path(file), line) for file, line in _FRAME.findall(message)]
        if frames := [frame for frame in frames if not frame[0].is_relative_to(Path(torch.__file__).parent)]:
            (file, line), cause = frames[-1], _CAUSE.search(message)
            file = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
            found.setdefault(f"{file}:{line}", cause[1] if cause else "Dynamo cannot trace it")
        return is_shown

    graph_break_log.setLevel(logging.DEBUG)
    graph_break_log.addFilter(collect)
    try:
        yield found
    finally:
        graph_break_log.removeFilter(collect)
        graph_break_log.setLevel(level)
