"""A candidate: a kernel file, its C++ or CUDA source if it has one, and values for its tunables.

This reads the file as text. Only a worker runs it.
"""

import ast
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.includes import standalone
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE, Scalar, constants
from autokernel_ci.runtime.store import normalized, source_files

if TYPE_CHECKING:
    from autokernel_ci.runtime.binding import Binding

MAX_BYTES = 1 << 20
_NATIVE = {".cu": "cuda", ".cpp": "cpu"}


@dataclass(frozen=True)
class Candidate:
    files: Mapping[str, bytes]  # kernel.py, and kernel.cpp or kernel.cu
    values: Mapping[str, Scalar] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Candidate":
        """`path` is the Python file, or the native source beside it, or the folder of a merged kernel.

        `kernel.py` in that folder names the merged kernel too, although its sources are stored elsewhere.
        """
        path = path / KERNEL_FILE if path.is_dir() else path
        launcher = path.with_suffix(".py") if path.suffix in _NATIVE else path
        if launcher.name == KERNEL_FILE and not launcher.exists() and path.with_name(BINDING_FILE).exists():
            return cls._stored(path.with_name(BINDING_FILE))
        for needed in (path, launcher):
            if not needed.is_file():
                raise CannotRun(f"there is no kernel file {needed}")
        sources = {KERNEL_FILE: launcher} | {
            f"kernel{suffix}": path.with_suffix(suffix) for suffix in _NATIVE
        }
        sources = {name: source for name, source in sources.items() if source.is_file()}
        return cls({name: _within_limit(source) for name, source in sources.items()})

    @classmethod
    def _stored(cls, binding_file: Path) -> "Candidate":
        try:
            return cls(
                {name: normalized(_within_limit(file)) for name, file in source_files(binding_file).items()}
            )
        except (OSError, ValueError) as error:
            raise CannotRun(f"{binding_file} cannot be used: {error}") from error

    def with_values(self, values: Mapping[str, Scalar]) -> "Candidate":
        return replace(self, values=dict(values))

    def inlined(self) -> "Candidate":
        """The same candidate, with its values written into the file."""
        if not self.values:
            return self
        lines = decode_source(self.files[KERNEL_FILE]).encode().split(b"\n")
        nodes = [(node.value, name) for name, node in constants(self._tree()).items() if name in self.values]
        for node, name in reversed(nodes):
            assert node is not None and node.end_lineno is not None
            start, end = (
                lines[node.lineno - 1][: node.col_offset],
                lines[node.end_lineno - 1][node.end_col_offset :],
            )
            lines[node.lineno - 1 : node.end_lineno] = [start + repr(self.values[name]).encode() + end]
        return Candidate({**self.files, KERNEL_FILE: b"\n".join(lines)})

    @property
    def backend(self) -> str:
        native = [backend for suffix, backend in _NATIVE.items() if f"kernel{suffix}" in self.files]
        names = {getattr(node, "attr", getattr(node, "id", None)) for node in ast.walk(self._tree())}
        is_triton = "jit" in names and b"triton" in self.files[KERNEL_FILE]
        return native[0] if native else "triton" if is_triton else "pytorch"

    @property
    def digest(self) -> str:
        """The same for the same code, whatever its comments, and whether or not a default is spelt out."""
        tree = self._tree()
        for name, node in constants(tree).items():
            if name in self.values:
                node.value = ast.Constant(self.values[name])
        code = ast.unparse(tree) or self.files[KERNEL_FILE]
        native = [source for name, source in sorted(self.files.items()) if name != KERNEL_FILE]
        return hashlib.sha256(repr((code, native)).encode()).hexdigest()[:12]

    def literals(self) -> dict[str, Any]:
        """The file's top-level constants that are plain data, such as TUNABLES."""
        found = {}
        for name, node in constants(self._tree()).items():
            try:
                found[name] = ast.literal_eval(node.value or "")
            except (ValueError, TypeError, SyntaxError):
                continue
        return found

    def with_binding(self, binding: "Binding") -> dict[str, bytes]:
        """The folder that `apply` loads."""
        return {**self.files, BINDING_FILE: binding.dumps().encode()}

    def _tree(self) -> ast.Module:
        try:
            return ast.parse(decode_source(self.files[KERNEL_FILE]))
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # the worker reports it in full
            return ast.Module([], [])


def _within_limit(source: Path) -> bytes:
    """A source comes with its template and its headers in it, and they count towards its size."""
    if source.stat().st_size <= MAX_BYTES:
        content = standalone(source, MAX_BYTES + 1)
        if len(content) <= MAX_BYTES:
            return content
    raise CannotRun(f"{source} is larger than {MAX_BYTES >> 20} MiB")


def write_folder(folder: Path, files: Mapping[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder
