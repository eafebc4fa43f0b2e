"""Writes a site out as files that a person or an agent can work on."""

import ast
import inspect
import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.cases import Case, describe_call
from autokernel_ci.profiling.families import family_named
from autokernel_ci.project.library import starter_path
from autokernel_ci.runtime.fingerprint import plain_function, reachable
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.runtime.pattern import IMPORTS

CASES_VERSION = 1


def problem_files(problem: Problem, backend: str) -> dict[str, bytes]:
    """A starter that passes as it is, the reference, and the cases."""
    path = starter_path(problem.family, backend, problem.needs_gradients)
    reference = reference_source(problem)
    if problem.generated and Candidate(problem.generated).backend == backend:
        starter = dict(problem.generated)
    elif path is not None:
        starter = dict(Candidate.read(path).files)
    elif problem.family:
        starter = {KERNEL_FILE: plain_kernel(problem.family)}
    else:
        starter = {KERNEL_FILE: _calls_original(problem, "kernel_fn").encode()}
    cases = [
        case.to_json() | {"kernel_fn": [c.to_json() for c in kernel_calls(problem, case)]}
        for case in problem.cases
    ]
    document = {"version": CASES_VERSION, "site": problem.id, "family": problem.family, "cases": cases}
    return starter | {
        "reference.py": reference.encode(),
        "cases.json": json.dumps(document, indent=2).encode(),
    }


def plain_kernel(family: str) -> bytes:
    """The family's reference, as a kernel in plain PyTorch."""
    return _family_source(family).replace("def reference(", "def kernel_fn(").encode()


def _family_source(family: str) -> str:
    return _needed_for("reference", family_named(family).path.read_text())


def kernel_calls(problem: Problem, case: Case) -> list[Case]:
    """What `kernel_fn` is called with when the site gets this case, less the module."""
    if problem.adapter is None:
        return [case]
    shapes = [
        torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="meta") for spec in case.tensors
    ]
    filled = case.with_tensors(shapes)
    with torch.no_grad():
        calls = problem.adapter.arguments(problem.module, filled.args, filled.kwargs)
        autocast = None if problem.adapter.casts else case.autocast
        return [describe_call(args, kwargs, autocast) for args, kwargs in calls]


def reference_source(problem: Problem) -> str:
    if problem.family:
        return _family_source(problem.family)
    if problem.target.pattern:
        return _calls_original(problem, "reference")
    quoted = textwrap.indent(original_source(problem), "# ", lambda line: True).replace("# \n", "#\n")
    return f"{_calls_original(problem, 'reference')}\n\n{quoted}"


def original_source(problem: Problem) -> str:
    """The user's code at the site, for reading."""
    if problem.target.pattern:
        return problem.target.pattern.source("region")
    functions: dict[Callable[..., Any], None] = {}
    original = problem.original
    if problem.module is None:
        functions = dict.fromkeys(reachable(plain_function(original), None))
    for module in problem.module.modules() if problem.module is not None else ():
        if not type(module).__module__.startswith("torch.") or module is original:
            functions |= dict.fromkeys(reachable(type(module).forward, type(module)))
    parts = [repr(original) + "\n"] if isinstance(original, nn.Module) else []
    for function in functions:
        try:
            parts.append(f"# {function.__qualname__}\n{textwrap.dedent(inspect.getsource(function))}")
        except OSError:
            continue
    return "\n".join(parts)


def _calls_original(problem: Problem, name: str) -> str:
    header = f'"""Stands in for {problem.target.function or problem.target.owner}."""\n\n'
    if problem.target.pattern:
        return f"{header}{IMPORTS}\n\n{problem.target.pattern.source(name)}"
    if problem.module is not None:
        return f"{header}\ndef {name}(module, *args, **kwargs):\n    return module.forward(*args, **kwargs)\n"
    function = plain_function(problem.original)
    return (
        f"{header}from {function.__module__} import {function.__name__} as original\n\n\n"
        f"def {name}(*args, **kwargs):\n    return original(*args, **kwargs)\n"
    )


def _needed_for(name: str, source: str) -> str:
    """A file's docstring, one of its functions, and the imports and constants that the function uses."""
    tree, wanted, kept = ast.parse(source), {name}, []
    for node in reversed(tree.body[1:]):
        match node:
            case ast.FunctionDef(name=defined) | ast.AnnAssign(target=ast.Name(id=defined)) if (
                defined in wanted
            ):
                wanted |= {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
                kept.append(f"\n\n{ast.get_source_segment(source, node)}")
            case ast.Import() | ast.ImportFrom():
                node.names = [alias for alias in node.names if (alias.asname or alias.name) in wanted]
                kept += [ast.unparse(node)] if node.names else []
    return "\n".join([f"{ast.get_source_segment(source, tree.body[0])}\n", *reversed(kept)]) + "\n"


def write_problem(folder: Path, files: dict[str, bytes]) -> list[str]:
    """Returns the kernel files that were left as they are, since someone has edited them."""
    folder.mkdir(parents=True, exist_ok=True)
    edited = [
        n
        for n in files
        if n.startswith("kernel.") and (folder / n).exists() and (folder / n).read_bytes() != files[n]
    ]
    for name in files.keys() - set(edited):
        (folder / name).write_bytes(files[name])
    return edited
