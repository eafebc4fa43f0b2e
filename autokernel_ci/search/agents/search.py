"""The `search` agent: tunes kernels that already exist, coarse to fine. It needs no model and no key."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import optuna

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.library import plain_starter_path, starter_paths
from autokernel_ci.runtime.kernel_file import Scalar
from autokernel_ci.runtime.pattern import Pattern
from autokernel_ci.search.agents.space import VARIANT, Space, Values
from autokernel_ci.search.loop import Loop, Stop

JUMPS = 3  # draws from the whole space before each climb
_MISFITS = 10
_DRAWS = 200  # that bring nothing new before the space counts as used up


class Tuner:
    """The search of one kernel file's space."""

    def __init__(self, kernel: Candidate, label: str, loop: Loop) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._kernel, self._label, self._loop = kernel, label, loop
        self._space = Space.of(kernel)
        sampler = optuna.samplers.TPESampler(seed=len(loop.journal.rows), n_startup_trials=JUMPS)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._scores: dict[tuple[tuple[str, Scalar], ...], float] = {}
        self.broken = True  # until one configuration is right, or fails only for its size
        self._has_fitted = False

    @property
    def score(self) -> float:
        return max(self._scores.values(), default=0.0)

    def at_defaults(self) -> None:
        """The experiment that each rival is owed, even if the one before ran out of time."""
        with contextlib.suppress(Stop):
            self._measure(self._space.normal({}), "variant", owed=True)

    def coarse(self) -> None:
        for values in self._space.coarse():
            self._try(values, "variant")

    def refine(self) -> Iterator[None]:
        """Jumps that Optuna proposes, then a climb from the best. It yields after each experiment."""
        while not self.broken:
            jumped = 0
            for _ in range(_DRAWS):
                trial = self._study.ask()
                values = self._draw(trial)
                is_new = _key(values) not in self._scores
                self._study.tell(trial, self._measure(values, "explore"))
                if is_new and self._scores[_key(values)]:
                    jumped += 1
                    yield
                if len(self._scores) >= _MISFITS and not self._has_fitted:  # it declines this card
                    return
                if jumped == JUMPS or len(self._scores) == self._space.size:
                    break
            while values := next(
                (v for v in self._space.neighbours(self._top()) if _key(v) not in self._scores), {}
            ):
                self._try(values, "refine")
                yield
            if not jumped:
                return

    def _top(self) -> Values:
        return dict(max(self._scores, key=self._scores.__getitem__))

    def _draw(self, trial: optuna.Trial) -> Values:
        """Optuna sees positions, so that it knows which choices are near each other."""
        return self._space.draw(
            lambda name, options: options[
                trial.suggest_categorical(name, range(len(options)))
                if name == VARIANT
                else trial.suggest_int(name, 0, len(options) - 1)
            ]
        )

    def _try(self, values: Values, tag: str) -> None:
        self._study.enqueue_trial(
            {name: self._space.choices[name].index(value) for name, value in values.items()}
        )
        trial = self._study.ask()
        self._study.tell(trial, self._measure(self._draw(trial), tag))

    def _measure(self, values: Values, tag: str, owed: bool = False) -> float:
        if _key(values) not in self._scores:
            description = f"{self._label} {self._space.describe(values)}"
            row = self._loop.experiment(self._kernel.with_values(values), tag, description, owed)
            self._has_fitted |= row is not None
            self.broken &= row is not None and row.correctness != "PASS" and not row.is_untimed
            self._scores[_key(values)] = (row.speedup_vs_pytorch if row else None) or 0.0
        return self._scores[_key(values)]


def _key(values: Values) -> tuple[tuple[str, Scalar], ...]:
    return tuple(values.items())


def tune(kernels: Sequence[tuple[Candidate, str]], loop: Loop) -> None:
    """Every kernel at its defaults, then their variants. Then they take turns, and the leader has two."""
    tuners = [Tuner(kernel, label, loop) for kernel, label in kernels]
    if len(tuners) > 1:  # both backends are tried, or neither
        loop.check_limits("variant")
        for tuner in tuners:
            tuner.at_defaults()
    for tuner in tuners:
        tuner.coarse()
    searches = {tuner: tuner.refine() for tuner in tuners}
    while searches:
        leader = max(searches, key=lambda tuner: tuner.score)
        for tuner in [leader, *searches]:
            if tuner in searches and not list(itertools.islice(searches[tuner], 1)):
                del searches[tuner]


class SearchAgent:
    name = "search"

    def obstacle(
        self, family: str | None, device_type: str, needs_gradients: bool, pattern: Pattern | None = None
    ) -> str:
        if family is None:
            return "it is of no family, and the search agent only tunes starters"
        if _plain_starter(family, pattern):
            return ""
        if not starter_paths(family, device_type):
            return f"there is no {family} starter for this device"
        if not starter_paths(family, device_type, needs_gradients):
            return f"it needs a backward, and the {family} starters for this device have none"
        return ""

    def run(self, loop: Loop) -> None:
        tune(starters(loop), loop)


def starters(loop: Loop) -> list[tuple[Candidate, str]]:
    problem = loop.judge.problem
    paths = starter_paths(problem.family, problem.device.type, problem.needs_gradients)
    paths += filter(None, [_plain_starter(problem.family, problem.target.pattern)])
    return [(starter, f"{starter.backend} starter") for starter in map(Candidate.read, paths)]


def _plain_starter(family: str | None, pattern: Pattern | None) -> Path | None:
    """A region may call PyTorch's kernel in a slow way, as with a mask that only says "causal"."""
    return plain_starter_path(family) if pattern and pattern.has_extras else None
