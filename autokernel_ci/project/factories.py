"""Imports a workload's factory, and brings the forms that it may return into one."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.runtime.holders import as_module
from autokernel_ci.runtime.tensors import named_tensors
from autokernel_ci.runtime.workload import Workload

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Unpacked(NamedTuple):
    model: nn.Module
    inputs: list[Inputs]
    reset: Callable[[], Any] | None
    call: Callable[..., Any] | None  # None: the model itself


def unpack(built: Any, where: str, device: torch.device) -> Unpacked:
    """`where` names the workload and its factory, for errors."""
    # Where the gate measures autokernel-ci itself, the factory has its own copy of the class.
    if any(kind.__module__ == Workload.__module__ for kind in type(built).__mro__):
        held, step, given, reset = built.model, built.step or built.model, built.inputs, built.reset
        if not callable(step):
            raise CannotRun(f"{where}: the Workload's step must be a function, not {type(step).__name__}")
        if reset is not None and not callable(reset):
            raise CannotRun(f"{where}: the Workload's reset must be a function, not {type(reset).__name__}")
    elif isinstance(built, (tuple, list)) and len(built) in (2, 3) and callable(built[0]):
        held, step, given, reset = built[0], built[0], built[1], built[2] if len(built) == 3 else None
        if reset is not None and not callable(reset):
            raise CannotRun(f"{where}: the third item must be a function, not {type(reset).__name__}")
    else:
        raise CannotRun(
            f"{where} must return (model, inputs) or (model, inputs, reset), with an nn.Module first or "
            "one of its methods, or else an autokernel_ci.Workload"
        )
    if (model := as_module(held)) is None:
        raise CannotRun(
            f"{where}: its {type(held).__name__} holds no module. Return "
            "autokernel_ci.Workload(model=..., step=..., inputs=...), where model is an nn.Module, or an "
            "object or dict that holds those that the step runs"
        )
    inputs = _inputs(given, where)
    tensors = [*model.parameters(), *named_tensors(inputs).values()]
    if tensors and all(tensor.device != device for tensor in tensors):
        raise CannotRun(f"{where} was given {device} but built its model on {tensors[0].device}")
    return Unpacked(model, inputs, reset, None if step is model else _by_name(step))


def _inputs(given: Any, where: str) -> list[Inputs]:
    if isinstance(given, list) and not given:
        raise CannotRun(f"{where}: the list of inputs is empty")
    inputs: list[Inputs] = []
    for item in given if isinstance(given, list) else [given]:
        if not isinstance(item, (tuple, Mapping)):
            raise CannotRun(
                f"{where}: inputs must be a tuple of arguments, a dict of keywords, or a list of either, "
                f"not {type(item).__name__}. One {'text' if isinstance(item, str) else 'tensor'} "
                "goes in as (x,)"
            )
        inputs.append((item, {}) if isinstance(item, tuple) else ((), dict(item)))
    return inputs


def _by_name(step: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method is looked up on each call, since one that was taken before `apply` would bypass it."""
    if not inspect.ismethod(step):
        return step
    owner = step.__self__
    # A decorator may have given the function another name than its class has for it.
    aliases = (k for kind in type(owner).__mro__ for k, value in vars(kind).items() if value is step.__func__)
    name = next((name for name in (step.__name__, *aliases) if getattr(owner, name, None) == step), None)
    if name is None:  # a parent's method that the class overrides
        return step
    return lambda *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def import_factory(factory: str, folder: Path) -> Callable[[torch.device], Any]:
    source, _, name = factory.rpartition(":")
    search, module_name, path = folder, source, None
    if source.endswith(".py"):
        path = (folder / source.replace("\\", "/")).resolve()
        if not path.is_file():
            raise CannotRun(f"factory {factory}: there is no file {source}")
        if "." in path.stem:
            raise CannotRun(f"factory {factory}: Python cannot import a file that has a dot in its name")
        search = path.parent
        while (search / "__init__.py").is_file():
            search = search.parent
        module_name = ".".join(path.relative_to(search).with_suffix("").parts)
    for entry in (folder / "src", folder, search):
        if entry.is_dir() and str(entry) not in sys.path:
            sys.path.insert(0, str(entry))
    with user_code(f"factory {factory}: importing {source}", folder):
        module = importlib.import_module(module_name)
    if path is not None and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise CannotRun(f"factory {factory}: another module is already named {module_name}; rename the file")
    if not callable(getattr(module, name, None)):
        raise CannotRun(f"factory {factory}: {source} has no function named {name}")
    return getattr(module, name)


@contextmanager
def user_code(what: str, folder: Path) -> Iterator[None]:
    """Turns an exception from the user's code into a message with its place."""
    try:
        yield
    except CannotRun:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame, folder)]
        place = f" ({Path(frames[-1].filename).relative_to(folder)}:{frames[-1].lineno})" if frames else ""
        raise CannotRun(f"{what} raised {describe(error)}{place}") from error


def _is_users(frame: traceback.FrameSummary, folder: Path) -> bool:
    path = Path(frame.filename)
    return path.is_relative_to(folder) and not {"site-packages", "autokernel_ci"} & set(path.parts)
