"""The configurations that a kernel file declares through TUNABLES and VARIANTS."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import Scalar

VARIANT = "VARIANT"
Values = dict[str, Scalar]


@dataclass(frozen=True)
class Space:
    choices: Mapping[str, list[Scalar]]  # in ascending order
    defaults: Mapping[str, Scalar]
    variants: Mapping[str, list[str]]  # each with the tunables that matter to it alone

    @classmethod
    def of(cls, candidate: Candidate) -> "Space":
        declared = candidate.literals()
        choices, variants = declared.get("TUNABLES", {}), declared.get("VARIANTS", {})
        if not all(
            isinstance(t, dict) and all(isinstance(v, (list, tuple)) for v in t.values())
            for t in (choices, variants)
        ):
            raise CannotRun("TUNABLES and VARIANTS must each be a literal dict of lists")
        choices = {**({VARIANT: list(variants)} if variants else {}), **choices}
        for name, options in choices.items():
            if not all(isinstance(option, (bool, int, float, str)) for option in options):
                raise CannotRun(f"the choices of {name} must be numbers, booleans or strings")
            if declared.get(name) not in options:
                raise CannotRun(f"the tunable {name} needs a top-level default that is one of {options}")
        return cls(choices, {name: declared[name] for name in choices}, variants)

    @property
    def size(self) -> int:
        groups = [self.active(variant) for variant in self.variants or [""]]
        return sum(
            math.prod(len(self.choices[name]) for name in names if name != VARIANT) for names in groups
        )

    def active(self, variant: Scalar | None) -> list[str]:
        """The tunables that have an effect under a variant."""
        elsewhere = {name for names in self.variants.values() for name in names}
        mine = self.variants.get(str(variant), [])
        return [name for name in self.choices if name == VARIANT or name in mine or name not in elsewhere]

    def normal(self, values: Mapping[str, Scalar]) -> Values:
        """One spelling for each configuration: every active tunable, and no other."""
        merged = {**self.defaults, **values}
        return {name: merged[name] for name in self.active(merged.get(VARIANT))}

    def coarse(self) -> list[Values]:
        """Each variant at its defaults, the default one first."""
        others = [{VARIANT: name} for name in self.variants if name != self.defaults[VARIANT]]
        return [self.normal(values) for values in [{}, *others]]

    def draw(self, pick: Callable[[str, list[Scalar]], Scalar]) -> Values:
        variant = {VARIANT: pick(VARIANT, self.choices[VARIANT])} if self.variants else {}
        names = [name for name in self.active(variant.get(VARIANT)) if name != VARIANT]
        return variant | {name: pick(name, list(self.choices[name])) for name in names}

    def neighbours(self, values: Values) -> Iterator[Values]:
        """One step along one tunable."""
        for name in (name for name in values if name != VARIANT):
            options = self.choices[name]
            at = options.index(values[name])
            yield from ({**values, name: options[to]} for to in (at + 1, at - 1) if 0 <= to < len(options))

    def describe(self, values: Values) -> str:
        changed = [f"{name}={value}" for name, value in values.items() if value != self.defaults[name]]
        return " ".join(changed) or "at its defaults"
