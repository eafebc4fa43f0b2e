"""The `search` agent: tunes starters and generated kernels, coarse to fine. It needs no model and no key."""

import random
from collections.abc import Sequence

import optuna

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.sites import Site
from autokernel_ci.project.library import plain_starter_path, starter_paths
from autokernel_ci.runtime.kernel_file import Scalar
from autokernel_ci.search.agents.space import VARIANT, Space, Values
from autokernel_ci.search.loop import MIN_GAIN, PLATEAU, Attempt, Loop, Stop

JUMPS = 3  # the fewest draws from the whole space before each climb
MOST_AT_ONCE = 8  # a batch learns nothing from its own results
_MISFITS = 10  # with none that fits, after which the kernel declines this card
_DRAWS = 200  # that bring nothing new before the space counts as used up


class Tuner:
    """The search of one kernel file's configurations. It screens them in batches."""

    def __init__(self, kernel: Candidate, label: str, loop: Loop) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._kernel, self._label, self._loop = kernel, label, loop
        self._space, seed = Space.of(kernel), len(loop.journal.rows)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=JUMPS)
        self._study, self._rng = (
            optuna.create_study(direction="maximize", sampler=sampler),
            random.Random(seed),
        )
        self._scores: dict[tuple[tuple[str, Scalar], ...], float] = {}
        self._is_broken = True  # until one configuration is right, or fails only for its size
        self._has_fitted = False
        self._to_beat, self._idle = 0.0, 0  # experiments since one last beat that by MIN_GAIN

    def run(self) -> None:
        """Each variant at its defaults. Then, in turns, Optuna's jumps and a climb from the best."""
        self._screen(self._space.coarse(), "variant")
        while not self._is_broken and (self._has_fitted or len(self._scores) < _MISFITS):
            self._screen(jumps := self._jumps(), "explore")
            while self._has_fitted and (neighbours := self._new_neighbours()):
                self._screen(neighbours[: self._width], "refine")
            if not jumps:
                return

    @property
    def _width(self) -> int:
        """Of a batch. It leaves slots for others, and does not reach past the end of the plateau."""
        left = self._loop.patience(self._to_beat) - self._idle
        return max(min(self._loop.judge.slots.count // 2, MOST_AT_ONCE, left), 1)

    def _jumps(self) -> list[Values]:
        found: list[Values] = []
        for _ in range(max(JUMPS, self._width)):
            draws = (self._space.draw(lambda _, options: self._rng.choice(options)) for _ in range(_DRAWS))
            for values in (self._suggested(), *draws) if len(self._scores) < self._space.size else ():
                if _key(values) not in self._scores and values not in found:
                    found.append(values)
                    break
        return found

    def _new_neighbours(self) -> list[Values]:
        best = dict(max(self._scores, key=self._scores.__getitem__))
        return [values for values in self._space.neighbours(best) if _key(values) not in self._scores]

    def _suggested(self) -> Values:
        values = self._draw(trial := self._study.ask())
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # its score comes through `_teach`
        return values

    def _teach(self, values: Values, score: float) -> None:
        self._study.enqueue_trial({name: self._space.choices[name].index(v) for name, v in values.items()})
        self._draw(trial := self._study.ask())
        self._study.tell(trial, score)

    def _draw(self, trial: optuna.Trial) -> Values:
        """Optuna sees positions, so that it knows which choices are near each other."""
        return self._space.draw(
            lambda name, options: options[
                trial.suggest_categorical(name, range(len(options)))
                if name == VARIANT
                else trial.suggest_int(name, 0, len(options) - 1)
            ]
        )

    def _screen(self, batch: list[Values], tag: str) -> None:
        if batch and self._idle >= self._loop.patience(self._to_beat):
            raise Stop("plateau")
        first_new, defaults = len(self._loop.journal.rows), self._space.normal({})
        # Tuning rarely makes up a large deficit, and each idle experiment says that less is to be had.
        promise = self._loop.closeness(self._to_beat or 1) ** 4 / (1 + self._idle / PLATEAU)
        attempts = []
        for values in batch:
            description = f"{self._label} {self._space.describe(values)}"
            attempts.append(
                Attempt(self._kernel.with_values(values), tag, description, values == defaults, promise)
            )
        for values, row in zip(batch, self._loop.screen(attempts), strict=True):
            score = self._scores[_key(values)] = (row.speedup_vs_pytorch if row else None) or 0.0
            self._teach(values, score)
            self._has_fitted |= row is not None
            self._is_broken &= row is not None and row.correctness != "PASS" and not row.is_untimed
            if score and score >= MIN_GAIN * self._to_beat:
                self._to_beat, self._idle = score, 0
            elif row and row.experiment >= first_new and not row.is_untimed:
                self._idle += 1


def _key(values: Values) -> tuple[tuple[str, Scalar], ...]:
    return tuple(values.items())


def tune(kernels: Sequence[tuple[Candidate, str]], loop: Loop) -> None:
    """All side by side, so that a slow compiler holds up only its own. May raise Stop."""
    tuners = [Tuner(kernel, label, loop) for kernel, label in kernels]
    loop.check_limits()  # each backend is tried at its defaults, or none is
    loop.results([loop.judge.slots.queue.start(tuner.run) for tuner in tuners])


def tune_starters(loop: Loop) -> None:
    """Only the first call in a run does anything."""
    if not loop.has_tuned_starters:
        loop.has_tuned_starters = True
        tune(starters(loop), loop)


class SearchAgent:
    name, writes_kernels = "search", False

    def obstacle(
        self, family: str | None, device_type: str, needs_gradients: bool, has_own_starter: bool = False
    ) -> str:
        if has_own_starter:
            return ""
        if family is None:
            return "it is of no family, and no kernel can be generated for it"
        if not starter_paths(family, device_type):
            return f"there is no {family} starter for this device"
        if not starter_paths(family, device_type, needs_gradients):
            return f"it needs a backward, and the {family} starters for this device have none"
        return ""

    def run(self, loop: Loop) -> None:
        tune_starters(loop)


def starters(loop: Loop) -> list[tuple[Candidate, str]]:
    problem = loop.judge.problem
    paths = starter_paths(problem.family, problem.device.type, problem.needs_gradients)
    found = [*map(Candidate.read, paths), *filter(None, [own_starter(problem)])]
    return [
        (each, f"{each.backend} {'generated kernel' if problem.generated else 'starter'}") for each in found
    ]


def own_starter(site: Site | Problem) -> Candidate | None:
    """The kernel that was generated for a region, or else PyTorch's own.

    A region may call that in a slow way, as with a mask that only says "causal".
    """
    if site.generated:
        return Candidate(site.generated)
    path = plain_starter_path(site.family) if site.target.pattern and site.target.pattern.has_extras else None
    return Candidate.read(path) if path else None
