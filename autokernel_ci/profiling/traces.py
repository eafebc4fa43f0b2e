"""Traces a site on its recorded cases. A binding stores the traces, and `apply` holds the code to them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from autokernel_ci.profiling.cases import Case
from autokernel_ci.profiling.inputs import Fill, call, make_tensors
from autokernel_ci.project.devices import uncompiled
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.binding import Target
from autokernel_ci.runtime.cache_layout import Layout
from autokernel_ci.runtime.errors import Untraceable, describe
from autokernel_ci.runtime.invocation import Invocation
from autokernel_ci.runtime.reads import Reads
from autokernel_ci.runtime.sizes import is_trace, sizes_of, stored_trace
from autokernel_ci.runtime.tensors import map_leaves
from autokernel_ci.runtime.trace import Lines, Trace, record

Result = TypeVar("Result")
Original = Callable[..., Any]


def why_untraceable(
    original: Original, is_module: bool, case: Case, workload: LoadedWorkload
) -> tuple[str, frozenset[str]]:
    """The reason, or else the paths of the module's tensors that it reads."""
    try:
        with torch.set_grad_enabled(workload.trains):
            return "", on_case(_trace, original, is_module, case.small(), workload.device).state
    except Untraceable as error:
        return str(error), frozenset()
    except Exception as error:
        return f"it does not run by itself: {describe(error)}", frozenset()


def site_traces(
    builds: Sequence[Original], cases: Sequence[Case], target: Target, workload: LoadedWorkload
) -> tuple[Lines, ...]:
    """A region needs none, as its pattern is one. A kernel for training serves inference too."""
    traces: dict[Lines, None] = {}
    for original in () if target.pattern else builds:
        for case, gradients in ((c, g) for c in cases for g in dict.fromkeys([workload.trains, False])):
            trace = functools.partial(stored_trace, axes=case.form().axes)
            with torch.set_grad_enabled(gradients), contextlib.suppress(Untraceable):
                # With a cache, each layer is a build, and a symbolic trace for each would be slow.
                is_repeat = case.takes_cache and original is not builds[0]
                if is_repeat and computes(original, target, case, workload.device, [*traces]):
                    continue
                traces[on_case(trace, original, target.kind == "module", case, workload.device)] = None
    return tuple(traces)


def computes(
    original: Original, target: Target, case: Case, device: torch.device, traces: Sequence[Lines]
) -> bool:
    def is_stored(invocation: Invocation) -> bool:
        lines, sizes = _trace(invocation).lines, sizes_of(invocation.tensors)
        return any(is_trace(stored, lines, sizes) for stored in traces)

    try:
        return on_case(is_stored, original, target.kind == "module", case, device)
    except Exception:
        return False


def _trace(invocation: Invocation) -> Trace:
    with invocation.rehearsal() as rehearsal:
        return record(rehearsal, Reads())


def on_case(
    use: Callable[[Invocation], Result],
    original: Original,
    is_module: bool,
    case: Case,
    device: torch.device,
    fill: Fill = "real",
) -> Result:
    def invoke(*args: Any, **kwargs: Any) -> Result:
        args, kwargs = map_leaves(Layout, lambda layout: layout.at(original), (args, kwargs))
        return use(Invocation(original, args, kwargs, is_module))

    with uncompiled():
        return call(invoke, case, make_tensors(case, device, fill, 0), packed=True)
