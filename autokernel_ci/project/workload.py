"""Builds a workload from its config entry, and runs its step."""

import functools
import importlib
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from autokernel_ci.project.accesses import recording
from autokernel_ci.project.config import Project, WorkloadConfig
from autokernel_ci.project.devices import capture, warm_up_on
from autokernel_ci.project.hub_model import build_hub_model
from autokernel_ci.project.runs import compiles, replays
from autokernel_ci.runtime.apply import remove
from autokernel_ci.runtime.device import named_dtype
from autokernel_ci.runtime.errors import BindingWarning, CannotRun, describe
from autokernel_ci.runtime.tensors import leaves, named_tensors

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class LoadedWorkload:
    name: str
    config: WorkloadConfig
    device: torch.device
    model: nn.Module
    inputs: list[Inputs]
    user_reset: Callable[[], Any] | None

    @property
    def trains(self) -> bool:
        return self.config.step == "train"

    @property
    def autocast(self) -> torch.dtype | None:
        return named_dtype(self.config.autocast) if self.config.autocast else None

    def reset(self) -> None:
        """Goes before each step, off the clock."""
        if self.trains:
            self.model.zero_grad(set_to_none=True)
            for tensor in leaves(torch.Tensor, self.inputs):
                tensor.grad = None
        if self.user_reset is not None:
            with torch.no_grad():
                self.user_reset()

    def step(self, model: Callable[..., Any] | None = None) -> list[Any]:
        """Each set of inputs in turn, eagerly or through a compiled `model`. Gradients come last."""
        forward = self.model if model is None else model
        results = []
        with torch.set_grad_enabled(self.trains):
            for args, kwargs in self.inputs:
                with torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
                    results.append(forward(*args, **kwargs))
                if self.trains:
                    self._loss(results[-1]).backward()
        gradients = (
            {name: weight.grad for name, weight in self.model.named_parameters()} if self.trains else {}
        )
        return [*results, gradients]

    def runner(self, run: str | None = None) -> Callable[[], list[Any]]:
        """The step, compiled if `run` says so, with the kernels engaged now. `recorded` adds a graph."""
        if compiles(run or self.config.run):
            return functools.partial(self.step, torch.compile(self.model))
        return self.step

    def recorded(self, step: Callable[[], list[Any]], pool: Any = None) -> Callable[[], list[Any]]:
        """The step as a replay of a CUDA graph."""
        stream = torch.cuda.Stream()
        for _ in range(2):
            self.reset()
            warm_up_on(stream, step)
        self.reset()
        graph, results = capture(step, pool, stream)

        def replay() -> list[Any]:
            graph.replay()
            return results

        return replay

    def outputs(self, results: list[Any]) -> dict[str, torch.Tensor]:
        """What the caller reads from a step, by name."""
        found = named_tensors(results[-1], "gradient")
        for index, result in enumerate(results[:-1]):
            tensors = named_tensors(result)
            available = {name.partition(".")[0] for name in tensors}
            wanted = set(self.config.outputs or available)
            if not available:
                raise CannotRun(f"workload {self.name}: the model returns no tensor to check")
            if missing := wanted - available:
                raise CannotRun(
                    f"workload {self.name}: `outputs` names {min(missing)!r}, "
                    f"but the model returns {', '.join(sorted(available))}"
                )
            suffix = f" (inputs {index})" if len(self.inputs) > 1 else ""
            found |= {k + suffix: v for k, v in tensors.items() if k.partition(".")[0] in wanted}
        return found

    def _loss(self, result: Any) -> torch.Tensor:
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        if isinstance(loss, (tuple, list)):
            loss = self._only_scalar(loss)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = "; its loss is None, so the inputs may lack labels" * (loss is None)
            raise CannotRun(
                f"workload {self.name}: a train step needs a scalar result, or one that holds a loss{found}"
            )
        if not loss.requires_grad:
            raise CannotRun(f"workload {self.name}: the loss depends on no weight that requires a gradient")
        return loss

    def _only_scalar(self, result: Sequence[Any]) -> torch.Tensor | None:
        """The loss of a result such as `(logits, loss)`. Of several scalars, `outputs` must name one."""
        scalars = {
            name: tensor
            for name, tensor in named_tensors(result).items()
            if tensor.numel() == 1 and tensor.requires_grad
        }
        named = [name for name in scalars if name.partition(".")[0] in (self.config.outputs or ())]
        if len(choices := named or list(scalars)) > 1:
            raise CannotRun(
                f"workload {self.name}: the loss could be output {' or '.join(choices)}; "
                "name only one of them in `outputs`, or return the loss alone"
            )
        return scalars[choices[0]] if choices else None


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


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


@recording()
def load_workload(project: Project, name: str, device: torch.device) -> LoadedWorkload:
    """The user's model with no kernels in it, after one step. Each process gets the same weights."""
    config = project.config.workloads[name]
    if replays(config.run) and device.type != "cuda":
        raise CannotRun(f'workload {name} has run = "{config.run}", which needs a GPU')
    factory = None if config.factory is None else import_factory(config.factory, project.folder)
    seed_everything(0)
    source = f"the factory {config.factory}" if factory else f"loading {config.model}"
    with user_code(f"workload {name}: {source}", project.folder), warnings.catch_warnings():
        warnings.simplefilter("ignore", BindingWarning)
        built = factory(device) if factory else build_hub_model(config, project.folder, device)
    workload = _unpack(built, name, config, device)
    remove(workload.model)
    if not (workload.trains and factory):  # a factory that trains with modules in eval mode meant it
        workload.model.train(workload.trains)
    with user_code(f"workload {name}: reset()", project.folder):
        workload.reset()
    with user_code(f"workload {name}: the model", project.folder):
        workload.outputs(workload.step())
    return workload


def _unpack(built: Any, name: str, config: WorkloadConfig, device: torch.device) -> LoadedWorkload:
    where = f"workload {name}: {config.factory}"
    if (
        not isinstance(built, (tuple, list))
        or len(built) not in (2, 3)
        or not isinstance(built[0], nn.Module)
    ):
        raise CannotRun(
            f"{where} must return (model, inputs) or (model, inputs, reset), with an nn.Module first"
        )
    model, given, reset = built[0], built[1], built[2] if len(built) == 3 else None
    if any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in model.modules()):
        raise CannotRun(f'{where} returns a compiled model. Return the plain one, and set run = "compile"')
    if reset is not None and not callable(reset):
        raise CannotRun(f"{where}: the third item must be a function, not {type(reset).__name__}")
    if isinstance(given, list) and not given:
        raise CannotRun(f"{where}: the list of inputs is empty")
    inputs: list[Inputs] = []
    for item in given if isinstance(given, list) else [given]:
        if not isinstance(item, (tuple, Mapping)):
            raise CannotRun(
                f"{where}: inputs must be a tuple of arguments, a dict of keywords, or a list of either, "
                f"not {type(item).__name__}. One tensor goes in as (x,)"
            )
        inputs.append((item, {}) if isinstance(item, tuple) else ((), dict(item)))
    tensors = [*model.parameters(), *named_tensors(inputs).values()]
    if tensors and all(tensor.device != device for tensor in tensors):
        raise CannotRun(f"{where} was given {device} but built its model on {tensors[0].device}")
    return LoadedWorkload(name, config, device, model, inputs, reset)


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
