"""For a training step that may run its own backward and optimiser: where it starts, and its gradients."""

import copy
import functools
import gc
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Training:
    """Make it before the first step, and `settle` it after that step."""

    def __init__(self, model: nn.Module) -> None:
        self.gradients: dict[str, torch.Tensor] = {}  # of the latest backward, which `zero_grad` leaves here
        self._model, self._copies_gradients = model, False
        self.optimisers, others = _optimisers_of(model)
        self._states = [(part, copy.deepcopy(part.state_dict())) for part in [*self.optimisers, *others]]
        optimised = [weight for optimiser in self.optimisers for weight in _weights_of(optimiser)]
        tensors = dict.fromkeys([*model.parameters(), *model.buffers(), *optimised])
        # On the host, so that the device's memory is as the user has it.
        self._start = {tensor: tensor.detach().to("cpu", copy=True) for tensor in tensors}
        self._made_by_step: list[Optimizer] = []
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(functools.partial(self._keep, name))

    def _keep(self, name: str, weight: Any) -> None:
        self.gradients[name] = weight.grad.clone() if self._copies_gradients else weight.grad

    def settle(self) -> None:
        """Forgets the tensors that the step left alone, unless an optimiser may move them in a later one."""
        self._made_by_step = [new for new in _optimisers_of(self._model)[0] if new not in self.optimisers]
        self.optimisers += self._made_by_step
        optimised = {weight for optimiser in self.optimisers for weight in _weights_of(optimiser)}
        self._start = {
            tensor: start
            for tensor, start in self._start.items()
            if tensor.shape == start.shape and (tensor in optimised or not torch.equal(tensor.cpu(), start))
        }
        # `zero_grad(set_to_none=False)` has wiped the very tensors that were kept.
        self._copies_gradients = not any(gradient.any() for gradient in self.gradients.values())

    def starting_weights(self) -> list[torch.Tensor]:
        """The copies that `restore` writes into the parameters."""
        return [start for tensor, start in self._start.items() if isinstance(tensor, nn.Parameter)]

    @torch.no_grad()
    def restore(self) -> None:
        self.gradients.clear()
        for tensor, start in self._start.items():
            tensor.copy_(start)
            tensor.grad = None
        for part, state in self._states:
            part.load_state_dict(copy.deepcopy(state))
        for optimiser in self._made_by_step:
            optimiser.state.clear()


def thinned(gradient: torch.Tensor) -> torch.Tensor:
    """Some thousand of its values. This is on the clock, so it is a single small copy."""
    values = gradient.to_dense().flatten()
    return values[:: values.numel() // 4096 | 1].clone()


def _weights_of(optimiser: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]


def _optimisers_of(model: nn.Module) -> tuple[list[Optimizer], list[Any]]:
    """Then their schedulers, and the loss scalers. A step holds them in its closure, so all are looked at."""
    alive = gc.get_objects()
    kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, (Optimizer, LRScheduler, GradScaler))}
    found = [item for item in alive if type(item) in kinds]
    weights = set(model.parameters())
    ours = [item for item in found if isinstance(item, Optimizer) and weights.intersection(_weights_of(item))]
    others = [x for x in found if isinstance(x, GradScaler) or vars(x).get("optimizer") in ours]
    # accelerate's wrapper is an Optimizer too, whose state is that of the one inside it.
    own = [optimiser for optimiser in ours if "state" in vars(optimiser)]
    return own, [part for part in others if not isinstance(part, Optimizer)]
