"""Digests of a site's source and settings.

The profiler tells sites apart by them. A binding that has no trace knows its code by them.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from autokernel_ci.runtime.binding import Binding
from autokernel_ci.runtime.swap import original_class, per_class

SCALARS = (bool, int, float, str, type(None))
_PLUMBING = {"training", "forward", "_compiled_call_impl", "_is_hf_initialized"}


def fingerprint(site: nn.Module, *, integers: bool = True) -> str:
    """Covers source, the settings that it reads, children and the shapes of weights, but not their values.

    Without `integers`, layers that differ only in an index give one digest.
    """
    facts: list[Any] = []
    for path, module in site.named_modules():
        kind = original_class(module)
        read = settings(module) | config_values(module)
        weights = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        facts += [path, class_fingerprint(kind)]
        facts += [(k, _setting_facts(v)) for k, v in sorted(read.items()) if integers or type(v) is not int]
        facts += [(name, tuple(weight.shape)) for name, weight in weights]
    return _digest(facts)


def has_fingerprint(site: Callable[..., Any], binding: Binding) -> bool:
    if binding.target.kind == "function":
        return function_fingerprint(site) in binding.target.fingerprints
    assert isinstance(site, nn.Module)
    return fingerprint(site) in binding.target.fingerprints


def is_in_mode(site: nn.Module, training: bool) -> bool:
    """Whether each part of it that reads `training` finds this. Dropout shows in a trace instead."""
    parts = (part for part in site.modules() if not isinstance(part, nn.Dropout))
    return all(part.training == training for part in parts if "training" in names_read(original_class(part)))


def class_fingerprint(kind: type[nn.Module]) -> str:
    return _digest([kind.__qualname__, [_code_facts(f) for f in reachable(kind.forward, kind)]])


def function_fingerprint(function: Callable[..., Any]) -> str:
    return _digest(_setting_facts(plain_function(function)))


def plain_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Some libraries wrap a function in a module with no state. This is the function inside."""
    if not isinstance(function, nn.Module):
        return function
    forward = type(function).forward
    return next((value for value in _closure(forward) if inspect.isfunction(value)), forward)


def _digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def settings(module: nn.Module) -> dict[str, Any]:
    """The scalars and functions that the module's `forward` names, its own or its class's."""
    kind = original_class(module)
    names = names_read(kind) - _PLUMBING
    shared = {name: getattr(kind, name) for name in _class_constants(kind)}
    return {k: value for k, value in (shared | vars(module)).items() if k in names and _is_setting(value)}


@per_class
def _class_constants(kind: type[nn.Module]) -> list[str]:
    names = sorted(names_read(kind) - set(vars(nn.Module)))
    return [name for name in names if isinstance(inspect.getattr_static(kind, name, None), (int, float, str))]


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    is_function = inspect.isfunction(value) or inspect.isbuiltin(value)
    return isinstance(value, (*SCALARS, torch.dtype, functools.partial)) or is_function


def config_values(module: nn.Module) -> dict[str, Any]:
    """Scalars one object away, as in `self.config.scale`."""
    names = names_read(original_class(module))
    return {
        f"{name}.{key}": item
        for name, value in vars(module).items()
        if name in names and not callable(value)
        for key, item in getattr(value, "__dict__", {}).items()
        if key in names and isinstance(item, SCALARS)
    }


def _setting_facts(value: Any) -> Any:
    value = getattr(value, "_autokernel_original", value)
    if isinstance(value, functools.partial):
        return _setting_facts(value.func), value.args, sorted(value.keywords.items())
    if inspect.isfunction(value):
        return [_code_facts(function) for function in reachable(value, None)]
    return value.__name__ if inspect.isbuiltin(value) else value


@per_class
def names_read(kind: type[nn.Module]) -> frozenset[str]:
    return frozenset(name for f in reachable(kind.forward, kind) for name in code_names(f.__code__))


def code_names(code: CodeType) -> list[str]:
    """Sorted, because their order in the code differs between releases of Python."""
    nested = [name for item in code.co_consts if isinstance(item, CodeType) for name in code_names(item)]
    return sorted({*code.co_names, *nested})


def reachable(start: Any, kind: type | None) -> list[FunctionType]:
    """A function, then the methods of `kind` and the helpers outside torch that it names."""
    found: list[FunctionType] = []
    queue = [start]
    while queue:
        function = inspect.unwrap(queue.pop(0))
        if isinstance(function, FunctionType) and function not in found:
            found.append(function)
            queue += _callees(function, kind)
    return found


def _callees(function: FunctionType, kind: type | None) -> Iterator[Any]:
    for name in code_names(function.__code__):
        for base in kind.__mro__ if kind else ():
            method = vars(base).get(name)
            if base is not nn.Module and inspect.isfunction(getattr(method, "__func__", method)):
                yield getattr(method, "__func__", method)
    named = [function.__globals__.get(name) for name in code_names(function.__code__)]
    for value in [*named, *_closure(function)]:
        helper = plain_function(getattr(value, "_autokernel_original", value)) if callable(value) else None
        if inspect.isfunction(helper) and not _is_torch(helper):
            yield helper


def _is_torch(function: Callable[..., Any]) -> bool:
    return (function.__module__ or "").partition(".")[0] == "torch"


def _code_facts(function: FunctionType) -> Any:
    if _is_torch(function):  # torch keeps its semantics from release to release, but not its source
        return function.__qualname__
    named = [function.__globals__.get(name) for name in code_names(function.__code__)]
    numbers = [value for value in [*_closure(function), *named] if isinstance(value, (int, float))]
    return _source(function.__code__), numbers


def _closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents


@functools.cache
def _source(code: CodeType) -> str:
    """The source less its comments, docstring, annotations and layout."""
    try:
        text = inspect.getsource(code)
        indented = text[:1].isspace()
        node = ast.parse("if True:\n" * indented + text).body[0]
    except (OSError, SyntaxError):
        return repr((code.co_code, code.co_names, [c for c in code.co_consts if isinstance(c, SCALARS)]))
    if indented and isinstance(node, ast.If):
        node = node.body[0]
    if not isinstance(node, ast.FunctionDef):
        return repr(_outline(node))
    body = node.body[1:] if ast.get_docstring(node) is not None else node.body
    return repr(_outline([node.args, *body]))


def _outline(node: Any) -> Any:
    """A syntax tree as plain data. `ast.dump` and `ast.unparse` differ between releases of Python."""
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if isinstance(node, ast.JoinedStr):  # some releases pad an f-string with empty pieces
        return "f", _outline([piece for piece in node.values if getattr(piece, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (k, v) for k, v in ast.iter_fields(node) if k not in ("annotation", "returns") and v not in (None, [])
    ]
    return type(node).__name__, [(name, _outline(value)) for name, value in fields]
