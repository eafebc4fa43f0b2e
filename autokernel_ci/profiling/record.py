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

from autokernel_ci.profiling import cache_records
from autokernel_ci.profiling.cases import MAX_CASES, Case, NotReplayable, describe_call, with_samples
from autokernel_ci.profiling.snapshots import Snapshot, snapshot
from autokernel_ci.profiling.watch import Place, watching
from autokernel_ci.project.devices import uncompiled
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.cache_calls import RETURNS_CACHE, Key, arguments, holds, is_packed, with_arguments
from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.fingerprint import settings
from autokernel_ci.runtime.objects import FUNCTION, slot_for
from autokernel_ci.runtime.tensors import count_bytes, leaves, named_tensors

_MAX_CACHE_CASES = 64  # while a step runs: the long ones come last, and their counts are not yet known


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
    room: int = MAX_CASES

    def add(self, case: Case) -> None:
        known = self.cases.get(_key(case))
        if known is not None:
            # The recorder has chosen the call that stands for a cache's bucket.
            kept = case if self.room > MAX_CASES and case.takes_cache else known
            self.cases[_key(case)] = replace(kept, count=known.count + case.count)
        elif self.has_room_for(case):
            if len(self.cases) == self.room:
                del self.cases[_key(min(self.cases.values(), key=cost))]
            self.cases[_key(case)] = case

    def has_room_for(self, case: Case) -> bool:
        """At the cap, a new case takes the place of a cheaper one."""
        return len(self.cases) < self.room or cost(case) > min(map(cost, self.cases.values()))


def cost(case: Case) -> int:
    return case.count * sum(spec.numel for spec in case.tensors)


def _key(case: Case) -> str:
    if case.takes_cache:
        return cache_records.bucket_key(case)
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


@dataclass
class _Running:
    """A call that has not yet returned."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    autocast: torch.dtype | None
    objects: dict[Key, Snapshot]  # those that hold no tensor: configs, functions, and caches that are empty
    packed: dict[Key, Any]  # the objects as caches, or else the NotReplayable that says why not
    case: Case | None = None


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.meter = _Meter()
        self.recordings: dict[Place, Recording] = defaultdict(Recording)
        self.starts: list[tuple[float, int]] = []
        self._running: list[_Running] = []
        self.selectors: dict[Place, str | None] = {}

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
        given = arguments(args, kwargs)
        objects = {key: before for key, value in given.items() if (before := snapshot(value))}
        slots = {key: slot for key, value in given.items() if (slot := slot_for(value))}
        packed = {key: self._pack(place, given[key]) for key, slot in slots.items() if slot.kind != FUNCTION}
        self._running.append(call := _Running(args, kwargs, autocast, objects, packed))
        call.case = self._case(recording, call)
        self.meter.flops = flops  # sampling is not the model's work
        self.starts.append((flops, self.meter.draws))

    def _pack(self, place: Place, value: Any) -> tuple[Any, ...] | NotReplayable:
        if place not in self.selectors:
            layers = [] if place.references else [*place.modules.values()]
            self.selectors[place] = cache_records.selector_of(layers)
        try:
            return cache_records.pack(value, place, self.selectors[place], self.device)
        except NotReplayable as error:
            return error

    def _case(self, recording: Recording, call: _Running) -> Case | None:
        """With samples, if it is to be kept. None if the call cannot be replayed."""
        caches = {key: packed for key, packed in call.packed.items() if key not in call.objects}
        args, kwargs = with_arguments(call.args, call.kwargs, caches)
        own, tensors = leaves(torch.Tensor, (call.args, call.kwargs)), leaves(torch.Tensor, (args, kwargs))
        try:
            if errors := [packed for packed in caches.values() if not is_packed(packed)]:
                raise errors[0]
            case = describe_call(args, kwargs, call.autocast, objects=True)
            if not own or any(tensor.device != self.device for tensor in own):
                raise NotReplayable(f"it takes no tensor, or one that is not on {self.device}")
            if tensors[0] is not own[0]:
                raise NotReplayable("it takes a cache before its first tensor")
        except NotReplayable as error:
            recording.obstacle = str(error)
            return None
        if any(tensor.device != self.device for tensor in tensors):  # a cache may move at its first call
            return None
        known = recording.cases.get(_key(case))
        if caches:
            recording.room = _MAX_CACHE_CASES
        if caches and known:
            if cache_records.extent(case) <= cache_records.extent(known):
                return replace(cache_records.with_positions(known, tensors), count=1)
        elif known or not recording.has_room_for(case):
            return case
        return with_samples(case, tensors)

    def leave(self, place: Place, result: Any) -> None:
        recording, (flops, draws) = self.recordings[place], self.starts.pop()
        recording.flops += self.meter.flops - flops
        recording.bytes += count_bytes(result)
        call, spent = self._running.pop(), self.meter.flops
        given = arguments(call.args, call.kwargs)
        after = {key: snapshot(given[key]) for key in call.objects}
        if filled := [key for key in call.objects if after[key] is None and key in call.packed]:
            call.objects = {key: before for key, before in call.objects.items() if key not in filled}
            call.case = self._case(recording, call)
        self.meter.flops = spent
        if call.case:
            recording.add(call.case)
        caches = [key for key in call.packed if key not in call.objects]
        recording.bytes += sum(
            count_bytes(call.packed[key][1:]) for key in caches if is_packed(call.packed[key])
        )
        changed = [before.slot.kind for key, before in call.objects.items() if after[key] != before]
        if any(holds(result, given[key]) for key in caches):
            recording.obstacle = RETURNS_CACHE
        elif changed:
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
        if not (recording.cases or recording.obstacle):
            recording.obstacle = f"its cache holds a tensor that is not on {workload.device}"
        if recorder.selectors.get(place) and any(case.takes_cache for case in recording.cases.values()):
            place.original = cache_records.judged_layer(place)
        if place.original in around_compiled:
            recording.obstacle = "it holds a block that you compiled"
        if isinstance(place.original, nn.Module) and not changed.isdisjoint(place.original.modules()):
            recording.obstacle = "a call changes its attributes, and that state cannot be restored"
    return dict(recorder.recordings)
