"""Writes out what each binding of a model has done with its calls."""

import weakref
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from autokernel_ci.runtime.bound import BoundKernel, MissingKernel
from autokernel_ci.runtime.declines import Declined, Reason
from autokernel_ci.runtime.recipes.running import RunningRecipe

Unused = Mapping[str, tuple[str, str]]  # by site: why `apply` left its binding out, and what would mend that
# For each module of an applied model. It is kept outside them, so that a model with no kernel is unchanged.
unused_bindings: "weakref.WeakKeyDictionary[nn.Module, Unused]" = weakref.WeakKeyDictionary()
_SHOWS_GUARD = {Reason.ARGUMENTS, Reason.AUTOCAST, Reason.DTYPE, Reason.SIZE, Reason.TOO_SMALL}


def explanation(
    modules: Iterable[nn.Module],
    recipes: Iterable[RunningRecipe],
    kernels: Iterable[BoundKernel | MissingKernel],
) -> str:
    records = {id(record): record for module in modules if (record := unused_bindings.get(module))}
    unused = {site: why for record in records.values() for site, why in record.items()}
    lines = [line for running in recipes for line in _of_recipe(running)]
    for kernel in dict.fromkeys(kernels):
        if isinstance(kernel, BoundKernel):
            lines += _in_use(kernel)
        else:
            unused[kernel.path] = f"it did not load: {kernel.failure}", Reason.RAISED.remedy
    for site, (cause, remedy) in unused.items():
        lines += [f"{site}: not in use", *_remedied(cause, remedy)]
    return "\n".join(lines) or "This model has no bindings: `apply` found none, or has not been called."


def _of_recipe(running: RunningRecipe) -> Iterator[str]:
    yield f"{running.site}: {_calls(running.hits)} taken, {running.declines.calls:,} declined"
    if running.graphs:
        yield f"  {_calls(running.graphs.replayed)} replayed as a CUDA graph"
    for each in running.declines.commonest_first():
        yield from _declined(each)
    if not (running.hits or running.declines.calls):
        yield from _remedied("no call has reached it", "run the model, with no torch.compile of your own")


def _in_use(kernel: BoundKernel) -> Iterator[str]:
    declines, guard = kernel.declines.commonest_first(), kernel.binding.guard
    yield f"{kernel.binding.site}: {_calls(kernel.hits)} taken, {kernel.declines.calls:,} declined"
    if kernel.traced_hits:
        yield f"  {_calls(kernel.traced_hits)} given to the kernel when torch.compile traced the model"
    for each in declines:
        yield from _declined(each)
    if any(each.refusal.reason in _SHOWS_GUARD for each in declines):
        yield f"  judged for: {'; '.join(guard.describe())}"
    if kernel.retirement and all(each.refusal != kernel.retirement for each in declines):
        yield from _remedied(str(kernel.retirement), kernel.retirement.reason.remedy)
    elif not (kernel.hits or kernel.traced_hits or declines):
        yield from _remedied(*why_idle(kernel))


def _remedied(cause: str, remedy: str) -> list[str]:
    return [f"  {cause}", f"    to mend: {remedy}"]


def _declined(declined: Declined) -> Iterator[str]:
    when = " when torch.compile traced the model" * declined.is_traced
    yield f"  {_calls(declined.calls)} declined{when}: {declined.refusal}"
    if declined.example:
        yield f"    the first: ({declined.example})"
    yield f"    to mend: {declined.refusal.reason.remedy}"


def why_idle(kernel: BoundKernel) -> tuple[str, str]:
    if kernel.binding.target.pattern is None:
        return "no call has reached it", "run the model. Inside another kernel's site, it gets no calls"
    cause = "its region was never met in a compiled graph"
    if not kernel.is_enlisted:
        return f"{cause}, as none has been traced through it", "call apply, and then torch.compile the model"
    return cause, "look for a change to its operators, a graph break among them, or a new reader inside them"


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"
