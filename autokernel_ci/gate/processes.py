"""The sandbox of each side, base or head, and the measuring processes that are forked in it."""

import contextlib
import functools
import math
import os
import random
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError

from autokernel_ci.gate.checkout import Checkout
from autokernel_ci.gate.imports import Redirect
from autokernel_ci.gate.worker import GateWorker
from autokernel_ci.measure.cores import cores
from autokernel_ci.sandbox.advice import HiddenFiles
from autokernel_ci.sandbox.errors import NoWorker, Rejected, is_out_of_memory
from autokernel_ci.sandbox.workers import ForkServer, Worker

BUILD_SECONDS = 1800  # torch.compile of a large model
SPARE_CORES = 8  # with this many, interpreters for a confirmation start ahead
FROM_THE_BASE = "The gate takes that key from the base commit, so merge it first."
Item = TypeVar("Item")
Result = TypeVar("Result")


class Failed(Exception):
    """One side's code crashed or hung."""

    def __init__(self, side: str, reason: str) -> None:
        super().__init__(reason)
        self.side = side

    @property
    def lacked_memory(self) -> bool:
        """Linux ends a process with SIGKILL when the host's memory runs out."""
        return is_out_of_memory(self) or "SIGKILL" in str(self)


def measuring_threads(device: torch.device) -> int:
    """On a CPU, half the cores: threads that fill them all stall whenever another program runs."""
    if device.type == "cuda" or "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return max(1, min(torch.get_num_threads(), len(cores()) // 2))


def together(function: Callable[[Item], Result], items: Sequence[Item]) -> list["Future[Result]"]:
    """Runs them all at once, to their ends. An executor's threads would hold up an interrupted command."""
    futures: list[Future[Result]] = [Future() for _ in items]

    def run(item: Item, future: "Future[Result]") -> None:
        try:
            future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)

    for job in zip(items, futures, strict=True):
        threading.Thread(target=run, args=job, daemon=True).start()
    wait(futures)
    return futures


class _CheckoutServer(ForkServer):
    """A fork server whose workers import the project from one checkout."""

    def __init__(self, checkout: Checkout, device: torch.device, hash_seed: int) -> None:
        self._checkout = checkout
        redirect = Redirect(checkout.user_top, checkout.top, checkout.project.folder)
        super().__init__(
            checkout.top,
            device,
            checkout.visible,
            patience=BUILD_SECONDS,
            env={"PYTHONHASHSEED": str(hash_seed), "KINETO_LOG_LEVEL": "6"},
            cwd=checkout.project.folder,
            scratch=checkout.scratch,
            on_start=functools.partial(GateWorker.prepare_server, redirect),
        )

    def explain(self, error: str) -> str:
        """The checkout lacks what the sandbox hides of the user's tree, under the same names."""
        checkout, error = self._checkout, error.removeprefix("CannotRun: ")
        hidden = HiddenFiles(self.sandbox.files, checkout.user_folder)
        paths = hidden.mentioned(error.replace(str(checkout.top), str(checkout.user_top)))
        return f"{error}\n{hidden.advice(paths)}. {FROM_THE_BASE}" if paths else error


class Process:
    """A worker that holds a GateWorker. Whatever goes wrong in it is raised as its side's failure."""

    def __init__(self, side: "GateSide", worker: Worker) -> None:
        self.side, self._worker = side, worker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def call(self, name: str, *args: Any, seconds: float | None = None) -> Any:
        try:
            return self._worker.call(name, *args, seconds=seconds)
        except Rejected as error:
            raise Failed(self.side.name, self.side.tidy(str(error))) from None

    def read(self, kind: TypeAdapter[Result], name: str, *args: Any, seconds: float | None = None) -> Result:
        try:
            return kind.validate_python(self.call(name, *args, seconds=seconds))
        except ValidationError:
            raise Failed(self.side.name, "its process sent something that is no result") from None

    def end(self) -> None:
        self._worker.end()


class GateSide:
    """The base or the head: its checkout, and the fork server that runs it."""

    def __init__(self, checkout: Checkout, device: torch.device, hash_seed: int, deadline: float) -> None:
        self.name, self.checkout, self.device, self.deadline = checkout.name, checkout, device, deadline
        self.threads = measuring_threads(device)
        self._hash_seed = hash_seed
        self._modules: list[str] = []
        self._server = _CheckoutServer(checkout, device, hash_seed)
        self._spare = (
            _CheckoutServer(checkout, device, hash_seed + 1) if len(cores()) >= SPARE_CORES else None
        )
        self._warm_spare(["torch._inductor.config"])  # the profiler imports it

    def process(self) -> Process:
        """A new one, which the caller must end."""
        self._server.preload(self._modules, self.deadline)
        arguments = (self.checkout.project, str(self.device), self.threads)
        try:
            return Process(self, self._server.worker(GateWorker, *arguments, deadline=self.deadline))
        except NoWorker as error:
            if (failure := Failed(self.name, str(error))).lacked_memory:
                raise failure from None
            raise

    def learn_imports(self, process: Process) -> None:
        """Later processes are forked with the installed modules that this one had to import."""
        self._modules = process.read(TypeAdapter(list[str]), "modules")
        self._warm_spare(self._modules)

    def _warm_spare(self, modules: Sequence[str]) -> None:
        if self._spare:
            threading.Thread(target=self._spare.preload, args=[modules, self.deadline], daemon=True).start()

    def renew(self) -> None:
        """Forks share their interpreter's address layout and hash seed, so a confirmation needs another."""
        self._server.close()
        self._hash_seed += 1
        self._server = self._spare or _CheckoutServer(self.checkout, self.device, self._hash_seed)
        self._spare = None

    def random_cores(self) -> list[int]:
        """One for each of its threads."""
        return random.sample(cores(), min(self.threads, len(cores())))

    def tidy(self, text: str) -> str:
        return text.replace(f"{self.checkout.top}/", "")

    def close(self) -> None:
        together(ForkServer.close, [server for server in (self._server, self._spare) if server])


@contextlib.contextmanager
def open_sides(
    checkouts: Sequence[Checkout], device: torch.device, deadline: float = math.inf
) -> Iterator[list[GateSide]]:
    sides: list[GateSide] = []
    hash_seed = secrets.randbits(30)
    try:
        sides.extend(GateSide(checkout, device, hash_seed, deadline) for checkout in checkouts)
        yield sides
    finally:
        together(GateSide.close, sides)
