"""The whole model with one set of new kernels after another, in a worker that is replaced when it fails."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.verifier import Side, Verifier

JOINER = " + "  # between the sites in a side's name


class Sides:
    """A side is built and checked when it is first asked for, which may be long before it is timed."""

    def __init__(
        self, judge: JobJudge, merged: Sequence[Path], deadline: float, recipe: Path | None = None
    ) -> None:
        self.merged = list(merged)  # the recipes and bindings of the branch that the night started from
        self.recipe = recipe  # a new one, which all the new kernels go on top of
        self.checks = True  # outputs, which is needless with no kernel at all
        self._judge, self._deadline = judge, deadline
        self.ahead_by = deadline  # when work that runs ahead must end
        self._filling: set[Verifier] = set()
        self._verifier: Verifier | None = None
        self._built: dict[str, Side] = {}
        self._cached: set[str] = set()  # the sides that `fill_caches` has compiled
        self._build_seconds: dict[str, float] = {}  # of the sides with new kernels

    @property
    def verifier(self) -> Verifier:
        self._verifier = self._verifier or self._judge.verifier(self._deadline, self.checks)
        return self._verifier

    @property
    def today(self) -> Side:
        """With what is merged. It is built first, as only a worker with no kernel may say what is right."""
        return self._side("base", self.merged)

    @property
    def base(self) -> Side:
        """What a new kernel must beat."""
        today = self.today
        return self._side("recipe", self._files({})) if self.recipe else today

    def only(self, files: Sequence[Path]) -> Side:
        """With these files and no others, which a side that has been built may amount to."""
        sites = {path.parent.name for path in files}
        for side, own in (self.today, self.merged), (self.base, self._files({})):
            is_same = all(any(_are_alike(path, other) for other in own) for path in files)
            if is_same and sites == {site for site, hits in side.hits.items() if hits}:
                return side
        return self._side("the best free way", files)

    def _side(self, name: str, files: Sequence[Path]) -> Side:
        if name not in self._built:
            self._built[name] = self.verifier.add(name, files)
        return self._built[name]

    def having(self, bindings: Mapping[str, Path]) -> Side:
        """As the model would be after merging these sites' bindings."""
        base = self.base
        if not bindings:
            return base
        started = time.monotonic()
        side = self._side(JOINER.join(bindings), self._files(bindings))
        self._build_seconds.setdefault(side.name, time.monotonic() - started)
        return side

    def seconds_to_build(self, bindings: Mapping[str, Path]) -> float:
        """An estimate, from the sides so far."""
        if (name := JOINER.join(bindings)) in self._built:
            return 0
        return (min if name in self._cached else max)(self._build_seconds.values(), default=0)

    def fill_caches(self, bindings: Mapping[str, Path]) -> None:
        """Compiles a side in a worker of its own. To build it for the race then takes a fraction as long."""
        with self._judge.verifier(self.ahead_by, checks=False) as verifier:
            self._filling.add(verifier)
            verifier.deadline = self.ahead_by  # which may have moved while the worker started
            self._cached.add(verifier.add(JOINER.join(bindings), self._files(bindings)).name)

    def end_work_ahead_by(self, deadline: float) -> None:
        self.ahead_by = deadline
        for verifier in self._filling:
            verifier.deadline = deadline

    def _files(self, bindings: Mapping[str, Path]) -> list[Path]:
        """In `apply`'s order."""
        places = {
            path.parts[-3:]: path for path in (*self.merged, *filter(None, [self.recipe]), *bindings.values())
        }
        return [path for _, path in sorted(places.items())]

    def close(self) -> None:
        """The next side gets a new worker."""
        if self._verifier:
            self._verifier.close()
        self._verifier, self._built = None, {}


def _are_alike(path: Path, other: Path) -> bool:
    return path.parts[-3:] == other.parts[-3:] and path.read_bytes() == other.read_bytes()
