"""Writes a candidate as a standard solution: one file that defines `ModelNew`."""

import ast
from importlib.util import decode_source

from autokernel_ci.interop.kernelbench.tasks import Task
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.runtime.adapter import Adapter, Call, Value
from autokernel_ci.runtime.kernel_file import KERNEL_FILE

_OPS = {  # spelt out, so that the file runs without autokernel_ci
    "transpose": "{}.t()",
    "unsqueeze": "{}.unsqueeze({})",
    "flatten": "{}.flatten()",
    "rows": "torch.atleast_2d({}).flatten(0, -2)",
}
_NATIVE = """
import pathlib as _pathlib
import tempfile as _tempfile

# `load_native` reads its source from beside `__file__`.
_folder = _tempfile.TemporaryDirectory()
__file__ = str(_pathlib.Path(_folder.name, "kernel.py"))
_pathlib.Path(_folder.name, {name!r}).write_text({text}, encoding="utf-8")
"""
_MODEL = """

import torch
{imports}
# The problem has a namespace of its own, so that its names and the kernel's cannot clash.
_problem = {{"__name__": __name__}}
exec({code}, _problem)


class ModelNew(torch.nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.original = _problem["Model"](*args, **kwargs)

    def forward(self, *args):
        module = self.original
{body}
"""


def model_new(task: Task, candidate: Candidate, adapter: Adapter | None) -> str:
    files = candidate.inlined().files
    kernel = decode_source(files[KERNEL_FILE])
    tree, lines = ast.parse(kernel), kernel.split("\n")
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    head = futures or tree.body[: ast.get_docstring(tree) is not None]
    at = (head[-1].end_lineno or 0) if head else 0
    for name in files.keys() - {KERNEL_FILE}:
        lines.insert(at, _NATIVE.format(name=name, text=_literal(files[name].decode(errors="replace"))))
    calls = [_arguments(call) for call in adapter.calls] if adapter else ["module, *args"]
    result = ", ".join(f"kernel_fn({arguments})" for arguments in calls)
    if adapter and adapter.rows_like and len(calls) == 1:
        result += f".reshape(*{_expression(adapter.rows_like)}.shape[:-1], -1)"
    body = [f"return {result}"]
    if "supports" in compile(tree, KERNEL_FILE, "exec").co_names:
        takes = " and ".join(f"supports({arguments})" for arguments in calls)
        body = [f"if {takes}:", f"    {body[0]}", "return module(*args)"]
    return "\n".join(lines).rstrip() + _MODEL.format(
        imports="from autokernel_ci.runtime.adapter import OPS as _OPS\n" * ("_OPS[" in result),
        code=_literal(task.code),
        body="\n".join(f"        {line}" for line in body),
    )


def _arguments(call: Call) -> str:
    keywords = [f"{name}={_expression(value)}" for name, value in call.kwargs.items()]
    return ", ".join([*map(_expression, call.args), *keywords])


def _expression(value: Value) -> str:
    text = repr(value.key)
    if value.source == "arg":
        text = f"args[{text}]"
    elif value.source == "attr":
        text = f"module.get_parameter({text})"
    for name, *more in value.ops:
        parts = [text, *map(repr, more)]
        text = _OPS[name].format(*parts) if name in _OPS else f"_OPS[{name!r}]({', '.join(parts)})"
    return text


def _literal(text: str) -> str:
    """A string that can be read as the code that it holds, where its quotes allow."""
    if "'''" in text or "\r" in text or "\0" in text:
        return repr(text)
    return f"r'''\n{text}\n'''"
