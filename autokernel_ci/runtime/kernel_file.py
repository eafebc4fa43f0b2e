"""Loads a kernel file by path, with chosen values for its tunables."""

import ast
import io
import itertools
import linecache
import sys
from collections.abc import Mapping
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from autokernel_ci.runtime.includes import standalone

BINDING_FILE = "binding.json"
KERNEL_FILE = "kernel.py"
Scalar = bool | int | float | str
_loads = itertools.count()


def constants(tree: ast.Module) -> dict[str, ast.Assign | ast.AnnAssign]:
    """The file's top-level `NAME = ...` statements."""
    found: dict[str, ast.Assign | ast.AnnAssign] = {}
    for node in tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                found[name] = node
    return found


def source_names(path: Path) -> set[str]:
    """The attributes that the file reads, by a dot or by a string."""
    nodes = list(ast.walk(ast.parse(decode_source(standalone(path)))))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return strings | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def load_kernel(
    path: Path, values: Mapping[str, Scalar] | None = None, native: Path | None = None
) -> ModuleType:
    """Run the file as a new private module, with `values` in place of its constants.

    The values go in before the file runs, so code at its top level, such as a C++ build, sees them.
    A kernel looks for its C++ or CUDA source beside `__file__`, so that is set to lie beside `native`.
    """
    text = standalone(path)
    label = str(path) if text == path.read_bytes() else f"{path}, after its template"
    tree = ast.parse(source := decode_source(text), label)
    assignments = constants(tree)
    for name, value in (values or {}).items():
        if name not in assignments:
            raise ValueError(f"{path.name} has no constant named {name}")
        assignments[name].value = ast.copy_location(ast.Constant(value), assignments[name])
    module = ModuleType(f"_autokernel_kernel_{next(_loads)}")
    module.__file__ = str((native or path).with_name(path.name))
    sys.modules[module.__name__] = module  # Dynamo finds a function's globals by module name
    # Triton reads its kernels' source through this cache, which keeps an entry that has no time.
    linecache.cache[label] = len(source), None, io.StringIO(source).readlines(), label
    exec(compile(tree, label, "exec", dont_inherit=True), module.__dict__)
    if not callable(getattr(module, "kernel_fn", None)):
        raise ValueError(f"{path.name} defines no kernel_fn")
    return module
