"""Opens what a command works on: the project, the device, a site."""

import difflib
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from autokernel_ci.judge.problem import Problem, site_problem
from autokernel_ci.measure.card import device_lock
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.git import Repository
from autokernel_ci.project.under_recipe import as_merged
from autokernel_ci.project.workload import load_workload
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.driver import check_own_torch

LOCK_WAIT_SECONDS = 1800
log = logging.getLogger(__name__)


@contextmanager
def held_device(name: str | None, deadline: float = math.inf) -> Iterator[torch.device]:
    check_own_torch(name)
    device = choose_device(name)
    with device_lock(device, min(LOCK_WAIT_SECONDS, max(deadline - time.monotonic(), 0) / 2)):
        yield device


def open_repository(project: Project, at: str | None = None) -> Repository:
    """With `at`, its HEAD must be that commit."""
    repository = Repository.open(project.folder)
    repository.relative(project.root)  # fails now, not in the morning, if it is outside the repository
    if at is not None and repository.head() != at:
        raise CannotRun(f"the plan is for commit {at[:12]}, and {repository.head()[:12]} is checked out")
    return repository


def find_problem(project: Project, site_id: str, device: torch.device) -> Problem:
    """The site with this id, as `profile` prints it. The workload's name may be left off."""
    names = project.workload_names()
    named = [name for name in names if site_id.startswith(f"{name}.")]
    known: list[str] = []
    for name in named or names:
        log.info("%s: profiling", name)
        workload = as_merged(project, load_workload(project, name, device))
        profile = profile_workload(workload, quick=True)
        for site in profile.sites:
            if site.id in (site_id, f"{name}.{site_id}"):
                return site_problem(site, profile, workload)
        known += [site.id for site in profile.sites]
    close = difflib.get_close_matches(site_id, known, 3, 0.4) or known[:3]
    raise CannotRun(
        f"no site is named {site_id!r}. `autokernel-ci profile` lists them, such as {', '.join(close)}"
    )
