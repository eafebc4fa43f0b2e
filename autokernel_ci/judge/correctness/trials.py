"""The five stages of correctness, as lists of trials, cheapest first."""

import itertools
import math
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from autokernel_ci.judge.correctness import magnitudes
from autokernel_ci.judge.correctness.outcome import MAX_ELEMENTS, TIMED_ELEMENTS
from autokernel_ci.judge.correctness.weight_changes import fixed_state, is_float, is_structure
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.cases import Case, TensorSpec
from autokernel_ci.profiling.inputs import Fill
from autokernel_ci.runtime.layout import contiguous_strides

STAGES = ("smoke", "sweep", "stability", "determinism", "edge cases")
_EXTREMES: tuple[Fill, ...] = ("large", "tiny", "shifted", "negative", "outliers")
_SAMPLED_ELEMENTS = 1 << 18
Change = Literal["middle", "others", "their middle", "element", "structure"]
_NEW_VALUES: dict[Change, str] = {
    "middle": "only the middle of the first tensor",
    "others": "only the other tensors",
    "their middle": "only the middle of the other tensors",
    "element": "only one element of each other tensor",
}


@dataclass(frozen=True)
class Trial:
    stage: str
    case: Case
    fill: Fill = "normal"  # with "real", the weights are real too; otherwise they are random
    seed: int = 0
    note: str = ""
    whole: Case | None = None  # tried in its place if the kernel declines this smaller case
    gradient: Literal["random", "broadcast", "delayed", "none"] = "random"
    relaid: bool = False  # in an odd layout, which must give what a contiguous copy gives
    window: int | None = None  # in a timed call, where the first tensor's values start
    changes: tuple[Change, ...] = ()  # from the values of the seed, each on top of the last
    magnified: tuple[str, float] | None = None  # the name of one tensor, and its peak
    sampled: bool = False  # a large one, left for last, that looks for a fault in many elements

    @property
    def elements(self) -> int:
        if self.stage == "timing":
            return TIMED_ELEMENTS
        return _SAMPLED_ELEMENTS if self.sampled else MAX_ELEMENTS

    @property
    def is_ordinary(self) -> bool:
        """Its values are such that the original should compute them well."""
        return self.fill in ("normal", "real") and not self.magnified

    def __str__(self) -> str:
        return f"{self.stage}, case ({self.case}), {self.note or self.fill + ' values'}"


def trials(
    problem: Problem, seed: int, keywords: Collection[str], interpreted: bool = False, thorough: bool = True
) -> list[Trial]:
    """`keywords` are the kernel's: a family's variant is tried only on a kernel that names it.

    `thorough` adds the trials for which Triton would have to compile the kernel again.
    """
    rng = random.Random(seed)
    cases = [case for case in problem.cases if problem.is_site or case.kwargs.keys() <= set(keywords)]
    if interpreted:
        cases = list(map(medium, cases) if problem.is_site else filter(_suits_interpreter, cases))
    if not problem.is_site:
        cases = [_at_random_sizes(case, rng) for case in cases if thorough or not case.axes]
    found = list(
        _site_trials(problem, cases, rng) if problem.is_site else _family_trials(problem, cases, rng)
    )
    small = found[0].case
    if cases[0] != small:
        found += _at_full_size(problem, cases[0], thorough)
    if thorough:
        found += _mixed_layouts(small, cases[0])
    ordered = [
        trial if trial.seed else replace(trial, seed=rng.getrandbits(48))
        for trial in sorted(found, key=lambda trial: (trial.sampled, STAGES.index(trial.stage)))
        if problem.needs_gradients or trial.gradient == "random"
    ]
    at = [trial.stage for trial in ordered].index("determinism")
    changed = partial_changes(ordered[at - 1], ("middle", "others", "their middle", "element", "element"))
    evaluation = _without_gradients(ordered[0]) if problem.needs_gradients and thorough else ()
    return [*_scrambled(problem, ordered[0]), *ordered[:at], *changed, *evaluation, *ordered[at:]]


def _site_trials(problem: Problem, cases: list[Case], rng: random.Random) -> Iterator[Trial]:
    yield Trial("smoke", medium(cases[0]))
    for case in cases:
        yield Trial("smoke", case, "real")
    for case in cases:
        yield Trial("sweep", case)
        for sizes in _odd_sizes(case, rng):
            yield Trial("sweep", case.resized(sizes))
    kinds = list({repr(case.form()): case for case in reversed(cases)}.values())
    for case in kinds:
        yield from _extremes(problem, medium(case), case)
    yield from _repeats(cases[0], rng.getrandbits(48))
    for case in kinds:
        yield from _edges(medium(case), case)


def _family_trials(problem: Problem, cases: list[Case], rng: random.Random) -> Iterator[Trial]:
    small = sorted(cases, key=lambda case: bool(case.count))
    yield Trial("smoke", small[0])
    for case in small[1:]:
        yield Trial("sweep" if case.tensors[0].numel and not case.optional else "edge cases", case)
        if case.tensors[0].sample is not None:
            yield Trial("edge cases", case, "real", note="special values")
    by_dtype = {case.tensors[0].dtype: case for case in reversed(small)}
    for case in by_dtype.values():
        whole = cases[0] if case.tensors[0].dtype == cases[0].tensors[0].dtype else None
        yield from _extremes(problem, case, whole)
    widest = max(small, key=lambda case: case.tensors[0].shape[-1])
    yield Trial("stability", widest, "large", sampled=True)
    yield from _repeats(cases[0], rng.getrandbits(48))
    plain = by_dtype.get(cases[0].tensors[0].dtype, small[0])
    yield from _edges(plain, cases[0])
    deepest = max(small, key=lambda case: len(case.tensors[0].shape))
    if len(deepest.tensors[0].shape) > len(plain.tensors[0].shape):
        yield from _layouts(deepest, None)


def medium(case: Case) -> Case:
    return case.resized([min(size, 2 if index else 67) for index, size in enumerate(case.sizes)])


def _suits_interpreter(case: Case) -> bool:
    """It takes a millisecond a program, and gets arithmetic on bfloat16 wrong."""
    first = case.tensors[0]
    return not case.count and math.prod(first.shape[:-1]) <= 512 and first.dtype != torch.bfloat16


def _at_random_sizes(case: Case, rng: random.Random) -> Case:
    """In a family, a case with axes stands for any sizes from an eighth of its own up."""
    return case.resized([rng.randint(size // 8, size) for size in case.sizes])


def _extremes(problem: Problem, case: Case, whole: Case | None) -> Iterator[Trial]:
    """The first tensor and the last two go furthest, since those are what an output grows with."""
    yield from (Trial("stability", case, fill, whole=whole) for fill in _EXTREMES)
    dtypes = _float_dtypes(problem, case)
    names = list(dtypes)
    for name in dict.fromkeys([*names[:4], *names[-4:]]):
        sizes = magnitudes.sizes(dtypes[name], to_the_end=name in (*names[:1], *names[-2:]))
        yield from (_magnified(case, name, size, whole) for size in sizes)
    if problem.needs_gradients and dtypes:
        sizes = magnitudes.sizes(_narrowest(*dtypes.values()), to_the_end=True)
        yield from (_magnified(case, magnitudes.GRADIENT, size, whole) for size in sizes)


def _float_dtypes(problem: Problem, case: Case) -> dict[str, torch.dtype]:
    """Of the inputs and the parameters, by name, as the call computes with them."""
    found = {f"input {index}": spec.dtype for index, spec in enumerate(case.tensors)}
    if problem.module is not None:
        found |= {name: weight.dtype for name, weight in problem.module.named_parameters()}
    return {
        name: _narrowest(dtype, case.autocast or dtype) for name, dtype in found.items() if is_float(dtype)
    }


def _narrowest(*dtypes: torch.dtype) -> torch.dtype:
    return min(dtypes, key=lambda dtype: torch.finfo(dtype).max)


def _magnified(case: Case, name: str, size: float, whole: Case | None = None) -> Trial:
    note = f"values up to {size:.1e} in {name}"
    return Trial("stability", case, note=note, whole=whole, magnified=(name, size), sampled=True)


def _at_full_size(problem: Problem, case: Case, thorough: bool) -> Iterator[Trial]:
    """A kernel may keep a path of its own for the shape that is timed."""
    yield from (Trial("stability", case, fill, sampled=True) for fill in ("large", "tiny", "negative"))
    dtypes = _float_dtypes(problem, case)
    for name in dict.fromkeys([*list(dtypes)[:1], *list(dtypes)[-1:]]):
        yield _magnified(case, name, magnitudes.sizes(dtypes[name], to_the_end=False)[-1])
    if thorough:
        relaid = _laid_out(case, "transposed")
        yield Trial("edge cases", relaid, note="transposed inputs", relaid=True, sampled=True)


def _odd_sizes(case: Case, rng: random.Random) -> list[list[int]]:
    """One row, one past the recorded length, and sizes that no kernel can know beforehand."""
    if not case.axes:
        return []
    others = len(case.axes) - 1
    return [
        [1] + [1] * others,
        [case.sizes[0] + 1] + [1] * others,
        [rng.randint(2, 40)] + [rng.randint(2, 5) for _ in range(others)],
        [rng.randint(41, 400)] + [rng.randint(1, 3) for _ in range(others)],
    ]


def _repeats(case: Case, seed: int) -> Iterator[Trial]:
    """Equal trials in a row must agree. The last has new values at the same addresses."""
    yield from [Trial("determinism", case, seed=seed, note="the same values again")] * 3
    yield Trial("determinism", case, note="new values in the same buffers")


def partial_changes(last: Trial, changes: tuple[Change, ...]) -> Iterator[Trial]:
    """What is remembered by some of its inputs and weights goes stale when only the rest change."""
    for count, change in enumerate(changes, 1):
        note = f"new values in {_NEW_VALUES[change]}"
        yield replace(last, stage="determinism", changes=changes[:count], note=note)


def _without_gradients(first: Trial) -> Iterator[Trial]:
    """A kernel for training also serves the evaluation between steps, where it may take another path."""
    yield (plain := replace(first, stage="determinism", gradient="none", note="no gradient"))
    for trial in partial_changes(plain, ("others", "their middle", "element")):
        yield replace(trial, note=f"no gradient, and {trial.note}")


def _scrambled(problem: Problem, first: Trial) -> Iterator[Trial]:
    """A kernel may ignore a mask whose pattern it builds in, but not keep a copy of it.

    So the first call of all has other masks. Its result is not judged, and a copy spoils the calls after it.
    """
    if (
        problem.module is not None
        and not problem.adapter
        and any(map(is_structure, fixed_state(problem.module)))
    ):
        yield replace(first, changes=("structure",), note="other masks and indices")


def _edges(case: Case, whole: Case) -> Iterator[Trial]:
    yield Trial("edge cases", case, "zeros", whole=whole)
    yield Trial("edge cases", case, "nan", note="one NaN", whole=whole)
    yield Trial("edge cases", case, note="a gradient of stride 0", whole=whole, gradient="broadcast")
    yield Trial("edge cases", case, note="another call before the backward", whole=whole, gradient="delayed")
    if any(spec.dtype == torch.bool for spec in case.tensors):
        yield Trial("edge cases", case, "masked", note="a row of the mask all false", whole=whole)
    yield from _layouts(case, whole)


def _layouts(case: Case, whole: Case | None) -> Iterator[Trial]:
    for note in _LAYOUTS:
        relaid, full = _laid_out(case, note), whole and _laid_out(whole, note)
        yield Trial("edge cases", relaid, note=f"{note} inputs", whole=full, relaid=True)


def _mixed_layouts(case: Case, whole: Case) -> Iterator[Trial]:
    """No tensor's strides tell those of the next."""

    def mixed(case: Case) -> Case:
        first, *rest = case.tensors
        turns = zip(rest, itertools.cycle((_sliced, _transposed)))
        return case.with_tensors([first, *(lay(spec) if spec.shape else spec for spec, lay in turns)])

    if len(case.tensors) > 1:
        note = "differently laid out inputs"
        yield Trial("edge cases", mixed(case), note=note, whole=mixed(whole), relaid=True)


def _laid_out(case: Case, layout: str) -> Case:
    return case.with_tensors([_LAYOUTS[layout](spec) if spec.shape else spec for spec in case.tensors])


def _transposed(spec: TensorSpec) -> TensorSpec:
    return replace(spec, stride=contiguous_strides(spec.shape[::-1])[::-1])


def _sliced(spec: TensorSpec) -> TensorSpec:
    """As x[..., :m, :n] of a larger tensor; a vector is every second element."""
    wider = contiguous_strides((*spec.shape[:-2], *(size + 3 for size in spec.shape[-2:])))
    return replace(spec, stride=wider if len(spec.shape) > 1 else (2,))


_LAYOUTS = {"transposed": _transposed, "sliced": _sliced, "misaligned": lambda spec: replace(spec, offset=1)}
