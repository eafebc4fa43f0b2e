"""Records, in one step, the cases that each place gets and the work that each case is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import set_checkpoint_early_stop
from torch.utils.flop_counter import flop_registry

from autokernel_ci.profiling.cases import MAX_CASES, Case, NotReplayable, describe_call, with_samples
from autokernel_ci.profiling.snapshots import Snapshot, snapshot
from autokernel_ci.profiling.watch import Place, watching
from autokernel_ci.project.devices import uncompiled
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.fingerprint import settings
from autokernel_ci.runtime.tensors import count_bytes, leaves, named_tensors


@dataclass
class Recording:
    calls: int = 0
    replays: int = 0  # those of the calls that a checkpoint's backward made
    flops: float = 0  # of all calls
    bytes: float = 0  # inputs, weights and outputs, once each a call
    dtype: torch.dtype | None = None  # the precision that it works in
    cases: dict[str, Case] = field(default_factory=dict)
    trains: bool = False  # whether a call needs a gradient
    obstacle: str = ""  # why its calls cannot be replayed

    def add(self, case: Case) -> None:
        known = self.cases.get(_key(case))
        if known is not None:
            self.cases[_key(case)] = replace(known, count=known.count + case.count)
        elif self.has_room_for(case):
            if len(self.cases) == MAX_CASES:
                del self.cases[_key(min(self.cases.values(), key=cost))]
            self.cases[_key(case)] = case

    def has_room_for(self, case: Case) -> bool:
        """At the cap, a new case takes the place of a cheaper one."""
        return len(self.cases) < MAX_CASES or cost(case) > min(map(cost, self.cases.values()))


def cost(case: Case) -> int:
    return case.count * sum(spec.numel for spec in case.tensors)


def _key(case: Case) -> str:
    return repr((case.args, case.kwargs, case.autocast))


class _Meter(TorchDispatchMode):
    """Counts FLOPs: exactly for products, convolutions and attention, and one an element for the rest."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        self.draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):  # such as flex_attention, whose functions are opaque
            return func(*args, **kwargs)
        random = torch.Tag.nondeterministic_seeded in func.tags
        state = _random_state() if random else None
        result = func(*args, **kwargs)
        self.draws += random and state != _random_state()
        if any(tensor.is_nested for tensor in leaves(torch.Tensor, args)):  # the formulas need a shape
            return result
        if func.__name__.startswith("_scaled_dot_product"):  # torch's formula rejects grouped heads
            backward = "backward" in func.__name__
            self.flops += (10 if backward else 4) * args[backward].numel() * args[backward + 1].shape[-2]
        elif func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        elif not func.is_view:
            self.flops += sum(tensor.numel() for tensor in leaves(torch.Tensor, result)[:1])
        return result


def _random_state() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [state.numpy().tobytes() for state in states]


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.meter = _Meter()
        self.recordings: dict[Place, Recording] = defaultdict(Recording)
        self.starts: list[tuple[float, int]] = []
        self._objects: list[list[tuple[Any, Snapshot]]] = []  # of each call that is running, as it got them

    def enter(self, place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        recording, flops = self.recordings[place], self.meter.flops
        weights = list(place.original.parameters()) if isinstance(place.original, nn.Module) else []
        tensors = leaves(torch.Tensor, (args, kwargs))
        autocast = autocast_dtype(self.device.type)
        recording.calls += 1
        recording.replays += torch._C._current_graph_task_id() >= 0
        recording.trains |= torch.is_grad_enabled() and any(x.requires_grad for x in [*tensors, *weights])
        recording.bytes += count_bytes([*tensors, *weights])
        floats = [tensor.dtype for tensor in [*tensors, *weights] if tensor.is_floating_point()]
        recording.dtype = recording.dtype or autocast or next(iter(floats), None)
        try:
            case = describe_call(args, kwargs, autocast, objects=True)
            if not tensors or any(tensor.device != self.device for tensor in tensors):
                raise NotReplayable(f"it takes no tensor, or one that is not on {self.device}")
            is_new = _key(case) not in recording.cases and recording.has_room_for(case)
            recording.add(with_samples(case, tensors) if is_new else case)
        except NotReplayable as error:
            recording.obstacle = str(error)
        self.meter.flops = flops  # sampling is not the model's work
        self._objects.append([(x, before) for x in (*args, *kwargs.values()) if (before := snapshot(x))])
        self.starts.append((flops, self.meter.draws))

    def leave(self, place: Place, result: Any) -> None:
        recording, (flops, draws) = self.recordings[place], self.starts.pop()
        recording.flops += self.meter.flops - flops
        recording.bytes += count_bytes(result)
        changed = [before.slot.kind for value, before in self._objects.pop() if snapshot(value) != before]
        if changed:
            recording.obstacle = f"it changes the {changed[0]} that it takes, and that cannot be restored"
        elif self.meter.draws > draws:
            recording.obstacle = "it draws random numbers, as active dropout does"
        elif not named_tensors(result):
            recording.obstacle = recording.obstacle or "it returns no tensor"


def record(workload: LoadedWorkload, places: Sequence[Place]) -> dict[Place, Recording]:
    recorder = Recorder(workload.device)
    workload.reset()
    before = {module: settings(module) for module in workload.model.modules()}
    # A checkpoint's replay would end with an exception, in the middle of the block's last call.
    with watching(places, recorder), uncompiled(), recorder.meter, set_checkpoint_early_stop(False):
        workload.step()
    changed = {module for module, values in before.items() if values != settings(module)}
    around_compiled = workload.blocks.holders(before)
    for place, recording in recorder.recordings.items():
        if place.original in around_compiled:
            recording.obstacle = "it holds a block that you compiled"
        if isinstance(place.original, nn.Module) and not changed.isdisjoint(place.original.modules()):
            recording.obstacle = "a call changes its attributes, and that state cannot be restored"
    return dict(recorder.recordings)
