"""Shares a night out over jobs, and a job over its runner's cards."""

import logging
import math
import queue
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from autokernel_ci.measure.card import device_lock
from autokernel_ci.project.config import Project
from autokernel_ci.project.plans import Assignment
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.scheduler import MIN_SECONDS

MAX_JOBS = 32  # for one runner label; a matrix holds 256
STOP_SECONDS = 4.0
log = logging.getLogger(__name__)


def assign(priorities: Mapping[str, float], seconds: float, most: float, cards: int) -> list[Assignment]:
    """The best sites that `seconds` has room for, each with time in proportion, and a card each in a job."""
    least = min(MIN_SECONDS, most, seconds)
    count = min(math.floor(seconds / least), MAX_JOBS * cards)
    sites = sorted(priorities, key=lambda site: -priorities[site])[:count]
    assignments = []
    for index, site in enumerate(sites):
        fair = seconds * priorities[site] / sum(priorities[other] for other in sites[index:])
        box = min(max(fair, least), most, seconds - least * (len(sites) - index - 1))
        seconds -= box
        workload = site.partition(".")[0]
        assignments.append(Assignment(site=site, workload=workload, seconds=box, job=index // cards))
    return assignments


def with_share_of_budget(project: Project, share: float) -> Project:
    """Jobs cannot see what the others spend, so each site gets its part of the night's budgets ahead."""
    config = project.config
    budgets = {
        "night_tokens": math.floor(config.night_tokens * share),
        "night_dollars": config.night_dollars and config.night_dollars * share,
    }
    return replace(project, config=config.model_copy(update=budgets))


def cards_for(slug: str, asked: str | None) -> list[str]:
    """The card that `asked` numbers, or else all of a kind, with those that no other run holds first."""
    if asked and ":" in asked:
        return [asked]
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    found = (device for device in (*gpus, torch.device("cpu")) if device_slug(device) == slug)
    return list(map(str, sorted(found, key=_is_held)))


def _is_held(device: torch.device) -> bool:
    try:
        with device_lock(device, 0):
            return False
    except CannotRun:
        return True


def run_on_cards(
    sites: Sequence[str], cards: Sequence[str], argv: Callable[[str, str], list[str]]
) -> dict[str, int]:
    """A process for each site, and one at a time on a card. Returns their exit statuses."""
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for card in cards:
        free.put(card)
    started: list[subprocess.Popen[bytes]] = []

    def run(site: str) -> int:
        card = free.get()
        try:
            log.info("%s: on %s", site, card)
            started.append(process := subprocess.Popen(argv(site, card), stdin=subprocess.DEVNULL))
            return process.wait()
        finally:
            free.put(card)

    pool = ThreadPoolExecutor(len(cards))
    try:
        return dict(zip(sites, pool.map(run, sites), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        _stop(started)


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Each gets a moment to hand its journal on."""
    for process in processes:
        process.terminate()
    end = time.monotonic() + STOP_SECONDS
    for process in processes:
        try:
            process.wait(max(end - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
