"""A site's judge on a simulated device, whose times are known. Its queue and its slots are real."""

import math
import time
from dataclasses import replace
from types import SimpleNamespace

from judging import CPU

from autokernel_ci.judge.problem import family_problem
from autokernel_ci.judge.site_judge import VERDICT
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.nightly.turns import Turns
from autokernel_ci.profiling.sites import Profile
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.records import SCREENED, Roofline, Speedup
from autokernel_ci.sandbox.device_queue import DeviceQueue
from autokernel_ci.sandbox.slots import Slots
from autokernel_ci.search.agents.search import SearchAgent
from autokernel_ci.search.scheduler import Scheduler
from autokernel_ci.search.site import SiteSearch, end_run

ORIGINAL_US = 100.0
MISFIT = Verdict("CRASH", "too large", 1, fits=False)
WRONG = Verdict("FAIL", "timing, case (float32[8]), a timed call: output[0] is 0, expected 1", 1)


def simulated_problem(family="rmsnorm", floor_us=1.0):
    line = Roofline(flops=0, bytes=floor_us, peak_flops=1, peak_bytes=1e6)
    return replace(family_problem(family, CPU), roofline=line)


def simulated_pool(slots=1):
    """`calls` has what its judges were asked, in order."""
    queue = DeviceQueue()
    return SimpleNamespace(queue=queue, slots=Slots(queue, slots), calls=[])


class SimulatedJudge:
    """`outcome(call)` gives a candidate's microseconds, or its whole verdict."""

    def __init__(self, problem, pool, outcome, noise=0.001):
        self.problem, self.slots, self.calls = problem, pool.slots, pool.calls
        self._outcome, self._noise = outcome, noise
        self._microseconds = {}  # by digest

    def time_original(self, deadline):
        with self.screening_slot(VERDICT):
            self._compile()
        return ORIGINAL_US

    def screening_slot(self, priority):
        return self.slots.take(0, priority)

    def screen(self, candidate, deadline):
        verdict = self._verdict("screen", candidate, None, deadline)
        return replace(verdict, reason=SCREENED, over_best=None) if verdict.speedup else verdict

    def judge(self, candidate, best, deadline):
        with self.screening_slot(VERDICT):
            return self._verdict("judge", candidate, best, deadline)

    def confirm(self, candidate, best, deadline):
        with self.screening_slot(VERDICT):
            return replace(self._verdict("confirm", candidate, best, deadline), guard=self.problem.guard())

    def end_screening(self):
        pass

    def close(self):
        pass

    def _verdict(self, stage, candidate, best, deadline):
        call = SimpleNamespace(stage=stage, site=self.problem.id, candidate=candidate, deadline=deadline)
        self.calls.append(call)
        self._compile()
        if isinstance(after := self._outcome(call), Verdict):
            return after
        self._microseconds[candidate.digest] = after
        speedup, gain = self._speedup(ORIGINAL_US, after), self._speedup(self._time_of(best), after)
        return Verdict("PASS", "", 1, speedup=speedup, over_best=gain)

    def _compile(self):
        """Gives the device up until every other thread waits, so that the order never depends on luck."""
        self.slots.queue.results([self.slots.queue.start(lambda: None, math.inf)])

    def _time_of(self, best):
        if best is None:
            return ORIGINAL_US
        call = SimpleNamespace(stage="rival", site=self.problem.id, candidate=best)
        return self._microseconds.get(best.digest) or self._outcome(call)

    def _speedup(self, before, after):
        ratio = before / after
        low, high = ratio - self._noise, ratio + self._noise
        return Speedup(ratio=ratio, low=low, high=high, before_us=before, after_us=after, pairs=10)


def simulate_judges(monkeypatch, outcome):
    monkeypatch.setattr(
        "autokernel_ci.search.site.Judge", lambda problem, pool: SimulatedJudge(problem, pool, outcome)
    )


def take_turn(
    folder,
    monkeypatch,
    outcome,
    run=None,
    family="rmsnorm",
    floor_us=1.0,
    search_by=1e12,
    confirm_by=math.inf,
):
    """`run(loop)` is the agent's work. Returns the turn's fields, with the journal and the judge's calls."""
    simulate_judges(monkeypatch, outcome)
    agent, pool = (
        SimpleNamespace(name="test", writes_kernels=True, run=run) if run else SearchAgent(),
        simulated_pool(),
    )
    problem = simulated_problem(family, floor_us)
    search = SiteSearch(Project(folder, Config()), problem, pool, CardWatch(CPU), agent, confirm_by)
    search.run(search_by)
    end_run(search.journal, search.stop, turn := search.finish())
    return SimpleNamespace(**dict(turn), journal=search.journal, calls=pool.calls)


def simulated_turns(folder, monkeypatch, outcome, sites, run=None, slots=1, seconds=600, outer=None):
    """A night's search. `sites` gives each id its family, or None, and its share of the step.

    `outer` gives a site the one that it runs inside.
    """
    simulate_judges(monkeypatch, outcome)
    agent = SimpleNamespace(name="test", writes_kernels=True, run=run) if run else SearchAgent()
    facts = {
        "time_us": ORIGINAL_US,
        "fused": 0,
        "target": SimpleNamespace(pattern=None),
        "original": None,
    }
    found = [
        SimpleNamespace(
            id=id, family=family, total_share=share, roofline=simulated_problem().roofline, **facts
        )
        for id, (family, share) in sites.items()
    ]
    stacks = {site: (outer[site], site) if site in (outer or {}) else (site,) for site in sites}
    profile = Profile("w", 1, 1, False, found, {stacks[site.id]: site.total_share for site in found})
    survey = SimpleNamespace(
        project=Project(folder, Config()),
        pool=simulated_pool(slots),
        profile=profile,
        scheduler=Scheduler(profile, lambda site: "", 1.01),
        obstacle_for=lambda obstacle, site: obstacle(site.family, "cpu", False),
        problem=lambda site: replace(
            simulated_problem(site.family or "reduce"), id=site.id, family=site.family
        ),
    )
    turns = Turns(survey, agent, CardWatch(CPU), time.monotonic() + seconds, math.inf)
    yielded = list(turns.take(found))
    turns.end()
    assert {turn.site: turn for turn in yielded} == turns.finished and len(yielded) == len(turns.finished)
    return SimpleNamespace(finished=turns.finished, calls=survey.pool.calls, skipped=survey.scheduler.skipped)
