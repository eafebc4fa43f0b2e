"""A whole workload's expected outputs, from the model with no kernel in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from autokernel_ci.judge.correctness.compare import Expected
from autokernel_ci.judge.correctness.oracle import nudge, wider
from autokernel_ci.judge.correctness.outcome import Outcome, is_discrete
from autokernel_ci.judge.whole_job.choices import Choices, Followed, follow, record
from autokernel_ci.project.devices import full_precision
from autokernel_ci.project.runs import replays
from autokernel_ci.project.workload import LoadedWorkload, seed_everything
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.tensors import named_tensors

Result = TypeVar("Result")
_FAR = 0.25  # a relative change of the weights that any result of the model should show


def expected_outputs(workload: LoadedWorkload, seed: int) -> Expected:
    """This uses the workload up: its weights may be left changed."""
    expected = _expected(workload, seed)
    if workload.call is not None and not _follows_the_model(workload, expected, seed):
        raise CannotRun(
            f"workload {workload.name}: what the step returns stays the same when the model's weights "
            "change, so it holds nothing that can be checked. Return what the model computes"
        )
    return expected


def _follows_the_model(workload: LoadedWorkload, expected: Expected, seed: int) -> bool:
    """A step may return a count, a status or its own input, and then any kernel would pass."""
    own, choices = expected.original.values, expected.choices
    if _differ(own, expected.exact) or _differ(own, expected.nudged) or not _weights(workload):
        return True
    if not any(map(is_discrete, own.values())):
        choices = None  # the floats behind a choice need not be compared then
    if choices and _differ(choices["original"]["sources"], choices["other"]["sources"]):
        return True
    nudge(_weights(workload), _FAR)
    moved = _unless_it_raises(follow, workload, workload.step, choices["script"] if choices else {}, seed)
    if moved is None or moved["outcome"]["shapes"] != expected.original.shapes:
        return True
    sources = choices["original"]["sources"] if choices else {}
    return _differ(own, moved["outcome"]["values"]) or _differ(sources, moved["sources"])


def _differ(own: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
    pairs = ((own[name], other[name].to(own[name])) for name in own.keys() & other.keys())
    return any(a.shape != b.shape or not torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)


def _weights(workload: LoadedWorkload) -> list[torch.Tensor]:
    """With the copies from which a training step's weights are put back before each step."""
    copies = workload.training.starting_weights() if workload.training else []
    return [weight for weight in (*workload.model.parameters(), *copies) if weight.is_floating_point()]


def _expected(workload: LoadedWorkload, seed: int) -> Expected:
    weights = _weights(workload)
    original, draws = _outcome(workload, seed), _draws(workload)
    dtypes = [tensor.dtype for tensor in [*weights, *original.values.values()] if tensor.is_floating_point()]
    dtypes += [workload.autocast] if workload.autocast else []
    length = max((size for weight in weights for size in weight.shape), default=1)
    eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0)
    script, recorded, draws_besides = _unless_it_raises(record, workload, seed) or ({}, None, False)
    chooses = recorded is not None and (bool(script) or any(map(is_discrete, original.values.values())))

    def free(workload: LoadedWorkload) -> dict[str, torch.Tensor] | None:
        """Its floats alone: the integers that a step chooses by itself must be the original's."""
        if all(map(is_discrete, original.values.values())):
            return {}
        outcome = _outcome(workload, seed)
        floats = {name: value for name, value in outcome.values.items() if not is_discrete(value)}
        return floats if outcome.shapes == original.shapes else None

    def forced(workload: LoadedWorkload) -> Followed:
        return follow(workload, workload.step, script, seed)

    # Dropout draws other masks in another precision, and that would pass for the model's own error.
    # Hard-coded dtypes or too little memory rule that precision out too. How far rounding moves it must do.
    exact = (
        None if draws or draws_besides else _unless_it_raises(_in_precision, workload, wider(dtypes), free)
    )
    wide = None
    if chooses and not draws_besides:
        wide = _unless_it_raises(_in_precision, workload, wider(dtypes), forced)
    if exact is None or (chooses and wide is None):
        nudge(weights, torch.finfo(workload.autocast).eps if workload.autocast else None)
    nudged = (free(workload) or {}) if exact is None else {}
    expected = Expected(original, original.values | (exact or {}), nudged, length, eps, draws)
    other = (wide or _unless_it_raises(forced, workload)) if chooses else None
    if recorded is None or other is None:
        return expected
    # A choice whose floats have no known error cannot be checked, and so must not be forced.
    script = {key: results for key, results in script.items() if key in other["sources"]}
    choices = Choices(
        script=script,
        original=recorded,
        other=other,
        is_nudged=wide is None,
        is_replayed=replays(workload.config.run),
    )
    return replace(expected, choices=choices)


def _unless_it_raises(run: Callable[..., Result], *args: Any) -> Result | None:
    """For ways of running the user's code that it was not written for."""
    try:
        return run(*args)
    except Exception:
        return None


def _in_precision(
    workload: LoadedWorkload, dtype: torch.dtype, run: Callable[[LoadedWorkload], Result]
) -> Result:
    with _widened(workload, dtype), full_precision():
        return run(replace(workload, config=workload.config.model_copy(update={"autocast": None})))


def _outcome(workload: LoadedWorkload, seed: int) -> Outcome:
    workload.reset()
    seed_everything(0)
    outcome = Outcome.of(workload.outputs(workload.step()), seed)
    workload.model.zero_grad(set_to_none=True)
    return outcome


def _draws(workload: LoadedWorkload) -> bool:
    """Whether the step that has just run moved the generator on from its seed."""
    after = torch.rand(4, device=workload.device)
    seed_everything(0)
    return not torch.equal(after, torch.rand(4, device=workload.device))


@contextmanager
def _widened(workload: LoadedWorkload, dtype: torch.dtype) -> Iterator[None]:
    model = workload.model
    tensors = [*model.parameters(), *model.buffers(), *named_tensors(workload.inputs).values()]
    saved = [(tensor, tensor.data) for tensor in tensors if tensor.is_floating_point()]
    try:
        for tensor, data in saved:
            tensor.data = data.to(dtype)
        yield
    finally:
        model.zero_grad(set_to_none=True)
        for tensor, data in saved:
            tensor.data = data
