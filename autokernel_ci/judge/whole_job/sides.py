"""The whole model with one set of new kernels after another, in a worker that is replaced when it fails."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.verifier import Side, Verifier

JOINER = " + "  # between the sites in a side's name


class Sides:
    """A side is built and checked when it is first asked for, which may be long before it is timed."""

    def __init__(self, judge: JobJudge, merged: Sequence[Path], deadline: float) -> None:
        self.merged = list(merged)  # the bindings of the branch that the night started from
        self.checks = True  # outputs, which is needless with no kernel at all
        self._judge, self._deadline = judge, deadline
        self._verifier: Verifier | None = None
        self._built: dict[tuple[Path, ...], Side] = {}

    @property
    def verifier(self) -> Verifier:
        self._verifier = self._verifier or self._judge.verifier(self._deadline, self.checks)
        return self._verifier

    @property
    def base(self) -> Side:
        self.build_base()
        return self._built[()]

    def build_base(self) -> None:
        """With the merged kernels. It goes first, as only a worker with no kernel may say what is right."""
        if () not in self._built:
            self._built[()] = self.verifier.add("base", self.merged)

    def having(self, bindings: Mapping[str, Path]) -> Side:
        """As the model would be after merging these sites' bindings."""
        self.build_base()
        key = tuple(bindings.values())
        if key not in self._built:
            self._built[key] = self.verifier.add(JOINER.join(bindings), self._files(bindings))
        return self._built[key]

    def fill_caches(self, bindings: Mapping[str, Path]) -> None:
        """Compiles a side in a worker of its own. To build it for the race then takes a fraction as long."""
        with self._judge.verifier(self._deadline, checks=False) as verifier:
            verifier.add(JOINER.join(bindings), self._files(bindings))

    def _files(self, bindings: Mapping[str, Path]) -> list[Path]:
        """In `apply`'s order."""
        places = {path.parts[-3:]: path for path in (*self.merged, *bindings.values())}
        return [path for _, path in sorted(places.items())]

    def close(self) -> None:
        """The next side gets a new worker."""
        if self._verifier:
            self._verifier.close()
        self._verifier, self._built = None, {}
