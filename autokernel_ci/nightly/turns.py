"""The sites' turns in a night. One site's trouble does not end the night."""

import functools
import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from autokernel_ci.measure.card import CardWatch
from autokernel_ci.nightly.overlaps import job_ratio, outdone, why_outdone
from autokernel_ci.nightly.survey import Survey
from autokernel_ci.profiling.sites import Site
from autokernel_ci.project.config import SCRATCH
from autokernel_ci.project.disk import full_disk
from autokernel_ci.project.formatting import percent
from autokernel_ci.project.plans import Turn
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.sandbox.errors import NoWorker
from autokernel_ci.search.agents import Agent
from autokernel_ci.search.agents.search import SearchAgent
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import Stop
from autokernel_ci.search.scheduler import MIN_SECONDS
from autokernel_ci.search.site import SiteSearch, end_run

ENDED = "the night ended before its turn"
log = logging.getLogger(__name__)


class Turns:
    """The search ends at `search_by`, and the final verdicts on its winners at `confirm_by`."""

    def __init__(
        self, survey: Survey, agent: Agent, card: CardWatch, search_by: float, confirm_by: float
    ) -> None:
        self._project, self._pool = survey.project, survey.pool
        self._survey, self._agent, self._card = survey, agent, card
        self._most_seconds = 60 * survey.project.config.site_minutes
        self._search_by, self._confirm_by = search_by, confirm_by
        self._sites_a_slot = 1.0  # a site's time runs while it waits for a slot, so it gets so much more
        self._searches: dict[str, SiteSearch] = {}
        self.finished: dict[str, Turn] = {}
        self._runs: list[tuple[Journal, Stop, Turn]] = []

    def take(self, sites: Sequence[Site]) -> Iterator[Turn]:
        """Yields each turn as it ends. All sites tune their starters at once, and share the pool's slots."""
        scheduler, queue = self._survey.scheduler, self._pool.queue
        if scheduler.is_too_late(sites, self._search_by):
            return
        tunable = [site for site in sites if not self._survey.obstacle_for(SearchAgent().obstacle, site)]
        self._sites_a_slot = max(len(tunable) / self._pool.slots.count, 1)
        started: dict[str, Future[None]] = {}
        for site in sorted(tunable, key=lambda site: (scheduler.depth(site), -scheduler.priority(site))):
            outer = [started[other.id] for other in scheduler.enclosing_twins(site) if other.id in started]
            started[site.id] = queue.start(
                functools.partial(self._tune, site, outer), -scheduler.priority(site)
            )
        tasks = {task: site for site, task in started.items()}
        while tasks:
            queue.wait_until(lambda: any(task.done() for task in tasks))
            for task in [task for task in tasks if task.done()]:
                task.result()
                if turn := self.finished.get(tasks.pop(task)):
                    yield turn
        if self._agent.writes_kernels:
            yield from self._let_the_agent_write([site for site in sites if site.id not in self.finished])

    def end(self) -> None:
        """Until this is called, the next night carries this one on."""
        for run in self._runs:
            end_run(*run)

    def _tune(self, site: Site, outer: Sequence["Future[None]"]) -> None:
        """The same operation is often a site at several depths. The inner ones wait for the outer."""
        scheduler = self._survey.scheduler
        self._pool.queue.results(outer)
        if outer and (not scheduler.worth_a_turn([site]) or scheduler.is_too_late([site], self._search_by)):
            return
        self._announce(site, "tuning its starters")
        deadline = min(self._search_by, time.monotonic() + self._most_seconds * self._sites_a_slot)
        with self._contained(site):
            if self._agent.writes_kernels:
                self._search_at(site).tune_starters(deadline)
            else:
                (search := self._search_at(site)).run(deadline)
                is_short = deadline == self._search_by and search.stop.reason == "time"
                self._finish(site.id, self._why_later(site.id) if is_short else "")

    def _why_later(self, site: str) -> str:
        """A night that is short of time keeps its final verdicts for the kernels that it could propose."""
        self._pool.queue.wait_until(lambda: all(rival in self.finished for rival in self._rivals(site)))
        return why_outdone(self._rivals(site))

    def _rivals(self, own: str) -> list[str]:
        """The sites that overlap this one and save more, as things stand."""
        profile = self._survey.profile
        speedups = {site: search.journal.best_speedup for site, search in self._searches.items()}
        speedups |= {site: t.winner.site_speedup.ratio for site, t in self.finished.items() if t.winner}
        ratios = {site: job_ratio(profile.cost_of(site), gain) for site, gain in speedups.items() if gain > 1}
        return outdone(ratios, {site: profile.overlaps(site) for site in ratios}).get(own, [])

    def _let_the_agent_write(self, sites: Sequence[Site]) -> Iterator[Turn]:
        """One site after another. Those that it does not reach keep what tuning found."""
        scheduler = self._survey.scheduler
        for site, seconds in scheduler.turns(sites, self._search_by, self._most_seconds):
            with self._contained(site):
                search = self._search_at(site)
                seconds = max(seconds * search.journal.time_share, min(seconds, MIN_SECONDS))
                self._announce(site, f"for up to {seconds:.0f} s")
                search.run(time.monotonic() + seconds)
                self._finish(site.id)
            yield (turn := self.finished[site.id])
            if turn.tampered:
                waiting = {site.id for site in sites} - self.finished.keys() - scheduler.skipped.keys()
                scheduler.skipped |= dict.fromkeys(waiting, ENDED)
                return
        tuned = [site for site in sites if site.id in self._searches]
        for site in tuned:
            scheduler.skipped.pop(site.id, None)
        queue = self._pool.queue
        yield from queue.results([queue.start(functools.partial(self._finish_tuned, s)) for s in tuned])

    def _finish_tuned(self, site: Site) -> Turn:
        with self._contained(site):
            self._finish(site.id)
        return self.finished[site.id]

    def _announce(self, site: Site, words: str) -> None:
        log.info(
            "%s: %s, %s of a step, %s", site.id, site.family or "no family", percent(site.total_share), words
        )

    def _search_at(self, site: Site) -> SiteSearch:
        if site.id not in self._searches:
            problem, potential = self._survey.problem(site), self._survey.scheduler.potential(site)
            self._searches[site.id] = SiteSearch(
                self._project, problem, self._pool, self._card, self._agent, self._confirm_by, potential
            )
        return self._searches[site.id]

    def _finish(self, site: str, why_later: str = "") -> None:
        search = self._searches[site]
        turn = self.finished[site] = search.finish(why_later)
        del self._searches[site]
        if turn.winner:
            self._survey.scheduler.replaced.add(site)
        self._runs.append((search.journal, search.stop, turn))

    @contextmanager
    def _contained(self, site: Site) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._searches.pop(site.id, None)
            is_expected = isinstance(error, CannotRun)
            cause = str(error) if is_expected else describe(error)
            disk = full_disk(cause, self._project.folder / SCRATCH)
            log.info("  %s: %s", site.id, cause if is_expected or disk else traceback.format_exc())
            is_failure = bool(disk) or not is_expected or isinstance(error, NoWorker)
            self.finished[site.id] = broken_off(site.id, disk or cause, is_failure)


def broken_off(site: str, cause: str, is_failure: bool = True) -> Turn:
    """A turn that an error ended."""
    return Turn(site=site, outcome=cause, failure=f"{site}: {cause}" if is_failure else "", hindrance=cause)
