"""Holds a workload's expected outputs, and starts the workers that are checked against them."""

import gc
import math
import resource
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.judge.site_judge import worker_modules
from autokernel_ci.judge.whole_job.oracle import expected_outputs
from autokernel_ci.judge.whole_job.verifier import Expectations, Side, Verifier
from autokernel_ci.judge.whole_job.worker import JobWorker
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import Settings
from autokernel_ci.project.runs import compiles
from autokernel_ci.project.stored import write_whole
from autokernel_ci.project.workload import LoadedWorkload, load_workload
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.recipe import Recipe, recipe_path
from autokernel_ci.sandbox.pool import WorkerPool
from autokernel_ci.sandbox.workers import ForkServer

HEADROOM = 1.25  # of a worker's memory, over the most that this process has taken so far


class JobJudge:
    def __init__(
        self, project: Project, name: str, pool: WorkerPool, loaded: LoadedWorkload | None = None
    ) -> None:
        """A workload that is `loaded` already saves building it again. It is used up."""
        self.pool, self._project, self._loaded = pool, project, loaded
        self.name, self.device, self.run = name, device_slug(pool.device), project.config.workloads[name].run
        self.worker_bytes = HEADROOM * _peak_bytes(pool.device)  # of one that holds the model
        self._seed = secrets.randbits(32)
        self._expected: Expectations | None = None
        self._own_server: ForkServer | None = None

    def compute_expected(self) -> None:
        """It takes as much memory as a step in higher precision."""
        if self._expected is None:
            loaded, self._loaded = self._loaded, None
            loaded = loaded or load_workload(self._project, self.name, self.pool.device, is_known=True)
            self._expected = Expectations(expected_outputs(loaded, self._seed))

    def expect_if_possible(self) -> bool:
        """Ahead of need. Whatever stands in its way now is met again then, and reported."""
        with suppress(torch.OutOfMemoryError, CannotRun):
            self.compute_expected()
        gc.collect()
        torch.cuda.empty_cache()
        return self._expected is not None

    def check(self, verifier: Verifier, side: Side) -> Comparison:
        self.compute_expected()
        assert self._expected is not None
        return verifier.check_against(self._expected, side)

    def staged(self, recipe: Recipe) -> Path:
        """Where this pool's workers can read it."""
        path = recipe_path(self.pool.folder / "recipes" / recipe.digest, self.device, recipe.workload)
        write_whole(path, recipe.dumps().encode())
        return path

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


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def open_pool(
    project: Project, workload: LoadedWorkload, read_only: Sequence[Path] = (), tries_recipes: bool = False
) -> WorkerPool:
    """For a workload's sites and its whole job. The sandbox shows the code that loading it has imported."""
    will_compile = workload.device.type == "cuda" or compiles(workload.config.run) or tries_recipes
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
