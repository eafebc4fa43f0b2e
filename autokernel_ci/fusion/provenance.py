"""Remembers the kernels that this process has generated. It needs no torch."""

from collections.abc import Mapping

Files = Mapping[str, bytes]
_written: set[frozenset[tuple[str, bytes]]] = set()


def as_generated(files: Files) -> Files:
    _written.add(frozenset(files.items()))
    return files


def was_generated(files: Files) -> bool:
    """Such a kernel holds nothing but our templates, our operators, numbers and plain names."""
    return frozenset(files.items()) in _written
