"""The gate's hold on one side: its sandbox, and the measuring processes in it."""

import contextlib
import math
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError

from autokernel_ci.gate.checkout import Checkout
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox import wire
from autokernel_ci.sandbox.advice import HiddenFiles
from autokernel_ci.sandbox.environment import download_folders
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.sandbox.process import Sandbox
from autokernel_ci.sandbox.workers import how_it_ended, worker_environment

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
        signs = ("outofmemory", "out of memory", "alloc_failed", "allocate memory", "memoryerror", "sigkill")
        return any(sign in str(self).lower() for sign in signs)


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def measuring_threads(device: torch.device) -> int:
    """On a CPU, half the cores: a team that fills them all stalls whenever a neighbour runs."""
    if device.type == "cuda" or "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return max(1, min(torch.get_num_threads(), len(cores()) // 2))


def together(function: Callable[[Item], Result], items: Sequence[Item]) -> list["Future[Result]"]:
    """Runs them all at once, to their ends. The threads do not hold up an interrupted command."""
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


def _ask(channel: socket.socket, name: str, args: Sequence[Any], deadline: float) -> dict[str, Any]:
    wire.send_request(channel, (name, tuple(args)))
    return dict(wire.receive_reply(channel, deadline))


class _Server:
    def __init__(self, checkout: Checkout, device: torch.device, hash_seed: int) -> None:
        self._control, theirs = socket.socketpair()
        self.has_preloaded = False
        self._lock = threading.Lock()
        env = worker_environment(device) | {
            "PYTHONHASHSEED": str(hash_seed),
            "KINETO_LOG_LEVEL": "6",
        }
        places = [checkout.user_top, checkout.top, checkout.project.folder, *map(os.path.abspath, sys.path)]
        with theirs:
            self.box = Sandbox(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "autokernel_ci.gate.server",
                    str(theirs.fileno()),
                    *map(str, places),
                ],
                cwd=checkout.project.folder,
                scratch=checkout.scratch,
                read_only=[path for path in (*checkout.visible, *download_folders()) if path.exists()],
                env=env,
                pass_fds=[theirs.fileno()],
            )

    def ask(self, name: str, args: Sequence[Any], deadline: float, descriptors: Sequence[int] = ()) -> Any:
        with self._lock:
            self.has_preloaded |= name == "preload" and bool(args)
            try:
                socket.send_fds(self._control, [b"r"], descriptors)
                return _ask(self._control, name, args, deadline)["result"]
            except TimeoutError:
                self.box.kill()
                raise

    def warm(self, modules: Sequence[str]) -> None:
        with contextlib.suppress(OSError, EOFError):  # it was closed unused
            self.ask("preload", modules, time.monotonic() + BUILD_SECONDS)

    def close(self) -> None:
        self.box.kill()
        self._control.close()


class Process:
    def __init__(self, side: "Side", server: _Server) -> None:
        self.side, self._server = side, server
        self.pid: int | None = None
        self._channel, self._theirs = socket.socketpair()

    def start(self) -> None:
        with self._theirs, self._failures(BUILD_SECONDS) as deadline:
            self._server.ask("preload", self.side.preload, deadline)
            self.pid = int(self._server.ask("fork", (), deadline, [self._theirs.fileno()]))
        self.call("start", self.side.checkout.project, str(self.side.device), self.side.threads)

    def call(self, name: str, *args: Any, seconds: float = BUILD_SECONDS) -> Any:
        with self._failures(seconds) as deadline:
            reply = _ask(self._channel, name, args, deadline)
        if "result" not in reply:
            raise Failed(self.side.name, self._explained(str(reply.get("raised"))))
        return reply["result"]

    def _explained(self, error: str) -> str:
        """The side's copy lacks what the sandbox hides of the user's tree, under the same names."""
        checkout = self.side.checkout
        hidden = HiddenFiles(self._server.box.files, checkout.user_folder)
        paths = hidden.mentioned(error.replace(str(checkout.top), str(checkout.user_top)))
        return self.side.tidy(error) + (f"\n{hidden.advice(paths)}. {FROM_THE_BASE}" if paths else "")

    def read(
        self, kind: TypeAdapter[Result], name: str, *args: Any, seconds: float = BUILD_SECONDS
    ) -> Result:
        try:
            return kind.validate_python(self.call(name, *args, seconds=seconds))
        except ValidationError:
            raise Failed(self.side.name, "its process sent something that is no result") from None

    def end(self) -> int | None:
        """Returns its exit status, if that can be had."""
        pid, self.pid = self.pid, None
        try:
            return None if pid is None else int(self._server.ask("end", [pid], time.monotonic() + 60)[0])
        except (OSError, EOFError, ValueError):
            return None
        finally:
            self._channel.close()

    @contextlib.contextmanager
    def _failures(self, seconds: float) -> Iterator[float]:
        limit = time.monotonic() + seconds
        try:
            yield min(limit, self.side.deadline)
        except TimeoutError:
            if self.side.deadline < limit:
                raise OutOfTime from None
            raise Failed(self.side.name, f"it gave no answer within {seconds:.0f} s") from None
        except (EOFError, OSError):
            how, box = how_it_ended(self.end()), self._server.box
            words = self.side.tidy(box.output()[-600:].strip())
            raise Failed(self.side.name, box.violation() or f"its process {how}. {words}".strip()) from None
        except (ValueError, TypeError, LookupError, RuntimeError):
            raise Failed(self.side.name, "its process sent something that is no reply") from None


class Side:
    def __init__(self, checkout: Checkout, device: torch.device, hash_seed: int, deadline: float) -> None:
        self.name, self.checkout, self.device, self.deadline = checkout.name, checkout, device, deadline
        self.preload: list[str] = []
        self.threads = measuring_threads(device)
        self._hash_seed, self._may_preload = hash_seed, True
        self._lock = threading.Lock()
        self._server = _Server(checkout, device, hash_seed)
        self._spare = _Server(checkout, device, hash_seed + 1) if len(cores()) >= SPARE_CORES else None
        self._warm_spare(["torch._inductor.config"])  # the profiler imports it

    def process(self) -> Process:
        """A new one, which the caller must end."""
        with self._lock:
            if self._server.box.returncode is not None:
                self.renew()
            process, server = Process(self, self._server), self._server
        try:
            process.start()
        except Failed as error:
            process.end()
            if error.lacked_memory:
                raise
            if not server.has_preloaded:
                raise CannotRun(f"a measuring process could not start: {error}") from None
            with self._lock:  # an import may have started CUDA, which no forked process can then use
                if self._server is server:
                    if self._spare:
                        self._spare.close()
                    self.preload, self._may_preload, self._spare = [], False, None
                    self.renew()
            return self.process()
        return process

    def learn_imports(self, process: Process) -> None:
        """Later processes are forked with the installed modules that this one had to import."""
        if not self._may_preload:
            return
        self.preload = process.read(TypeAdapter(list[str]), "modules")
        self._warm_spare(self.preload)

    def _warm_spare(self, modules: Sequence[str]) -> None:
        if self._spare:
            threading.Thread(target=self._spare.warm, args=[modules], daemon=True).start()

    def renew(self) -> None:
        """Forks share their interpreter's address layout and hash seed, so a confirmation needs another."""
        self._server.close()
        self._hash_seed += 1
        self._server, self._spare = self._spare or _Server(self.checkout, self.device, self._hash_seed), None

    def tidy(self, text: str) -> str:
        return text.replace(f"{self.checkout.top}/", "")

    def close(self) -> None:
        together(_Server.close, [server for server in (self._server, self._spare) if server])


@contextlib.contextmanager
def open_sides(
    checkouts: Sequence[Checkout], device: torch.device, deadline: float = math.inf
) -> Iterator[list[Side]]:
    sides: list[Side] = []
    hash_seed = secrets.randbits(30)
    try:
        sides.extend(Side(checkout, device, hash_seed, deadline) for checkout in checkouts)
        yield sides
    finally:
        together(Side.close, sides)


@contextlib.contextmanager
def one_process(side: Side) -> Iterator[Process]:
    process = side.process()
    try:
        yield process
    finally:
        process.end()
