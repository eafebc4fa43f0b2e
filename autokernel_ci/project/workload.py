"""Builds a workload from its config entry, and runs its step."""

import functools
import itertools
import random
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from autokernel_ci.project.accesses import recording
from autokernel_ci.project.compiled_blocks import CompiledBlocks, take_out_compilation
from autokernel_ci.project.config import Project, WorkloadConfig
from autokernel_ci.project.devices import capture, warm_up_on
from autokernel_ci.project.factories import Inputs, import_factory, unpack, user_code
from autokernel_ci.project.hub_model import build_hub_model
from autokernel_ci.project.module_calls import outermost_calls
from autokernel_ci.project.runs import Run, compiles, replays, with_compile, without_compile
from autokernel_ci.project.step_results import (
    changed_output,
    is_text,
    loss_of,
    named_values,
    sampled,
    tensors_in,
    without_padding,
)
from autokernel_ci.project.training import Training, thinned
from autokernel_ci.runtime.apply import Plan, remove
from autokernel_ci.runtime.device import dtype_name, named_dtype
from autokernel_ci.runtime.errors import BindingWarning, CannotRun
from autokernel_ci.runtime.recipe import Recipe
from autokernel_ci.runtime.tensors import leaves, named_tensors, sample

RESULT_ELEMENTS = 4096


@dataclass
class LoadedWorkload:
    name: str
    config: WorkloadConfig
    device: torch.device
    model: nn.Module
    inputs: list[Inputs]
    user_reset: Callable[[], Any] | None
    # The rest is for a job that is more than a call of `model` which returns tensors.
    call: Callable[..., Any] | None = None  # takes each set of inputs
    blocks: CompiledBlocks = field(default_factory=CompiledBlocks)
    training: Training | None = None
    generators: dict[torch.Generator, torch.Tensor] = field(default_factory=dict)  # of the inputs
    recipe: Recipe | None = None  # that `config.run` and `blocks` stand for

    @property
    def trains(self) -> bool:
        return self.config.step == "train"

    @property
    def autocast(self) -> torch.dtype | None:
        return named_dtype(self.config.autocast) if self.config.autocast else None

    @property
    def _has_two_sequences(self) -> bool:
        """An encoder's mask says nothing of the decoder's outputs, even if they are as long."""
        return bool(getattr(getattr(self.model, "config", None), "is_encoder_decoder", False))

    def reset(self) -> None:
        """Goes before each step, off the clock."""
        if self.trains:
            self.model.zero_grad(set_to_none=True)
            for tensor in leaves(torch.Tensor, self.inputs):
                tensor.grad = None
        if self.training:
            self.training.restore()
        for generator, state in self.generators.items():
            generator.set_state(state)
        if self.user_reset is not None:
            with torch.no_grad():
                self.user_reset()

    def step(self, call: Callable[..., Any] | None = None) -> list[Any]:
        """Each set of inputs in turn, eagerly or through a `compiled` call. Gradients come last."""
        if call is None:
            call = self.model if self.call is None else self.call
        results, earlier = [], dict[str, torch.Tensor]()
        kept = self.training.gradients if self.training else {}
        with torch.set_grad_enabled(self.trains):
            for index, (args, kwargs) in enumerate(self.inputs):
                kept.clear()
                with torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
                    results.append(call(*args, **kwargs))
                if self.trains and not kept:  # else the call has run its own backward
                    loss_of(results[-1], self.name, self.config.outputs).backward()
                elif index + 1 < len(self.inputs):  # and may clear these before the next
                    earlier |= {f"{name} (inputs {index})": thinned(grad) for name, grad in kept.items()}
        weights = self.model.named_parameters() if self.trains else ()
        return [*results, {name: kept.get(name, weight.grad) for name, weight in weights} | earlier]

    def compiled(self, **options: Any) -> Callable[..., Any]:
        """What `step` calls under run = "compile". `options` are those of `torch.compile`."""
        if self.call is None:
            return torch.compile(self.model, **options)
        return self.blocks.around(self.call, **options)

    def run_at(self, modules: Iterable[nn.Module]) -> Run:
        """How these modules run: not compiled, if the user compiled only others."""
        return without_compile(self.config.run) if self.blocks.leave_out(modules) else self.config.run

    def run_with(self, plan: Plan) -> Run:
        """With a recipe of its own, the user's compile line and CUDA graph are gone."""
        return "eager" if any(each.recipe.workload == self.name for each in plan.recipes) else self.config.run

    def runner(self, run: str | None = None) -> Callable[[], list[Any]]:
        """The step, compiled if `run` says so, with the kernels engaged now. `recorded` adds a graph."""
        if compiles(run or self.config.run):
            return functools.partial(self.step, self.compiled())
        return self.step

    def recorded(self, step: Callable[[], list[Any]], pool: Any = None) -> Callable[[], list[Any]]:
        """The step as a replay of a CUDA graph."""
        if self.training and self.training.optimisers:  # `reset` replaces the state that a replay would use
            raise CannotRun(f"workload {self.name}: a step with an optimiser cannot run as a CUDA graph")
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
        gradients = named_tensors(results[-1], "gradient")
        found = dict(gradients)
        for index, result in enumerate(results[:-1]):
            tensors = tensors_in(result) if self.call is None else named_values(result)
            available = {name.partition(".")[0] for name in tensors}
            wanted = set(self.config.outputs or available)
            if not (available or gradients):
                raise CannotRun(
                    f"workload {self.name}: the step returns {type(result).__name__}, which holds nothing "
                    "that can be checked. Return its tensors, NumPy arrays, images, token ids or text"
                )
            if missing := wanted - available:
                raise CannotRun(
                    f"workload {self.name}: `outputs` names {min(missing)!r}, "
                    f"but the model returns {', '.join(sorted(available)) or 'nothing'}"
                )
            if self.config.unread_padding and not self._has_two_sequences:
                tensors = without_padding(tensors, self.inputs[index])
            suffix = f" (inputs {index})" if len(self.inputs) > 1 else ""
            found |= {k + suffix: v for k, v in tensors.items() if k.partition(".")[0] in wanted}
        return found

    def input_sizes(self) -> list[str]:
        """The dtype and shape of each input. Of a job's own call, also its texts' lengths and its numbers."""
        tensors = named_tensors(self.inputs)
        others = {} if self.call is None else named_values(self.inputs)

        def size(name: str, x: torch.Tensor) -> str:
            if name in tensors or (x.dim() and not is_text(name)):
                return f"{dtype_name(x.dtype)}{[x.numel()] if x.is_nested else list(x.shape)}"
            return f"{len(x)}-byte text" if x.dim() else f"{name.rpartition('.')[2]}={x.item():g}"

        return [size(name, x) for name, x in (tensors | others).items()]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@recording()
def load_workload(
    project: Project, name: str, device: torch.device, is_known: bool = False
) -> LoadedWorkload:
    """The user's model with no kernels in it, after a step. Each process gets the same weights.

    If the factory has compiled any module, the workload's `run` in `project` becomes one that compiles.
    One that `is_known` has been loaded before in this run, so its step is not tried for whether it repeats.
    """
    config = project.config.workloads[name]
    if replays(config.run) and device.type != "cuda":
        raise CannotRun(f'workload {name} has run = "{config.run}", which needs a GPU')
    factory = None if config.factory is None else import_factory(config.factory, project.folder)
    seed_everything(0)
    source = f"the factory {config.factory}" if factory else f"loading {config.model}"
    with user_code(f"workload {name}: {source}", project.folder), warnings.catch_warnings():
        warnings.simplefilter("ignore", BindingWarning)
        built = factory(device) if factory else build_hub_model(config, project.folder, device)
    model, inputs, reset, call = unpack(built, f"workload {name}: {config.factory}", device)
    plain, blocks = take_out_compilation(model)
    if blocks.own:
        call = model if call is None else call
        config = project.config.workloads[name] = config.model_copy(update={"run": with_compile(config.run)})
    workload = LoadedWorkload(name, config, device, remove(plain), inputs, reset, call, blocks)
    if not (workload.trains and factory):  # a factory that trains with modules in eval mode meant it
        plain.train(workload.trains)
    if call is not None:
        workload.training = Training(plain) if workload.trains else None
        workload.generators = {each: each.get_state() for each in leaves(torch.Generator, inputs)}
    with user_code(f"workload {name}: reset()", project.folder):
        workload.reset()
    with user_code(f"workload {name}: the {'model' if call is None else 'step'}", project.folder):
        _take_first_steps(workload, is_known)
    return workload


def _take_first_steps(workload: LoadedWorkload, is_known: bool) -> None:
    """A model that returns tensors takes one. Any other job also shows what it calls, and that it repeats."""
    if workload.call is not None:
        seed_everything(0)
    results = workload.step()
    if workload.call is None and not all(map(named_tensors, results[:-1])):
        workload.call = workload.model  # which may return arrays or text
    outputs = workload.outputs(results)
    if workload.call is None:
        return
    first = sampled(outputs)
    del results, outputs
    if workload.training:
        workload.training.settle()

    second, called, _ = _watched_step(workload, ())
    if not called:
        raise CannotRun(
            f"workload {workload.name}: the step runs no module of its model, so no kernel could take part "
            "in it. Give as the Workload's model the modules that the step calls"
        )
    workload.blocks.modules = workload.blocks.modules or called
    if is_known:
        return
    dtypes = {weight.dtype for weight in workload.model.parameters()} | {workload.autocast or torch.float32}
    # The first step may differ in good faith, since it sets things up.
    if changed_output(first, second, dtypes) and (output := _why_not_repeating(workload, called, dtypes)):
        raise CannotRun(
            f"workload {workload.name}: the step does not repeat under a seed: {output} differs between two "
            "runs. Take randomness from torch's, NumPy's or Python's global generator, give a reset() if a "
            "step changes state, and return no times or dates"
        )


def _watched_step(
    workload: LoadedWorkload, modules: Collection[nn.Module]
) -> tuple[dict[str, torch.Tensor], list[nn.Module], list[torch.Tensor]]:
    """Its outputs, the outermost modules that it called, and a sample of each result of these `modules`."""
    results: list[torch.Tensor] = []

    def note(module: nn.Module, result: Any) -> None:
        floats = (
            (x for x in named_tensors(result).values() if x.is_floating_point()) if module in modules else ()
        )
        results.extend(sample(x, RESULT_ELEMENTS) for x in itertools.islice(floats, 1))

    workload.reset()
    seed_everything(0)
    with outermost_calls(workload.model, note) as called:
        outputs = sampled(workload.outputs(workload.step()))
    return outputs, list(called), results


def _why_not_repeating(
    workload: LoadedWorkload, modules: Collection[nn.Module], dtypes: set[torch.dtype]
) -> str:
    """The output that differs between two steps, unless it all began with rounding inside the model.

    Some GPU kernels add in another order each time, and that can tip a near-tie between two tokens.
    """
    (first, _, before), (second, _, after) = (_watched_step(workload, modules) for _ in range(2))
    pairs = zip(before, after, strict=False)
    start = next(((a, b) for a, b in pairs if not torch.equal(a.nan_to_num(), b.nan_to_num())), None)
    is_rounding = start is not None and not changed_output({"result": start[0]}, {"result": start[1]}, dtypes)
    output = changed_output(first, second, dtypes)
    return (
        "" if output and is_rounding and not first.get(output, torch.empty(0)).is_floating_point() else output
    )
