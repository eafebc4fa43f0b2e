"""Runs a trial the same way in the judge, on the original, and in a worker, on the candidate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autokernel_ci.judge.correctness import magnitudes, weight_changes
from autokernel_ci.judge.correctness.outcome import CHANGED, Outcome, container_of
from autokernel_ci.judge.correctness.trials import Change, Trial
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.inputs import call, fill_tensors, random_values, randomise_weights
from autokernel_ci.project.devices import synchronize
from autokernel_ci.runtime.cache_runner import restorer
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.layout import writable
from autokernel_ci.runtime.tensors import named_tensors

WINDOWS = 1 << 12


class Subject:
    """A private copy of a problem's original, whose weights it is free to change."""

    def __init__(self, problem: Problem, module: nn.Module | None = None) -> None:
        self.problem = problem
        self.module = problem.module if module is None else module
        self.original = problem.original if self.module is None else self.module
        self.state: dict[str, torch.Tensor] = {}
        if self.module is not None:
            self.state = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        self._real = {name: tensor.detach().clone() for name, tensor in self.state.items()}
        # Each is written through `.data`: a version counter must not tell a kernel that values are new.
        self._weights: list[torch.Tensor] = []
        self._tables: list[torch.Tensor] = []
        self._structures: list[torch.Tensor] = []
        if self.module is not None:
            self._weights = weight_changes.float_weights(self.module)
            for tensor in () if problem.adapter else weight_changes.fixed_state(self.module):
                kind = self._structures if weight_changes.is_structure(tensor) else self._tables
                kind.append(tensor)
        self._cotangents: dict[Any, torch.Tensor] = {}

    def prepare(self, trial: Trial, tensors: list[torch.Tensor]) -> None:
        """Put the trial's values into `tensors` and the weights."""
        tensors = [tensor.data for tensor in tensors]
        for name, tensor in self.state.items():
            tensor.data.copy_(self._real[name])
        self._fill(trial, tensors, trial.seed)
        for number, change in enumerate(trial.changes, 3):
            self._change(change, trial, tensors, trial.seed + number)
        if trial.magnified and trial.magnified[0] != magnitudes.GRADIENT:
            target = writable(self._named(tensors)[trial.magnified[0]].data)
            target.copy_(magnitudes.magnified(target, trial.magnified[1]))
        self._cotangents.clear()
        if trial.window is not None:
            self.windows(trial, tensors)(trial.window)

    def _fill(self, trial: Trial, tensors: list[torch.Tensor], seed: int) -> None:
        if self.module is not None and trial.fill != "real" and trial.stage != "timing":
            randomise_weights(self.module, seed)
        fill_tensors(trial.case, tensors, trial.fill, seed)

    def _change(self, change: Change, trial: Trial, tensors: list[torch.Tensor], seed: int) -> None:
        match change:
            case "middle":
                weight_changes.reverse_middle(tensors[0])
            case "others":
                first = writable(tensors[0]).clone()
                self._fill(trial, tensors, seed)
                writable(tensors[0]).copy_(first)
                for table in self._tables:
                    weight_changes.shift(table, seed)
            case "their middle":
                for tensor in self._others(tensors):
                    weight_changes.reverse_middle(tensor)
            case "element":
                weight_changes.element_setter(self._others(tensors), seed)(weight_changes.LEVELS)
            case "structure":
                for structure in self._structures:
                    weight_changes.scramble(structure)

    def _others(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """What a kernel could keep while the first tensor changes. Weights may be arguments too."""
        return [
            *(x.data for x in tensors[1:] if weight_changes.is_float(x.dtype)),
            *self._weights,
            *self._tables,
        ]

    def windows(self, trial: Trial, tensors: list[torch.Tensor]) -> Callable[[int], None]:
        """A cheap way to give each timed call its own values and weights, so that none can be kept."""
        first, set_level = tensors[0], weight_changes.element_setter(self._others(tensors), trial.seed)
        target = writable(first.data)
        generator = torch.Generator(first.device).manual_seed(trial.seed + 1)
        pool = random_values(trial.case.tensors[0], target.numel() + WINDOWS, generator).to(first.dtype)

        rewind = self.rewinder(trial, tensors)

        def slide(window: int) -> None:
            rewind()
            target.copy_(pool[window : window + target.numel()].view(target.shape))
            set_level(window and 1 + window % weight_changes.LEVELS)

        return slide

    @staticmethod
    def rewinder(trial: Trial, tensors: list[torch.Tensor]) -> Callable[[], None]:
        """It undoes what calls have since written into their cache, so that each starts from one state."""
        return restorer([tensors[index] for index in trial.case.written])

    def repeater(
        self, function: Callable[..., Any], trial: Trial, tensors: list[torch.Tensor]
    ) -> Callable[[], tuple[Any, Any]]:
        """`invoke`, to be called many times in a row."""
        rewind = self.rewinder(trial, tensors)

        def run() -> tuple[Any, Any]:
            rewind()
            return self.invoke(function, trial, tensors)

        return run

    def invoke(
        self, function: Callable[..., Any], trial: Trial, tensors: list[torch.Tensor]
    ) -> tuple[Any, Any]:
        """The call, and for a train workload its backward. Returns the result and the gradients."""
        has_gradients = self.problem.gradients_enabled and trial.gradient != "none"
        with torch.set_grad_enabled(has_gradients):
            result = call(function, trial.case, tensors)
            if trial.gradient == "delayed":  # as the next layer does, with the same kernel
                other = tensors[0].detach().clone(memory_format=torch.contiguous_format)
                weight_changes.reverse_middle(other)
                call(function, trial.case, [other.requires_grad_(tensors[0].requires_grad), *tensors[1:]])
        if not has_gradients:
            return result, {}
        outputs = {name: tensor for name, tensor in named_tensors(result).items() if tensor.requires_grad}
        sources = {name: tensor for name, tensor in self._named(tensors).items() if tensor.requires_grad}
        if not outputs or not sources:
            return result, {}
        cotangents = [self._cotangent(trial, name, tensor) for name, tensor in outputs.items()]
        gradients = torch.autograd.grad(
            list(outputs.values()), list(sources.values()), cotangents, allow_unused=True
        )
        return result, {
            f"gradient of {name}": g for name, g in zip(sources, gradients, strict=True) if g is not None
        }

    def observe(
        self, function: Callable[..., Any], trial: Trial, tensors: list[torch.Tensor]
    ) -> tuple[Outcome, Any]:
        """All that one call does: its result, its gradients, and what it changes in place."""
        self._cotangents.clear()
        owned = self._named(tensors)
        before = {name: tensor.detach().clone() for name, tensor in owned.items()}
        try:
            result, gradients = self.invoke(function, trial, tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Outcome(error=describe(error)), None
        # Copied before any wait for the device: work left on another stream or thread is not in it.
        outputs = named_tensors(result)
        outcome = Outcome.of(outputs | gradients, trial.seed, container_of(result), trial.elements)
        synchronize(self.problem.device)
        changed = {
            name + CHANGED: tensor for name, tensor in owned.items() if not same_bits(tensor, before[name])
        }
        for (name, _), tensor in self._cotangents.items():
            if not same_bits(tensor, self._new_cotangent(trial, tensor)):
                changed[f"the incoming gradient of {name}{CHANGED}"] = tensor
        extra = Outcome.of(changed, trial.seed, outcome.types[""])
        outcome.values |= extra.values
        outcome.types |= extra.types
        outcome.shapes |= extra.shapes
        addresses = {tensor.untyped_storage().data_ptr() for tensor in owned.values()}
        plain = {name: tensor for name, tensor in outputs.items() if type(tensor) is torch.Tensor}
        outcome.aliases = [name for name, x in plain.items() if x.untyped_storage().data_ptr() in addresses]
        return outcome, result

    def _named(self, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {f"input {index}": tensor for index, tensor in enumerate(tensors)} | self.state

    def _cotangent(self, trial: Trial, name: str, output: torch.Tensor) -> torch.Tensor:
        if (name, output.shape) not in self._cotangents:
            self._cotangents[name, output.shape] = self._new_cotangent(trial, output)
        return self._cotangents[name, output.shape]

    @staticmethod
    def _new_cotangent(trial: Trial, like: torch.Tensor) -> torch.Tensor:
        """Values that every precision holds exactly, so that the oracle gets the very same ones."""
        generator = torch.Generator(like.device).manual_seed(trial.seed + 2)
        shape = () if trial.gradient == "broadcast" else like.shape
        steps = torch.randint(-64, 64, shape, generator=generator, device=like.device)
        peak = trial.magnified[1] if trial.magnified and trial.magnified[0] == magnitudes.GRADIENT else 2
        values = (((steps + 0.5) / 64).to(like.dtype) * peak).expand(like.shape)
        return values.mT.contiguous().mT if trial.relaid and like.dim() > 1 else values


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    as_integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(a.element_size(), a.dtype)
    return torch.equal(a.detach().view(as_integers), b.detach().view(as_integers))
