"""Holds a workload's expected outputs, and starts the workers that are checked against them."""

import gc
import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from autokernel_ci.judge.site_judge import worker_modules
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.judge.whole_job.verifier import Expectations, Verifier
from autokernel_ci.judge.whole_job.worker import JobWorker
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import Settings
from autokernel_ci.project.runs import compiles
from autokernel_ci.project.workload import LoadedWorkload, load_workload
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.sandbox.pool import WorkerPool
from autokernel_ci.sandbox.workers import ForkServer


class JobJudge:
    def __init__(
        self, project: Project, name: str, pool: WorkerPool, loaded: LoadedWorkload | None = None
    ) -> None:
        """A workload that is `loaded` already saves building it again. It is used up."""
        self.pool, self._project, self._loaded = pool, project, loaded
        self.name, self.device, self.run = name, device_slug(pool.device), project.config.workloads[name].run
        self._seed = secrets.randbits(32)
        self._expected: Expectations | None = None
        self._own_server: ForkServer | None = None

    def compute_expected(self) -> None:
        """It takes as much memory as a step in higher precision."""
        if self._expected is None:
            loaded, self._loaded = self._loaded, None
            loaded = loaded or load_workload(self._project, self.name, self.pool.device)
            self._expected = Expectations(expected_outputs(loaded, self._seed))

    def verifier(self, deadline: float = math.inf, checks: bool = True) -> Verifier:
        """A new worker, for the caller to close. Unless it `checks` outputs, it only times."""
        if not self.pool.is_trusted:
            self._own_server = self._own_server or self.pool.unused_server()
        if checks:
            self.compute_expected()
        self._loaded = None  # the worker builds its own, and two may not fit
        gc.collect()
        torch.cuda.empty_cache()
        arguments = (self._project, self.name, str(self.pool.device), Settings.current())
        worker = (self._own_server or self.pool.server).worker(JobWorker, *arguments, deadline=deadline)
        return Verifier(worker, self._expected if checks else None, self._seed, self.run)

    def follows_compiled(self, deadline: float) -> bool:
        """Tries the model with no kernels. True if that has changed what is expected of them."""
        if (self._expected and self._expected.compiled) or not compiles(self.run):
            return False
        with self.verifier(deadline) as verifier:
            verifier.add("original", [])
        return bool(self._expected and self._expected.compiled)


def open_pool(project: Project, workload: LoadedWorkload, read_only: Sequence[Path] = ()) -> WorkerPool:
    """For a workload's sites and its whole job. The sandbox shows the code that loading it has imported."""
    will_compile = workload.device.type == "cuda" or compiles(workload.config.run)
    preload = worker_modules([JobWorker, *map(type, workload.model.modules())], will_compile)
    return WorkerPool(project.scratch("work"), workload.device, [*project.visible(), *read_only], preload)


@contextmanager
def open_job_judge(
    project: Project, name: str, device: torch.device, read_only: Sequence[Path] = ()
) -> Iterator[JobJudge]:
    """A judge with a pool of its own."""
    workload = load_workload(project, name, device)
    with open_pool(project, workload, read_only) as pool:
        judge = JobJudge(project, name, pool, workload)
        del workload
        yield judge
