"""Makes a kernel's Python file stand alone, or says why it cannot. The file is read, and never run."""

import ast
import io
import sys
import tokenize
from collections.abc import Iterator
from importlib.util import decode_source

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.runtime.kernel_file import KERNEL_FILE, constants

LOADER = "_native"
_AVAILABLE = {*sys.stdlib_module_names, "torch", "triton"}
_LOADER_HOMES = ("autokernel_ci", "autokernel_ci.runtime.native")


def standalone_launcher(candidate: Candidate) -> str:
    """Its text, with its values written in and `load_native` taken from beside it. Else ValueError."""
    content = candidate.files[KERNEL_FILE]
    if not tokenize.detect_encoding(io.BytesIO(content).readline)[0].startswith("utf-8"):
        raise ValueError("it is not UTF-8")
    tree = ast.parse(decode_source(content), KERNEL_FILE)
    if not defines(tree, "kernel_fn"):
        raise ValueError("it defines no kernel_fn")
    if missing := sorted(candidate.values.keys() - constants(tree).keys()):
        raise ValueError(f"its binding sets {missing[0]}, and it has no constant of that name")
    if len(candidate.files) > 2:
        raise ValueError("it has both a .cpp and a .cu file beside it")
    is_native = len(candidate.files) == 2
    _check_reach(tree)
    for node in _imports(tree):
        _replacement(node, is_native)

    text = decode_source(candidate.inlined().files[KERNEL_FILE])
    lines = text.encode().split(b"\n")
    for node in reversed(list(_imports(ast.parse(text)))):
        if statement := _replacement(node, is_native):
            assert node.end_lineno is not None
            before = lines[node.lineno - 1][: node.col_offset]
            after = lines[node.end_lineno - 1][node.end_col_offset :]
            lines[node.lineno - 1 : node.end_lineno] = [before + statement.encode() + after]
    return b"\n".join(lines).decode()


def defines(tree: ast.Module, name: str) -> bool:
    return name in constants(tree) or function(tree, name) is not None


def function(tree: ast.Module, name: str) -> ast.FunctionDef | None:
    found = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name]
    return found[-1] if found else None


def _imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    """In the file's order, without those that only a type checker sees."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        yield node
    for_types = isinstance(node, ast.If) and ast.unparse(node.test).split(".")[-1] == "TYPE_CHECKING"
    for child in node.orelse if isinstance(node, ast.If) and for_types else ast.iter_child_nodes(node):
        yield from _imports(child)


def _replacement(node: ast.Import | ast.ImportFrom, is_native: bool) -> str | None:
    names = [alias.name for alias in node.names]
    modules = names if isinstance(node, ast.Import) else ["." * node.level + (node.module or "")]
    if isinstance(node, ast.ImportFrom) and modules[0] in _LOADER_HOMES and names == ["load_native"]:
        statement = f"from .{LOADER} import {ast.unparse(node.names[0])}"
    elif isinstance(node, ast.Import) and names == ["autokernel_ci"]:
        statement = f"from . import {LOADER} as {node.names[0].asname or names[0]}"
    else:
        available = _AVAILABLE | {"tvm_ffi"} if is_native else _AVAILABLE
        if foreign := [module for module in modules if module.split(".")[0] not in available]:
            raise ValueError(
                f"line {node.lineno} imports {foreign[0]}, and an export may import only torch, triton, "
                "load_native and the standard library; copy what it needs into the file"
            )
        return None
    if not is_native:
        raise ValueError(f"line {node.lineno} imports autokernel_ci, and no .cpp or .cu file is beside it")
    return statement


def _check_reach(tree: ast.Module) -> None:
    """The ways besides an import statement in which a file commonly depends on what is around it."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(id="__import__" | "import_module") | ast.Attribute(attr="import_module"):
                raise ValueError(f"line {node.lineno} imports a module by a computed name")
            case ast.Attribute(value=ast.Name(id="autokernel_ci"), attr=name) if name != "load_native":
                raise ValueError(f"line {node.lineno} uses autokernel_ci.{name}, which an export lacks")
