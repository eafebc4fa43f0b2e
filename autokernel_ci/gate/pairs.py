"""Measures one workload in pairs of fresh processes, one for each side, that take turns."""

import contextlib
import logging
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated

import torch
from pydantic import BaseModel, Field, TypeAdapter

from autokernel_ci.gate.engagement import Calls
from autokernel_ci.gate.processes import Failed, GateSide, Process, together
from autokernel_ci.gate.rule import MIN_PAIRS, Figures, Pair, pair_figures
from autokernel_ci.measure.cores import cores
from autokernel_ci.runtime.recipe import SUFFIX
from autokernel_ci.sandbox.caps import default_memory_bytes
from autokernel_ci.sandbox.errors import OutOfTime

PAIR_SECONDS = {"cuda": 0.25, "cpu": 1.2}  # of turns, after the first two of each side
CONTEXT_BYTES = 1 << 30  # what CUDA itself takes in each process
Positive = Annotated[float, Field(gt=1e-6, lt=1e15)]
Times = dict[str, Positive]  # microseconds, by the name of a comparison
_STEPS = TypeAdapter(Annotated[list[Times], Field(min_length=1)])
_KERNELS = TypeAdapter(Times)
_BOTH_FAIL = (
    "The base fails too, so this change may not be the cause. Each side has no network, "
    "and sees only its commit and the `read-only` paths of the config."
)
log = logging.getLogger(__name__)


class Built(BaseModel):
    """What a process reports once it has built and warmed up its workload."""

    inputs: list[str]
    sizes: dict[str, int]  # the count of inputs of each size that is timed apart
    calls: dict[str, dict[str, Calls]]  # by site and size
    peak_bytes: Positive
    plain_bytes: Positive | None  # if it was asked for: the peak of an eager step with nothing applied
    device_bytes: int
    host_bytes: int
    is_compiled: bool  # by its user
    ran: dict[str, str]  # each engaged binding's or recipe's folder, by site
    unused: dict[str, str]
    broken: dict[str, str]
    lack_recipe: list[str]  # those of the unused that were judged under a recipe which is not in use

    @property
    def kernels(self) -> set[str]:
        """The sites of those that ran."""
        return {site for site in self.ran if not site.endswith(SUFFIX)}


BUILT = TypeAdapter(Built)


@dataclass
class BuiltProcess:
    process: Process
    built: Built
    turns: list[Times] = field(default_factory=list)


class Pairs:
    def __init__(self, sides: Sequence[GateSide], name: str, weighs_plain: bool = False) -> None:
        self.sides, self._name, self._device = sides, name, sides[0].device
        self._weighs_plain = weighs_plain
        self.memory: Callable[[Built], float] = attrgetter("peak_bytes")  # the figure that is compared
        self.built: dict[str, Built] = {}
        self.alone = False  # the two sides do not fit together
        self._seconds: dict[str, float] = {}  # of each side's first build
        self._waiting: list[BuiltProcess] = []
        self._at_once, self._step_seconds, self._drawn = 1, 0.0, random.randrange(2)
        self._on_gpu = self._device.type == "cuda"

    def build_both(self) -> None:
        """Builds each side once, which fills its compile caches. Raises HEAD's failure first."""
        room = torch.cuda.mem_get_info(self._device)[0] if self._on_gpu else math.inf
        began = time.monotonic()
        try:
            self._waiting = self._start(self.sides)
        except OutOfTime:
            if self.built.keys() == {"base"} and time.monotonic() - began > 10 + 5 * self._seconds["base"]:
                raise Failed(
                    "head", "it was still starting when the time ran out, long after the base"
                ) from None
            raise
        except Failed as error:
            if not error.lacked_memory:
                raise
            self._take_turns_alone()
            for side in reversed(self.sides):
                with self.runner(side) as runner:
                    side.learn_imports(runner.process)
            return
        for runner in self._waiting:
            runner.process.side.learn_imports(runner.process)
        if self._on_gpu:
            on_card = sum(built.device_bytes + CONTEXT_BYTES for built in self.built.values())
            on_host = sum(built.host_bytes for built in self.built.values())
            if on_card > 0.95 * room:  # each would run short of workspace
                self._take_turns_alone()
            most = min(MIN_PAIRS, len(cores()) // 4, 0.7 * room / on_card, default_memory_bytes() / on_host)
            self._at_once = max(1, int(most))

    def draw(self, most: int) -> list[Pair]:
        if not self.alone:
            try:
                with self.runners(1 if self._waiting else min(most, self._at_once)) as runners:
                    starts = range(0, len(runners), 2)
                    return [self._figures(*self._measure(runners[i : i + 2])) for i in starts]
            except Failed as error:
                if not error.lacked_memory:
                    raise
                self._take_turns_alone()
        self._drawn += 1
        measured = {}
        for side in self.sides[:: 1 if self._drawn % 2 else -1]:
            with self.runner(side) as runner:
                measured[side.name] = self._measure([runner])[0]
        return [self._figures(measured["base"], measured["head"])]

    @contextlib.contextmanager
    def runners(self, pairs: int) -> Iterator[list[BuiltProcess]]:
        """Base, head, base, head... All are built before any is timed."""
        self._waiting = self._waiting or self._start([*self.sides] * pairs)
        try:
            yield self._waiting
        finally:
            self.close()

    @contextlib.contextmanager
    def runner(self, side: GateSide) -> Iterator[BuiltProcess]:
        with side.process() as process:
            yield self._build(process)

    def close(self) -> None:
        """Ends the processes that are built and waiting. Later pairs start new ones."""
        waiting, self._waiting = self._waiting, []
        together(Process.end, [runner.process for runner in waiting])

    def _take_turns_alone(self) -> None:
        log.info("%s: the two sides do not fit together, so one runs at a time", self._name)
        self.close()
        self.alone = True

    def _start(self, sides: Sequence[GateSide]) -> list[BuiltProcess]:
        processes: list[Process] = []

        def start(side: GateSide) -> BuiltProcess:
            processes.append(process := side.process())
            return self._build(process)

        futures = together(start, sides)
        if errors := [error for future in futures if (error := future.exception())]:
            together(Process.end, processes)
            blames = {getattr(error, "side", None): error for error in reversed(errors)}
            first = blames.get("head") or blames.get(None) or errors[0]
            if len({error.side for error in errors if isinstance(error, Failed)}) == 2:
                raise Failed("head", f"{first}. {_BOTH_FAIL}")
            raise first
        return [future.result() for future in futures]

    def _build(self, process: Process) -> BuiltProcess:
        began, side = time.monotonic(), process.side.name
        built = process.read(BUILT, "build", self._name, True, self._weighs_plain)
        self.built.setdefault(side, built)
        self._seconds.setdefault(side, time.monotonic() - began)
        return BuiltProcess(process, built)

    def _measure(self, runners: list[BuiltProcess]) -> list[BuiltProcess]:
        """Turns in the order ABBA, so that drift cancels."""
        if not self._on_gpu:  # the same cores, and so the same neighbours
            chosen = self.sides[0].random_cores()
            for runner in runners:
                runner.process.call("pin", chosen)
        if not self._step_seconds:
            firsts = [runner.process.read(_STEPS, "turn", 0, 2) for runner in runners]
            self._step_seconds = max(min(times["time"] for times in steps) for steps in firsts) / 1e6
        step = self._step_seconds
        if self._on_gpu:
            settle = count = math.ceil(min(max(5 * step, 0.01), 0.25) / step)
        else:  # short turns, since a shared core changes speed many times a second
            settle, count = 0, max(math.ceil(0.01 / step), 2 if step < 0.02 else 1)
        patience = 120 + 100 * (settle + count) * step
        typical: Callable[[list[float]], float] = statistics.median if self._on_gpu else min
        order = random.sample(runners, len(runners))
        end = time.monotonic() + PAIR_SECONDS[self._device.type] * len(runners) / 2
        while time.monotonic() < end or not order[0].turns:
            for runner in [*order, *reversed(order)]:
                steps = runner.process.read(_STEPS, "turn", settle, count, seconds=patience)
                turn = {name: typical([times[name] for times in steps]) for name in steps[0]}
                kernels = runner.process.read(_KERNELS, "kernel_times") if runner.built.kernels else {}
                runner.turns.append(kernels | turn)
        return runners

    def _figures(self, base: BuiltProcess, head: BuiltProcess) -> Pair:
        both: dict[str, list[Figures]] = defaultdict(list)
        for before, after in zip(base.turns, head.turns, strict=False):
            for name in before.keys() & after.keys():
                both[name].append((before[name], after[name]))
        pair = {name: pair_figures(*zip(*turns, strict=True)) for name, turns in both.items()}
        return pair | {"memory": (self.memory(base.built), self.memory(head.built))}
