"""The workers of one workload: a warm fork server, and the slots in which they compile side by side."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

import torch

from autokernel_ci.measure.cores import cores, idle_cores
from autokernel_ci.project.work_folder import work_folder
from autokernel_ci.sandbox.caps import default_memory_bytes
from autokernel_ci.sandbox.device_queue import DeviceQueue
from autokernel_ci.sandbox.errors import NoWorker
from autokernel_ci.sandbox.gathering import Gathering
from autokernel_ci.sandbox.slots import Slots
from autokernel_ci.sandbox.workers import ForkServer, Host

KERNEL_MODULES = ["triton", "triton.language", "torch._dynamo", "tvm_ffi"]
WORKER_HOST_BYTES = 4 << 30  # with its compiler
DEVICE_MEMORY_SHARE = 0.8
SHORT_SPIN = "3000"  # a hundredth of the default


class WorkerPool:
    """`server` serves every site. Its workers share compile caches, which a kernel could write to.

    So once it has run code that we did not ship, nothing final is decided in it: see `clean_server`.
    """

    def __init__(
        self,
        scratch: Path,
        device: torch.device,
        read_only: Sequence[Path] = (),
        preload: Iterable[str] = (),
        patience: float = 60,
    ) -> None:
        self.device, self.is_trusted = device, True
        self.queue = DeviceQueue(functools.partial(_enter_thread, device, torch.get_num_threads()))
        self.slots = Slots(self.queue, *_capacity(device))
        self.gathering = Gathering(self.queue)
        self._host = Host(self.queue)
        self._spare: ForkServer | None = None
        self._env = _openmp_settings(device)
        with ExitStack() as cleanup:
            self.folder = cleanup.enter_context(work_folder(scratch))  # its workers can read all of this
            self._arguments = (self.folder, device, read_only, [*KERNEL_MODULES, *preload], patience)
            self.server = self._new_server()
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Tasks that are still under way get OutOfTime."""
        with self._cleanup:
            self._host.close()
            self.queue.wait_for_tasks()

    def _new_server(self) -> ForkServer:
        return ForkServer(*self._arguments, env=self._env, host=self._host)

    def distrust(self) -> None:
        """Code that we did not ship is about to run in `server`."""
        if self.is_trusted and self.device.type == "cuda":  # on a CPU, its start would disturb the timings
            self._spare = self._new_server()
        self.is_trusted = False

    @contextmanager
    def clean_server(self, for_shipped_code: bool = True) -> Iterator[ForkServer]:
        """One in which only shipped code has run. Other code gets a new one, which is closed after it."""
        if self.is_trusted and for_shipped_code:
            yield self.server
            return
        with closing(self.unused_server()) as server:
            yield server

    def wait_for_spare(self, deadline: float) -> None:
        if self._spare:
            self._spare.wait_until_ready(deadline)

    def unused_server(self) -> ForkServer:
        server, self._spare = self._spare, self._spare and self._new_server()
        return server or self._new_server()

    def refuse_secrets(self, file: Path) -> None:
        """A site's module is copied to the workers with its attributes, and a candidate can read those."""
        if held := self.server.hidden.held_in(file):
            file.unlink()
            raise NoWorker(
                "the module holds text from a hidden file, which a candidate could read. "
                f"Keep secrets out of the module's attributes. {self.server.hidden.advice(held)}"
            )


def _capacity(device: torch.device) -> tuple[int, float]:
    """The number of slots, and their memory. Beside a GPU, two cores are left to the timing and its judge."""
    count = max(
        min(len(cores()) - 2 * (device.type == "cuda"), default_memory_bytes() // WORKER_HOST_BYTES), 1
    )
    if device.type != "cuda":
        return count, default_memory_bytes() / 2
    torch.cuda.empty_cache()
    return count, DEVICE_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]


def _openmp_settings(device: torch.device) -> dict[str, str]:
    """OpenMP's threads spin while they wait for each other. Short of cores, that slows a call tenfold."""
    threads = torch.get_num_threads()
    is_short = device.type == "cpu" and threads > 1 and idle_cores() < threads - 0.5
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", SHORT_SPIN)} if is_short else {}


def _enter_thread(device: torch.device, threads: int) -> None:
    """Torch keeps both settings for each thread."""
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
