"""Holds one step of a whole model against what is expected of it, where it may choose tokens or labels."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from autokernel_ci.judge.correctness.compare import Comparison, Expected, compare, difference
from autokernel_ci.judge.correctness.examiner import read_outcome
from autokernel_ci.judge.correctness.outcome import Outcome, is_discrete
from autokernel_ci.judge.whole_job.choices import Choices, Script
from autokernel_ci.project.records import UNCHECKED
from autokernel_ci.project.step_results import is_text
from autokernel_ci.sandbox.errors import Rejected

_MASKED = 9e3  # a score this large stands for "never", and must not set the scale of the others
# Has the model follow a script. The reply is a `Followed`, or in words why there is none.
Follow = Callable[[Script], Any]


def compare_step(
    got: Outcome, expected: Expected, follow: Follow, other: Callable[[], Outcome]
) -> Comparison:
    """`got` is of a step that made its own choices. "Could not check" is a fault, and never a pass.

    The step that is fed choices is not that one. So `got` must also repeat an `other` step of the same model,
    which ran outside any CUDA graph, unless the model's floats do not repeat even when it is fed choices.
    """
    differing, integers = _differing(got, expected.original)
    comparison = _compare_step(got, expected, follow)
    if comparison.is_forced and not repeats(got, other(), expected) and not _jitters(expected, follow):
        comparison = doubt("its outputs change from one step to the next")
    return replace(comparison, differing=differing, integers=integers)


def _compare_step(got: Outcome, expected: Expected, follow: Follow) -> Comparison:
    free, choices = compare_outputs(got, expected), expected.choices
    has_integers = any(map(is_discrete, expected.original.values.values()))

    def unforced(reason: str) -> Comparison:
        return doubt(reason) if free.fault and has_integers else free

    if choices is None:
        return unforced("the original raises when its choices are recorded or fed back in")
    fragile = {key for key, flips in choices["other"]["flips"].items() if flips}
    if not (has_integers or fragile or free.fault):
        return free
    reply = follow(choices["script"])
    if isinstance(reply, str):
        return unforced(f"the original's choices could not be fed back in: {reply}")
    followed, original = read_outcome(reply), Outcome(**choices["original"]["outcome"])
    sources, flips = _read_choices(reply, choices)
    forced = _compare_followed(followed, sources, fragile, expected, choices)
    if forced.fault and (hidden := fragile - sources.keys()):
        return unforced(f"a kernel makes the choice {min(hidden)} out of sight, and rounding can tip it")
    if forced.fault and _differing(Outcome(**choices["other"]["outcome"]), original)[0]:
        return unforced("rounding can tip its integer outputs, and torch's functions do not choose them")
    if forced.fault:
        return forced
    is_unexplained = not flips and free.fault and not _jitters(expected, follow)
    if is_unexplained and _differing(got, followed)[0]:
        return doubt("its outputs differ from the original's, though no choice does when they are watched")
    if not sources or is_unexplained:
        return free
    return replace(forced, is_forced=True, is_resized=_is_resized(got, expected.original, choices, follow))


def _jitters(expected: Expected, follow: Follow) -> bool:
    """Whether two steps that are fed the same choices are both right, and yet round differently.

    Some GPU kernels add in another order each time. A near-tie may then go either way in any step.
    """
    if (choices := expected.choices) is None or choices["is_replayed"]:
        return False
    fragile, found = {key for key, flips in choices["other"]["flips"].items() if flips}, []
    for _ in range(2):
        if isinstance(reply := follow(choices["script"]), str):
            return False
        found.append(_read_choices(reply, choices)[0])
        if _compare_followed(read_outcome(reply), found[-1], fragile, expected, choices).fault:
            return False
    return any(
        not torch.equal(found[0][key].nan_to_num(), found[1][key].nan_to_num())
        for key in found[0].keys() & found[1].keys()
    )


def _is_resized(got: Outcome, original: Outcome, choices: Choices, follow: Follow) -> bool:
    """Whether its own choices lead to other work. Texts of as many tokens may still differ in length."""
    resized = [
        name for name in got.shapes | original.shapes if got.shapes.get(name) != original.shapes.get(name)
    ]
    if not resized or not all(map(is_text, resized)):
        return bool(resized)
    free = follow({})
    return not isinstance(free, dict) or free.get("count") != choices["original"]["count"]


def compare_outputs(got: Outcome, expected: Expected) -> Comparison:
    comparison = compare(got, expected)
    if comparison.vacuous and not comparison.fault:
        return doubt(f"rounding alone moves {comparison.vacuous} so far that any kernel would pass")
    return comparison


def compare_compiled(got: Outcome, moved: Expected) -> Comparison:
    """Against a compiled model that is not eager's. Its choices were not recorded, so none can be fed in."""
    comparison = compare_outputs(got, moved)
    if comparison.fault and _differing(got, moved.original)[0]:
        return doubt(f"compiled, the model does not give eager's outputs, and {comparison.fault}")
    return comparison


def repeats(got: Outcome, first: Outcome, expected: Expected) -> bool:
    """Whether a step gives the original's outputs, or else what another step with its kernels gave."""
    if not compare_outputs(got, expected).fault:
        return True
    if got.types != first.types or got.values.keys() != first.values.keys() or _differing(got, first)[0]:
        return False
    floats = {
        name: value if is_discrete(value) else got.values.get(name, value)
        for name, value in expected.original.values.items()
    }
    is_same = not compare(got, Expected(first, {}, {}, expected.length)).fault and not difference(got, first)
    return is_same or not compare_outputs(replace(got, values=floats), expected).fault


def doubt(reason: str) -> Comparison:
    return Comparison(f"{UNCHECKED}: {reason}")


def _read_choices(reply: Any, choices: Choices) -> tuple[dict[str, torch.Tensor], int]:
    own = choices["original"]["sources"]
    try:
        sources = {key: reply["sources"][key] for key in choices["script"] if key in reply["sources"]}
        if all(type(x) is torch.Tensor and x.shape == own[key].shape for key, x in sources.items()):
            return sources, sum(map(int, reply["flips"].values()))
    except (TypeError, KeyError, AttributeError, ValueError):
        pass
    raise Rejected("CRASH", "the worker sent something that is no result")


def _compare_followed(
    got: Outcome, sources: dict[str, torch.Tensor], fragile: set[str], expected: Expected, choices: Choices
) -> Comparison:
    """The outputs, and the inputs of each function that chose, with all of its calls taken together."""
    original, other = (Outcome(**run["outcome"]) for run in (choices["original"], choices["other"]))
    alike = other.values if other.shapes == original.shapes else {}
    floats = {name: value for name, value in alike.items() if not is_discrete(value)}
    exact, nudged = ({}, floats) if choices["is_nudged"] else (floats, {})
    results = [compare_outputs(got, replace(expected, original=original, exact=exact, nudged=nudged))]
    functions: dict[str, list[str]] = defaultdict(list)
    for key in sources:
        functions[key.partition("(")[0]].append(key)
    for function, keys in functions.items():
        runs = (sources, choices["original"]["sources"], choices["other"]["sources"])
        values, own, moved = (torch.cat([run[key] for key in keys]) for run in runs)
        centre, rounded = (own, moved) if choices["is_nudged"] else (moved, own)
        name, is_masked = f"the input of {function}", own.abs() >= _MASKED
        for part in (~is_masked, is_masked):
            # One example may have two logits, whose own error is then small by luck as often as not.
            spread = (rounded[part] - centre[part]) * (1 + 8 / max(int(part.sum()), 1))
            found, plain = (Outcome.of({name: x[part].to(own.dtype)}, 0, "", len(x)) for x in (values, own))
            allowed = Expected(
                plain, {name: centre[part]}, {name: centre[part] + spread}, expected.length, expected.eps
            )
            results.append((compare_outputs if fragile.intersection(keys) else compare)(found, allowed))
    wrong = (f"with the original's choices fed back in, {r.fault}" for r in results if r.is_wrong)
    telling = [result for result in results if result.original_error < 1] or results
    return Comparison(
        next(wrong, "") or next((result.fault for result in results if result.fault), ""),
        max(result.error for result in telling),
        max(result.original_error for result in telling),
    )


def _differing(got: Outcome, original: Outcome) -> tuple[int, int]:
    """How many integer outputs differ, and of how many. One that only the longer side has differs."""
    differing = total = 0
    for name in (name for name, own in original.values.items() if is_discrete(own)):
        value, own = _shaped(got, name), _shaped(original, name)
        count, same = max(value.numel(), own.numel()), 0
        if value.dim() == own.dim():
            common = tuple(slice(min(sizes)) for sizes in zip(value.shape, own.shape, strict=True))
            same = int((value[common] == own[common]).sum())
        differing, total = differing + count - same, total + count
    return differing, total


def _shaped(outcome: Outcome, name: str) -> torch.Tensor:
    """Flat if it was sampled, and empty if it is absent."""
    value, shape = outcome.values.get(name, torch.empty(0)).cpu(), outcome.shapes.get(name, [0])
    return value.view(shape) if len(value) == math.prod(shape) else value
