"""The one tolerance rule.

A candidate is compared with the original computed in higher precision. It may be off by a small
multiple of what the original itself is off by, by norm and by worst element, and never needs to be
closer than the rounding of its dtype and of an fp32 sum allows.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from autokernel_ci.judge.correctness.outcome import CHANGED, Outcome
from autokernel_ci.judge.whole_job.choices import Choices
from autokernel_ci.project.records import UNCHECKED

NORM_MULTIPLE = 2.5
ELEMENT_MULTIPLE = 4.0
ROUNDING = 0.6  # the least error allowed, in eps; one rounding is eps / 4.5 by norm
VACUOUS = 0.5  # an allowance of this share of an output cannot tell right from wrong
FP32_EPS = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Expected:
    original: Outcome  # in the working precision
    exact: dict[str, torch.Tensor]  # in higher precision
    nudged: dict[str, torch.Tensor]  # from inputs moved by a rounding error, to show the conditioning
    length: int  # the longest sum that the call could hold
    eps: float = 0.0  # of the working precision, where it is coarser than an output's own
    draws: bool = False  # the step draws random numbers
    is_moved: bool = False  # by `around`
    choices: Choices | None = None  # of a whole model that chooses tokens, labels or the like

    def around(self, outcome: Outcome) -> "Expected":
        """The same allowance, around the compiled model's result. Unchanged if that result is a fault."""
        if form_fault(outcome, self.original):
            return self
        values = {name: outcome.values[name].to(own.device) for name, own in self.original.values.items()}
        exact, nudged = {}, {}
        for name, own in self.original.values.items():
            old = self.exact.get(name, own)
            exact[name] = values[name].to(old.dtype)
            if own.is_floating_point() or own.is_complex():
                errors = ((x.to(old.dtype) - old).abs() for x in (own, self.nudged.get(name, own)))
                error, distance = torch.maximum(*errors), (exact[name] - old).abs()
                nudged[name] = exact[name] + error
                is_far = _size(distance) > max(0.1 * _size(old.abs()), 10 * _size(error))
                if not torch.equal(values[name].isfinite(), own.isfinite()) or (is_far and not self.draws):
                    return self
        original = replace(self.original, values=values)
        return replace(self, original=original, exact=exact, nudged=nudged, is_moved=True)


@dataclass(frozen=True)
class Comparison:
    fault: str = ""
    error: float = 0.0  # the largest over the outputs, by norm and relative
    original_error: float = 0.0
    is_moved: bool = False  # the errors are against the compiled model, and not against higher precision
    vacuous: str = ""  # an output whose allowance would pass anything
    differing: int = 0  # of a whole model's integer outputs, when it makes its own choices
    integers: int = 0
    is_forced: bool = False  # the errors are those of a step that was given the original's choices
    is_resized: bool = False  # its own choices lead to outputs of other sizes, and so to other work

    @property
    def is_doubt(self) -> bool:
        """The fault is that it could not be checked, which says nothing against a kernel."""
        return self.fault.startswith(UNCHECKED)

    @property
    def is_wrong(self) -> bool:
        return bool(self.fault) and not self.is_doubt


def compare(got: Outcome, expected: Expected) -> Comparison:
    if fault := form_fault(got, expected.original):
        return Comparison(fault)
    values = {name: own for name, own in expected.original.values.items() if own.numel()}
    results = [
        _compare_values(name, got.values[name].to(own.device), expected) for name, own in values.items()
    ]
    # An output that is 0 but for rounding, as the gradient of a key's bias is, has no relative error to show.
    telling = [result for result in results if result.original_error < 1] or results
    return Comparison(
        next((result.fault for result in results if result.fault), ""),
        max((result.error for result in telling), default=0.0),
        max((result.original_error for result in telling), default=0.0),
        expected.is_moved,
        _vacuous([result.vacuous for result in results if result.vacuous], values),
    )


def _vacuous(names: list[str], values: dict[str, torch.Tensor]) -> str:
    """A few values, or some of the gradients, may be 0 but for rounding while the rest is well checked."""
    gradients = {name for name in values if name.startswith("gradient")}
    for name in names:
        peers = gradients if name in gradients else set(values) if len(values[name]) < 16 else {name}
        if peers <= set(names):
            return name
    return ""


def form_fault(got: Outcome, original: Outcome) -> str:
    if original.error is not None:
        return (
            "" if got.error is not None else f"it returns a result where the original raises {original.error}"
        )
    if got.error is not None:
        return f"it raises {got.error}"
    if got.types.get("") != original.types[""]:
        return f"it returns {got.types.get('')}, and the original {original.types['']}"
    for name in got.values.keys() - original.values.keys():
        return f"it overwrites {name.removesuffix(CHANGED)}" if name.endswith(CHANGED) else f"it adds {name}"
    for name, own in original.values.items():
        if name not in got.values:
            return f"it gives no {name}" + ", so it has no backward" * name.startswith("gradient")
        value = got.values[name]
        if got.types.get(name) != original.types[name] or (value.dtype, value.shape) != (
            own.dtype,
            own.shape,
        ):
            return f"{name} is {got.types.get(name)}, and the original's is {original.types[name]}"
        if name in got.aliases and name not in original.aliases and own.numel():
            return f"{name} shares memory with an input, and the original's does not"
    return ""


def _compare_values(name: str, got: torch.Tensor, expected: Expected) -> Comparison:
    own = expected.original.values[name]
    exact, nudged = expected.exact.get(name, own), expected.nudged.get(name, own)
    shape = expected.original.shapes[name]

    def at(index: torch.Tensor) -> str:
        place = (
            [int(i) for i in np.unravel_index(int(index), shape)] if own.numel() == math.prod(shape) else None
        )
        where = f"{name}{place}" if place is not None else f"sampled element {int(index)} of {name}"
        return f"{where} is {got[index].item():.6g}, expected {exact[index].item():.6g}"

    if own.is_complex():
        got, own, exact, nudged = (torch.view_as_real(x).flatten() for x in (got, own, exact, nudged))
    if not own.is_floating_point():
        wrong, count = got != exact, own.numel()
        differing, own_differing = int(wrong.sum()), int((own != exact).sum())
        allowed = NORM_MULTIPLE * own_differing
        fault = f"{at(wrong.byte().argmax())}; {differing} of {count} differ" * (differing > allowed)
        vacuous = name * (allowed >= VACUOUS * count)
        return Comparison(fault, differing / count, own_differing / count, vacuous=vacuous)

    wide = torch.float64 if own.dtype == torch.float64 else torch.float32
    # Where only one of the original's two precisions overflows, either answer is right.
    rounded = exact.to(own.dtype)
    finite = own.isfinite() & rounded.isfinite()
    special = (own.isnan() & rounded.isnan()) | (own.isinf() & (own == rounded))
    info, count = torch.finfo(own.dtype), own.numel()
    if special.any():  # a value that barely overflows may be rounded down, as any other may
        special &= ~(
            (got.to(exact.dtype) - exact).abs_() <= ELEMENT_MULTIPLE * ROUNDING * info.eps * info.max
        )
    wrong = (finite & ~got.isfinite()) | (special & ~((got == own) | (got.isnan() & own.isnan())))
    if wrong.any():
        return Comparison(at(wrong.byte().argmax()), math.inf)

    def distance(x: torch.Tensor) -> torch.Tensor:
        return (x.to(exact.dtype) - exact).to(wide).abs_().nan_to_num_(0, 0).mul_(finite)

    size, error, own_error = exact.to(wide).abs().nan_to_num_(0, 0).mul_(finite), distance(got), distance(own)
    if name in expected.nudged:
        own_error = torch.maximum(own_error, distance(nudged))
    # Few elements give the original little chance to show its own error.
    rounding = max(info.eps, expected.eps) * (ROUNDING + 2 / math.sqrt(count))
    floor = rounding + min(info.eps, FP32_EPS) * (8 + math.sqrt(expected.length))
    underflow = 2 * info.tiny * (info.eps if own.dtype == torch.float16 else 1)
    scale, norm, own_norm = _rms(size), _rms(error), _rms(own_error)
    relative = (norm / scale, own_norm / scale) if scale else (0.0, 0.0)
    excess = error - (ELEMENT_MULTIPLE * (float(own_error.max()) + floor * (size + scale)) + underflow)
    allowed = max(NORM_MULTIPLE * own_norm, floor * scale) + underflow
    if norm > allowed:
        share = (
            f"{norm / scale:.2g} by norm, where {allowed / scale:.2g} is allowed" if scale else f"{norm:.2g}"
        )
        return Comparison(f"{at(error.argmax())}; off by {share}", *relative)
    fault = at(excess.argmax()) if float(excess.max()) > 0 else ""
    return Comparison(fault, *relative, vacuous=name * (0 < VACUOUS * scale <= allowed - underflow))


def _size(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x.nan_to_num(0, 0, 0), dtype=torch.float64))


def _rms(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64)) / math.sqrt(x.numel())


def difference(first: Outcome, second: Outcome) -> float:
    """The largest change between two runs."""
    pairs = [(value, second.values[name]) for name, value in first.values.items() if value.numel()]
    changes = [
        0.0 if torch.equal(a, b) else float((a.double() - b.double()).nan_to_num().abs().max())
        for a, b in pairs
    ]
    return max(changes, default=0.0)
