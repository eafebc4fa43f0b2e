"""Replays compiled code as CUDA graphs, one for each size that repeats.

A graph sits behind Dynamo's guards, so whatever makes the code compile anew also leaves the graph behind.
The call's own tensors are copied into it. All others, such as weights and caches, are read where they lie,
and a graph is used only while they lie at the same addresses. Results are copied out.

Checking the guards takes the host longer than a small model's launch. So a graph with no effects starts
first, on the guess that this call is like the last. If the guess was wrong, its results are never read.
"""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.utils.hooks import RemovableHandle

from autokernel_ci.runtime.graph import written_inputs
from autokernel_ci.runtime.recipes import threads
from autokernel_ci.runtime.tensors import leaves

MOST_GRAPHS = 32  # for one recipe, besides one for each of its modules
MOST_SIGHTINGS = 4096  # that are remembered
MEMORY_SHARE = 1 / 8  # of the device's. Once a recipe's graphs have taken this, no more are captured
_address = torch.Tensor.data_ptr


@dataclass
class _Roles:
    """Of a graph's inputs, by their positions."""

    copied: list[int]
    read: list[int]  # where they lie
    written: list[int]  # these are among those that are read
    numbers: list[int]


@dataclass
class _Replay:
    graph: "torch.cuda.CUDAGraph"
    inputs: list[torch.Tensor]  # which the call's tensors are copied into
    outputs: Sequence[Any]
    nbytes: int  # of the inputs

    def start(self, tensors: Sequence[torch.Tensor]) -> None:
        for own, given in zip(self.inputs, tensors, strict=True):
            own.copy_(given)
        self.graph.replay()

    def results(self) -> list[Any]:
        """With their strides, and sharing memory where they did."""
        copies: dict[int, torch.UntypedStorage] = {}

        def copied(output: torch.Tensor) -> torch.Tensor:
            storage = output.untyped_storage()
            if storage._cdata not in copies:
                copies[storage._cdata] = storage.clone()
            place = output.storage_offset(), output.shape, output.stride()
            return output.new_empty(0).set_(copies[storage._cdata], *place)

        return [copied(x) if isinstance(x, torch.Tensor) else x for x in self.outputs]


@dataclass
class _Guess:
    """A module's last replay, with what must hold for it to start safely."""

    replay: _Replay
    positions: list[int]  # of the copied tensors, among the call's
    form: Hashable  # of the call's arguments
    read: list[weakref.ref[torch.Tensor]]
    addresses: list[int]
    hooks: int = field(default_factory=lambda: RemovableHandle.next_id)  # how many have ever been registered


@dataclass
class _Call:
    form: Hashable
    tensors: list[torch.Tensor]
    started: tuple[_Replay, list[int]] | None = None  # with the ids of the tensors that were copied in
    guess: _Guess | None = None


@dataclass
class Graphs:
    """The graphs of one recipe. They share their memory, so the caller lets one thread in at a time."""

    _replays: "OrderedDict[Hashable, _Replay]" = field(default_factory=OrderedDict)
    _sightings: "OrderedDict[Hashable, int]" = field(default_factory=OrderedDict)
    _guesses: "weakref.WeakKeyDictionary[Any, _Guess | None]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _call: _Call | None = None
    _device: torch.device | None = None
    _pool: Any = None
    _stream: Any = None  # of the last replay
    _capture_stream: Any = None
    pool_bytes: int = 0
    _evictions: int = 0
    replayed: int = 0

    @contextlib.contextmanager
    def call(self, place: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
        """Around one call of a module, which `place` stands for."""
        call = self._call = _Call(_form((args, kwargs)), leaves(torch.Tensor, (args, kwargs)))
        if (guess := self._guesses.get(place)) and _fits(guess, call.form):
            copied = [call.tensors[position] for position in guess.positions]
            self._start(guess.replay, copied)
            call.started = guess.replay, list(map(id, copied))
        try:
            yield
        finally:
            self._guesses[place], self._call = call.guess, None

    def prepare(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[Any], Any] | None:
        """Before the graph is compiled: what will wrap its compiled code. None if it cannot be captured."""
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        self._device = self._device or next((x.device for x in tensors if x.is_cuda), None)
        if not tensors or not all(_is_plain(x) and x.device == self._device for x in tensors):
            return None
        if any(map(_needs_host, module.graph.nodes)):
            return None
        written = written_inputs(module.graph)
        return lambda compiled: _Captured(weakref.proxy(self), compiled, written)

    def run(self, code: "_Captured", roles: _Roles, inputs: Sequence[Any]) -> Any:
        assert self._call is not None
        call = self._call
        copied, read, numbers = (
            [inputs[i] for i in each] for each in (roles.copied, roles.read, roles.numbers)
        )
        addresses = list(map(_address, read))
        key = (code, *addresses, *numbers, *map(_kind, copied))
        if (replay := self._replays.get(key)) is None:
            call.started = None
            if not self._is_worth_capturing(key) or not (replay := self._capture(code, inputs, roles, key)):
                return code.compiled(*inputs)
        self._replays.move_to_end(key)
        if call.started is None or call.started[0] is not replay or call.started[1] != list(map(id, copied)):
            self._start(replay, copied)
        self.replayed += 1
        if roles.written:
            torch.autograd.graph.increment_version([inputs[index] for index in roles.written])
        elif (own := {id(x): index for index, x in enumerate(call.tensors)}).keys() >= set(map(id, copied)):
            positions = [own[id(x)] for x in copied]
            call.guess = _Guess(replay, positions, call.form, list(map(weakref.ref, read)), addresses)
        return replay.results()

    def is_given(self, tensor: torch.Tensor) -> bool:
        """As an argument of the call that is under way."""
        return self._call is not None and any(tensor is given for given in self._call.tensors)

    def _start(self, replay: _Replay, tensors: Sequence[torch.Tensor]) -> None:
        stream = torch.cuda.current_stream(self._device)
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        replay.start(tensors)

    def _is_worth_capturing(self, key: Hashable) -> bool:
        """Once this thread has run the size, which warms its libraries up. Later if graphs come and go."""
        assert self._device is not None
        sighting = key, threading.get_ident()
        seen = self._sightings[sighting] = self._sightings.get(sighting, 0) + 1
        if len(self._sightings) > MOST_SIGHTINGS:
            self._sightings.popitem(last=False)
        held = self.pool_bytes + sum(replay.nbytes for replay in self._replays.values())
        has_room = held < MEMORY_SHARE * torch.cuda.get_device_properties(self._device).total_memory
        is_current = torch.cuda.current_device() == self._device.index
        # Before torch 2.13, a thread that draws a random number during another's capture gets an error.
        would_disturb = torch.__version__ < "2.13" and threads.others_are_busy()
        return seen > 1 + self._evictions and has_room and is_current and not would_disturb

    def _capture(self, code: "_Captured", inputs: Sequence[Any], roles: _Roles, key: Any) -> _Replay | None:
        self._pool = self._pool if self._replays else torch.cuda.graph_pool_handle()
        self._capture_stream = self._capture_stream or torch.cuda.Stream()
        try:
            with torch.inference_mode(False):
                own = {
                    i: inputs[i].new_empty_strided(inputs[i].shape, inputs[i].stride()) for i in roles.copied
                }
            graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
            with torch.cuda.stream(self._capture_stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = code.compiled(*(own.get(index, x) for index, x in enumerate(inputs)))
                finally:
                    graph.capture_end()
        except RuntimeError:  # nothing has run, since a capture only records
            code.roles = None
            return None
        self.pool_bytes += max(torch.cuda.memory_reserved() - reserved, 0)
        nbytes = sum(x.untyped_storage().nbytes() for x in own.values())
        replay = self._replays[key] = _Replay(graph, list(own.values()), outputs, nbytes)
        if len(self._replays) > MOST_GRAPHS + len(self._guesses):
            self._sightings.clear()
            self._replays.popitem(last=False)
            self._evictions += 1
        return replay


class _Captured:
    """One graph's compiled code. Its first run shows whether a replay would do the same."""

    def __init__(self, graphs: Graphs, compiled: Callable[..., Any], written: list[int]) -> None:
        self.compiled, self._graphs, self._written = compiled, graphs, written
        self.roles: _Roles | None = None  # None if it cannot be captured
        self._has_run = False

    def __call__(self, *inputs: Any) -> Any:
        if self.roles:
            return self._graphs.run(self, self.roles, inputs)
        return self.compiled(*inputs) if self._has_run else self._first_run(inputs)

    def _first_run(self, inputs: Sequence[Any]) -> Any:
        tensors = {index: x for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        generator = torch.cuda.default_generators[next(iter(tensors.values())).device.index]
        versions, offset = list(map(_version, inputs)), generator.get_offset()
        outputs, self._has_run = self.compiled(*inputs), True
        storages = {x.untyped_storage()._cdata for x in tensors.values()}
        results = leaves(torch.Tensor, outputs)
        if generator.get_offset() != offset:  # it draws random numbers
            return outputs
        if all(x.is_cuda and x.untyped_storage()._cdata not in storages for x in results):
            written = [i for i, x in tensors.items() if i in self._written or _version(x) != versions[i]]
            given = [i for i, x in tensors.items() if self._graphs.is_given(x) and _can_copy(x)]
            copied = [index for index in given if index not in written]
            numbers = [index for index in range(len(inputs)) if index not in tensors]
            self.roles = _Roles(copied, [index for index in tensors if index not in copied], written, numbers)
        return outputs


def _fits(guess: _Guess, form: Hashable) -> bool:
    """Its memory is all still there. Whether it computes the right thing is for the guards to say."""
    if guess.hooks != RemovableHandle.next_id or form != guess.form:
        return False
    return [x.data_ptr() for held in guess.read if (x := held()) is not None] == guess.addresses


def _form(value: Any) -> Hashable:
    """All about a call but its tensors' values. One with an object in it is like no other."""
    if isinstance(value, torch.Tensor):
        return _kind(value) or object()
    if type(value) in (tuple, list, dict):
        return type(value), *map(_form, value.items() if type(value) is dict else value)
    return (type(value), value) if value is None or type(value) in (bool, int, float, str) else object()


def _kind(tensor: torch.Tensor) -> Hashable:
    return (tensor.dtype, tensor.device, tensor.shape, tensor.stride()) if _is_plain(tensor) else None


def _is_plain(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_strided


def _can_copy(tensor: torch.Tensor) -> bool:
    """A broadcast tensor cannot be copied into one with its strides."""
    return _is_plain(tensor) and all(
        tensor.shape[dim] == 1 for dim, step in enumerate(tensor.stride()) if not step
    )


def _version(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def _needs_host(node: fx.Node) -> bool:
    """It reads a value back, or computes on the CPU more than a constant."""
    values = leaves(torch.Tensor, node.meta.get("example_value"))
    return bool(node.meta.get("unbacked_bindings")) or any(not x.is_cuda and x.dim() for x in values)
