"""A night: for each workload, profile, optimise site by site, and verify on the whole model."""

import functools
import gc
import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from autokernel_ci.judge.card import CardWatch
from autokernel_ci.judge.model_worker import SETTLE_SECONDS
from autokernel_ci.judge.policy import isolation_notes
from autokernel_ci.judge.problem import Problem, site_problem
from autokernel_ci.judge.verify import MIN_PAIRS, ModelJudge
from autokernel_ci.judge.workers import NoWorker
from autokernel_ci.optimize.agents import Agent
from autokernel_ci.optimize.merged import merged_kernel
from autokernel_ci.optimize.scheduler import Scheduler
from autokernel_ci.optimize.site import CONFIRM_SECONDS, SiteResult, Winner, optimise_site
from autokernel_ci.optimize.whole_model import Findings, WholeModel
from autokernel_ci.profiling.sites import Profile, Site, profile_workload
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import software_versions
from autokernel_ci.project.records import Cost, Experiment, Improvement, Speedup
from autokernel_ci.project.workload import Workload, load_workload
from autokernel_ci.reporting.figures import duration, percent
from autokernel_ci.runtime.binding import binding_files
from autokernel_ci.runtime.device import device_name, device_slug
from autokernel_ci.runtime.errors import CannotRun, describe
from autokernel_ci.runtime.kernel_file import BINDING_FILE

COMPILE_SECONDS = 300.0  # the most that is kept back for timing torch.compile alone
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Proposal:
    """What becomes a branch."""

    improvement: Improvement
    experiments: list[Experiment]
    files: dict[str, bytes]


@dataclass
class WorkloadNight:
    project: Project
    name: str
    device: torch.device
    agent: Agent
    deadline: float
    proposals: list[Proposal] = field(default_factory=list)
    together: Speedup | None = None
    outcomes: dict[str, str] = field(default_factory=dict)  # for each site, in the profile's order
    failures: list[str] = field(default_factory=list)  # why the night is not what it should have been
    shares: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._card = CardWatch(self.device)
        self._merged = binding_files(self.project.root / "kernels")
        self._results: dict[str, SiteResult] = {}

    def run(self) -> None:
        sites = self._optimise()
        gc.collect()
        winners = {site: result.winner for site, result in self._results.items() if result.winner}
        if winners and not self.tampered:
            log.info("%s: verifying on the whole model", self.name)
            found = self._verify(winners)
            self.outcomes |= found.refused
            self.together = found.together
            self.failures += found.broken
            self.proposals = [self._proposal(sites[site], winners[site], found) for site in found.gains]

    @property
    def tampered(self) -> bool:
        return any(result.tampered for result in self._results.values())

    @property
    def notes(self) -> list[str]:
        return [*self._card.notes(), *isolation_notes()]

    @property
    def costs(self) -> dict[str, Cost]:
        return {site: result.cost for site, result in self._results.items()}

    @property
    def cut_short(self) -> bool:
        """Whether some site's turn ended before its search could show anything."""
        reasons = {result.stop_reason for result in self._results.values()}
        silent = any(r.stop_reason == "time" and not r.journal.this_run for r in self._results.values())
        return bool(self.failures or silent or reasons & {"tokens", "money", "refusal"})

    def end(self) -> None:
        """Until this is called, the next night carries this one on."""
        for result in self._results.values():
            result.end()

    def _optimise(self) -> dict[str, Site]:
        started = time.monotonic()
        log.info("%s: profiling", self.name)
        workload = load_workload(self.project, self.name, self.device)
        load_seconds = time.monotonic() - started
        profile = profile_workload(workload)
        log.info("%s: %s a step, %d sites", self.name, duration(profile.step_us), len(profile.sites))
        self.outcomes = {site.id: "" for site in profile.sites}
        self.shares = {site.id: site.total_share for site in profile.sites}
        scheduler = Scheduler(
            profile,
            lambda site: site.obstacle or self.agent.obstacle(site.family, self.device.type, workload.trains),
            self.project.config.min_speedup,
            {site.id for site in profile.sites if self._has_kernel(site, profile, workload)},
        )

        box = self.deadline - started
        comparing = min(COMPILE_SECONDS, box / 10) if self.project.config.compare_compile else 0

        def last_moment() -> float:
            return self.deadline - min(self._verify_seconds(profile, load_seconds) + comparing, box / 2)

        def seconds_left() -> float:
            return last_moment() - min(CONFIRM_SECONDS, box / 5) - time.monotonic()

        for site, seconds in scheduler.turns(seconds_left, 60 * self.project.config.site_minutes):
            kind = site.family or "no family"
            log.info(
                "%s: %s, %s of a step, for up to %.0f s", site.id, kind, percent(site.total_share), seconds
            )
            problem = functools.partial(site_problem, site, profile, workload)
            if self._take_turn(site.id, problem, time.monotonic() + seconds, last_moment() + 10):
                scheduler.replaced.add(site.id)
            if self.tampered:
                break
        self.outcomes |= scheduler.skipped
        # Nothing may hold the model now: the next step builds it again, and two may not fit.
        return {site.id: replace(site, original=nn.Identity()) for site in profile.sites}

    def _has_kernel(self, site: Site, profile: Profile, workload: Workload) -> bool:
        merged = None if site.obstacle else merged_kernel(self.project, site_problem(site, profile, workload))
        return merged is not None and merged.engages

    def _take_turn(
        self, site: str, problem: Callable[[], Problem], search_deadline: float, deadline: float
    ) -> bool:
        """Whether the site has a winner. One site's trouble does not end the night."""
        try:
            result = optimise_site(
                self.project, problem(), self.agent, self._card, search_deadline, deadline, scheduled=True
            )
        except Exception as error:
            expected = isinstance(error, CannotRun)
            self.outcomes[site] = str(error) if expected else describe(error)
            log.info("  %s", error if expected else traceback.format_exc())
            if not expected or isinstance(error, NoWorker):
                self.failures.append(f"{site}: {self.outcomes[site]}")
            return False
        self._results[site], self.outcomes[site] = result, result.summary
        if result.stop_reason not in ("exhausted", "plateau", "ceiling", "finished"):
            self.outcomes[site] += f" (stopped by {result.stop_detail})"
        if result.stop_reason == "agent error" and result.stop_detail not in self.failures:
            self.failures.append(result.stop_detail)
        return result.winner is not None

    def _verify_seconds(self, profile: Profile, load_seconds: float) -> float:
        """Two processes build the model. Each winner, one more to come, and all together are timed."""
        comparisons = sum(bool(result.winner) for result in self._results.values()) + 2
        compiling = 0 if self.project.config.workloads[self.name].run != "compile" else 60
        step = profile.step_us / 1e6
        sample = step + max(step, SETTLE_SECONDS) * (self.device.type == "cuda")
        return 15 + 2 * load_seconds + comparisons * (2 + compiling + 2 * MIN_PAIRS * sample)

    def _verify(self, winners: dict[str, Winner]) -> Findings:
        config = self.project.config
        bindings = {site: winner.folder / BINDING_FILE for site, winner in winners.items()}
        with ModelJudge(self.project, self.name, self.device) as judge:
            compare = config.compare_compile and config.workloads[self.name].run != "compile"
            found = WholeModel(judge, config, self._merged, bindings, self.deadline).measure(compare)
        self._card.sample()
        return found

    def _proposal(self, site: Site, winner: Winner, found: Findings) -> Proposal:
        gain, result = found.gains[site.id], self._results[site.id]
        improvement = Improvement(
            site=site.id,
            target=site.name,
            family=site.family,
            backend=winner.candidate.backend,
            values=dict(winner.candidate.values),
            workload=self.name,
            run=self.project.config.workloads[self.name].run,
            device=device_slug(self.device),
            device_name=device_name(self.device),
            versions=software_versions(self.device),
            share=site.total_share,
            calls=site.calls,
            bound=site.bound,
            cases=[f"{case.count} × ({case})" for case in site.cases],
            guard=winner.guard.describe(),
            roofline=site.roofline,
            site_speedup=winner.speedup,
            model_speedup=gain.speedup,
            together_speedup=found.together if len(found.gains) > 1 else None,
            compile_speedup=found.compile_alone,
            error=gain.comparison.error,
            original_error=gain.comparison.original_error,
            stop_reason=result.stop_detail,
            cost=result.cost,
            notes=[*self.notes, *filter(None, [winner.note])],
        )
        files = {path.name: path.read_bytes() for path in winner.folder.iterdir() if path.is_file()}
        return Proposal(improvement, result.journal.rows, files)
